"""What the sampler needs to know about a posterior."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

__all__ = ["Target"]


class Target(Protocol):
    """A posterior over complex vectors whose norm is of order one.

    Points are the columns of a real matrix, with all real parts above all imaginary parts.
    """

    @property
    def phase_groups(self) -> Sequence[int]:
        """Sizes of the consecutive groups of components whose phase the likelihood ignores."""

    def sample_prior(self, count: int) -> Tensor: ...

    def log_prior(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Value and gradient."""

    def log_likelihood(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Value and gradient."""

    def log_densities(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The values of the last two, which cost far less without their gradients."""

    def better_maximum(self, z: Tensor) -> Tensor | None:
        """A maximum of the likelihood clearly above the one near the column z, if any is found."""

    def propose_jump(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """A random map, as likely as its inverse, of each point; and its log Jacobian."""

    def monitor(self, z: Tensor) -> Tensor:
        """The quantities, one per column, whose convergence matters."""

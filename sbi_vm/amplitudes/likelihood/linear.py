"""One bin as a linear problem: residuals, their derivatives, and Gaussian priors."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

__all__ = ["Linear"]


@dataclass(frozen=True)
class Linear:
    """`residual` − `jacobian` q is standard normal in its first `fitted` rows.

    Further rows only follow the fit, for the cross-checks. Each parameter has a Gaussian prior.
    """

    residual: Tensor
    jacobian: Tensor
    fitted: int
    mean: Tensor
    width: Tensor

    @cached_property
    def covariance(self) -> Tensor:
        """Of the posterior."""
        scaled = self.jacobian[: self.fitted] * self.width
        factor = torch.linalg.cholesky(scaled.T @ scaled + torch.eye(len(self.width)))
        return torch.cholesky_inverse(factor) * self.width * self.width[:, None]

    @cached_property
    def gain(self) -> Tensor:
        """How the posterior mean follows the fitted rows."""
        return self.covariance @ self.jacobian[: self.fitted].T

    @cached_property
    def solution(self) -> Tensor:
        """The posterior mean."""
        return self.mean + self.gain @ (self.residual - self.jacobian @ self.mean)[: self.fitted]

    def whitener(self, nuisances: Tensor, noise: Tensor | None = None) -> Tensor:
        """A lower triangle that makes the fitted rows standard normal again, once the parameters
        that are marked in `nuisances` are integrated out. `noise` replaces their unit covariance.
        """
        shifts = self.jacobian[: self.fitted, nuisances] * self.width[nuisances]
        identity = torch.eye(self.fitted, dtype=torch.float64)
        factor = torch.linalg.cholesky(shifts @ shifts.T + (identity if noise is None else noise))
        return torch.linalg.solve_triangular(factor, identity, upper=False)

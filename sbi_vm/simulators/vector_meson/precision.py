"""An experiment reduced to an estimate of the bilinears and its precision."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sbi_vm.simulators.vector_meson.amplitudes import Tier, get_tier
from sbi_vm.simulators.vector_meson.family import random_experiment
from sbi_vm.simulators.vector_meson.intensity import bilinears
from sbi_vm.simulators.vector_meson.observables import isotropic_bilinears
from sbi_vm.simulators.vector_meson.response import Response, Summary, whitener

__all__ = ["PrecisionSimulator", "family_root", "precision_root", "square_root"]

_QUADRATURE_POINTS = 2048
_FLOOR = 0.05
_RANK_TOLERANCE = 1e-7


def square_root(precision: Tensor) -> Tensor:
    """A square D with DᵀD = precision, whose rows are zero for what is not measured."""
    values, vectors = torch.linalg.eigh(precision)
    return (vectors * torch.where(values > _RANK_TOLERANCE * values[-1], values, 0).sqrt()).T


def precision_root(responses: Sequence[Response], c: Tensor | None = None) -> Tensor:
    """D for one event of these runs, from the optimal observables near the bilinears c.

    By default c is that of random amplitudes.
    """
    tier = responses[0].tier
    if c is None:
        leading = torch.arange(tier.num_amplitudes) < 2
        sizes = torch.where(leading, 1, 0.5 * torch.rand(()) ** 2)
        amplitudes = sizes * torch.randn(tier.num_amplitudes, dtype=torch.complex128)
        c = bilinears(amplitudes / amplitudes.norm(), tier)
    reference = c.lerp(isotropic_bilinears(tier), _FLOOR)
    precision, events = torch.zeros(len(c), len(c), dtype=torch.float64), 0.0
    for response in responses:
        folded = response.fold(Summary(tier, reference), reference)
        design = whitener(folded.poisson_covariance) @ folded.matrix
        precision += design.T @ design
        events += float(reference @ folded.matrix @ reference)
    return square_root(precision / events).float()


def family_root(tier: Tier) -> Tensor:
    """D for one event of a random experiment with a random detector."""
    return precision_root(
        [
            Response.from_monte_carlo(
                generator.quadrature(_QUADRATURE_POINTS),
                generator.run,
                tier,
                luminosity=math.exp(0.7 * float(torch.randn(()))),
            )
            for generator in random_experiment(tier)
        ]
    )


class PrecisionSimulator:
    """Measurements of the bilinears by many experiments, each with its own number of events.

    x is the matrix [D | o]. The precision is DᵀD, and o = D c + white noise is the whitened
    estimate. This form needs no inverse, which a single beam energy would not allow.

    Args:
        experiments: how many to draw from the family of detectors; or D for one event of each,
            from `precision_root`.
        events: the range of the number of events, which is log-uniform.
    """

    def __init__(
        self,
        tier: str = "unpolarized",
        experiments: int | Tensor = 100,
        events: tuple[float, float] = (2e2, 5e6),
    ) -> None:
        self.tier, self.events = get_tier(tier), events
        if isinstance(experiments, int):
            experiments = torch.stack([family_root(self.tier) for _ in range(experiments)])
        self.roots = experiments

    def measure(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """D and o, for theta of shape (experiments, truths of each, parameters)."""
        events = torch.empty(len(theta), 1, 1).uniform_(*map(math.log, self.events)).exp()
        root = events.sqrt() * self.roots[torch.randint(len(self.roots), (len(theta),))]
        mean = bilinears(self.tier.amplitudes(theta), self.tier) @ root.mT
        return root, mean + torch.randn_like(mean) * root.any(-1)[:, None]

    def __call__(self, theta: Tensor) -> Tensor:
        theta = torch.as_tensor(theta, dtype=torch.float32)
        root, observed = self.measure(theta.reshape(-1, 1, theta.shape[-1]))
        x = torch.cat([root, observed.mT], -1)
        return x.reshape(*theta.shape[:-1], *x.shape[1:])

"""The unbinned likelihood's skewness, for a Gaussian form that holds resolution and nuisances.

The unbinned likelihood is given that form's slope and curvature, by a linear map of the bilinears.
With a perfect detector and no nuisances, the map is the identity.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from sbi_vm.amplitudes.events.rows import RunRows
from sbi_vm.amplitudes.likelihood.density import Likelihood
from sbi_vm.seeding import spread_rows
from sbi_vm.simulators.vector_meson.intensity import row_chunks
from sbi_vm.simulators.vector_meson.response import Summary, whitener

__all__ = ["Skew", "Unbinned"]

# Second order is summed over all events, and higher orders over this many that stand for them all.
_KEPT_EVENTS = 350
# Below this share of an event's density at the reference, its logarithm goes on as a parabola.
_SMALLEST_DENSITY = 0.1


@dataclass(frozen=True)
class Skew:
    """What the unbinned likelihood adds to its Gaussian form. It falls as 1/√N.

    With δ = y − `peak` and u = `events` δ, the angles add δᵀ `quadratic` δ/2 and
    Σ `weight` (ln(1 + u) − u + u²/2). With ℓ = `size`·δ, the Poisson yield adds
    `count` (1 + ℓ + ℓ²/2 − exp ℓ).
    """

    peak: Tensor
    quadratic: Tensor
    events: Tensor
    weight: Tensor
    size: Tensor
    count: float

    def __call__(self, y: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor | None]:
        shift, size = y - self.peak.to(y)[:, None], self.size.to(y)
        events, weight = self.events.to(y), self.weight.to(y)
        u, bent, log_size = events @ shift, self.quadratic.to(y) @ shift, size @ shift
        within = u.clamp(min=_SMALLEST_DENSITY - 1)
        beyond = (u - within).div_(_SMALLEST_DENSITY)
        densities = within.add_(1)
        terms = densities.log().sub_(u).addcmul_(u, u, value=0.5)
        terms.add_(beyond).addcmul_(beyond, beyond, value=-0.5)
        poisson = self.count * (log_size - log_size.expm1())
        value = weight @ terms + poisson + ((shift * bent).sum(0) + self.count * log_size**2) / 2
        if not with_gradient:
            return value, None
        slopes = densities.reciprocal_().add_(u).sub_(beyond, alpha=1 / _SMALLEST_DENSITY).sub_(1)
        return value, torch.addr(bent + (events.T * weight) @ slopes, size, poisson)


@dataclass(frozen=True)
class Unbinned:
    """The events' optimal observables f, at the reference.

    Attributes:
        expected, observed: Σ f fᵀ, in the MC and in the data.
        events, weight: some rows of f, and the number of events that each stands for.
    """

    expected: Tensor
    observed: Tensor
    events: Tensor
    weight: Tensor

    @classmethod
    def of(
        cls,
        runs: Sequence[RunRows],
        summary: Summary,
        covariance: Tensor,
        unit: float,
    ) -> Self:
        """`unit` is the weight that counts as one event."""
        white, total = whitener(covariance).float(), sum(len(run.data["weight"]) for run in runs)
        observed, candidates = torch.zeros_like(covariance), []
        stride = 1 + total // (60 * _KEPT_EVENTS)
        for run in runs:
            events, weight = run.run.events(run.data), run.data["weight"] / unit
            # A subtracted event counts by its variance, as it does in the covariance.
            weight = weight.where(weight > 0, weight.square())
            for rows in row_chunks(len(weight)):
                f = summary(events[rows])
                observed += (f * weight[rows]) @ f.T
                some = spread_rows(f.shape[1], 1 + f.shape[1] // stride)
                stands_for = weight[None, rows] * (f.shape[1] / len(some))
                candidates.append(torch.cat([f, stands_for])[:, some])
        f, weight = torch.cat(candidates, 1).split([len(covariance), 1])
        importance = weight[0] * (white @ f).norm(dim=0) ** 3
        even = torch.full_like(importance, 1 / len(importance))
        chance = (_KEPT_EVENTS * torch.maximum(even, importance / importance.sum() / 2)).clamp(
            max=1
        )
        kept = torch.rand(len(chance)) < chance
        return cls(covariance / unit**2, observed, f[:, kept].T, (weight[0] / chance)[kept])

    def skew(self, gaussian: Likelihood, peak: Tensor) -> Skew:
        """About the maximum of the Gaussian form, which is at y = `peak`."""
        white = whitener(self.expected)
        design = gaussian.design @ white.T
        shares, axes = torch.linalg.eigh(design.T @ design)
        moved = white.T @ (axes * shares.clamp(0, 1).sqrt()) @ axes.T @ white @ self.expected
        size = gaussian.norm @ moved
        shape = moved - torch.outer(gaussian.reference, size)
        count = float(gaussian.reference @ self.expected @ gaussian.reference)
        quadratic = shape.T @ (self.expected - self.observed) @ shape
        return Skew(peak, quadratic, self.events @ shape.float(), self.weight, size, count)

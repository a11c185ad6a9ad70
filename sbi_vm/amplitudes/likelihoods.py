"""The two forms of likelihood. Both see the amplitudes only through the bilinears c."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from sbi_vm.optimize import minimize
from sbi_vm.simulators.vector_meson.amplitudes import Tier
from sbi_vm.simulators.vector_meson.intensity import bilinears, bilinears_by_column, pull_back

__all__ = ["GaussianLikelihood", "Likelihood", "UnbinnedLikelihood", "whitener"]

# Directions below this eigenvalue of the correlation matrix are rounding error, or nearly so.
_EIGENVALUE_CUT = 1e-4
_STARTS = 8
# The resolution correction can take an event's density through zero.
_DENSITY_FLOOR = 1e-4


def whitener(covariance: Tensor) -> Tensor:
    """A matrix B with B C Bᵀ = 1 that drops the directions in which C is nearly singular."""
    variance = covariance.diagonal()
    scale = torch.where(variance > 1e-12 * variance.max(), variance.rsqrt(), 0)
    values, vectors = torch.linalg.eigh(covariance * scale * scale[:, None])
    kept = values > _EIGENVALUE_CUT
    return (vectors[:, kept] / values[kept].sqrt()).T * scale


@dataclass(frozen=True)
class Likelihood(ABC):
    """A log likelihood, up to a constant.

    Attributes:
        scale: the rough size of the amplitudes, or None if the data do not depend on their size.
    """

    tier: Tier
    scale: float | None

    @abstractmethod
    def of_bilinears(self, c: Tensor) -> tuple[Tensor, Tensor]:
        """The value for each column of c, given in units of scale², and its gradient."""

    def remainder(self, c: Tensor) -> Tensor:
        """A small, costly term of the log likelihood that `of_bilinears` leaves out."""
        return torch.zeros_like(c[0])

    def log_prob(self, theta: Tensor) -> Tensor:
        """The log likelihood of gauge-fixed parameters, along the last axis."""
        c = bilinears(self.tier.amplitudes(theta / (self.scale or 1)), self.tier)
        c = c.reshape(-1, c.shape[-1]).T
        return (self.of_bilinears(c)[0] + self.remainder(c)).view(theta.shape[:-1])

    def of_columns(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Value and gradient in the sampler's layout, with the amplitudes in units of scale."""
        value, gradient = self.of_bilinears(bilinears_by_column(z, self.tier))
        return value, pull_back(z, gradient, self.tier)

    def maximize(self, starts: Tensor, iterations: int = 150) -> tuple[Tensor, float]:
        """The best of the maxima nearest to the columns of `starts`, and its value."""

        def cost(z: Tensor) -> tuple[Tensor, Tensor]:
            value, gradient = self.of_columns(z)
            return -value.sum(), -gradient

        maxima = minimize(cost, starts, iterations)
        best, index = self.of_columns(maxima)[0].max(0)
        return maxima[:, index, None], float(best)

    def search(self, starts: int, iterations: int) -> tuple[Tensor, float]:
        """`maximize`, from isotropic random starts."""
        size = 2 * self.tier.num_amplitudes
        return self.maximize(torch.randn(size, starts) / size**0.5, iterations)

    def first_fit(self) -> Tensor:
        """The bilinears of a rough maximum."""
        best, _ = self.search(_STARTS, iterations=60)
        return bilinears_by_column(best, self.tier)[:, 0]


@dataclass(frozen=True)
class GaussianLikelihood(Likelihood):
    """−χ²/2 of whitened measurements.

    Their mean is Σ_r design[r] c / (norms[r]·c), or design[0] c if there are no `norms`.
    `beyond_gaussian` gives the `remainder`.
    """

    observed: Tensor
    design: Tensor
    norms: Tensor | None = None
    beyond_gaussian: Callable[[Tensor], Tensor] | None = None

    def remainder(self, c: Tensor) -> Tensor:
        return self.beyond_gaussian(c) if self.beyond_gaussian else super().remainder(c)

    @property
    def degrees_of_freedom(self) -> int:
        return len(self.observed) - len(self.tier.parameter_names) + (self.scale is None)

    def of_bilinears(self, c: Tensor) -> tuple[Tensor, Tensor]:
        design, observed = self.design.to(c), self.observed.to(c)[:, None]
        if self.norms is None:
            residual = torch.addmm(observed, design[0], c, alpha=-1)
            return -residual.square().sum(0) / 2, design[0].T @ residual
        norms = self.norms.to(c)
        inverse = 1 / (norms @ c)[:, None]
        ratios = (design.flatten(0, 1) @ c).view(*design.shape[:2], -1) * inverse
        residual = observed - ratios.sum(0)
        scaled = residual * inverse
        gradient = design.flatten(0, 1).T @ scaled.flatten(0, 1) - norms.T @ (ratios * scaled).sum(
            1
        )
        return -residual.square().sum(0) / 2, gradient


@dataclass(frozen=True)
class UnbinnedLikelihood(Likelihood):
    """Σ weight · log(design c), less the expected yield `yields`·c.

    Without a scale, Σ_r counts[r] log(yields[r]·c) is subtracted in place of the yield.
    Rows of `design` are scaled so that design·c is of order one.
    """

    design: Tensor
    weight: Tensor
    yields: Tensor
    counts: Tensor

    def _value(self, c: Tensor, log_densities: Tensor) -> Tensor:
        expected = self.yields.to(c) @ c
        if self.scale is not None:
            return log_densities - expected.sum(0)
        return log_densities - self.counts.to(c) @ expected.log()

    def value(self, c: Tensor) -> Tensor:
        """Without the gradient, and in chunks that stay in the cache."""
        columns, total = c.float(), torch.zeros(c.shape[1], dtype=torch.float64)
        for design, weight in zip(
            self.design.float().split(64), self.weight.float().split(64), strict=True
        ):
            total += weight @ (design @ columns).clamp_(min=_DENSITY_FLOOR).log_()
        return self._value(c.double(), total)

    def of_bilinears(self, c: Tensor) -> tuple[Tensor, Tensor]:
        design, weight, yields = self.design.to(c), self.weight.to(c), self.yields.to(c)
        density = (design @ c).clamp_(min=_DENSITY_FLOOR)
        value = self._value(c, weight @ density.log())
        gradient = (design.T * weight) @ density.reciprocal()
        if self.scale is not None:
            return value, gradient - yields.sum(0)[:, None]
        return value, gradient - (yields.T * self.counts.to(c)) @ (1 / (yields @ c))

"""The two forms of likelihood. Both see the amplitudes only through the bilinears c."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sbi_vm.optimize import minimize
from sbi_vm.simulators.vector_meson.amplitudes import Tier
from sbi_vm.simulators.vector_meson.gauge import fix_gauge, from_phase_basis, to_phase_basis
from sbi_vm.simulators.vector_meson.intensity import bilinears, bilinears_by_column, pull_back
from sbi_vm.simulators.vector_meson.observables import isotropic_bilinears

__all__ = ["GaussianLikelihood", "Likelihood", "UnbinnedLikelihood"]

_STARTS = 8
_STEP = 1e-6
# The resolution correction can take an event's density through zero.
_DENSITY_FLOOR = 1e-4


@dataclass(frozen=True)
class Likelihood(ABC):
    """A log likelihood, up to a constant.

    Attributes:
        scale: the rough size of the amplitudes, or None if the data do not depend on their size.
        near: the bilinears of a rough maximum, if one is known.
        costly_term: gives the `remainder`, within a tolerance.
    """

    tier: Tier
    scale: float | None
    near: Tensor | None = field(default=None, kw_only=True)
    costly_term: Callable[[Tensor, float], Tensor] | None = field(default=None, kw_only=True)

    @abstractmethod
    def of_bilinears(self, c: Tensor) -> tuple[Tensor, Tensor]:
        """The value for each column of c, given in units of scale², and its gradient."""

    def remainder(self, c: Tensor, tolerance: float = 0.0) -> Tensor:
        """A small, costly term of the log likelihood that `of_bilinears` leaves out."""
        return self.costly_term(c, tolerance) if self.costly_term else torch.zeros_like(c[0])

    def log_prob(self, theta: Tensor) -> Tensor:
        """The log likelihood of gauge-fixed parameters, along the last axis."""
        c = bilinears(self.tier.amplitudes(theta / (self.scale or 1)), self.tier)
        c = c.reshape(-1, c.shape[-1]).T
        return (self.of_bilinears(c)[0] + self.remainder(c)).view(theta.shape[:-1])

    def of_columns(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Value and gradient in the sampler's layout, with the amplitudes in units of scale."""
        value, gradient = self.of_bilinears(bilinears_by_column(z, self.tier))
        return value, pull_back(z, gradient, self.tier)

    def columns_of(self, theta: Tensor) -> Tensor:
        """Rows of parameters in the layout of `of_columns`."""
        z = to_phase_basis(self.tier.amplitudes(theta / (self.scale or 1))).T
        return torch.cat([z.real, z.imag])

    def parameters_of(self, z: Tensor) -> Tensor:
        """The inverse of `columns_of`, in the default gauge."""
        amplitudes = from_phase_basis(torch.complex(*z.double().T.chunk(2, -1)))
        return (self.scale or 1) * self.tier.parameters(fix_gauge(amplitudes, self.tier))

    def maximize(
        self, starts: Tensor, iterations: int = 150, free: Tensor | float = 1.0
    ) -> tuple[Tensor, float]:
        """The best of the maxima nearest to the columns of `starts`, and its value.

        Rows where `free` is 0 are held at zero.
        """

        def cost(z: Tensor) -> tuple[Tensor, Tensor]:
            value, gradient = self.of_columns(z)
            return -value.sum(), -gradient * free

        maxima = minimize(cost, starts * free, iterations)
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

    def expansion_point(self) -> Tensor:
        """Bilinears around which a quadratic describes the log likelihood."""
        c = self.first_fit() if self.near is None else self.near
        return c if self.scale else c / (2 * isotropic_bilinears(self.tier) @ c)

    def curvature(self, c: Tensor) -> Tensor:
        """The positive part of minus the Hessian with respect to the bilinears."""
        gradients = self.of_bilinears(c[:, None] + _STEP * torch.eye(len(c), len(c) + 1).to(c))[1]
        hessian = (gradients[:, -1:] - gradients[:, :-1]) / _STEP
        values, vectors = torch.linalg.eigh((hessian + hessian.T) / 2)
        return vectors * values.clamp(min=0) @ vectors.T


@dataclass(frozen=True)
class GaussianLikelihood(Likelihood):
    """−χ²/2 of whitened measurements.

    Their mean is design[0] c + Σ_r design[r + 1] c / (norms[r]·c).
    `nuisances` holds each one's shift of that mean at 1σ, which the whitening has allowed for.
    """

    observed: Tensor
    design: Tensor
    norms: Tensor | None = None
    nuisances: dict[str, Tensor] = field(default_factory=dict)

    @property
    def degrees_of_freedom(self) -> int:
        return len(self.observed) - len(self.tier.parameter_names) + (self.scale is None)

    def curvature(self, c: Tensor) -> Tensor:
        """Fisher's information."""
        steps = c[:, None] + _STEP * torch.eye(len(c), len(c) + 1).to(c)
        residuals = self.residual(steps)
        jacobian = (residuals[:, :-1] - residuals[:, -1:]) / _STEP
        return jacobian.T @ jacobian

    def residual(self, c: Tensor) -> Tensor:
        means = self.design @ c
        if self.norms is not None:
            means[1:] /= (self.norms @ c)[:, None]
        return self.observed[:, None] - means.sum(0)

    def of_bilinears(self, c: Tensor) -> tuple[Tensor, Tensor]:
        design, observed = self.design.to(c), self.observed.to(c)[:, None]
        residual = torch.addmm(observed, design[0], c, alpha=-1)
        if self.norms is None:
            return -residual.square().sum(0) / 2, design[0].T @ residual
        norms, stacked = self.norms.to(c), design[1:].flatten(0, 1)
        inverse = 1 / (norms @ c)[:, None]
        ratios = (stacked @ c).view(len(norms), -1, c.shape[1]) * inverse
        residual = residual - ratios.sum(0)
        scaled = residual * inverse
        by_ratios = stacked.T @ scaled.flatten(0, 1) - norms.T @ (ratios * scaled).sum(1)
        return -residual.square().sum(0) / 2, design[0].T @ residual + by_ratios


@dataclass(frozen=True)
class UnbinnedLikelihood(Likelihood):
    """Σ weight · log(design c), less a term for each run's expected yield Y = yields·c.

    A gamma prior of shape k on the luminosity makes that term (count + k) log(1 + Y/k). It is Y
    for a known luminosity, and count · log Y for an unknown one. Rows of `design` are scaled so
    that design·c is of order one.
    """

    design: Tensor
    weight: Tensor
    yields: Tensor
    counts: Tensor
    shapes: Tensor

    def _yield_term(self, c: Tensor) -> tuple[Tensor, Tensor]:
        yields, shapes = self.yields.to(c), self.shapes.to(c)[:, None]
        expected, factor = yields @ c, self.counts.to(c)[:, None] + shapes
        value = (factor * torch.log1p(expected / shapes)).sum(0)
        return value, yields.T @ (factor / (expected + shapes))

    def value(self, c: Tensor, tolerance: float) -> Tensor:
        """For many nearby columns, with a random error of about `tolerance`.

        Each log density is expanded about the mean column. Two orders are summed exactly, and the
        rest over a sample of the events, in which those that vary most are certain to be.
        """
        centre, weight = c.double().mean(1), self.weight.float()
        density = (self.design @ centre).clamp(min=_DENSITY_FLOOR)
        relative, shift = (self.design / density[:, None]).float(), (c - centre[:, None]).float()
        cubes = (
            weight.abs() * ((relative @ (shift @ shift.T)) * relative).mean(1).clamp(min=0) ** 1.5
        )
        cubes *= (len(shift) / shift.shape[1]) ** 1.5
        chance = (cubes * 2 * cubes.sum() / tolerance**2).nan_to_num(1).clamp(max=1)
        sampled = torch.rand(len(chance)) < chance
        # Sampled events stand for the others only in the remainder, so undo their first orders.
        extra = torch.where(sampled, weight / chance, 0)
        expanded = weight - extra
        total = self.weight @ density.log() + ((expanded @ relative) @ shift).double()
        total -= (((relative.T * expanded) @ relative @ shift) * shift).sum(0) / 2
        floors = (_DENSITY_FLOOR / density[sampled, None]).float()
        for rows, floor, factor in zip(
            *(part.split(64) for part in (relative[sampled], floors, extra[sampled])), strict=True
        ):
            total += factor @ (rows @ shift).add_(1).clamp_(min=floor).log_()
        return total - self._yield_term(c.double())[0]

    def of_bilinears(self, c: Tensor) -> tuple[Tensor, Tensor]:
        design, weight = self.design.to(c), self.weight.to(c)
        density = (design @ c).clamp_(min=_DENSITY_FLOOR)
        term, slope = self._yield_term(c)
        return weight @ density.log() - term, ((weight / density.T) @ design).T - slope

"""The likelihood of one bin's amplitudes. It sees them only through the bilinears c."""

from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Protocol, Self

import torch
from torch import Tensor

from sbi_vm.optimize import maximize
from sbi_vm.simulators.vector_meson.amplitudes import Tier
from sbi_vm.simulators.vector_meson.gauge import fix_gauge, from_phase_basis, to_phase_basis
from sbi_vm.simulators.vector_meson.intensity import bilinears, bilinears_by_column, pull_back

__all__ = ["Likelihood", "Term"]


@cache
def _second_derivatives(tier: Tier) -> Tensor:
    """Of the bilinears in the sampler's layout. The axes are (component, component, bilinear)."""
    unit = torch.eye(2 * tier.num_amplitudes, dtype=torch.float64)
    plus, minus = (
        bilinears_by_column((unit[:, :, None] + sign * unit[:, None]).flatten(1), tier)
        for sign in (1, -1)
    )
    return ((plus - minus) / 2).T.reshape(len(unit), len(unit), -1).contiguous()


class Term(Protocol):
    """A part of a log likelihood: its value for each column of y, and its gradient if asked for."""

    def __call__(self, y: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor | None]: ...


@dataclass(frozen=True)
class Likelihood:
    """A log likelihood, up to a constant: −|observed − design y|²/2, and some smaller `terms`.

    y = c/n + (ln n − 1) `reference`, with n = `norm`·c, is c − `reference` to first order. It
    holds the shape and the logarithm of the size apart, so that an error of scale is a factor.

    Attributes:
        scale: the unit of the amplitudes. The bilinears are in units of its square.
        reference: bilinears near the maximum, with n = 1.
        unmeasured: how many of the measurements only stand for a very wide prior.
    """

    tier: Tier
    scale: float
    observed: Tensor
    design: Tensor
    reference: Tensor
    norm: Tensor
    unmeasured: int = field(default=0, kw_only=True)
    terms: tuple[Term, ...] = field(default=(), kw_only=True)

    @classmethod
    def of_linear(
        cls, tier: Tier, scale: float, observed: Tensor, design: Tensor, norm: Tensor, near: Tensor
    ) -> Self:
        """From whitened measurements of `design` c, and bilinears `near` their best fit."""
        return cls(tier, scale, observed - design @ near, design, near, norm / (norm @ near))

    def pinned(self) -> Self:
        """For data that say nothing of the size: n is held at 1, as firmly as a typical shape."""
        firmness = float(self.design.square().sum(0).mean()) ** 0.5 + 10
        return replace(
            self,
            observed=torch.nn.functional.pad(self.observed, (0, 1)),
            design=torch.cat([self.design, firmness * self.norm[None]]),
        )

    @cached_property
    def gaussian(self) -> Self:
        """Without the further terms, which take most of the time."""
        return replace(self, terms=())

    @property
    def degrees_of_freedom(self) -> int:
        return len(self.observed) - self.unmeasured - len(self.tier.parameter_names)

    def deviation(self, c: Tensor) -> Tensor:
        """y, for each column of c."""
        size = self.norm.to(c) @ c
        return torch.addr(c / size, self.reference.to(c), size.log() - 1)

    def residual(self, y: Tensor) -> Tensor:
        return torch.addmm(self.observed.to(y)[:, None], self.design.to(y), y, alpha=-1)

    def value(self, c: Tensor) -> Tensor:
        """For each column of c."""
        y = self.deviation(c)
        return self.added(y) - self.residual(y).square().sum(0) / 2

    def added(self, y: Tensor) -> Tensor:
        """The sum of the further terms."""
        return sum((term(y, False)[0] for term in self.terms), torch.zeros_like(y[0]))

    def of_bilinears(self, c: Tensor) -> tuple[Tensor, Tensor]:
        """`value`, and its gradient."""
        y, norm = self.deviation(c), self.norm.to(c)
        residual, size = self.residual(y), norm @ c
        value, by_y = -residual.square().sum(0) / 2, self.design.to(c).T @ residual
        for term in self.terms:
            added, slope = term(y, True)
            assert slope is not None
            value, by_y = value + added, by_y + slope
        by_size = self.reference.to(c) @ by_y - (by_y * c).sum(0) / size
        return value, torch.addr(by_y, norm, by_size) / size

    def log_prob(self, theta: Tensor) -> Tensor:
        """The log likelihood of gauge-fixed parameters, along the last axis."""
        return self.value(self.bilinears_of(theta)).view(theta.shape[:-1])

    def bilinears_of(self, theta: Tensor) -> Tensor:
        """A column for each set of parameters."""
        c = bilinears(self.tier.amplitudes(theta / self.scale), self.tier)
        return c.reshape(-1, c.shape[-1]).T

    def of_columns(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Value and gradient in the sampler's layout, with the amplitudes in units of scale."""
        value, gradient = self.of_bilinears(bilinears_by_column(z, self.tier))
        return value, pull_back(z, gradient, self.tier)

    def columns_of(self, theta: Tensor) -> Tensor:
        """Rows of parameters in the layout of `of_columns`."""
        z = to_phase_basis(self.tier.amplitudes(theta / self.scale)).T
        return torch.cat([z.real, z.imag])

    def parameters_of(self, z: Tensor) -> Tensor:
        """The inverse of `columns_of`, in the default gauge."""
        amplitudes = from_phase_basis(torch.complex(*z.double().T.chunk(2, -1)))
        return self.scale * self.tier.parameters(fix_gauge(amplitudes, self.tier))

    def tangents(self, rows: Tensor) -> Tensor:
        """The derivatives of y, for rows in the sampler's layout: (row, component, bilinear)."""
        second = _second_derivatives(self.tier)
        by_c = (rows @ second.flatten(1)).view(len(rows), *second.shape[1:])
        c = rows[:, None] @ by_c / 2
        size = (c @ self.norm)[..., None]
        return (by_c + (by_c @ self.norm)[..., None] * (self.reference - c / size)) / size

    def expand(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As a `LogDensity` of rows in the sampler's layout."""
        value, by_c = self.of_bilinears(bilinears_by_column(rows.T, self.tier))
        bend = (_second_derivatives(self.tier) @ by_c).permute(2, 0, 1)
        jacobian = self.tangents(rows) @ self.design.T
        return value, (bend @ rows[..., None])[..., 0], jacobian @ jacobian.mT - bend

    def maximize(
        self, starts: Tensor, iterations: int = 60, free: Tensor | None = None
    ) -> tuple[Tensor, float]:
        """The best of the maxima nearest to the columns of `starts`, and its value.

        Rows where `free` is false are held at zero.
        """
        kept = torch.eye(len(starts), dtype=torch.float64)
        kept = kept if free is None else kept[free]

        def density(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            value, gradient, curvature = self.expand(rows @ kept)
            return value, gradient @ kept.T, kept @ curvature @ kept.T

        metric = (1 + 0.1 * self.design.square().sum(0).mean()) * (kept @ kept.T)
        rows, values = maximize(density, starts.double().T @ kept.T, metric, iterations)
        best, index = values.nan_to_num(-torch.inf).max(0)
        return kept.T @ rows[index, :, None], float(best)

    def search(self, starts: int, iterations: int) -> tuple[Tensor, float]:
        """`maximize`, from isotropic random starts."""
        z = torch.randn(2 * self.tier.num_amplitudes, starts, dtype=torch.float64)
        return self.maximize(z / (self.norm @ bilinears_by_column(z, self.tier)).sqrt(), iterations)

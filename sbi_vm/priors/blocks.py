"""Densities that depend only on the norms of blocks of amplitudes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from sbi_vm.simulators.vector_meson.amplitudes import Tier, from_components, to_components
from sbi_vm.simulators.vector_meson.gauge import fix_gauge, log_orbit_volume, rotate_recoil

__all__ = ["HIERARCHY", "Block", "BlockDensity", "membership"]

_RECOIL_NODES = 1024  # resolves the narrowest peak in α, which the smallest flip block makes


@dataclass(frozen=True)
class Block:
    """Amplitudes whose joint norm, relative to that of the rest, is log-uniform in [low, high]."""

    amplitudes: tuple[str, ...]
    low: float
    high: float


_CHANGING = ("T01", "T10", "T1m1")
_UNNATURAL = ("U11", "U01", "U10", "U1m1")
_FLIP = tuple(f"{name}_flip" for name in ("T11", "T00", *_CHANGING, *_UNNATURAL))
HIERARCHY = (Block(_CHANGING, 0.05, 1.0), Block(_UNNATURAL, 0.005, 1.0), Block(_FLIP, 0.03, 1.0))


def membership(tier: Tier, blocks: Sequence[Block]) -> Tensor:
    """A row of 0 and 1 over the components for each block, after one for those in no block."""
    rows = [[name[3:] in block.amplitudes for name in tier.component_names] for block in blocks]
    inside = torch.tensor(rows).reshape(len(blocks), len(tier.component_names)).double()
    return torch.cat([1 - inside.sum(0, keepdim=True), inside])


class BlockDensity:
    """Isotropic within each block, with a gamma-distributed squared norm overall.

    A block's log norm, less that of the leading amplitudes, is uniform with logistic edges of
    width 1/dimension. That matches a Gaussian with a log-uniform scale, which is flat at the
    origin too, and has a closed form. With no blocks and `concentration` equal to the number of
    amplitudes, this is a Gaussian. All components are divided by `widths` first.
    """

    def __init__(
        self, tier: Tier, blocks: Sequence[Block], widths: Tensor, concentration: float
    ) -> None:
        blocks = [block for block in blocks if block.amplitudes[0] in tier.amplitude_names]
        self.tier, self.widths, self.concentration = tier, widths, concentration
        self._members = membership(tier, blocks)
        self._sizes = self._members.sum(1, keepdim=True)
        limits = torch.tensor([[b.low, b.high] for b in blocks]).reshape(-1, 2).double().log()
        self._low, self._high = limits[:, :1], limits[:, 1:]
        self._metric = self._members / widths**2

        length = self._high - self._low
        log_spheres = math.log(2) + self._sizes / 2 * math.log(math.pi) - (self._sizes / 2).lgamma()
        self._log_constant = float(
            math.log(2)
            + concentration * math.log(concentration)
            - math.lgamma(concentration)
            + (-torch.expm1(-self._sizes[1:] * length) / length).log().sum()
            - log_spheres.sum()
            - widths.log().sum()
        )

    def sample(self, count: int) -> Tensor:
        """Components, in no particular gauge, with one draw per column."""
        uniform, edge = torch.rand(2, len(self._low), count, dtype=torch.float64)
        log_ratio = self._low + (self._high - self._low) * uniform + edge.logit() / self._sizes[1:]
        norms = torch.cat([log_ratio.new_ones(1, count), log_ratio.exp()])
        squared_norm = torch.distributions.Gamma(self.concentration, self.concentration)
        norms *= (squared_norm.sample((count,)) / norms.square().sum(0)).sqrt()
        normal = torch.randn(len(self.widths), count, dtype=torch.float64)
        stretch = self._members.T @ (norms / (self._members @ normal.square()).sqrt())
        return self.widths[:, None] * stretch * normal

    def _of_squares(self, squares: Tensor) -> tuple[Tensor, Tensor]:
        """The log density given each block's squared norm, and twice its gradient."""
        sizes = self._sizes.to(squares)
        total, log_norms = squares.sum(0), squares.log() / 2
        log_ratio = log_norms[1:] - log_norms[:1]
        above = sizes[1:] * (log_ratio - self._low.to(squares))
        below = sizes[1:] * (self._high.to(squares) - log_ratio)
        value = (
            self.concentration * (total.log() - total)
            + (logsigmoid(above) + logsigmoid(below)).sum(0)
            - (sizes * log_norms).sum(0)
        )
        by_ratio = sizes[1:] * (below.sigmoid() - above.sigmoid())
        by_log_norm = torch.cat([-by_ratio.sum(0, keepdim=True), by_ratio]) - sizes
        slope = by_log_norm / squares + 2 * self.concentration * (1 / total - 1)
        return value + self._log_constant, slope

    def value_and_gradient(self, components: Tensor) -> tuple[Tensor, Tensor]:
        """The log density of each column of components, and its gradient."""
        metric = self._metric.to(components)
        value, slope = self._of_squares(metric @ components.square())
        return value, (metric.T @ slope) * components

    def along_recoil(self, amplitudes: Tensor, angles: Tensor) -> Tensor:
        """The log density of each row of amplitudes, turned by each of the angles α."""
        turned = to_components(rotate_recoil(amplitudes, angles.new_tensor(math.pi / 2)))
        plain = to_components(amplitudes)
        products = (
            torch.stack([plain**2, 2 * plain * turned, turned**2], 1) @ self._metric.to(plain).T
        )
        cos, sin = angles.cos(), angles.sin()
        squares = products.permute(2, 0, 1) @ torch.stack([cos**2, cos * sin, sin**2])
        return self._of_squares(squares.flatten(1))[0].view(len(amplitudes), -1)

    def sample_parameters(self, count: int) -> Tensor:
        return self.tier.parameters(fix_gauge(from_components(self.sample(count).T), self.tier))

    def log_prob(self, theta: Tensor) -> Tensor:
        """The density of gauge-fixed parameters (rows): the integral over each one's orbit."""
        amplitudes = self.tier.amplitudes(theta)
        if self.tier.has_flip:
            on_orbit = torch.cat([self._mean_over_recoil(part) for part in amplitudes.split(64)])
        else:
            on_orbit = self.value_and_gradient(to_components(amplitudes).T)[0]
        return on_orbit + log_orbit_volume(amplitudes, self.tier)

    def _mean_over_recoil(self, amplitudes: Tensor) -> Tensor:
        angles = torch.arange(_RECOIL_NODES).to(amplitudes.real) * math.pi / _RECOIL_NODES
        return self.along_recoil(amplitudes, angles).logsumexp(1) - math.log(_RECOIL_NODES)

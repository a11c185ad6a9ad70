"""Densities that depend only on the norms of blocks of amplitudes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from sbi_vm.simulators.vector_meson.amplitudes import Tier, from_components, to_components
from sbi_vm.simulators.vector_meson.gauge import fix_gauge, log_orbit_volume, rotate_recoil

__all__ = ["HIERARCHY", "PHYSICAL", "Block", "BlockDensity", "membership"]

_RECOIL_NODES = 1024  # resolves the narrowest peak in α, which the smallest flip block makes
_LOG_RATIOS = torch.linspace(-20, 10, 6001, dtype=torch.float64)


@dataclass(frozen=True)
class Block:
    """Amplitudes whose joint norm r, relative to that of T11 and T00, has a density of its own.

    That of ln r rises as r^`rise` up to `low`, is flat up to `high`, and falls as r^−`fall`.

    Attributes:
        amplitudes: each with its width within the block, which divides it in the norm.
        sharpness: of the two corners.
    """

    amplitudes: dict[str, float]
    low: float
    high: float
    rise: float
    fall: float
    sharpness: float = 2.0


def _log_uniform(names: Iterable[str], low: float, high: float) -> Block:
    """An isotropic Gaussian with a log-uniform scale, which is flat at the origin too."""
    amplitudes = dict.fromkeys(names, 1.0)
    return Block(amplitudes, low, high, *[2 * len(amplitudes)] * 3)


_CHANGING = {"T01": 1.0, "T10": 0.6, "T1m1": 0.7}
_UNNATURAL = {"U11": 1.0, "U01": 0.27, "U10": 0.27, "U1m1": 0.2}
_FLIP = _log_uniform((f"{name}_flip" for name in ("T11", "T00", *_CHANGING, *_UNNATURAL)), 0.03, 1)
HIERARCHY = (_log_uniform(_CHANGING, 0.05, 1), _log_uniform(_UNNATURAL, 0.005, 1), _FLIP)
# A steeper rise of U biases fits where U = 0, and a flatter one where it is just visible.
PHYSICAL = (Block(_CHANGING, 0.42, 0.42, 2.2, 3), Block(_UNNATURAL, 0.9, 0.9, 1.08, 3), _FLIP)


def membership(tier: Tier, blocks: Sequence[Block]) -> Tensor:
    """A row of 0 and 1 over the components for each block, after one for those in no block."""
    rows = [[name[3:] in block.amplitudes for name in tier.component_names] for block in blocks]
    inside = torch.tensor(rows).reshape(len(blocks), len(tier.component_names)).double()
    return torch.cat([1 - inside.sum(0, keepdim=True), inside])


class BlockDensity:
    """A gamma-distributed squared norm, and a direction that depends on the blocks' ratios alone.

    With no blocks and `concentration` equal to the number of amplitudes, this is a Gaussian. All
    components are divided by `widths` first.
    """

    def __init__(
        self, tier: Tier, blocks: Sequence[Block], widths: Tensor, concentration: float
    ) -> None:
        blocks = [block for block in blocks if set(block.amplitudes) <= set(tier.amplitude_names)]
        self.tier, self.widths, self.concentration = tier, widths, concentration
        self._members = membership(tier, blocks)
        self._sizes = self._members.sum(1, keepdim=True)
        within = {name: width for block in blocks for name, width in block.amplitudes.items()}
        self._within = widths.new_tensor([within.get(n[3:], 1) for n in tier.component_names])
        shapes = [[b.low, b.high, b.rise, b.fall, b.sharpness] for b in blocks]
        self._shapes = widths.new_tensor(shapes).reshape(-1, 5).T[..., None]
        # Each block's squared norm, and then that of them all.
        self._metric = torch.cat([self._members / self._within**2, torch.ones(1, len(widths))])
        self._metric /= widths**2

        masses = self._of_ratios(_LOG_RATIOS)[0].exp() * (_LOG_RATIOS[1] - _LOG_RATIOS[0])
        self._cumulative = masses.cumsum(1) / masses.sum(1, keepdim=True)
        log_spheres = math.log(2) + self._sizes / 2 * math.log(math.pi) - (self._sizes / 2).lgamma()
        self._log_constant = float(
            math.log(2)
            + concentration * math.log(concentration)
            - math.lgamma(concentration)
            - masses.sum(1).log().sum()
            - log_spheres.sum()
            - (widths * self._within).log().sum()
        )

    def _of_ratios(self, log_ratio: Tensor) -> tuple[Tensor, Tensor]:
        """Each block's log density of ln r, up to a constant, and its derivative."""
        low, high, rise, fall, sharpness = self._shapes.to(log_ratio)
        above, below = sharpness * (log_ratio - low.log()), sharpness * (high.log() - log_ratio)
        value = (rise * logsigmoid(above) + fall * logsigmoid(below)) / sharpness
        return value, rise * (-above).sigmoid() - fall * (-below).sigmoid()

    def sample(self, count: int) -> Tensor:
        """Components, in no particular gauge, with one draw per column."""
        uniform, offset = torch.rand(2, len(self._cumulative), count, dtype=torch.float64)
        log_ratio = _LOG_RATIOS[torch.searchsorted(self._cumulative, uniform)]
        log_ratio += (offset - 0.5) * (_LOG_RATIOS[1] - _LOG_RATIOS[0])
        norms = torch.cat([log_ratio.new_ones(1, count), log_ratio.exp()])
        normal = torch.randn(len(self.widths), count, dtype=torch.float64)
        stretch = self._members.T @ (norms / (self._members @ normal.square()).sqrt())
        direction = torch.nn.functional.normalize(self._within[:, None] * stretch * normal, dim=0)
        squared_norm = torch.distributions.Gamma(self.concentration, self.concentration)
        return self.widths[:, None] * direction * squared_norm.sample((count,)).sqrt()

    def _of_squares(self, squares: Tensor) -> tuple[Tensor, Tensor]:
        """The log density given the squared norms of `_metric`, and twice its gradient."""
        sizes, total, log_norms = self._sizes.to(squares), squares[-1:], squares[:-1].log() / 2
        of_ratios, by_ratio = self._of_ratios(log_norms[1:] - log_norms[:1])
        value = self.concentration * (total.log() - total)[0] + of_ratios.sum(0)
        by_log_norm = torch.cat([-by_ratio.sum(0, keepdim=True), by_ratio]) - sizes
        slope = torch.cat([by_log_norm / squares[:-1], 2 * self.concentration * (1 / total - 1)])
        return value - sizes[:, 0] @ log_norms + self._log_constant, slope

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

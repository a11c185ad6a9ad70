"""How the intensity varies within a bin.

With x the true ln Q², ln x_B and t, taken from the quoted point in units of the data's spread,

    c(x) = exp(e·m(x)) (c₀ + Σ x_i c_i + |x|² c_ρ),        m = (x_i, x_i x_j).

The steep envelope is fitted first. What is left is linear in c₀, which is quoted, and in the
nuisances: the c_i, c_ρ, changes of e, and an S wave's coefficients.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from sbi_vm.amplitudes.column_names import KINEMATICS
from sbi_vm.amplitudes.events.rows import BinRows
from sbi_vm.optimize import maximize
from sbi_vm.samplers.chains import resample
from sbi_vm.simulators.vector_meson.amplitudes import Tier
from sbi_vm.simulators.vector_meson.intensity import Events, basis
from sbi_vm.simulators.vector_meson.runs import Columns, select
from sbi_vm.simulators.vector_meson.s_wave import s_wave_bases

__all__ = ["Model", "coordinates", "pick"]

# Prior widths, for a factor e in Q² or x_B and for 1 GeV² in t. The bilinears are of order one.
_ENVELOPE_SLOPE, _ENVELOPE_CURVATURE, _SLOPE, _CURVATURE = 10.0, 1.5, 0.4, 0.03
_ANY_BILINEARS = 3.0
# For each squared relative change. Typical truths have a half, and must lie well inside the prior.
_BEND = 8.0
# Polynomials level off this many spreads away, where only stray rows lie.
_REACH, _LARGEST_EXPONENT = 5.0, 20.0
_ENVELOPE_ROWS, _NODES = 6000, 6


def coordinates(columns: Columns, names: Sequence[str], suffix: str = "") -> Tensor:
    """ln Q², ln x_B and t, or those of them that are named, along the first axis."""
    values = [columns.get(name + suffix, columns[name]) for name in names]
    rows = [row if name == "t" else row.log() for name, row in zip(names, values, strict=True)]
    return torch.stack(rows) if rows else torch.empty(0, len(next(iter(columns.values()))))


def pick(weight: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Rows chosen in proportion to |weight|, and the weight that each then stands for."""
    size = weight.abs().double()
    rows = resample(size / size.mean(), count)
    return rows, weight[rows].sign() * float(size.sum() / count)


@dataclass(frozen=True)
class Model:
    """Its linear parameters are the bilinears of each of `terms`, then the changes of e.

    Attributes:
        names: those of Q², x_B and t that vary in the bin.
        exponents: e.
    """

    tier: Tier
    names: tuple[str, ...]
    centre: Tensor
    spread: Tensor
    exponents: Tensor
    s_wave: bool = False

    @classmethod
    def of(cls, rows: BinRows, point: Mapping[str, float], s_wave: bool) -> Self:
        """About a point, with the envelope that gives the MC the data's kinematics."""
        tables = [table for run in rows.runs for table in (run.data, run.mc)]
        shared = [name for name in KINEMATICS if all(name in table for table in tables)]
        data = [pick(r.data["weight"], _ENVELOPE_ROWS) for r in rows.runs if r.data["weight"].any()]
        runs = [run for run in rows.runs if run.data["weight"].any()]
        mc = [
            select(r.mc, pick(r.mc["weight"], _ENVELOPE_ROWS // len(runs) + 200)[0]) for r in runs
        ]
        seen = [select(run.data, chosen) for run, (chosen, _) in zip(runs, data, strict=True)]
        spread, in_mc = (
            torch.cat([coordinates(table, shared) for table in side], 1).numpy().std(1)
            for side in (seen, mc)
        )
        varies = np.minimum(spread, in_mc) > 1e-5
        names = tuple(name for name, kept in zip(shared, varies, strict=True) if kept)
        at = {name: torch.tensor([value]) for name, value in point.items()}
        size = len(names) * (len(names) + 3) // 2
        model = cls(
            rows.tier,
            names,
            coordinates(at, names) if names else torch.empty(0, 1),
            torch.tensor(spread[varies])[:, None],
            torch.zeros(size),
            s_wave,
        )
        sums = [model.monomials(model.offsets(t)) @ w for t, (_, w) in zip(seen, data, strict=True)]
        counts = torch.stack([weight.sum() for _, weight in data]).clamp(min=0)
        return model._matched(torch.stack(sums).sum(0), counts, mc) if names else model

    def _matched(self, sums: Tensor, counts: Tensor, mc: Sequence[Columns]) -> Self:
        monomials = torch.stack([self.monomials(self.offsets(table)) for table in mc]).double()
        # The rows are only some of the events, so they count for no more than their number.
        thinning = min(1.0, _ENVELOPE_ROWS / float(counts.sum()))
        sums, counts = thinning * sums.double(), thinning * counts.double()
        precision = self._envelope_widths**-2

        def density(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            e = rows[0]
            shares = (e @ monomials).softmax(1)[:, None]
            means = (monomials * shares).sum(2)
            centred = monomials - means[..., None]
            value = sums @ e - counts @ (e @ monomials).logsumexp(1) - precision @ e**2 / 2
            curvature = torch.tensordot(counts, (centred * shares) @ centred.mT, 1)
            gradient = sums - counts @ means - precision * e
            return value[None], gradient[None], (curvature + precision.diag())[None]

        metric = 0.05 * counts.sum() * torch.eye(len(sums), dtype=torch.float64)
        found, _ = maximize(density, self.exponents.double()[None], metric, 30, tolerance=0.3)
        return replace(self, exponents=found[0].float())

    def offsets(self, columns: Columns, suffix: str = "") -> Tensor:
        """x, along the first axis."""
        return coordinates(columns, self.names, suffix).sub_(self.centre).div_(self.spread)

    @cached_property
    def _pairs(self) -> Tensor:
        return torch.triu_indices(len(self.names), len(self.names))

    def monomials(self, x: Tensor) -> Tensor:
        near = x.clamp(-_REACH, _REACH)
        return torch.cat(
            [x, near.index_select(0, self._pairs[0]) * near.index_select(0, self._pairs[1])]
        )

    def envelope(self, x: Tensor) -> Tensor:
        exponent = self.exponents @ self.monomials(x)
        return exponent.clamp_(-_LARGEST_EXPONENT, _LARGEST_EXPONENT).exp_()

    def shapes(self, x: Tensor) -> Tensor:
        """The factors of c₀, of each c_i and of c_ρ."""
        near = x.clamp(-_REACH, _REACH)
        return torch.cat([x.new_ones(1, x.shape[1]), near, near.square().sum(0)[None][: len(x)]])

    def terms(self, x: Tensor, events: Events) -> list[tuple[Tensor, Tensor]]:
        """Pairs of kinematic and angular functions, whose products make up the intensity."""
        shapes = self.shapes(x)
        others = s_wave_bases(events, self.tier).chunk(2) if self.s_wave else ()
        return [(shapes, basis(events, self.tier)), *((shapes[:1], part) for part in others)]

    @cached_property
    def varying(self) -> slice:
        """The place of the c_i and c_ρ among the parameters. Any S wave's follow them."""
        size = self.tier.num_bilinears
        return slice(size, size * len(self.shapes(self.centre)))

    @cached_property
    def of_envelope(self) -> slice:
        start = self.varying.stop + 2 * self.s_wave * self.tier.num_bilinears
        return slice(start, start + len(self.exponents))

    @cached_property
    def _envelope_widths(self) -> Tensor:
        spread = self.spread[:, 0].double()
        return torch.cat(
            [_ENVELOPE_SLOPE * spread, _ENVELOPE_CURVATURE * spread[self._pairs].prod(0)]
        )

    @cached_property
    def _relative_spread(self) -> Tensor:
        """Amplitudes rise as powers of √−t, so below 1 GeV² they change over |t| itself."""
        is_t = torch.tensor([name == "t" for name in self.names], dtype=torch.bool)
        return (self.spread[:, 0] / self.centre[:, 0].abs().clamp(0.02, 1).where(is_t, 1)).double()

    def prior(
        self, slopes: Tensor | None = None, changes: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The mean and the width of each parameter's change.

        What changes by some share over a bin also bends by about its square, so the width of c_ρ
        follows the fit: the `slopes` c_i, and the mean square of the relative `changes` that each
        makes in the intensity.
        """
        size, spread = self.tier.num_bilinears, self._relative_spread[:, None]
        bend = _CURVATURE * spread.square().expand(-1, size)
        if slopes is not None and changes is not None:
            bend = bend + slopes.abs() * spread + _BEND * changes[:, None]
        widths = torch.full((self.of_envelope.stop,), _ANY_BILINEARS, dtype=torch.float64)
        varying = torch.cat([_SLOPE * spread.expand(-1, size), bend.mean(0)[None][: len(spread)]])
        widths[self.varying], widths[self.of_envelope] = varying.flatten(), self._envelope_widths
        mean = torch.zeros_like(widths)
        mean[self.of_envelope] = -self.exponents
        return mean, widths

    def mean_over(
        self, points: Tensor, weights: Tensor, reference: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A weighted sum of c over `coordinates`, and its derivatives, where c₀ is `reference`."""
        x = (points.float() - self.centre) / self.spread
        weights, size = weights.double() * self.envelope(x), len(reference)
        jacobian = torch.zeros(size, self.of_envelope.stop, dtype=torch.float64)
        factors = (self.shapes(x).double() @ weights)[None]
        jacobian[:, : self.varying.stop] = torch.kron(factors, torch.eye(size))
        jacobian[:, self.of_envelope] = torch.outer(reference, self.monomials(x).double() @ weights)
        return weights.sum() * reference, jacobian

    def nodes(self, ranges: Mapping[str, tuple[float, float]]) -> tuple[Tensor, Tensor]:
        """Points and weights for an even mean over these ranges, with the rest as quoted."""
        points, weights = self.centre, torch.ones(1, dtype=torch.float64)
        places, shares = map(torch.tensor, np.polynomial.legendre.leggauss(_NODES))
        for axis, name in enumerate(self.names):
            if name in ranges:
                low, high = ranges[name]
                values = coordinates({name: low + (high - low) * (places + 1) / 2}, [name])[0]
                points = points.repeat_interleave(_NODES, 1)
                points[axis], weights = values.repeat(len(weights)), torch.kron(weights, shares / 2)
        return points, weights

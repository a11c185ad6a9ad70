"""The default method: the closed-form posterior on the double-distribution basis."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import pandas as pd
import torch
from scipy.stats import chi2
from torch import Tensor

from sbi_vm.errors import InputError
from sbi_vm.gpd.data import Channel, GPDData, to_tensor
from sbi_vm.gpd.linear import LinearPosterior
from sbi_vm.gpd.posterior import GPDPosterior
from sbi_vm.optimize import minimize
from sbi_vm.simulators.gpd.basis import Envelope, KinematicModes, features, shapes_of
from sbi_vm.simulators.gpd.flavours import CHARGE_WEIGHTED, FLAVOURS
from sbi_vm.simulators.gpd.operators import Functionals, Kind

__all__ = ["GaussianPosterior"]

_EVIDENCE_ROWS = 400
_DRAWS = 400
_MIN_FIT_PROBABILITY = 1e-3
# The correlation length and relative sd of changes beyond the envelope's, in t and in ln Q².
_IN_T, _IN_LOG_Q2 = (0.7, 0.3), (1.5, 0.15)
# Real parts alone hardly show a GPD's size, since its two regions and the D-term cancel in them.
# The evidence then picks far too small a one. Closure on random GPDs set this factor.
_SIZE_FROM_REAL_PARTS = 5.0
_FLAVOUR_SIZES = torch.tensor([1.0, 1.0, 0.3], dtype=torch.float64)


def _kron_rows(left: Tensor, right: Tensor) -> Tensor:
    return (left[:, :, None] * right[:, None]).flatten(1)


class GaussianPosterior(GPDPosterior):
    """H and E, by flavour if any datum names one, over the t and Q² of the data and `points`.

    Only the envelope is fitted, by the evidence. The freedom around it is fixed, because the
    evidence alone cannot see the null space and would make the bands too narrow.
    """

    def __init__(self, data: GPDData, points: pd.DataFrame | None = None) -> None:
        self._data, self._sectors = data, dict[bool, _Sector]()
        self.by_flavour = any(channel.flavour != CHARGE_WEIGHTED for channel in data.by_channel())
        t, Q2 = (
            [data.functionals.t, torch.tensor([-1.0, 0.0])],
            [data.functionals.Q2, torch.tensor([1.0, 10.0])],
        )
        if points is not None:
            t.append(to_tensor(points["t"]))
            Q2.append(to_tensor(points["Q2"]))
        self._t_modes = KinematicModes.over(torch.cat(t), *_IN_T)
        self._Q2_modes = KinematicModes.over(torch.cat(Q2).log(), *_IN_LOG_Q2)
        asked = set() if points is None else set(points["gpd"])
        self.gpds = sorted({"H"} | asked | {channel.gpd for channel in data.by_channel()})
        self._seeds = torch.randint(2**31, (2,)).tolist()

    def smooth_factors(self, wanted: Functionals, channel: Channel) -> Tensor:
        """The flavour, t and Q² factors of each row."""
        if not self.by_flavour and channel.flavour != CHARGE_WEIGHTED:
            raise InputError(
                f"Flavour '{channel.flavour}' was asked for, but no datum has a 'flavour'. "
                "Add data that do, or ask for the charge-weighted GPD."
            )
        factors = wanted.t.new_ones(len(wanted), 1)
        if self.by_flavour:
            factors = factors * _FLAVOUR_SIZES * factors.new_tensor(FLAVOURS[channel.flavour])
        for modes, values in ((self._t_modes, wanted.t), (self._Q2_modes, wanted.Q2.log())):
            outside = (values < modes.anchors[0] - 0.01) | (values > modes.anchors[-1] + 0.01)
            if outside.any() or channel.gpd not in self.gpds:
                raise InputError(
                    "The fit does not cover these points. Fit again with them in `at`."
                )
            factors = _kron_rows(factors, modes(values))
        return factors

    def _sector(self, plus: bool) -> "_Sector":
        if plus not in self._sectors:
            data = self._data.only(
                [channel for channel in self._data.channels if channel.plus == plus]
            )
            self._sectors[plus] = _Sector(self, data, plus, self._seeds[plus])
        return self._sectors[plus]

    @property
    def error_factor(self) -> float:
        """The largest factor by which errors were enlarged, because no GPD fitted the data."""
        return max(self._sector(channel.plus).error_factor for channel in self._data.by_channel())

    def mean(self, wanted: Functionals, channel: Channel) -> Tensor:
        sector = self._sector(channel.plus)
        return torch.cat([rows @ sector.solution.mean for rows in sector.designs(wanted, channel)])

    def draws(self, wanted: Functionals, channel: Channel) -> Tensor:
        sector = self._sector(channel.plus)
        return torch.cat(
            [sector.coefficients @ rows.T for rows in sector.designs(wanted, channel)], 1
        )

    def mean_and_variances(self, wanted: Functionals, channel: Channel) -> Tensor:
        sector = self._sector(channel.plus)
        solution, designs = sector.solution, sector.designs(wanted, channel)
        return torch.cat(
            [torch.stack([r @ solution.mean, *solution.variances_of(r)]) for r in designs], 1
        )


class _Sector:
    """The fit of F⁺ or of F⁻. H and E share the D-term, with opposite signs."""

    def __init__(self, model: GaussianPosterior, data: GPDData, plus: bool, seed: int) -> None:
        self._model, self._plus, self._seed = model, plus, seed
        self.error_factor = 1.0
        self._envelopes = {gpd: Envelope.typical(plus, gpd) for gpd in model.gpds}
        one = Functionals.grid([1], *torch.tensor([[0.1], [0.0], [4.0]]))
        size = next(self.designs(one, Channel(plus=plus))).shape[1]
        shapes = shapes_of(data.functionals, plus)
        smooth = shapes.new_empty(len(data), model.smooth_factors(one, Channel()).shape[1])
        is_E = torch.zeros(len(data), dtype=torch.bool)
        for channel, rows in data.by_channel().items():
            smooth[rows], is_E[rows] = (
                model.smooth_factors(data.functionals[rows], channel),
                channel.gpd == "E",
            )
        if len(data):
            self._fit_envelopes(data, shapes, smooth, is_E)

        def chunks() -> Iterator[tuple[Tensor, Tensor]]:
            for blocks, factor in data.noise.factors():
                rows = blocks.flatten()
                design = _kron_rows(
                    self._features(shapes[rows], data.functionals[rows], is_E[rows]), smooth[rows]
                )
                both = torch.cat([design, data.values[rows, None]], 1).view(*blocks.shape, -1)
                white = torch.linalg.solve_triangular(factor, both, upper=False).flatten(0, 1)
                white /= self.error_factor
                yield white[:, :-1], white[:, -1]

        self.solution = LinearPosterior.solve(chunks(), len(data), size)

    def _features(self, shapes: Tensor, where: Functionals, is_E: Tensor) -> Tensor:
        found = {gpd: features(shapes, where.t, where.Q2, e) for gpd, e in self._envelopes.items()}
        columns = [dd * (is_E == (gpd == "E"))[:, None] for gpd, (dd, _) in found.items()]
        return torch.cat([*columns, found["H"][1] * (1 - 2 * is_E[:, None].double())], 1)

    def _fit_envelopes(self, data: GPDData, shapes: Tensor, smooth: Tensor, is_E: Tensor) -> None:
        order = torch.randperm(len(data), generator=torch.Generator().manual_seed(0))
        kept = order < _EVIDENCE_ROWS
        few, shapes, is_E = data.select(kept), shapes[kept], is_E[kept]
        white = few.noise.whiten(torch.eye(len(few), dtype=torch.float64))
        noise, smooth_kernel = torch.linalg.inv(white.T @ white), smooth[kept] @ smooth[kept].T
        typical = torch.stack([envelope.vector() for envelope in self._envelopes.values()])

        def cost(shifts: Tensor) -> Tensor:
            """Sets the envelopes. The last shift is the log of the errors' factor."""
            vectors = typical + Envelope.spread() * shifts[:-1].view_as(typical)
            self._envelopes = {
                g: Envelope(*v) for g, v in zip(self._model.gpds, vectors, strict=True)
            }
            found = self._features(shapes, few.functionals, is_E)
            kernel, scaled_noise = found @ found.T * smooth_kernel, noise * (2 * shifts[-1]).exp()
            factor = torch.linalg.cholesky(kernel + scaled_noise + 1e-11 * kernel.diag().diag())
            solved = torch.cholesky_solve(few.values[:, None], factor)[:, 0]
            return factor.diag().log().sum() + (few.values @ solved + shifts.square().sum()) / 2

        def best_shifts(free_errors: bool) -> Tensor:
            free = torch.cat([torch.ones(typical.numel()), torch.tensor([float(free_errors)])])

            def with_gradient(shifts: Tensor) -> tuple[Tensor, Tensor]:
                with torch.enable_grad():
                    value = cost(free * shifts.requires_grad_())
                    return value.detach(), torch.autograd.grad(value, shifts)[0]

            return minimize(with_gradient, 0 * free, evaluations=40, bound=4)

        # Data that contradict each other would otherwise be chased with a wild GPD.
        shifts = best_shifts(free_errors=True)
        if chi2.sf(len(few) * math.exp(2 * shifts[-1]), len(few)) >= _MIN_FIT_PROBABILITY:
            shifts = best_shifts(free_errors=False)
        self.error_factor = math.exp(shifts[-1])
        cost(shifts)

        # The evidence shrinks the envelope to save on freedom that the data do not need.
        # Restore the size that the data have, since that freedom is set relative to it.
        variances = (
            self._features(shapes, few.functionals, is_E).square().sum(1) * smooth_kernel.diag()
        )
        excess = few.values.square() / (variances + self.error_factor**2 * noise.diag())
        for gpd, envelope in self._envelopes.items():
            if (own := is_E == (gpd == "E")).any():
                log_size = envelope.log_size + excess[own].mean().clamp(min=1).log() / 2
                if (few.functionals.kind[own] == Kind.REAL).all():
                    log_size = log_size + math.log(_SIZE_FROM_REAL_PARTS)
                self._envelopes[gpd] = replace(envelope, log_size=log_size)

    def designs(self, wanted: Functionals, channel: Channel) -> Iterator[Tensor]:
        """Rows that are linear in the coefficients, a chunk at a time."""
        shapes = shapes_of(wanted, self._plus)
        for rows in torch.arange(len(wanted)).split(2048):
            is_E = torch.full(rows.shape, channel.gpd == "E")
            smooth = self._model.smooth_factors(wanted[rows], channel)
            yield _kron_rows(self._features(shapes[rows], wanted[rows], is_E), smooth)

    @cached_property
    def coefficients(self) -> Tensor:
        generator = torch.Generator().manual_seed(self._seed)
        white = torch.randn(
            _DRAWS, len(self.solution.mean), generator=generator, dtype=torch.float64
        )
        return self.solution.mean + self.solution.scale_noise(white)

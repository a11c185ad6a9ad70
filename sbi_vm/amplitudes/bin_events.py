"""From one bin's rows to its samples, with slopes in the bin and feed-in from others."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from sbi_vm.amplitudes.columns import KINEMATICS, TRUE
from sbi_vm.amplitudes.event_likelihood import EventModel
from sbi_vm.amplitudes.samples import Foreign, RunSample, ScaleError
from sbi_vm.amplitudes.streaming import StreamedResponse
from sbi_vm.errors import InputError
from sbi_vm.parallel import in_threads
from sbi_vm.simulators.vector_meson.amplitudes import Tier
from sbi_vm.simulators.vector_meson.events import select
from sbi_vm.simulators.vector_meson.intensity import basis
from sbi_vm.simulators.vector_meson.response import Response, Shares, whitener
from sbi_vm.simulators.vector_meson.runs import Columns, Run

__all__ = ["BinRows", "Estimate", "RunRows", "Slopes"]

_SIGNIFICANT_CHI2 = 12.0
_LARGEST_EXPONENT = 6.0


@dataclass(frozen=True)
class RunRows:
    """One run's data and MC in one bin. The MC's `source_bin` is where a row was generated.

    Attributes:
        mc: a `share` of the rows in `mc_parts`, with the weight of them all.
    """

    number: int
    run: Run
    data: Columns
    mc: Columns
    luminosity: float
    shares: Shares
    errors: tuple[ScaleError, ...]
    mc_parts: Iterable[Columns] = ()
    share: float = 1.0

    def response(self, mc: Columns, tier: Tier) -> Response:
        return Response.from_monte_carlo(mc, self.run, tier, self.luminosity, self.shares)

    def own_response(self, tier: Tier, slopes: "Slopes", feeding: Sequence[int]) -> Response:
        """Of the whole MC, but for the rows that were generated in the `feeding` bins."""

        def of_part(mc: Columns) -> Response:
            mc = _without(mc, feeding)
            return self.response({**mc, "weight": mc["weight"] * slopes(mc)}, tier)

        held = of_part(self.mc)
        if self.share == 1:
            return held
        return StreamedResponse(
            **vars(held), parts=self.mc_parts, of_part=of_part, share=self.share
        )


def _without(mc: Columns, sources: Sequence[int]) -> Columns:
    """Rows from these bins keep their place, with no weight."""
    if not sources:
        return mc
    foreign = torch.isin(mc["source_bin"], torch.tensor(sources).float())
    return {**mc, "weight": mc["weight"].masked_fill(foreign, 0)}


def _coordinates(columns: Columns, names: Sequence[str], suffix: str = "") -> Tensor:
    rows = [columns.get(name + suffix, columns[name]) for name in names]
    return torch.stack([r if n == "t" else r.log() for n, r in zip(names, rows, strict=True)])


@dataclass(frozen=True)
class Slopes:
    """The cross section within a bin, over its value at `centre`: Q^2a x_B^b exp(c t)."""

    names: tuple[str, ...] = ()
    values: Tensor = field(default_factory=lambda: torch.zeros(0))
    centre: Tensor = field(default_factory=lambda: torch.zeros(0, 1))

    def by_name(self) -> dict[str, float]:
        values = self.values.tolist()
        return {f"slope_{name}": value for name, value in zip(self.names, values, strict=True)}

    def __call__(self, mc: Columns) -> Tensor | float:
        return self.at(_coordinates(mc, self.names, TRUE).sub_(self.centre)) if self.names else 1.0

    def at(self, centred: Tensor) -> Tensor:
        return (self.values @ centred).clamp_(-_LARGEST_EXPONENT, _LARGEST_EXPONENT).exp_()


@dataclass(frozen=True)
class Estimate:
    """A bin's fit, for the bins that it feeds: bilinears times luminosity, by run number."""

    rates: dict[int, Tensor]
    slopes: Slopes


@dataclass(frozen=True)
class BinRows:
    """Everything that the fit of one bin reads."""

    number: int
    tier: Tier
    absolute: bool
    runs: Sequence[RunRows]
    kinematics: dict[str, float]

    def model(self, others: Mapping[int, Estimate]) -> tuple[EventModel, Slopes]:
        """Feed-in from the estimated bins is subtracted. Other MC rows count as this bin's own."""
        feeding = [self._feeding(run, others) for run in self.runs]
        own, foreign = [], []
        for run, numbers in zip(self.runs, feeding, strict=True):
            own.append(_without(run.mc, numbers))
            foreign.append([self._fed_in(run, number, others[number]) for number in numbers])

        def model(slopes: Slopes) -> EventModel:
            samples = [
                RunSample(
                    run.run.events(run.data),
                    run.data["weight"],
                    run.own_response(self.tier, slopes, numbers),
                    run.errors,
                    tuple(part for _, part in fed),
                    run.number,
                )
                for run, numbers, fed in zip(self.runs, feeding, foreign, strict=True)
            ]
            return EventModel(samples, self.absolute)

        names = tuple(n for n in KINEMATICS if all(self._varies(run, n) for run in self.runs))
        if not names:
            return model(Slopes()), Slopes()
        sums = torch.zeros(len(names), dtype=torch.float64)
        counts, variances = torch.zeros(2, len(self.runs), dtype=torch.float64)
        centre = _coordinates({n: torch.tensor([self.kinematics[n]]) for n in names}, names)
        for index, (run, fed) in enumerate(zip(self.runs, foreign, strict=True)):
            for rows, weight in [
                (run.data, run.data["weight"]),
                *((r, -p.expected) for r, p in fed),
            ]:
                sums += ((_coordinates(rows, names) - centre) * weight).sum(1)
                counts[index] += weight.sum()
                variances[index] += weight.square().sum()
        matcher = _SlopeMatcher(
            Slopes(names, torch.zeros(len(names)), centre),
            [[_coordinates(mc, names, s).sub_(centre) for s in ("", TRUE)] for mc in own],
            sums,
            counts,
            variances,
        )
        # The angular distribution hardly matters to whether there is a slope, so test without it.
        if matcher.step([mc["weight"] for mc in own], matcher.flat)[1] < _SIGNIFICANT_CHI2:
            return model(Slopes()), Slopes()
        responses = [run.response(mc, self.tier) for run, mc in zip(self.runs, own, strict=True)]

        def matched(c: Tensor) -> Slopes:
            return matcher.solve(list(in_threads(lambda r: r.expected(c), responses)))

        # ε varies within the bin, so the slopes depend on R, which a fit without them gets wrong.
        if self.number in others:
            slopes = matched(next(iter(others[self.number].rates.values())))
        else:
            slopes = matched(model(matched(model(Slopes()).fitted)).fitted)
        return model(slopes), slopes

    @staticmethod
    def _varies(run: RunRows, name: str) -> bool:
        if name not in run.data or name not in run.mc:
            return False
        return all(
            len(c[name]) < 2 or bool(c[name].max() > c[name].min()) for c in (run.data, run.mc)
        )

    def _feeding(self, run: RunRows, others: Mapping[int, Estimate]) -> list[int]:
        """The estimated bins from which this run has rows."""
        sources = run.mc["source_bin"].unique().long().tolist() if "source_bin" in run.mc else []
        estimated = [number for number in sources if number != self.number and number in others]
        return [number for number in estimated if run.number in others[number].rates]

    def _fed_in(self, run: RunRows, number: int, other: Estimate) -> tuple[Columns, Foreign]:
        rows = select(run.mc, (run.mc["source_bin"] == number).nonzero()[:, 0])
        reconstructed, true = run.response(rows, self.tier).in_random_states()
        c = other.rates[run.number].float()
        W = torch.cat([c @ basis(part, self.tier) for part in true.chunks()])
        return rows, Foreign(reconstructed, W * rows["weight"] * other.slopes(rows))

    def estimate(self, model: EventModel, slopes: Slopes, c: Tensor) -> Estimate:
        luminosities = {run.number: run.luminosity for run in self.runs}
        rates = {s.number: luminosities[s.number] * s.rate(c) for s in model.samples}
        return Estimate(rates, slopes)


@dataclass(frozen=True)
class _SlopeMatcher:
    """Finds the slopes at which the MC has the data's mean reconstructed kinematics.

    Attributes:
        coordinates: of each run's MC about the centre, reconstructed and true.
    """

    flat: Slopes
    coordinates: Sequence[Sequence[Tensor]]
    sums: Tensor
    counts: Tensor
    variances: Tensor

    def step(self, expected: Sequence[Tensor], slopes: Slopes) -> tuple[Tensor, float]:
        """Newton's step, and the χ² of the difference that it removes."""
        residual, size = self.sums.clone(), len(self.sums)
        jacobian, covariance = torch.zeros(2, size, size, dtype=torch.float64)
        for (seen, true), rows, count, variance in zip(
            self.coordinates, expected, self.counts, self.variances, strict=True
        ):
            share = rows * slopes.at(true)
            share /= share.sum()
            mean = (seen * share).sum(1)
            residual -= count * mean
            seen = seen - mean[:, None]
            jacobian += count * ((seen * share) @ true.T)
            covariance += (seen * (variance * share + (count * share) ** 2)) @ seen.T
        white = whitener(covariance)
        step = torch.linalg.pinv(white @ jacobian) @ white @ residual
        return step.float(), float((white @ residual).square().sum())

    def solve(self, expected: Sequence[Tensor]) -> Slopes:
        values = torch.zeros(len(self.sums))
        for _ in range(12):
            step, chi2 = self.step(expected, replace(self.flat, values=values))
            values = values + step
            if chi2 < 1:
                return replace(self.flat, values=values)
        raise InputError(
            "No slope within the bin gives the MC the data's mean Q2, xB and t. Check that the MC "
            "covers the bin, and has the same cuts."
        )

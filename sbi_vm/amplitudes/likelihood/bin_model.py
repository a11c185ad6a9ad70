"""From one bin's rows to its samples, with slopes in the bin and feed-in from others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sbi_vm.amplitudes.events.columns import KINEMATICS, TRUE
from sbi_vm.amplitudes.events.rows import BinRows, RunRows
from sbi_vm.amplitudes.likelihood.of_events import EventModel
from sbi_vm.amplitudes.likelihood.samples import Foreign, RunSample
from sbi_vm.amplitudes.likelihood.slopes import SlopeMatcher, Slopes, coordinates
from sbi_vm.amplitudes.likelihood.streamed import StreamedResponse
from sbi_vm.parallel import in_threads
from sbi_vm.simulators.vector_meson.amplitudes import Tier
from sbi_vm.simulators.vector_meson.intensity import basis
from sbi_vm.simulators.vector_meson.response import Response
from sbi_vm.simulators.vector_meson.runs import Columns, select

__all__ = ["BinModel", "Estimate", "own_response"]

_SIGNIFICANT_CHI2 = 12.0


def own_response(run: RunRows, tier: Tier, slopes: Slopes, feeding: Sequence[int]) -> Response:
    """Of the whole MC, but for the rows that were generated in the `feeding` bins."""

    def of_part(mc: Columns) -> Response:
        mc = _without(mc, feeding)
        return run.response({**mc, "weight": mc["weight"] * slopes(mc)}, tier)

    held = of_part(run.mc)
    if run.share == 1:
        return held
    return StreamedResponse(**vars(held), parts=run.mc_parts, of_part=of_part, share=run.share)


def _without(mc: Columns, sources: Sequence[int]) -> Columns:
    """Rows from these bins keep their place, with no weight."""
    if not sources:
        return mc
    foreign = torch.isin(mc["source_bin"], torch.tensor(sources).float())
    return {**mc, "weight": mc["weight"].masked_fill(foreign, 0)}


@dataclass(frozen=True)
class Estimate:
    """A bin's fit, for the bins that it feeds: bilinears times luminosity, by run number."""

    rates: dict[int, Tensor]
    slopes: Slopes


@dataclass(frozen=True)
class BinModel(BinRows):
    """A bin's rows, with their model."""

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
                    own_response(run, self.tier, slopes, numbers),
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
        centre = coordinates({n: torch.tensor([self.kinematics[n]]) for n in names}, names)
        for index, (run, fed) in enumerate(zip(self.runs, foreign, strict=True)):
            for rows, weight in [
                (run.data, run.data["weight"]),
                *((r, -p.expected) for r, p in fed),
            ]:
                sums += ((coordinates(rows, names) - centre) * weight).sum(1)
                counts[index] += weight.sum()
                variances[index] += weight.square().sum()
        matcher = SlopeMatcher(
            Slopes(names, torch.zeros(len(names)), centre),
            [[coordinates(mc, names, s).sub_(centre) for s in ("", TRUE)] for mc in own],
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

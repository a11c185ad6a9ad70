"""All the files of an analysis, served bin by bin."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from tempfile import TemporaryFile

import numpy as np
from torch import Tensor
from tqdm.auto import tqdm

from sbi_vm.amplitudes.column_names import ANGLES, KINEMATICS, TRUE
from sbi_vm.amplitudes.events.binning import Binning
from sbi_vm.amplitudes.events.coverage import find_gap
from sbi_vm.amplitudes.events.event_file import EventFile
from sbi_vm.amplitudes.events.repeats import check_repeats
from sbi_vm.amplitudes.events.requests import check_mapping
from sbi_vm.amplitudes.events.rows import BinRows, RunRows, ScaleError
from sbi_vm.amplitudes.events.run_checks import check_phi_convention, check_run
from sbi_vm.amplitudes.events.stored import StoredBin, subsample
from sbi_vm.amplitudes.settings import Analysis, RunSettings
from sbi_vm.errors import InputError, TooFewEventsError, listed
from sbi_vm.io.store import Spill
from sbi_vm.parallel import in_threads
from sbi_vm.simulators.vector_meson.kinematics import MESONS
from sbi_vm.simulators.vector_meson.response import equal_shares
from sbi_vm.simulators.vector_meson.runs import Run, tier_of

__all__ = ["EventData", "open_events"]

_MIN_EVENTS = 20
_MIN_MC_ROWS = 1000
# The MC rows of a bin that stay in memory, for all but the means.
_HELD_PER_EVENT, _FEWEST_HELD, _MOST_HELD = 3, 300_000, 1_500_000
_MOST_ROWS_FOR_A_WORKER = 2_500_000


@contextmanager
def open_events(analysis: Analysis, progress: bool = False) -> Iterator["EventData"]:
    bar = tqdm(desc="Reading", unit=" rows", unit_scale=True, disable=not progress, delay=1)
    check_mapping(analysis)
    with TemporaryFile(buffering=0) as file:
        spill, binning, runs = Spill(file), Binning(analysis), list(enumerate(analysis.run, 1))
        tasks = [
            (run, number, is_mc, binning, spill, bar)
            for is_mc in (False, True)
            for number, run in runs
        ]
        with bar:
            files = list(in_threads(lambda task: EventFile(analysis, *task), tasks))
        yield EventData(analysis, files[: len(runs)], files[len(runs) :])


class EventData:
    def __init__(self, analysis: Analysis, data: list[EventFile], mc: list[EventFile]) -> None:
        self.analysis, self.data, self.mc, self._edges = analysis, data, mc, analysis.edges
        self._runs = [
            Run(
                r.beam_energy,
                r.beam_polarization,
                r.target,
                r.target_polarization * r.dilution,
                r.target_axis,
            )
            for r in analysis.run
        ]
        self.tier = tier_of(self._runs)
        self.labels = [
            ", ".join(f"{low:g} ≤ {name} < {high:g}" for name, (low, high) in edges.items())
            for edges in self._edges
        ]
        for number, (one, other) in enumerate(zip(data, mc, strict=True), 1):
            check_run(number, one, other, len(data))
        check_phi_convention(analysis, [*data, *mc])
        # Runs may share their MC, but not their data.
        samples = [[file.fingerprints for file in data], *([file.fingerprints] for file in mc)]
        self._repeats = [note for sample in samples for note in check_repeats(sample)]
        self._covered: set[tuple[int, int]] = set()

    @property
    def feed_in(self) -> float:
        """The largest share of any bin's MC that was generated in another bin."""
        total, fed = np.sum([file.fed_in for file in self.mc], 0)
        return float(np.max(fed / np.maximum(total, 1e-300)))

    @cached_property
    def streams(self) -> bool:
        """Whether bins are too large to send to workers, and must be read where they are."""
        return sum(file.largest_bin for file in (*self.data, *self.mc)) > _MOST_ROWS_FOR_A_WORKER

    def rows(self, number: int) -> BinRows:
        data = [file.stored(number).whole() for file in self.data]
        kinematics = self._kinematics(number, data)
        stored = [file.stored(number) for file in self.mc]
        events = sum(len(columns["weight"]) for columns in data)
        held = np.clip(_HELD_PER_EVENT * events, _FEWEST_HELD, _MOST_HELD) / len(stored)
        runs = []
        for index, run in enumerate(
            in_threads(lambda i: self._run_rows(i, data[i], stored[i], held), range(len(data)))
        ):
            if run:
                runs.append(run)
            elif len(data[index]["weight"]):
                raise TooFewEventsError(
                    f"{self.mc[index].label} has no rows in it, or no positive sum of weights, but "
                    f"{self.data[index].label} has events. Generate MC that covers the bin."
                )
        if (rows := sum(len(run.mc["weight"]) for run in runs)) < _MIN_MC_ROWS:
            raise TooFewEventsError(
                f"It has {rows} MC rows and needs {_MIN_MC_ROWS}. Generate more, or widen the bin."
            )
        return BinRows(number, self.tier, self.analysis.absolute, runs, kinematics)

    def _kinematics(self, number: int, data: list[dict[str, Tensor]]) -> dict[str, float]:
        def total(name: str | None) -> float:
            products = (c["weight"] * c[name] if name else c["weight"] for c in data)
            return sum(float(values.numpy().sum(dtype=float)) for values in products)

        events = total(None)
        _require_events(events, total("weight"))
        means = {
            name: total(name) / events
            for name in (*KINEMATICS, "epsilon", *self._edges[number])
            if all(name in columns for columns in data)
        }
        means["epsilon"] = self.analysis.reference_epsilon or means["epsilon"]
        for name, (low, high) in self._edges[number].items():
            means |= {f"{name}_low": low, f"{name}_high": high}
        return means | {"events": events}

    def _run_rows(
        self, index: int, data: dict[str, Tensor], stored: StoredBin, held: float
    ) -> RunRows | None:
        """None if the MC has no weight in the bin."""
        run, settings, states = self._runs[index], self.analysis.run[index], self.data[index].states
        if "beam_polarization" not in data:
            stored = stored.without("beam_polarization")
        elif "beam_polarization" not in stored.names:
            # The MC cannot follow each event's value, but the bin's mean gives the same moments.
            weight = data["weight"].double() * (data["helicity"] != 0 if "helicity" in data else 1)
            mean = (data.pop("beam_polarization").double() @ weight / weight.sum()).nan_to_num(
                0, 0, 0
            )
            run = replace(run, beam_polarization=float(mean))
        unknown = [
            sum(count for state, count in states.items() if not state[axis])
            / max(states.total(), 1)
            for axis in (0, 1)
        ]
        if "helicity" not in data:
            unknown[0] = 0.0
        share = float(held / max(len(stored), held))
        mc = stored.whole() if share == 1 else subsample(stored, share, stored.number)
        if not mc["weight"].sum() > 0:
            return None
        self._require_coverage(index, stored.number, data, mc)
        parts = () if share == 1 else stored if self.streams else list(stored)
        luminosity = settings.luminosity or 1 / float(mc["weight"].sum())
        shares = settings.states or equal_shares(run, *unknown)
        errors = _errors(index + 1, settings)
        return RunRows(index + 1, run, data, mc, luminosity, shares, errors, parts, share)

    def _require_coverage(
        self, index: int, number: int, data: dict[str, Tensor], mc: dict[str, Tensor]
    ) -> None:
        if (index, number) in self._covered:
            return
        if gap := find_gap(data, mc, MESONS[self.analysis.meson]):
            raise InputError(
                f"{self.mc[index].label} has no events with {gap}, where {gap.share:.1%} of those "
                f"of {self.data[index].label} lie. Put the MC's limits in 'cuts', which apply to "
                "both, or generate MC that covers the data."
            )
        self._covered.add((index, number))

    def notes(self) -> list[str]:
        """What was dropped, and what was assumed."""
        notes = list(self._repeats)
        for data, mc in zip(self.data, self.mc, strict=True):
            for file in (data, mc):
                if file.losses:
                    notes.append(f"{file.label}: {file.losses}.")
                if file.unused:
                    notes.append(
                        f"{file.label}: these columns were not used: {listed(file.unused)}."
                    )
            if data.background:
                notes.append(
                    f"{data.label}: {data.background:.6g} background events are subtracted."
                )
            if not any(name + TRUE in mc.names for name in ANGLES):
                notes.append(f"{mc.label} has no '…_true' angles, so resolution is ignored.")
            if data.has_helicity and "helicity" not in data.names:
                notes.append(f"{data.label}: helicities are unused, as beam_polarization is 0.")
        if any(run.generated for run in self.analysis.run) and not self.analysis.branching_ratio:
            ratio = MESONS[self.analysis.meson].branching_ratio
            notes.append(
                f"The branching ratio is {ratio:.6g}, by the PDG's tables {version('pdg')}."
            )
        if not any("helicity" in data.names for data in self.data):
            notes.append(
                "With an unpolarized beam, amplitudes that differ by complex conjugation can fit "
                "equally well. See the modes."
            )
        if len({run.beam_energy for run in self._runs}) == 1:
            notes.append(
                "With one beam energy, R rests on the angles and the amplitude model alone."
            )
        return notes


def _errors(number: int, run: RunSettings) -> tuple[ScaleError, ...]:
    errors = (
        ScaleError(f"run {number} luminosity", "luminosity", run.luminosity_error),
        ScaleError(f"run {number} beam polarization", "beam", run.beam_polarization_error),
        ScaleError(f"run {number} target polarization", "target", run.target_polarization_error),
        ScaleError(f"run {number} dilution", "target", run.dilution_error),
    )
    return tuple(error for error in errors if error.size)


def _require_events(events: float, variance: float) -> None:
    if not variance:
        raise TooFewEventsError(
            "It is empty. Check the bins' edges and the cuts, which are in GeV."
        )
    effective = max(events, 0) ** 2 / variance
    if not effective >= _MIN_EVENTS:
        raise TooFewEventsError(
            f"It has {effective:.0f} effective events and needs {_MIN_EVENTS}. Widen the bin."
        )

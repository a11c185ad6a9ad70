"""From one run's data or MC files to checked columns, bin by bin."""

from collections import Counter
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from sbi_vm.amplitudes.column_names import ANGLES, KNOWN_COLUMNS, PARTICLES, TRUE
from sbi_vm.amplitudes.events.binning import Binning
from sbi_vm.amplitudes.events.column_checks import (
    NOT_FINITE,
    check_conventions,
    check_placeholders,
    check_states,
    needed_columns,
    odd_polarization,
    row_error,
    rule_for,
)
from sbi_vm.amplitudes.events.columns import EventColumns
from sbi_vm.amplitudes.events.cuts import Cuts, evaluate, our_name
from sbi_vm.amplitudes.events.mc_weights import GeneratedSample
from sbi_vm.amplitudes.events.repeats import Fingerprints
from sbi_vm.amplitudes.events.requests import check_near_misses, event_request
from sbi_vm.amplitudes.events.stored import StoredBin
from sbi_vm.amplitudes.settings import Analysis, RunSettings
from sbi_vm.errors import InputError
from sbi_vm.io.expressions import Expression
from sbi_vm.io.sources import expand, label_of
from sbi_vm.io.store import RowStore, Spill
from sbi_vm.io.tables import Table, read_chunks

__all__ = ["EventFile"]


class EventFile:
    """One table of events, read in parts and sorted by bin. A background joins the data, negated.

    Problems with the whole file raise at once, and those with single rows only when their bin is
    asked for.

    Attributes:
        dropped: the number of rows that each reason removed.
        states: the number of kept rows with each (helicity, spin).
        fed_in: for each bin, the MC's weight and the part of it generated in another bin.
        used: our names of the columns that were read, and `unused` the file's of the others.
        odd_polarization: what is wrong with that column, should the fit come to use it.
    """

    def __init__(
        self,
        analysis: Analysis,
        run: RunSettings,
        number: int,
        is_mc: bool,
        binning: Binning,
        spill: Spill,
        bar: tqdm,
    ) -> None:
        self._analysis, self._run, self._is_mc, self._binning = analysis, run, is_mc, binning
        self._cuts = Cuts(analysis, run)
        self._factor = Expression((analysis.mc_weight if is_mc else analysis.data_weight) or "1")
        factors = {our_name(name, analysis) for name in self._factor.columns}
        self._weighted = bool(factors - {*KNOWN_COLUMNS, "missing_energy"})
        self._generated = is_mc and run.generated and GeneratedSample(run.generated, analysis, run)
        self._errors: dict[int, InputError] = {}
        self._particles: tuple[str, set[str]] | None = None
        self.names: list[str] = []
        self.rows, self.has_helicity, self.background = 0, False, 0.0
        self.dropped, self.fingerprints = self._cuts.dropped, Fingerprints(number)
        self.states: Counter[tuple[int, int]] = Counter()
        self.fed_in = np.zeros((2, binning.count))
        self.used: set[str] = set()
        self.unused: dict[str, None] = {}
        self.odd_polarization: InputError | None = None

        source = run.mc if is_mc else run.data
        self._store = RowStore(None if hasattr(source, "columns") else spill)
        own = f"the {'MC' if is_mc else 'data'} of run {number}"
        self.label = own if hasattr(source, "columns") else label_of(source)
        parts = [(source, own, False)]
        if not is_mc and run.background is not None:
            parts.append((run.background, f"the background of run {number}", True))
        request = event_request(analysis, run, is_mc)
        for files, label, is_background in parts:
            for one in expand(files):
                for table in read_chunks(one, request, label):
                    self._add(EventColumns(table, analysis, run), is_background)
                    bar.update(len(table))
        if self.background < 0:
            raise InputError(
                f"{label_of(run.background)}: the background's weights sum to "
                f"{self.background:.4g}. They are subtracted, so give them as positive."
            )
        self._cuts.check_sidebands(self.label)
        check_states(self.states, run, self.label)

    def _add(self, columns: EventColumns, is_background: bool) -> None:
        table, analysis, run = columns.table, self._analysis, self._run
        if not len(table) and table.lists:
            return  # without events, lists do not tell which particles there are
        is_first = not len(table) or table.frame.index[0] == 1
        if is_first:
            check_near_misses(columns, analysis, self._is_mc, self._weighted)
            self._require_same_particles(table)
        names = needed_columns(columns, analysis, run, self._is_mc, self._weighted)
        values = {name: columns(name) for name in names}
        values["weight"] = evaluate(self._factor, columns, analysis) * (-1 if is_background else 1)
        for name in ("weight", *["radiative_weight"] * self._is_mc):
            if name in table or name in map(str.lower, table.lists):
                values["weight"] *= columns(name)
        for name in self._binning.names:
            columns.require(name, "The bins name it.")
            columns(name)
        kept = self._cuts.select(columns, None if self._is_mc else values["weight"])
        check_placeholders(columns, kept, analysis)
        if not is_background:
            check_conventions(columns, kept, analysis, run)
        bins = self._binning(columns, kept)
        self.dropped["lie in no bin"] += int(np.sum(kept & (bins < 0)))
        bins[~kept] = -1
        inside = bins >= 0
        self._note_events(columns, values, inside)
        if self._generated:
            values["weight"] *= self._generated.weights(columns, kept)
        self._note_bad_rows(columns, values, bins)
        if not self._is_mc:
            self._count_states(values, inside)
            self.background -= is_background and np.nansum(values["weight"][inside])
        elif any(columns.is_own(name + TRUE) for name in self._binning.names):
            source = values["source_bin"] = self._binning(columns, kept, TRUE)
            for row, chosen in enumerate((inside, inside & (source >= 0) & (source != bins))):
                weight = np.nan_to_num(values["weight"][chosen])
                self.fed_in[row] += np.bincount(bins[chosen], weight, self._binning.count)
        if self.names not in ([], list(values)):
            odd = sorted(set(self.names) ^ set(values))
            raise InputError(
                f"{table.label}: only some of the run's files have {odd}. Make them alike."
            )
        self.names, self.rows = list(values), self.rows + len(table)
        if is_first:
            self.has_helicity |= "helicity" in table
            self.used |= columns.used.keys()
            self.unused |= dict.fromkeys(table.unused([*columns.used, "exclusive"]))
        for name in {"cos_theta", "cos_theta" + TRUE} & set(values):
            values[name] = values[name].clip(-1, 1)
        self._store.append(list(values.values()), bins)

    def _require_same_particles(self, table: Table) -> None:
        """A particle that a short file lacks by chance would pass for an undetected one."""
        if "pid" in table.origins and table.lists:
            own = {name for name in PARTICLES if f"{name}_px" in table}
            self._particles = self._particles or (table.label, own)
            if odd := own ^ self._particles[1]:
                raise InputError(
                    f"Only one of {self._particles[0]} and {table.label} has events with the "
                    f"particle '{min(odd)}'. Leave out the one without, or merge them."
                )

    def _note_events(
        self, columns: EventColumns, values: dict[str, np.ndarray], inside: np.ndarray
    ) -> None:
        if inside.any():
            telling = {name: values[name] for name in (*ANGLES, "t", "weight") if name in values}
            table = columns.table
            self.fingerprints.add(table.label, table.frame.index[0], inside, telling)
        if "beam_polarization" in values and not self.odd_polarization:
            known = values["helicity"] != 0 if "helicity" in values else True
            self.odd_polarization = odd_polarization(columns, inside & known)

    def _note_bad_rows(
        self, columns: EventColumns, values: dict[str, np.ndarray], bins: np.ndarray
    ) -> None:
        # A bad cell of the file comes first, as the cause of whatever is derived from it.
        tests: list[tuple[str, np.ndarray, Any, str]] = [
            (name, columns.raw(name), np.isfinite, NOT_FINITE) for name in sorted(columns.used)
        ]
        for name, column in values.items():
            tests += [(name, column, np.isfinite, NOT_FINITE)] * (name not in columns.table)
            tests.append((name, column, *rule_for(name, columns, self._run)))
        for name, column, is_valid, why in tests:
            if (valid := is_valid(column)).all():
                continue
            bad = np.flatnonzero(~valid)
            for number in set(np.unique(bins[bad])) - {-1, *self._errors}:
                rows = bad[bins[bad] == number]
                self._errors[number] = row_error(columns.table, name, column, rows, why)

    def _count_states(self, values: dict[str, np.ndarray], inside: np.ndarray) -> None:
        for name, only in zip(
            ("helicity", "target_spin"), next(iter(self._run.states), ()), strict=False
        ):
            if name == "helicity" or self._run.target != "unpolarized":
                values.setdefault(name, np.full(len(inside), only))
        zeros = np.zeros(len(inside))
        helicity, spin = (values.get(name, zeros)[inside] for name in ("helicity", "target_spin"))
        for h in (-1, 0, 1):
            self.states += Counter(
                {(h, s): int(np.sum((helicity == h) & (spin == s))) for s in (-1, 0, 1)}
            )

    @property
    def largest_bin(self) -> int:
        return max(self._store.sizes.values(), default=0)

    @property
    def losses(self) -> str:
        """Where the rows went, or nothing if all were kept."""
        counts = [f"{n} {why}" for why, n in self.dropped.items() if n or "cut" in why]
        return f"of {self.rows} rows, {'; '.join(counts)}" if counts else ""

    def stored(self, bin_number: int) -> StoredBin:
        """One bin's rows in the project's conventions, always with `epsilon` and `weight`."""
        if bin_number in self._errors:
            raise self._errors[bin_number]
        names = self.names or ["weight"]
        return StoredBin(self._store, bin_number, {name: i for i, name in enumerate(names)})

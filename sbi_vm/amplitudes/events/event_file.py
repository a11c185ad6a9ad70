"""From one run's data or MC files to checked columns, bin by bin."""

from collections import Counter
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from sbi_vm.amplitudes.events.column_checks import (
    NOT_FINITE,
    check_conventions,
    check_placeholders,
    needed_columns,
    row_error,
    rule_for,
)
from sbi_vm.amplitudes.events.columns import KNOWN_COLUMNS, TRUE, EventColumns
from sbi_vm.amplitudes.events.mc_weights import GeneratedSample
from sbi_vm.amplitudes.events.stored import StoredBin
from sbi_vm.amplitudes.settings import Analysis, RunSettings
from sbi_vm.errors import InputError, suggestion
from sbi_vm.io.expressions import Expression
from sbi_vm.io.store import RowStore, Spill
from sbi_vm.io.tables import expand, read_chunks
from sbi_vm.simulators.vector_meson.kinematics import LEPTONS, MESONS

__all__ = ["EventFile"]

_ENOUGH_ROWS = 50


class EventFile:
    """One table of events, read in parts and sorted by bin.

    Problems with the whole file raise at once, and those with single rows only when their bin is
    asked for.

    Attributes:
        dropped: the number of rows that each reason removed.
        states: the number of kept rows with each (helicity, spin).
        fed_in: for each bin, the MC's weight and the part of it generated in another bin.
    """

    def __init__(
        self,
        analysis: Analysis,
        run: RunSettings,
        number: int,
        is_mc: bool,
        spill: Spill,
        bar: tqdm,
    ) -> None:
        self._analysis, self._run, self._is_mc = analysis, run, is_mc
        self._edges, self._renames = analysis.edges, _renames(analysis)
        self._cuts = [Expression(text) for text in (*analysis.cuts, *run.cuts)]
        if analysis.mass_window:
            self._cuts.append(Expression("{} <= mass < {}".format(*analysis.mass_window)))
        self._factor = Expression((analysis.mc_weight if is_mc else analysis.data_weight) or "1")
        self._generated = is_mc and run.generated and GeneratedSample(run.generated, analysis, run)
        self._errors: dict[int, InputError] = {}
        self.names: list[str] = []
        self.rows, self.has_helicity = 0, False
        self.dropped: Counter[str] = Counter()
        self.states: Counter[tuple[int, int]] = Counter()
        self.fed_in = np.zeros((2, len(self._edges)))

        source = run.mc if is_mc else run.data
        self._store = RowStore(None if hasattr(source, "columns") else spill)
        self.label = f"the {'MC' if is_mc else 'data'} of run {number}"
        formulas = [
            *self._cuts,
            self._factor,
            Expression(run.generated.density if run.generated else "1"),
        ]
        named = [*self._edges[0], *(name for formula in formulas for name in formula.columns)]
        known = [*KNOWN_COLUMNS, *named, *(name + TRUE for name in named)]
        particles = {name: [pdg] for name, pdg in MESONS[analysis.meson].final_state.items()}
        particles["electron"] = [sign * LEPTONS[analysis.lepton] for sign in (1, -1)]
        for one in expand(source):
            for table in read_chunks(one, known, self._renames, self.label, particles, True):
                self._add(EventColumns(table, analysis, run))
                bar.update(len(table))
        if not hasattr(source, "columns"):
            self.label = ", ".join(map(str, source if isinstance(source, list) else [source]))
        self._check_states()

    def _evaluate(self, formula: Expression, columns: EventColumns) -> np.ndarray:
        def column(name: str) -> np.ndarray:
            name = self._renames.get(name, name)
            columns.require(name, f"The formula '{formula.text}' needs it, in the data and the MC.")
            if name == "t" and "t" in columns.table and (columns.raw("t") > 0).mean() > 0.5:
                raise InputError(
                    f"{columns.table.label}: column 't' is positive, which makes the formula "
                    f"'{formula.text}' ambiguous. Write it with 'minus_t'."
                )
            return columns(name).astype(float)

        return np.broadcast_to(formula(column), len(columns.table))

    def _add(self, columns: EventColumns) -> None:
        table, names = (
            columns.table,
            needed_columns(columns, self._analysis, self._run, self._is_mc),
        )
        values = {name: columns(name) for name in names}
        values["weight"] = self._evaluate(self._factor, columns)
        for name in ("weight", *["radiative_weight"] * self._is_mc):
            values["weight"] = values["weight"] * (columns(name) if name in table else 1)
        for name in self._edges[0]:
            columns.require(name, "The bins name it.")
            columns(name)
        kept = self._select(columns)
        check_placeholders(columns, kept, self._analysis)
        check_conventions(columns, kept, self._analysis, self._run)
        if self._generated:
            values["weight"] *= self._generated.weights(columns, kept)
        bins = self._assign_bins(columns, kept)
        self.dropped["lie in no bin"] += int(np.sum(kept & (bins < 0)))
        bins[~kept] = -1
        self._note_bad_rows(columns, values, bins)
        inside = bins >= 0
        if not self._is_mc:
            self._count_states(values, inside)
        elif any(columns.is_own(name + TRUE) for name in self._edges[0]):
            source = values["source_bin"] = self._assign_bins(columns, kept, TRUE)
            for row, chosen in enumerate((inside, inside & (source >= 0) & (source != bins))):
                weight = np.nan_to_num(values["weight"][chosen])
                self.fed_in[row] += np.bincount(bins[chosen], weight, len(self._edges))
        if self.names not in ([], list(values)):
            odd = sorted(set(self.names) ^ set(values))
            raise InputError(
                f"{table.label}: only some of the run's files have {odd}. Make them alike."
            )
        self.names, self.rows = list(values), self.rows + len(table)
        self.has_helicity |= "helicity" in table
        for name in {"cos_theta", "cos_theta" + TRUE} & set(values):
            values[name] = values[name].clip(-1, 1)
        self._store.append(list(values.values()), bins)

    def _select(self, columns: EventColumns) -> np.ndarray:
        tests = {f"fail the cut '{c.text}'": self._evaluate(c, columns) != 0 for c in self._cuts}
        kept = np.ones(len(columns.table), bool)
        if missing := self._analysis.missing_values:
            raw = np.array([columns.raw(name) for name in columns.used])
            absent = np.isin(raw, missing) | (np.isnan(raw) & np.isnan(missing).any())
            tests = {"hold a missing value": ~absent.any(0), **tests}
        if "exclusive" in columns.table:
            tests = {"lack one of each particle": columns.table.numbers("exclusive") != 0, **tests}
        for reason, passed in tests.items():
            self.dropped[reason] += int(np.sum(kept & ~passed))
            kept &= passed
        return kept

    def _assign_bins(self, columns: EventColumns, kept: np.ndarray, suffix: str = "") -> np.ndarray:
        """Each row's bin, or −1 outside them all."""
        numbers, values = np.zeros(len(kept), int), {}
        for name in self._edges[0]:
            values[name] = columns(name + suffix).astype(float)
            if len(bad := np.flatnonzero(kept & ~np.isfinite(values[name]))):
                raise row_error(columns.table, name + suffix, values[name], bad, NOT_FINITE)
            if name in ("t", "minus_t"):
                negative = max(edges[name][1] for edges in self._edges) <= 0
                values[name] = np.copysign(values[name], -1 if negative else 1)
        for name, edges in self._analysis.bins.items():
            position = np.searchsorted(edges, values[name], "right") - 1
            inside = (numbers >= 0) & (position >= 0) & (position < len(edges) - 1)
            numbers = np.where(inside, numbers * (len(edges) - 1) + position, -1)
        if self._analysis.bin:
            numbers -= 1
        for number, ranges in enumerate(self._analysis.bin):
            within = [(low <= values[n]) & (values[n] < high) for n, (low, high) in ranges.items()]
            numbers[np.all(within, 0)] = number
        return numbers

    def _note_bad_rows(
        self, columns: EventColumns, values: dict[str, np.ndarray], bins: np.ndarray
    ) -> None:
        # A bad cell of the file comes first, as the cause of whatever is derived from it.
        tests: list[tuple[str, np.ndarray, Any, str]] = [
            (name, columns.raw(name), np.isfinite, NOT_FINITE) for name in sorted(columns.used)
        ]
        for name, column in values.items():
            tests += [(name, column, np.isfinite, NOT_FINITE)] * (name not in columns.table)
            tests.append((name, column, *rule_for(name, columns, self._run, self._is_mc)))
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

    def _check_states(self) -> None:
        if self._run.states and (unlisted := set(self.states) - set(self._run.states)):
            raise InputError(
                f"{self.label} has events with (helicity, target_spin) = {min(unlisted)}, which "
                "'state_luminosity' does not list. Add that state, or cut those events."
            )
        for index, name in enumerate(("helicity", "target_spin")):
            one_sign = len({state[index] for state in self.states} - {0}) == 1
            if one_sign and self.states.total() >= _ENOUGH_ROWS and not self._run.states:
                remedy = 'helicity_coding = "0/1"' if index == 0 else "it to ±1"
                raise InputError(
                    f"{self.label}: column '{name}' has only one sign, and 0 means unknown. To "
                    f"recode a 0/1 column, set {remedy}. If the sign was never reversed, say so "
                    "with 'state_luminosity'."
                )

    @property
    def largest_bin(self) -> int:
        return max(self._store.sizes.values(), default=0)

    def stored(self, bin_number: int) -> StoredBin:
        """One bin's rows in the project's conventions, always with `epsilon` and `weight`."""
        if bin_number in self._errors:
            raise self._errors[bin_number]
        return StoredBin(self._store, bin_number, {name: i for i, name in enumerate(self.names)})


def _renames(analysis: Analysis) -> dict[str, str]:
    """The [columns] table as theirs → ours, whichever way round each entry was written."""
    renames: dict[str, str] = {}
    for key, value in analysis.columns.items():
        if value not in KNOWN_COLUMNS and key not in KNOWN_COLUMNS:
            raise InputError(
                f"[columns]: '{value}' is not one of our column names. "
                + suggestion(value, KNOWN_COLUMNS)
            )
        renames |= {key: value} if value in KNOWN_COLUMNS else {value: key}
    return renames

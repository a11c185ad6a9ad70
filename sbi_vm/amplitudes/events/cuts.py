"""Formulas on events, and the rows that cuts and missing values remove."""

import math
from collections import Counter, defaultdict

import numpy as np

from sbi_vm.amplitudes.column_names import AZIMUTHS, KNOWN_COLUMNS, TRUE
from sbi_vm.amplitudes.events.columns import EventColumns
from sbi_vm.amplitudes.settings import Analysis, RunSettings
from sbi_vm.errors import InputError
from sbi_vm.io.expressions import Expression

__all__ = ["Cuts", "evaluate", "our_name"]

_SIGNIFICANCE = 5


def our_name(name: str, analysis: Analysis) -> str:
    return name if name in KNOWN_COLUMNS else analysis.mapping.get(name, name)


def evaluate(formula: Expression, columns: EventColumns, analysis: Analysis) -> np.ndarray:
    def column(written: str) -> np.ndarray:
        name, label = our_name(written, analysis), columns.table.label
        columns.require(name, f"The formula '{formula.text}' needs it, in the data and the MC.")
        if name == "t" and "t" in columns.table and np.sum(columns.raw("t") > 0) > len(columns) / 2:
            raise InputError(
                f"{label}: column 't' is positive, which makes the formula '{formula.text}' "
                "ambiguous. Write it with 'minus_t'."
            )
        if name.removesuffix(TRUE) in AZIMUTHS:
            for limit in (n for n in formula.limits(written) if abs(n) > math.pi + 0.01):
                raise InputError(
                    f"{label}: the formula '{formula.text}' compares '{written}' with {limit:.4g}, "
                    "but formulas see azimuths in radians from −π to π, whatever the file has. "
                    "Write the limit in that range."
                )
        return columns.exact(name)

    return np.broadcast_to(formula(column), len(columns))


class Cuts:
    """The selection of one run's data or MC.

    Attributes:
        dropped: the number of rows that each reason removed.
    """

    def __init__(self, analysis: Analysis, run: RunSettings) -> None:
        self._analysis = analysis
        formulas = map(Expression, (*analysis.cuts, *run.cuts))
        self.formulas = {f"fail the cut '{formula.text}'": formula for formula in formulas}
        if analysis.mass_window:
            window = "{} <= mass < {}".format(*analysis.mass_window)
            formula = Expression(window.replace("inf", "1e999"))
            self.formulas[f"fail the cut '{window}' of mass_window"] = formula
        self.dropped: Counter[str] = Counter()
        # The sums of the positive weights, the negative ones and their squares. "" is for the kept.
        self._weights: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3))

    def select(self, columns: EventColumns, weight: np.ndarray | None) -> np.ndarray:
        """The rows that stay. `weight` is given for data."""
        tests = {why: evaluate(f, columns, self._analysis) != 0 for why, f in self.formulas.items()}
        kept = np.ones(len(columns), bool)
        if missing := self._analysis.missing_values:
            absent = ~kept
            for raw in columns.used.values():
                absent |= np.isin(raw, np.array(missing, raw.dtype))
                absent |= np.isnan(raw) & np.isnan(missing).any()
            tests = {"hold a missing value": ~absent, **tests}
        if "exclusive" in columns.table:
            tests = {"lack one of each particle": columns.table.numbers("exclusive") != 0, **tests}
        if weight is not None:
            tests["have a weight of 0"] = weight != 0
        for reason, passed in tests.items():
            self.dropped[reason] += int(np.sum(removed := kept & ~passed))
            kept &= passed
            if weight is not None and reason in self.formulas:
                self._weights[reason] += _sums(weight[removed])
        if weight is not None and self.formulas:
            self._weights[""] += _sums(weight[kept])
        return kept

    def check_sidebands(self, label: str) -> None:
        """No cut can remove a negative number of events, unless it removes their subtraction."""
        kept_positive, kept_negative, _ = self._weights[""]
        for reason, formula in self.formulas.items():
            positive, negative, variance = self._weights[reason]
            on_mass = any(our_name(name, self._analysis) == "mass" for name in formula.columns)
            # sWeights outside a window may sum to zero or more, and yet hold all the subtraction.
            takes_all = negative > 9 * kept_negative and positive < kept_positive
            noise = math.sqrt(variance)
            if negative - positive > _SIGNIFICANCE * noise or (
                on_mass and takes_all and negative > noise
            ):
                share = negative / (negative + kept_negative)
                raise InputError(
                    f"{label}: the rows that {reason} hold {share:.0%} of the negative weights, so "
                    "the background would stay unsubtracted. Widen or remove that cut, so that the "
                    "sidebands pass."
                )


def _sums(weight: np.ndarray) -> np.ndarray:
    weight = weight[np.isfinite(weight)]
    return np.array([weight.clip(min=0).sum(), -weight.clip(max=0).sum(), weight @ weight])

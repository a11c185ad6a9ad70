"""From the table of one run's data or MC to checked columns, bin by bin."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from sbi_vm.amplitudes.settings import Analysis, RunSettings
from sbi_vm.errors import InputError, suggestion
from sbi_vm.io.tables import read_table
from sbi_vm.simulators.vector_meson.kinematics import epsilon

__all__ = ["EventFile"]

_ANGLES = ("cos_theta", "phi_decay", "phi_prod")
_MEASURED = (*_ANGLES, "phi_spin", "Q2", "xB", "t", "minus_t", "epsilon")
_KNOWN = (*_MEASURED, *(f"{name}_true" for name in _MEASURED), "helicity", "target_spin", "weight")
_ROUNDING = 1e-5

_Rule = tuple[Callable[[np.ndarray], np.ndarray], str]
_AZIMUTH: _Rule = (
    lambda x: abs(x) <= 2 * math.pi + 1e-2,
    "Azimuths must be in radians, within ±2π: convert degrees, and remove placeholder rows.",
)
_STATE: _Rule = (lambda x: np.isin(x, (-1, 0, 1)), "It must be +1, −1, or 0 for unknown.")
_RULES: dict[str, _Rule] = {
    "cos_theta": (lambda x: abs(x) <= 1 + _ROUNDING, "It must be a cosine, from −1 to 1."),
    "phi_decay": _AZIMUTH,
    "phi_prod": _AZIMUTH,
    "phi_spin": _AZIMUTH,
    "Q2": (lambda x: x > 0, "It must be positive, in GeV²."),
    "xB": (lambda x: (x > 0) & (x < 1), "It must lie between 0 and 1."),
    "epsilon": (lambda x: (x > 0) & (x <= 1), "It must lie between 0 and 1."),
    "helicity": _STATE,
    "target_spin": _STATE,
}
_MC_WEIGHT: _Rule = (lambda x: x >= 0, "An MC weight cannot be negative.")


class EventFile:
    """One table of events. Problems with the whole file raise at once, and those with single
    rows only when their bin is asked for."""

    def __init__(self, analysis: Analysis, run: RunSettings, number: int, is_mc: bool) -> None:
        self._run, self._is_mc, self._trento = run, is_mc, analysis.phi_convention == "trento"
        self.table = read_table(
            run.mc if is_mc else run.data,
            (*_KNOWN, *analysis.bins),
            _renames(analysis),
            f"the {'MC' if is_mc else 'data'} of run {number}",
        )
        self._values = {name: self.table.numbers(name) for name in self._needed(analysis)}
        for name in ("helicity", "target_spin"):
            signs = set(np.unique(self._values.get(name, [])))
            if len(self.table) >= 50 and len(signs & {-1, 1}) == 1 and signs <= {-1, 0, 1}:
                raise InputError(
                    f"{self.table.label}: column '{name}' has only one sign. Both +1 and −1 are "
                    "needed, with equal luminosity; 0 means unknown, so recode a 0/1 column."
                )
        self.bin_numbers = self._assign_bins(analysis.bins)

    def _needed(self, analysis: Analysis) -> list[str]:
        run, table = self._run, self.table
        reasons = dict.fromkeys(_ANGLES, "Add it, or map your own name to it under [columns].")
        if "epsilon" not in table:
            reasons |= dict.fromkeys(("Q2", "xB"), "Give either 'epsilon', or 'Q2' and 'xB'.")
        if run.target != "unpolarized" and run.target_axis == "beam":
            reasons |= dict.fromkeys(
                ("Q2", "xB"), "The photon's angle to the target spin needs it."
            )
        if run.target == "transverse":
            reasons["phi_spin"] = "A transverse target needs it, in the data and the MC."
        if self._is_mc and analysis.absolute:
            reasons["weight"] = "With a 'luminosity', the MC's weights set the cross section."
        if not self._is_mc and run.beam_polarization:
            reasons["helicity"] = "Add it, or set beam_polarization = 0."
        if not self._is_mc and run.target != "unpolarized":
            reasons["target_spin"] = "A polarized target needs it."
        if not self._is_mc and analysis.threshold_envelope:
            names = ("Q2", "xB", self._column_for("t"))
            reasons |= dict.fromkeys(names, "The setting 'threshold_envelope' needs it.")
        for name, reason in reasons.items():
            table.require(name, reason)
        optional = ["epsilon", "weight"]
        if self._is_mc:
            kinematics = ("epsilon", "Q2", "xB")
            optional += [*kinematics[1:], *(f"{name}_true" for name in (*reasons, *kinematics))]
        else:
            optional += ["Q2", "xB", self._column_for("t")]
        return list(dict.fromkeys([*reasons, *(name for name in optional if name in table)]))

    def _column_for(self, name: str) -> str:
        twin = {"t": "minus_t", "minus_t": "t"}.get(name)
        return twin if twin and name not in self.table and twin in self.table else name

    def _assign_bins(self, bins: dict[str, list[float]]) -> np.ndarray:
        """Each row's bin, or −1 outside the edges."""
        numbers, inside = np.zeros(len(self.table), int), np.ones(len(self.table), bool)
        for name, edges in bins.items():
            if name == "epsilon" and name not in self.table:
                Q2, xB = (torch.from_numpy(self.table.finite(key)) for key in ("Q2", "xB"))
                values = epsilon(Q2, xB, self._run.beam_energy).numpy()
            else:
                self.table.require(self._column_for(name), "The [bins] table names it.")
                values = self.table.finite(self._column_for(name))
            if name in ("t", "minus_t"):
                values = np.copysign(values, -1 if edges[0] < 0 and edges[-1] <= 0 else 1)
            position = np.digitize(values, edges) - 1
            inside &= (position >= 0) & (position < len(edges) - 1)
            numbers = numbers * (len(edges) - 1) + position
        return np.where(inside, numbers, -1)

    @property
    def has_resolution(self) -> bool:
        return any(f"{name}_true" in self.table for name in _ANGLES)

    def unknown_share(self, name: str) -> float:
        """The fraction of the whole run whose helicity or target spin is 0."""
        return float(np.mean(self._values[name] == 0)) if len(self._values.get(name, ())) else 0.0

    def columns(self, bin_number: int) -> dict[str, Tensor]:
        """One bin's rows in the project's conventions, always with `epsilon` and `weight`."""
        rows = np.flatnonzero(self.bin_numbers == bin_number)
        columns = {name: self._checked(name, rows) for name in self._values}
        columns.setdefault("weight", torch.ones(len(rows)))
        if "minus_t" in columns:
            columns["t"] = columns.pop("minus_t")
        if "t" in columns:
            columns["t"] = -columns["t"].abs()
        for suffix in ("", "_true"):
            if {"Q2" + suffix, "xB" + suffix} & set(columns) and "epsilon" + suffix not in columns:
                self._add_epsilon(columns, suffix, rows)
            for name in {"cos_theta" + suffix} & set(columns):
                columns[name] = columns[name].clamp(-1, 1)
            for name in {"phi_prod" + suffix, "phi_spin" + suffix} & set(columns):
                columns[name] = -columns[name] if self._trento else columns[name]
        return columns

    def _checked(self, name: str, rows: np.ndarray) -> Tensor:
        values = self._values[name][rows]
        rule = (
            _MC_WEIGHT
            if self._is_mc and name == "weight"
            else _RULES.get(name.removesuffix("_true"))
        )
        if not np.isfinite(values).all():
            self.table.finite(name, rows)
        if rule and not (valid := rule[0](values)).all():
            raise self.table.error(name, rows[~valid], rule[1])
        return torch.from_numpy(values).float()

    def _add_epsilon(self, columns: dict[str, Tensor], suffix: str, rows: np.ndarray) -> None:
        names = [name + suffix if name + suffix in columns else name for name in ("Q2", "xB")]
        if not set(names) <= set(columns):
            return
        values = epsilon(columns[names[0]], columns[names[1]], self._run.beam_energy)
        if not (values > 0).all():
            raise self.table.error(
                names[0],
                rows[~(values > 0).numpy()],
                f"With its xB that is out of reach for beam_energy = {self._run.beam_energy}. "
                "Check the beam energy, and that all units are GeV.",
            )
        columns["epsilon" + suffix] = values


def _renames(analysis: Analysis) -> dict[str, str]:
    """The [columns] table as theirs → ours, whichever way round each entry was written."""
    renames: dict[str, str] = {}
    for key, value in analysis.columns.items():
        if value not in _KNOWN and key not in _KNOWN:
            raise InputError(
                f"[columns]: '{value}' is not one of our column names. {suggestion(value, _KNOWN)}"
            )
        renames |= {key: value} if value in _KNOWN else {value: key}
    return renames

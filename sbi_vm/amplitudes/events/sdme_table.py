"""A table of published SDMEs, bin by bin."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from sbi_vm.amplitudes.events.sdme_hepdata import is_hepdata, read_hepdata_sdmes
from sbi_vm.errors import InputError, suggestion
from sbi_vm.io.tables import Source, Table, read_table
from sbi_vm.simulators.vector_meson.observables import (
    SDME_NAMES,
)

__all__ = ["SDMEBin", "SDMETable", "read_sdmes"]

_KINEMATICS = ("Q2", "W", "xB", "t", "minus_t", "t_prime", "pT2", "epsilon")


class SDMEBin(NamedTuple):
    number: int
    kinematics: dict[str, float]
    measured: pd.DataFrame
    covariance: np.ndarray


class SDMETable(NamedTuple):
    """`load` gives a bin by its number, or raises what is wrong with that bin alone."""

    label: str
    covariance_label: str | None
    points: list[dict[str, float]]
    load: Callable[[int], SDMEBin]
    notes: list[str]


def read_sdmes(table: Source, covariance: Source | None, epsilon: float | None) -> SDMETable:
    known, remarks = ("sdme", "value", "stat", "syst", *_KINEMATICS), list[str]()
    if isinstance(table, pd.DataFrame) or not is_hepdata(table):
        source = read_table(table, known)
    else:
        frame, remarks = read_hepdata_sdmes(table)
        source = read_table(frame, known, frame_label=str(table))
    if epsilon is not None:
        if "epsilon" in source:
            raise InputError(f"{source.label} gives 'epsilon' itself. Leave the option out.")
        source = Table(source.label, source.frame.assign(epsilon=epsilon))
    source.require("epsilon", "Add it, or give the option 'epsilon'.")
    matrices = None if covariance is None else read_table(covariance, ("bin", "sdme", *SDME_NAMES))
    for name in ("sdme", "value", *(["stat"] if matrices is None else [])):
        source.require(name)
    if not len(source):
        raise InputError(f"{source.label}: the table has no rows. Add one for each SDME.")
    kinematics = pd.DataFrame({name: source.finite(name) for name in _KINEMATICS if name in source})
    groups = [group for _, group in kinematics.groupby(list(kinematics.columns), sort=False)]
    points = [{name: float(group[name].iloc[0]) for name in kinematics.columns} for group in groups]
    if matrices is not None and len(groups) > 1:
        matrices.require("bin", "Number the bins from 0, in the order of the SDME table.")

    def load(number: int) -> SDMEBin:
        rows, epsilon = groups[number].index.to_numpy(), points[number]["epsilon"]
        if not 0 < epsilon <= 1:
            raise source.error("epsilon", rows, "It must lie between 0 and 1.")
        names, values = _names(source, rows), source.finite("value", rows)
        if matrices is None:
            total = np.diag(_errors(source, "stat", rows) ** 2)
        else:
            total = _statistical_covariance(matrices, number, names)
        if "syst" in source:
            total = total + np.diag(_errors(source, "syst", rows) ** 2)
        errors = np.sqrt(total.diagonal())
        if not errors.all():
            raise source.error("stat", rows[errors == 0], "Every SDME needs an error above zero.")
        if (impossible := abs(values) > 1 + 5 * errors).any():
            raise source.error("value", rows[impossible], "An SDME lies between −1 and 1.")
        measured = pd.DataFrame({"value": values, "error": errors}, names)
        return SDMEBin(number, points[number], measured, total)

    used = {"sdme", "value", "stat", "syst", *_KINEMATICS}
    notes = []
    if unused := [str(name) for name in source.frame.columns if name and name not in used]:
        notes.append(f"These columns were not used: {', '.join(unused)}.")
    if matrices is None:
        notes.append("No covariance was given, so the SDMEs are taken as uncorrelated.")
    matrix_label = None if matrices is None else matrices.label
    return SDMETable(source.label, matrix_label, points, load, notes + remarks)


def _names(table: Table, rows: np.ndarray) -> list[str]:
    words = table.words("sdme")
    names = [words[row].lower() for row in rows]
    for position, name in enumerate(names):
        if name not in SDME_NAMES:
            raise table.error("sdme", rows[[position]], suggestion(name, SDME_NAMES))
        if name in names[:position]:
            problem = f"The bin has it twice. Bins must differ in one of: {', '.join(_KINEMATICS)}."
            raise table.error("sdme", rows[[position]], problem)
    return names


def _errors(table: Table, name: str, rows: np.ndarray) -> np.ndarray:
    errors = table.finite(name, rows)
    if (errors < 0).any():
        raise table.error(name, rows[errors < 0], "An error cannot be negative.")
    return errors


def _statistical_covariance(table: Table, number: int, names: list[str]) -> np.ndarray:
    rows = (
        np.flatnonzero(table.finite("bin") == number) if "bin" in table else np.arange(len(table))
    )
    row_of = dict(zip(_names(table, rows), rows, strict=True))
    if missing := [name for name in names if name not in row_of]:
        raise InputError(f"{table.label}: bin {number} has no row for '{missing[0]}'. Add it.")
    ordered = np.array([row_of[name] for name in names])
    matrix = np.stack([table.finite(name, ordered) for name in names])
    tolerance = 1e-3 * np.sqrt(abs(np.outer(matrix.diagonal(), matrix.diagonal())))
    if (abs(matrix - matrix.T) > tolerance).any() or np.linalg.eigvalsh(matrix)[0] <= 0:
        raise InputError(
            f"{table.label}: the matrix of bin {number} is not symmetric and positive definite. "
            "Give both triangles, with enough digits."
        )
    if np.allclose(matrix.diagonal(), 1):
        raise InputError(
            f"{table.label}: bin {number} holds correlations. Multiply them by the two errors."
        )
    return matrix

"""A table of published SDMEs, bin by bin."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from sbi_vm.amplitudes.events.sdme_hepdata import is_hepdata, read_hepdata_sdmes
from sbi_vm.errors import MOST_BINS, InputError, listed, require_within, suggestion
from sbi_vm.io.near_misses import letters, near_miss
from sbi_vm.io.tables import Source, Table, read_table
from sbi_vm.simulators.vector_meson.observables import SDME_NAMES

__all__ = ["SDMEBin", "SDMETable", "read_sdmes"]

_KINEMATICS = ("Q2", "W", "xB", "t", "minus_t", "t_prime", "pT2", "epsilon")
_COLUMNS = ("sdme", "value", "stat", "syst", *_KINEMATICS, "sample")
_TRANSFERS = ("t", "minus_t")
# The columns whose absence is no error, with what else people call them.
_OPTIONAL = {"syst": "(d|err|error|sigma|unc)?sys.*", "Q2": "qsq|(mean)?q2(mean)?", "xB": "xbj"}
_OPTIONAL |= {"minus_t": "t|abst", "t_prime": "tp", "W": "w", "pT2": "ptsq"}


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
    source, notes = _read(table)
    if epsilon is not None:
        if "epsilon" in source:
            raise InputError(f"{source.label} gives 'epsilon' itself. Leave the option out.")
        source = replace(source, frame=source.frame.assign(epsilon=epsilon))
    source.require("epsilon", "Add it, or give the option 'epsilon'.")
    matrices = None if covariance is None else read_table(covariance, ("bin", "sdme", *SDME_NAMES))
    for name in ("sdme", "value", *(["stat"] if matrices is None else [])):
        source.require(name)
    if not len(source):
        raise InputError(f"{source.label}: the table has no rows. Add one for each SDME.")
    kinematics = pd.DataFrame({name: source.finite(name) for name in _KINEMATICS if name in source})
    if "sample" in source:
        kinematics["sample"], samples = pd.factorize(np.array(source.words("sample")))
        notes.append(f"The samples are: {listed(f'{n} = {s}' for n, s in enumerate(samples))}.")
    bins = kinematics.groupby(list(kinematics.columns), sort=False).ngroup()
    require_within(f"bins in {source.label}", int(bins.max()) + 1, 1, MOST_BINS)
    rows_of = bins.groupby(bins).indices
    distinct = kinematics.drop_duplicates().to_numpy(float).tolist()
    points = [dict(zip(kinematics.columns, row, strict=True)) for row in distinct]
    matrix_of = None if matrices is None else _by_bin(matrices, len(points))

    def load(number: int) -> SDMEBin:
        own, point = source.take(np.asarray(rows_of[number])), points[number]
        if not 0 < point["epsilon"] <= 1:
            raise own.error("epsilon", np.arange(len(own)), "It must lie between 0 and 1.")
        names, values = _names(own), own.finite("value")
        if matrix_of is None:
            total = np.diag(_errors(own, "stat") ** 2)
        else:
            total = _statistical_covariance(matrix_of(number), number, names)
        if "syst" in own:
            total = total + np.diag(_errors(own, "syst") ** 2)
        errors = np.sqrt(total.diagonal())
        if len(rows := np.flatnonzero(errors == 0)):
            raise own.error("stat", rows, "Every SDME needs an error above zero.")
        if len(rows := np.flatnonzero(abs(values) > 1 + 5 * errors)):
            raise own.error("value", rows, "An SDME lies between −1 and 1.")
        measured = pd.DataFrame({"value": values, "error": errors}, names)
        return SDMEBin(number, point, measured, total)

    if matrices is None:
        notes.append("No covariance was given, so the SDMEs are taken as uncorrelated.")
    else:
        notes += _unused(matrices, " of the covariance")
    return SDMETable(
        source.label, None if matrices is None else matrices.label, points, load, notes
    )


def _read(table: Source) -> tuple[Table, list[str]]:
    if isinstance(table, str | Path) and is_hepdata(table):
        frame, notes = read_hepdata_sdmes(table)
        return read_table(frame, _COLUMNS, frame_label=str(table)), notes
    source = read_table(table, _COLUMNS)
    for ours, short_forms in _OPTIONAL.items():
        if ours in source or (ours in _TRANSFERS and any(name in source for name in _TRANSFERS)):
            continue
        alike = (name for name in source.spare if re.fullmatch(short_forms, letters(name)))
        if found := next(alike, None) or near_miss(ours, source.spare):
            raise InputError(
                f"{source.label}: column '{found}' would go unused, but looks like '{ours}'. "
                "Rename it to that, or remove it."
            )
    return source, _unused(source)


def _unused(table: Table, of: str = "") -> list[str]:
    names = list(filter(str.strip, table.spare))
    return [f"These columns{of} were not used: {listed(names)}."] * bool(names)


def _by_bin(matrices: Table, bins: int) -> Callable[[int], Table]:
    if bins > 1:
        matrices.require("bin", "Number the bins from 0, in the order of the SDME table.")
    numbers = pd.Series(matrices.finite("bin") if "bin" in matrices else np.zeros(len(matrices)))
    if len(rows := np.flatnonzero(numbers == bins)) and numbers.min() == 1:
        raise matrices.error("bin", rows, "Number the bins from 0, not from 1.")
    rows_of = numbers.groupby(numbers).indices
    return lambda number: matrices.take(np.asarray(rows_of.get(number, []), int))


def _names(table: Table) -> list[str]:
    names = [word.lower() for word in table.words("sdme")]
    for row, name in enumerate(names):
        if name not in SDME_NAMES:
            raise table.error("sdme", np.array([row]), suggestion(name, SDME_NAMES))
        if name in names[:row]:
            problem = f"The bin has it twice. Bins must differ in one of: {listed(_COLUMNS[4:])}."
            raise table.error("sdme", np.array([row]), problem)
    return names


def _errors(table: Table, name: str) -> np.ndarray:
    errors = table.finite(name)
    if len(rows := np.flatnonzero(errors < 0)):
        raise table.error(name, rows, "An error cannot be negative.")
    return errors


def _statistical_covariance(table: Table, number: int, names: list[str]) -> np.ndarray:
    row_of = {name: row for row, name in enumerate(_names(table))}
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

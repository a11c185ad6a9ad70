"""Amplitudes from a table of published SDMEs."""

from functools import partial
from typing import Literal, NamedTuple, get_args

import numpy as np
import pandas as pd
import torch

from sbi_vm.amplitudes.bins import describe, fit_each, require_one
from sbi_vm.amplitudes.checks.fitted_bin import FittedBin
from sbi_vm.amplitudes.events.sdme_hepdata import is_hepdata, read_hepdata_sdmes
from sbi_vm.amplitudes.likelihood.forms import GaussianLikelihood
from sbi_vm.amplitudes.posterior.exact import scale_free_prior
from sbi_vm.amplitudes.posterior.routes import auto_posterior
from sbi_vm.amplitudes.quantities import Conventions
from sbi_vm.amplitudes.result import Result
from sbi_vm.amplitudes.settings import PriorName
from sbi_vm.errors import InputError, suggestion
from sbi_vm.io.tables import Source, Table, read_table
from sbi_vm.simulators.vector_meson.amplitudes import TIERS
from sbi_vm.simulators.vector_meson.observables import (
    SDME_NAMES,
    cross_section_weights,
    sdme_weights,
)

__all__ = ["fit_sdme", "sdme_likelihood"]

_KINEMATICS = ("Q2", "W", "xB", "t", "minus_t", "t_prime", "pT2", "epsilon")
_TIER = TIERS["unpolarized"]


def sdme_likelihood(
    names: list[str], values: np.ndarray, covariance: np.ndarray, epsilon: float
) -> GaussianLikelihood:
    """The likelihood of any subset of the 23 SDMEs."""
    white = torch.from_numpy(np.linalg.inv(np.linalg.cholesky(covariance)))
    design = white @ sdme_weights(epsilon)[[SDME_NAMES.index(name) for name in names]]
    observed = white @ torch.from_numpy(values)
    return GaussianLikelihood(
        _TIER,
        None,
        observed,
        torch.stack([0 * design, design]),
        cross_section_weights(epsilon)[None],
    )


def fit_sdme(
    table: Source,
    *,
    covariance: Source | None = None,
    epsilon: float | None = None,
    prior: PriorName = "hierarchical",
    sign_convention: Literal["paper", "opposite"] = "paper",
    cross_checks: bool = True,
    seed: int = 0,
    progress: bool = True,
) -> Result:
    """The posterior of the non-flip amplitudes, scaled to σ_T + εσ_L = 1, in each bin of a table.

    Args:
        table: columns `epsilon`, `sdme`, `value`, `stat` and optionally `syst` and kinematics.
            Each distinct set of kinematics is a bin. Or a HEPData table, as CSV or YAML.
        covariance: the statistical covariance, in place of `stat`: columns `bin` (from 0), `sdme`,
            and one for each SDME.
        epsilon: for a table that does not give it.
        cross_checks: also make the tests, and R with flip amplitudes.
    """
    for value, choices in ((prior, get_args(PriorName)), (sign_convention, ("paper", "opposite"))):
        if value not in choices:
            raise InputError(f"Unknown option '{value}'. {suggestion(value, choices)}")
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
    conventions = Conventions(_TIER, False, opposite_sign=sign_convention == "opposite")

    def load(number: int) -> _Bin:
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
        return _Bin(number, points[number], measured, total)

    fit_bin = partial(_fit_bin, prior=prior, conventions=conventions, cross_checks=cross_checks)
    labels = [describe(point) for point in points]
    fitted, skipped = fit_each(labels, load, fit_bin, (seed,), "Fitting" if progress else None)
    settings = {
        "table": source.label,
        "covariance": matrices and matrices.label,
        "prior": prior,
        "sign_convention": sign_convention,
    }
    used = {"sdme", "value", "stat", "syst", *_KINEMATICS}
    notes = ["Amplitudes are scaled to σ_T + εσ_L = 1."]
    if unused := [str(name) for name in source.frame.columns if name and name not in used]:
        notes.append(f"These columns were not used: {', '.join(unused)}.")
    if matrices is None:
        notes.append("No covariance was given, so the SDMEs are taken as uncorrelated.")
    return Result(require_one(fitted, skipped), skipped, settings, seed, notes + remarks)


class _Bin(NamedTuple):
    number: int
    kinematics: dict[str, float]
    measured: pd.DataFrame
    covariance: np.ndarray


def _fit_bin(
    bin_: _Bin, prior: PriorName, conventions: Conventions, cross_checks: bool
) -> FittedBin:
    names, values = list(bin_.measured.index), bin_.measured["value"].to_numpy(copy=True)
    likelihood = sdme_likelihood(names, values, bin_.covariance, bin_.kinematics["epsilon"])
    posterior = auto_posterior(likelihood, scale_free_prior(likelihood, prior))
    fitted = FittedBin(
        bin_.number, bin_.kinematics, posterior, likelihood, conventions, bin_.measured
    )
    return fitted.cross_checked(prior) if cross_checks else fitted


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

"""Fits of many toys against their one truth."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from scipy.stats import norm

from sbi_vm.amplitudes.checks.fitted_bin import FittedBin
from sbi_vm.simulators.vector_meson.observables import SDME_NAMES

__all__ = ["TARGETS", "against_truth", "tally", "worst_values"]

_PHYSICAL = [*SDME_NAMES, "sigma_T", "sigma_L", "sigma_U", "R"]
_LINEAR = [f"free_{name}" for name in (*SDME_NAMES, "sigma_U")]
# Which quantities, which column, and its bound. A bias must stay below it, and the others above.
TARGETS = {
    "mean pull": (_PHYSICAL, "mean_pull", 0.8),
    "68% coverage": (_PHYSICAL, "coverage_68", 0.5),
    "95% coverage": (_PHYSICAL, "coverage_95", 0.87),
    "mean pull of the free SDMEs and σ_U": (_LINEAR, "mean_pull", 0.2),
    "coverage of the 95% limits": (None, "limit_coverage", 0.92),
}


def against_truth(fitted: FittedBin, truth: pd.Series) -> pd.DataFrame:
    """Each quantity's pull, its true value's rank among the draws, and whether its limit holds."""
    draws = fitted.draws
    summary, truth = fitted.summary.set_index("quantity").loc[draws.columns], truth[draws.columns]
    columns = {
        "truth": truth,
        "pull": (summary["mean"] - truth) / summary["sd"],
        "sd": summary["sd"],
        "rank": (draws < truth).mean(),
        "limit_coverage": 1.0 - (truth.abs() > summary["upper_limit"]),
    }
    parts = [pd.DataFrame(columns)]
    if free := fitted.free_sdmes:
        values, sd = (
            free.values.copy(),
            pd.Series(np.diag(free.covariance) ** 0.5, free.values.index),
        )
        if free.sigma_U:
            values["sigma_U"], sd["sigma_U"] = free.sigma_U
        true = truth[values.index]
        pull = (values - true) / sd
        found = pd.DataFrame({"truth": true, "pull": pull, "sd": sd, "rank": norm.sf(pull)})
        parts.insert(0, found.add_prefix("free_", axis=0))
    return pd.concat(parts).assign(bin=fitted.number).reset_index(names="quantity")


def tally(toys: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """A row for each bin and quantity, from the tables of `against_truth`."""
    table = pd.concat(toys)
    central = (table["rank"] - 0.5).abs() * 2
    groups = table.assign(inner=central < 0.68, outer=central < 0.95).groupby(
        ["bin", "quantity"], sort=False
    )
    return groups.agg(
        truth=("truth", "first"),
        sd=("sd", "median"),
        mean_pull=("pull", "mean"),
        pull_width=("pull", "std"),
        coverage_68=("inner", "mean"),
        coverage_95=("outer", "mean"),
        limit_coverage=("limit_coverage", "mean"),
        toys=("pull", "size"),
    ).reset_index()


def worst_values(table: pd.DataFrame) -> pd.DataFrame:
    """For each of `TARGETS`: its worst row of a `tally`, and by how many standard errors of the
    toys it is beyond the bound."""
    found = {}
    for name, (quantities, column, bound) in TARGETS.items():
        rows = (
            table[table["quantity"].isin(quantities)] if quantities else table.dropna(subset=column)
        )
        values = rows[column]
        if column == "mean_pull":
            excess, spread = values.abs() - bound, 1.0
        else:
            excess, spread = bound - values, (bound * (1 - bound)) ** 0.5
        beyond = (excess / spread * rows["toys"] ** 0.5).to_numpy()
        if len(rows):
            row = rows.iloc[beyond.argmax()]
            found[name] = row["bin"], row["quantity"], row[column], bound, beyond.max(), len(rows)
    columns = ["bin", "quantity", "value", "bound", "beyond", "tested"]
    return pd.DataFrame.from_dict(found, "index", columns=columns)

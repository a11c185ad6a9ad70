"""The tables that a result offers beside its summary."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from sbi_vm.amplitudes.checks.fitted_bin import FittedBin

__all__ = [
    "Varied",
    "bin_covariance",
    "central_values",
    "covariance",
    "diagnostics",
    "free_covariance",
    "free_sdmes",
    "stacked",
    "systematics",
]

# By (source, name): each quantity's mean (rows) in each bin (columns).
type Varied = Mapping[tuple[str, str], pd.DataFrame]

_FREE = "free_"


def stacked(tables: Mapping[int, pd.DataFrame]) -> pd.DataFrame:
    """One table from each bin's own, with `bin` as its first column."""
    if not tables:
        return pd.DataFrame()
    return pd.concat(tables, names=["bin"]).reset_index(0).reset_index(drop=True)


def diagnostics(bin_: FittedBin) -> dict[str, float | str]:
    posterior, checks, goodness = bin_.posterior, bin_.cross_checks, bin_.best_fit.goodness
    row: dict[str, float | str] = {
        "route": posterior.route,
        "ess": posterior.ess,
        "rhat": posterior.rhat,
        "modes": len(bin_.mode_weights),
        "chi2": goodness.chi2,
        "dof": goodness.degrees_of_freedom,
        "p_value": goodness.p_value,
    }
    if check := posterior.importance:
        row |= {"network_efficiency": check.efficiency, "pareto_k": check.pareto_k}
    if checks.projections:
        row["closure_p"] = checks.projections.probability
    if free := bin_.free_sdmes:
        row["free_sdme_chi2"] = free.against(bin_.best_fit.c, bin_.kinematics["epsilon"]).chi2
        row |= zip(("free_sigma_U", "free_sigma_U_sd"), free.sigma_U or (), strict=False)
    if checks.R_with_flip is not None:
        row["R_with_flip_ess"] = checks.R_with_flip_ess
    for name, test in checks.tests.items():
        row |= {f"{name.split()[0]}_chi2": test.chi2, f"{name.split()[0]}_p": test.p_value}
    return row | bin_.findings


def central_values(bin_: FittedBin) -> pd.Series:
    """What variations are compared by: the free SDMEs, and the posterior means."""
    free = [bin_.free_sdmes.values.add_prefix(_FREE)] if bin_.free_sdmes else []
    return pd.concat([*free, bin_.draws.mean()])


def systematics(bins: Sequence[FittedBin], varied: Varied) -> pd.DataFrame:
    """The shift of each mean under each variation, and the largest size within each source."""
    nominal = pd.DataFrame({bin_.number: central_values(bin_) for bin_ in bins})
    parts = [
        (means.reindex_like(nominal) - nominal)
        .rename_axis(index="quantity", columns="bin")
        .melt(value_name="shift", ignore_index=False)
        .reset_index()
        .assign(source=source, variation=name)
        for (source, name), means in varied.items()
    ]
    table = pd.concat(parts, ignore_index=True)[["bin", "quantity", "source", "variation", "shift"]]
    # A variation that could not be fitted leaves the error unknown, not small.
    sizes = (
        table["shift"]
        .abs()
        .fillna(np.inf)
        .groupby([table[n] for n in ("bin", "quantity", "source")])
    )
    return table.assign(syst=sizes.transform("max").replace(np.inf, np.nan))


def _signed(bin_: FittedBin) -> pd.DataFrame:
    draws = bin_.draws
    return draws.loc[:, ~draws.columns.str.startswith("abs_")]


def bin_covariance(bin_: FittedBin) -> pd.DataFrame:
    draws = _signed(bin_)
    return pd.DataFrame(np.cov(draws, rowvar=False), draws.columns, draws.columns).reset_index(
        names="quantity"
    )


def covariance(bins: Sequence[FittedBin]) -> pd.DataFrame:
    """Of the joint draws of all bins."""
    draws = pd.concat([_signed(bin_).add_suffix(f"[{bin_.number}]") for bin_ in bins], axis=1)
    names = draws.columns
    return pd.DataFrame(np.cov(draws, rowvar=False), names, names).rename_axis("quantity")


def free_covariance(bins: Sequence[FittedBin]) -> pd.DataFrame:
    """Of the free SDMEs of all bins, which share the scale errors."""
    found = {bin_.number: bin_.free_sdmes for bin_ in bins if bin_.free_sdmes}
    if not found:
        return pd.DataFrame()
    shifts = pd.concat(free.shifts.add_suffix(f"[{n}]", axis=0) for n, free in found.items())
    blocks = block_diag(*(free.covariance - free.shifts @ free.shifts.T for free in found.values()))
    return (shifts @ shifts.T + blocks).rename_axis("sdme")


def free_sdmes(bin_: FittedBin, syst: pd.Series | None) -> pd.DataFrame:
    """In the layout that `fit_sdme` reads, both as its table and as its covariance."""
    free = bin_.free_sdmes
    assert free is not None
    names, summary = free.values.index, bin_.summary.set_index("quantity")
    columns: dict[str, Any] = {
        **{n: bin_.kinematics[n] for n in ("Q2", "xB", "t", "epsilon") if n in bin_.kinematics},
        "sdme": names,
        "value": free.values,
        "stat": np.sqrt(np.diag(free.covariance)),
        **({} if syst is None else {"syst": syst[_FREE + names].to_numpy()}),
        "constrained": summary["mean"][names],
        "constrained_sd": summary["sd"][names],
    }
    return pd.DataFrame(columns).join(free.covariance)

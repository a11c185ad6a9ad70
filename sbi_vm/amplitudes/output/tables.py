"""The tables that a result offers beside its summary."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from sbi_vm.amplitudes.checks.fitted_bin import FittedBin

__all__ = [
    "Varied",
    "covariance",
    "diagnostics",
    "free_sdmes",
    "nuisances",
    "stacked",
    "systematics",
]

# By (source, name): each quantity's mean (rows) in each bin (columns).
Varied = Mapping[tuple[str, str], pd.DataFrame]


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
    if checks.free_sdmes:
        row["free_sdme_chi2"] = checks.free_sdmes.difference.chi2
    for name, test in checks.tests.items():
        row |= {f"{name.split()[0]}_chi2": test.chi2, f"{name.split()[0]}_p": test.p_value}
    return row | bin_.findings


def systematics(bins: Sequence[FittedBin], varied: Varied) -> pd.DataFrame:
    """The shift of each mean under each variation, and the largest size within each source."""
    nominal = pd.DataFrame({bin_.number: bin_.draws.mean() for bin_ in bins})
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


def covariance(bins: Sequence[FittedBin]) -> pd.DataFrame:
    """Of the posterior means over all bins, which share each run's scale errors."""
    draws = [bin_.draws.loc[:, ~bin_.draws.columns.str.startswith("abs_")] for bin_ in bins]
    shifts = (
        pd.concat(
            [
                (part - part.mean()).T @ bin_.nuisance_means.filter(regex="^run") / (len(part) - 1)
                for part, bin_ in zip(draws, bins, strict=True)
            ]
        )
        .fillna(0)
        .to_numpy(float)
    )
    own = block_diag(*(np.ones((part.shape[1],) * 2, bool) for part in draws))
    matrix = np.where(own, block_diag(*(part.cov() for part in draws)), shifts @ shifts.T)
    names = [f"{name}[{b.number}]" for part, b in zip(draws, bins, strict=True) for name in part]
    return pd.DataFrame(matrix, names, names).rename_axis("quantity")


def nuisances(bin_: FittedBin) -> pd.DataFrame:
    """Each scale error's pull in this bin, in units of its prior width."""
    means = bin_.nuisance_means.filter(regex="^run")
    left = [1 - float(bin_.test.nuisances[str(name)].square().sum()) for name in means]
    sd = np.sqrt(means.var().to_numpy() + left)
    return pd.DataFrame({"nuisance": means.columns, "pull": means.mean().to_numpy(), "sd": sd})


def free_sdmes(bin_: FittedBin) -> pd.DataFrame:
    """In the layout that `fit_sdme` reads, both as its table and as its covariance."""
    free = bin_.cross_checks.free_sdmes
    assert free is not None
    names = free.values.index
    columns: dict[str, Any] = {
        **{n: bin_.kinematics[n] for n in ("Q2", "xB", "t", "epsilon") if n in bin_.kinematics},
        "sdme": names,
        "value": free.values,
        "stat": np.sqrt(np.diag(free.covariance)),
        "constrained": bin_.draws[names].mean(),
        "constrained_sd": bin_.draws[names].std(),
    }
    return pd.DataFrame(columns).join(free.covariance)

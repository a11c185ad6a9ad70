"""The default GPD method's bands from replicas, covariances and data sets that disagree."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from gpd_closure import JLAB_SLICE, jlab_data
from gpd_reference import lattice_table, real_tables, run_parts
from gpd_truths import TUNING_FAMILIES

from sbi_vm import gpd_cff, gpd_fit
from sbi_vm.gpd.closure import score
from sbi_vm.gpd.data import Channel
from sbi_vm.gpd.derived import form_factors
from sbi_vm.gpd.gaussian import GaussianPosterior
from sbi_vm.simulators.gpd.operators import compton_form_factor

RANDOM = np.random.default_rng(0)
POINTS = pd.MultiIndex.from_product(
    [np.linspace(0.07, 0.25, 6), [-0.25, -0.35, -0.5, -0.7], [4.0]], names=["xi", "t", "Q2"]
).to_frame(index=False)


def _replicas(values: np.ndarray) -> pd.DataFrame:
    return pd.concat(POINTS.assign(replica=i, ReH=v.real, ImH=v.imag) for i, v in enumerate(values))


def _compare(name: str, centre: np.ndarray, width: np.ndarray, **inputs: object) -> None:
    result = gpd_fit(**inputs)
    fitted = result.cffs(POINTS).query("quantity == 'ImH'")
    shifts, ratios = (fitted["mean"] - centre) / width, fitted["sd"] / width
    print(
        f"{name}: Im H is off by at most {shifts.abs().max():.2f} of the right band, and its own "
        f"band is {ratios.min():.2f} to {ratios.max():.2f} of that. {result.checks[0].message}"
    )


def functions(folder: Path) -> None:
    gk = gpd_cff(POINTS).eval("ReH + 1j * ImH").to_numpy()
    scaled = gk * (1 + 0.2 * RANDOM.normal(size=(400, 1)))
    _compare("GK × (1 + 0.2 N)", gk.imag, 0.2 * gk.imag, cff=_replicas(scaled))
    exact = np.concatenate([gk.real, gk.imag])
    noisy = exact * (1 + 0.05 * RANDOM.normal(size=len(exact)))
    for name, values in {"noise-free": exact, "noisy": noisy}.items():
        covariance = np.diag((0.05 * values) ** 2) + 0.2**2 * np.outer(values, values)
        table = POINTS.assign(ReH=values[: len(gk)], ImH=values[len(gk) :])
        _compare(f"5% ⊕ 20%, {name}", gk.imag, 0.2 * gk.imag, cff=table, covariance=covariance)
    kinematics = torch.tensor(POINTS.to_numpy()).T
    truths = [TUNING_FAMILIES["profiles 0.5 to 5"]() for _ in range(60)]
    values = np.array([compton_form_factor(truth, *kinematics).numpy() for truth in truths])
    _compare("exact GPDs", values.imag.mean(0), values.imag.std(0), cff=_replicas(values))


def world_replicas(folder: Path) -> None:
    table = real_tables(folder)["world replicas"]
    at = pd.DataFrame({"xi": [0.1], "t": -0.3, "Q2": 2.0})
    cuts = ["xi == 0.1 and t == -0.3 and Q2 == 2", "0.04 < xi < 0.3 and t == -0.3 and Q2 == 2"]
    for cut in [*cuts, "Q2 == 2", "Q2 > 0"]:
        kept = table.query(cut)
        fitted = gpd_fit(kept).cffs(at).iloc[1]
        points = len(kept) // kept["replica"].nunique()
        print(f"{points} points: Im H(0.1, −0.3, 2) = {fitted['mean']:.2f} ± {fitted['sd']:.2f}")


def jlab_with_lattice(folder: Path) -> None:
    for name, table in {"lattice": None, "with JLab": real_tables(folder)["JLab"]}.items():
        result = gpd_fit(table, lattice_table(folder))
        momentum = result.form_factor("A20", flavour="u+d", Q2=4).iloc[0]
        factors = result.datasets.groupby("dataset")["error_factor"].max().round(1).to_dict()
        print(
            f"{name}: A20(u+d) = {momentum['mean']:.2f} ± {momentum['sd']:.2f}, errors × {factors}"
        )


def given_truths(folder: Path) -> None:
    """The two truths of `cases/gpd_truths.py`, beside the data folder, in 20 pseudo-experiments."""
    truths = runpy.run_path(str(folder.parents[1] / "cases/gpd_truths.py"))
    for name in ("spectator", "regge"):
        truth, rows = truths[name], []
        for _ in range(20):
            data = jlab_data(truth)
            posterior = GaussianPosterior(data.select(data.functionals.kind < 0))
            values = truth(JLAB_SLICE.x, JLAB_SLICE.xi, JLAB_SLICE.t, JLAB_SLICE.Q2)
            c20 = form_factors(posterior, "C20", "charge-weighted", -0.3, 4).iloc[0]
            scores = score(posterior, JLAB_SLICE, values, Channel())
            rows.append(scores | {"C20": c20["mean"], "C20_sd": c20["sd"]})
        print(name, pd.DataFrame(rows).mean().round(3).to_dict())


if __name__ == "__main__":
    run_parts(__doc__, functions, world_replicas, given_truths, jlab_with_lattice)

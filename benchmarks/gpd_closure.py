"""Closure of the default GPD method on families of truths, and of all methods on known ones."""

import argparse
import time
from dataclasses import replace

import pandas as pd
import torch
from gpd_truths import ALL_KINDS, OTHER_FAMILIES, TUNING_FAMILIES, pseudo_data, random_truth, shadow
from tqdm import tqdm

from sbi_vm.gpd.closure import closure_points, score
from sbi_vm.gpd.data import Channel, GPDData
from sbi_vm.gpd.fit import method_named
from sbi_vm.gpd.gaussian import GaussianPosterior
from sbi_vm.gpd.posterior import WithClosureError
from sbi_vm.gpd.pvdnn import PVSettings, fit_pvdnn
from sbi_vm.papers.gpd_slices import exact_data
from sbi_vm.simulators.gpd.goloskokov_kroll import goloskokov_kroll
from sbi_vm.simulators.gpd.operators import GPD, Functionals, Kind, SubtractedRule
from sbi_vm.simulators.gpd.spectator import spectator

Q2 = torch.tensor(4.0)
SLICE = (torch.logspace(-2, -0.3, 12), torch.tensor(-0.3), Q2)
GRID = (*torch.cartesian_prod(torch.linspace(0.05, 0.4, 8), torch.linspace(-0.8, -0.1, 4)).T, Q2)


JLAB_T = torch.tensor([-0.25, -0.35, -0.5, -0.7])
JLAB = (*torch.cartesian_prod(torch.linspace(0.07, 0.25, 6), JLAB_T).T, Q2)
_X = (torch.arange(50).double() + 0.5) / 50
JLAB_SLICE = Functionals(
    torch.full(_X.shape, Kind.VALUE), _X, 0 * _X + 0.2, 0 * _X - 0.3, 0 * _X + 4
)


def closure(method: str, truth: GPD, data: GPDData) -> dict[str, float]:
    start, points = time.process_time(), closure_points(data)
    posterior, values = method_named(method)(data), truth(points.x, points.xi, points.t, points.Q2)
    scores = score(posterior, points, values, Channel())
    if method != "gaussian":
        posterior = WithClosureError(posterior.members, reference=GaussianPosterior(data))
        scores = score(posterior, points, values, Channel()) | {"own_band_1": scores["coverage_1"]}
    return scores | {
        "chi2_per_datum": data.chi2(posterior.predict(data)) / len(data),
        "cpu_seconds": time.process_time() - start,
    }


def jlab_data(truth: GPD) -> GPDData:
    """CFFs with errors of 5% of their modulus, and moments with errors of 5%."""
    functionals = Functionals.grid(ALL_KINDS, *JLAB)
    exact = replace(functionals, rule=SubtractedRule(64, 120))(truth)
    errors = 0.05 * exact.abs().view(len(ALL_KINDS), -1)
    errors[:2] = errors[:2].norm(dim=0)
    errors = errors.flatten()
    return GPDData.of_one_function(functionals, exact + errors * torch.randn_like(exact), errors)


def families() -> None:
    """H⁺(x) at ξ = 0.2 and t = −0.3, from CFFs in JLab's range, alone and with moments."""
    points = JLAB_SLICE
    rows = []
    for family, draw in tqdm((TUNING_FAMILIES | OTHER_FAMILIES).items()):
        for truth in (draw() for _ in range(20)):
            data, values = jlab_data(truth), truth(points.x, points.xi, points.t, points.Q2)
            for name, kept in (("CFFs", data.select(data.functionals.kind < 0)), ("all", data)):
                scores = score(GaussianPosterior(kept), points, values, Channel())
                rows.append({"family": family, "data": name, **scores})
    summary = (
        pd.DataFrame(rows)
        .groupby(["family", "data"], sort=False)
        .agg(
            error=("error", "median"),
            coverage_1=("coverage_1", "mean"),
            coverage_2=("coverage_2", "mean"),
            worst_2=("coverage_2", "min"),
        )
    )
    print(summary.to_string(float_format="{:.2f}".format))


def random_truths() -> None:
    layouts = {"one slice of 12 ξ": (ALL_KINDS, *SLICE), "8 ξ × 4 t": (ALL_KINDS, *GRID)}
    layouts["8 ξ × 4 t, Re alone"] = (ALL_KINDS[:1], *GRID)
    for name, layout in layouts.items():
        truths = [random_truth() for _ in range(40)]
        table = pd.DataFrame(closure("gaussian", f, pseudo_data(f, *layout)) for f in truths)
        print(
            f"{name}, 40 truths: median error {table['error'].median():.3f}, coverage "
            f"{table['coverage_1'].mean():.3f} at 1σ and {table['coverage_2'].mean():.3f} at 2σ"
        )


def all_methods() -> None:
    gk = goloskokov_kroll()
    hidden = shadow(gk, 0.3, torch.ones(1))
    cases = {
        "GK": (gk, ALL_KINDS),
        "rippled": (random_truth(), ALL_KINDS),
        "GK, Re alone": (gk, [int(Kind.REAL)]),
        "GK + shadow": (lambda *point: gk(*point) + hidden(*point), ALL_KINDS),
        "spectator, CFFs": (spectator(), ALL_KINDS[:2]),
    }
    rows = {}
    for name, (truth, kinds) in cases.items():
        data = pseudo_data(truth, kinds, *SLICE)
        rows |= {(name, m): closure(m, truth, data) for m in ("gaussian", "pvdnn", "nngpd", "ddpm")}
    print(pd.DataFrame.from_dict(rows, "index").to_string(float_format="{:.2f}".format))


def networks() -> None:
    """`nngpd` on its paper's range, without noise; and both networks on GK and on another truth."""
    low, high = torch.tensor([[0.01, -0.8, 4], [0.5, -0.01, 10]]).double()
    smooth, rippled, gk = spectator("u"), random_truth(), goloskokov_kroll()
    exact = exact_data({True: smooth}, ALL_KINDS, low + (high - low) * torch.rand(1500, 3))
    cases = [("spectator", "nngpd", smooth, exact)]
    cases += [("GK", m, gk, pseudo_data(gk, ALL_KINDS, *SLICE)) for m in ("nngpd", "pvdnn")]
    cases += [("rippled", "nngpd", rippled, pseudo_data(rippled, ALL_KINDS, *SLICE))]
    for name, method, truth, data in cases:
        scores = closure(method, truth, data)
        print(name, method, {key: round(value, 3) for key, value in scores.items()}, flush=True)


def replicas() -> None:
    data = pseudo_data(goloskokov_kroll(), ALL_KINDS[:2], *SLICE)
    fit_pvdnn(data, PVSettings(replicas=1, steps=5, form="shapes"), progress=False)
    for name, (size, repeats) in {"as one batch": (200, 1), "in a loop": (1, 200)}.items():
        start = time.process_time()
        for _ in range(repeats):
            fit_pvdnn(data, PVSettings(replicas=size, steps=40, form="shapes"), progress=False)
        print(f"200 PV replicas, 40 steps, {name}: {time.process_time() - start:.1f} s")


def main() -> None:
    parts = {
        part.__name__: part for part in (families, random_truths, networks, all_methods, replicas)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--seed", type=int, default=2027)
    options = parser.parse_args()
    for name in options.parts:
        torch.manual_seed(options.seed)
        parts[name]()


if __name__ == "__main__":
    main()

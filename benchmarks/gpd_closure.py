"""Closure of the default GPD method over random truths, and of all methods on four known ones."""

import argparse
import time

import pandas as pd
import torch
from gpd_truths import ALL_KINDS, pseudo_data, radon, random_truth
from torch import Tensor

from sbi_vm.gpd.closure import closure_points, score
from sbi_vm.gpd.data import Channel, GPDData
from sbi_vm.gpd.fit import method_named
from sbi_vm.gpd.pvdnn import PVSettings, fit_pvdnn
from sbi_vm.simulators.gpd.goloskokov_kroll import goloskokov_kroll
from sbi_vm.simulators.gpd.operators import GPD, Functionals, Kind
from sbi_vm.simulators.gpd.spectator import spectator

Q2 = torch.tensor(4.0)
SLICE = (torch.logspace(-2, -0.3, 12), torch.tensor(-0.3), Q2)
GRID = (*torch.cartesian_prod(torch.linspace(0.05, 0.4, 8), torch.linspace(-0.8, -0.1, 4)).T, Q2)


def closure(method: str, truth: GPD, data: GPDData) -> dict[str, float]:
    start, points = time.perf_counter(), closure_points(data)
    posterior = method_named(method)(data)
    scores = score(posterior, points, truth(points.x, points.xi, points.t, points.Q2), Channel())
    seconds = time.perf_counter() - start
    return scores | {
        "chi2_per_datum": data.chi2(posterior.predict(data)) / len(data),
        "seconds": seconds,
    }


def shadow() -> GPD:
    """A polynomial double distribution with 30% of GK's peak, which none of the data can see."""
    i, j = torch.cartesian_prod(torch.arange(12), torch.arange(7)).T.double()[..., None, None, None]

    def terms(x: Tensor, xi: Tensor, t: Tensor, Q2: Tensor) -> Tensor:
        def polynomials(beta: Tensor, z: Tensor, t: Tensor, Q2: Tensor) -> Tensor:
            waves = torch.cos(i * (2 * beta - 1).acos()) * torch.cos(2 * j * z.acos())
            return beta * (1 - beta) ** 3 * (1 - z**2) * waves

        return radon(polynomials, x, xi, t, Q2)

    seen = Functionals.grid(ALL_KINDS, torch.linspace(0.01, 0.9, 24), *SLICE[1:])(terms, 2)
    seen /= seen.norm(dim=0)
    vectors, values, _ = torch.linalg.svd(seen)
    null = vectors[:, int((values > 1e-9 * values[0]).sum()) :]
    x = torch.linspace(0.01, 0.99, 50).double()[None]
    at = (x, *torch.tensor([0.2, -0.3, 4.0]).double())
    peak = goloskokov_kroll()(*at).abs().max()
    # The smoothest direction is the one that stays largest.
    weights = null @ torch.linalg.svd(null.T @ terms(*at)[:, 0]).U[:, 0]
    weights *= 0.3 * peak / (weights @ terms(*at)[:, 0]).abs().max()

    def gpd(x: Tensor, *point: Tensor) -> Tensor:
        columns = [part.reshape(1, -1) for part in torch.broadcast_tensors(x, *point)]
        chunks = zip(*(column.split(256, 1) for column in columns), strict=True)
        return torch.cat([weights @ terms(*chunk)[:, 0] for chunk in chunks]).view_as(x)

    cff = Functionals.grid(ALL_KINDS, *SLICE)
    change = (cff(gpd) / cff(goloskokov_kroll())).abs().max()
    print(f"the shadow changes the data by at most {change:.1e}")
    return gpd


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
    gk, hidden = goloskokov_kroll(), shadow()
    cases = {
        "GK": (gk, ALL_KINDS),
        "GK, Re alone": (gk, [int(Kind.REAL)]),
        "GK + shadow": (lambda *point: gk(*point) + hidden(*point), ALL_KINDS),
        "spectator, CFFs": (spectator(), ALL_KINDS[:2]),
    }
    rows = {}
    for name, (truth, kinds) in cases.items():
        data = pseudo_data(truth, kinds, *SLICE)
        rows |= {(name, m): closure(m, truth, data) for m in ("gaussian", "pvdnn", "nngpd", "ddpm")}
    print(pd.DataFrame.from_dict(rows, "index").to_string(float_format="{:.2f}".format))


def replicas() -> None:
    data = pseudo_data(goloskokov_kroll(), ALL_KINDS[:2], *SLICE)
    fit_pvdnn(data, PVSettings(replicas=1, steps=5), progress=False)
    for name, (size, repeats) in {"as one batch": (200, 1), "in a loop": (1, 200)}.items():
        start = time.perf_counter()
        for _ in range(repeats):
            fit_pvdnn(data, PVSettings(replicas=size, steps=40), progress=False)
        print(f"200 PV replicas, 40 steps, {name}: {time.perf_counter() - start:.1f} s")


def main() -> None:
    parts = {part.__name__: part for part in (random_truths, all_methods, replicas)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--seed", type=int, default=2027)
    options = parser.parse_args()
    for name in options.parts:
        torch.manual_seed(options.seed)
        parts[name]()


if __name__ == "__main__":
    main()

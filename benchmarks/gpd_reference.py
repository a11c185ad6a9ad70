"""GPD forward maps against reference values, their speed, and all methods on the real tables."""

import argparse
import resource
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
from gpd_truths import ALL_KINDS

from sbi_vm import gpd_cff, gpd_fit
from sbi_vm.priors import BasisPrior, DoubleDistributionPrior
from sbi_vm.simulators import BasisSimulator, DoubleDistributionSimulator
from sbi_vm.simulators.gpd.goloskokov_kroll import goloskokov_kroll, pion_pole
from sbi_vm.simulators.gpd.operators import Functionals, compton_form_factor


def random_points(count: int) -> tuple[torch.Tensor, ...]:
    u = torch.rand(3, count).double()
    return 0.001 * 500 ** u[0], -0.05 - 0.75 * u[1], 2 + 8 * u[2]


def accuracy(folder: Path) -> None:
    reference = pd.read_csv(folder / "gk_cff_reference.csv")
    ours = gpd_cff(reference)
    ours["ReEtnonpole"] = (
        ours.pop("ReEt") - pion_pole(*torch.tensor(ours[["xi", "t"]].to_numpy()).T).numpy()
    )
    worst = max(abs(ours[name] / reference[f"{name}_exact"] - 1).max() for name in ours.columns[3:])
    print(f"largest relative difference from the exact CFFs: {worst:.1e}")


def speed(folder: Path) -> None:
    from gepard import DataPoint  # needs `pip install gepard`
    from gepard.gk import GoloskokovKrollCFF

    threads, gk = torch.get_num_threads(), goloskokov_kroll()
    torch.set_num_threads(1)
    compton_form_factor(gk, *random_points(10))
    points, start = random_points(1000), time.process_time()
    values = compton_form_factor(gk, *points).real
    print(f"Re H of GK, one core: {time.process_time() - start:.3f} ms a point")

    theory, start = GoloskokovKrollCFF(), time.process_time()
    theirs = [
        theory.ReH(DataPoint(xB=2 * xi / (1 + xi), t=t, Q2=Q2))
        for xi, t, Q2 in torch.stack(points, 1).tolist()
    ]
    print(f"Gepard: {time.process_time() - start:.3f} ms a point")
    print(f"median relative difference {np.median(abs(theirs / values.numpy() - 1)):.0e}")
    torch.set_num_threads(threads)

    data = Functionals.grid(ALL_KINDS[:2], *random_points(100))
    for prior, kind in (
        (DoubleDistributionPrior(), DoubleDistributionSimulator),
        (BasisPrior(), BasisSimulator),
    ):
        simulator, theta = kind(data, torch.ones(len(data)).double()), prior.sample((200_000,))
        start = time.process_time()
        simulator(theta)
        print(f"{kind.__name__}: {len(theta) / (time.process_time() - start):.0f} a second")


def large(folder: Path) -> None:
    axes = np.linspace(0.01, 0.5, 61), np.linspace(-0.8, -0.01, 31), np.linspace(4, 10, 5)
    points = pd.MultiIndex.from_product(axes, names=["xi", "t", "Q2"]).to_frame(index=False)
    exact = Functionals.grid(ALL_KINDS, *torch.tensor(points.to_numpy()).T)(goloskokov_kroll())
    errors = 0.05 * exact.abs().view(5, -1).numpy()
    values = exact.view(5, -1).numpy() + errors * np.random.default_rng(0).normal(size=errors.shape)
    cff = points.assign(ReH=values[0], ImH=values[1], ReH_err=errors[0], ImH_err=errors[1])
    moments = pd.concat(
        points.assign(n=2 * i - 2, value=values[i], err=errors[i]) for i in (2, 3, 4)
    )
    report("9,455 points", "gaussian", cff, moments)
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GB")


def two_thousand(folder: Path) -> None:
    """Random points, with Re and Im of H and then of all four CFFs."""
    points = pd.DataFrame(torch.stack(random_points(2000), 1).numpy(), columns=["xi", "t", "Q2"])
    table = gpd_cff(points)
    for gpds in (["H"], ["H", "E", "Ht", "Et"]):
        for gpd in gpds:
            errors = 0.05 * np.hypot(table[f"Re{gpd}"], table[f"Im{gpd}"])
            table[f"Re{gpd}_err"] = table[f"Im{gpd}_err"] = errors
        with TemporaryDirectory() as scratch:
            start = time.process_time()
            result = gpd_fit(table)
            fitted = time.process_time() - start
            result.save(scratch)
        print(f"2,000 points, {gpds}: {fitted:.1f} s, {time.process_time() - start:.1f} s saved")


def report(name: str, method: str, *tables: pd.DataFrame | None) -> None:
    start = time.process_time()
    result = gpd_fit(*tables, method=method, progress=False)
    seconds = time.process_time() - start
    print(
        f"{name}, {method}: χ² = {result.chi2:.0f} for {len(result.data)} data, {seconds:.1f} s",
        result.closure or "",
    )


def real_tables(folder: Path) -> dict[str, pd.DataFrame]:
    names = {"x_b": "xB", "q_squared": "Q2", "ReH_std": "ReH_err", "ImH_std": "ImH_err"}
    jlab = pd.read_csv(folder / "uva_cff_replica_bands.csv").rename(
        columns=names | {"cov_ReH_ImH": "ReH_ImH_cov"}
    )
    return {"world replicas": pd.read_csv(folder / "partons_nn2019_cff_replicas.csv"), "JLab": jlab}


def lattice_table(folder: Path) -> pd.DataFrame:
    """Lattice moments and elastic form factors of the quarks."""
    gump = pd.read_csv(folder / "gump_GFFdata.csv").query("flavor != 'g'")
    return gump.rename(columns={"f": "value", "delta f": "err"}).assign(
        n=gump["j"] + 1,
        xi=0,
        Q2=gump["mu"] ** 2,
        gpd=gump["GPD type"].map(dict(enumerate(["H", "E", "Ht", "Et"]))),
        flavor=gump["flavor"].replace({"S": "u+d", "NS": "u-d"}),
    )


def default(folder: Path) -> None:
    lattice = lattice_table(folder)
    tables = real_tables(folder)
    for name, table in tables.items():
        report(name, "gaussian", table)
    report("lattice moments", "gaussian", None, lattice)
    report("world replicas and lattice moments", "gaussian", tables["world replicas"], lattice)


def networks(folder: Path) -> None:
    for name, table in real_tables(folder).items():
        for method in ("pvdnn", "nngpd", "ddpm"):
            report(name, method, table)


def run_parts(description: str, *available: Callable[[Path], None]) -> None:
    """Those that the command line names, on its folder of tables."""
    parts = {part.__name__: part for part in available}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the folder that holds gpd/")
    parser.add_argument("parts", nargs="*", default=list(parts))
    options = parser.parse_args()
    torch.manual_seed(0)
    for name in options.parts:
        parts[name](options.data / "gpd")


if __name__ == "__main__":
    run_parts(__doc__, large, two_thousand, accuracy, speed, default, networks)

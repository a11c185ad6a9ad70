"""Time and peak memory of every feature, through Python and the command line, and of the peers."""

import argparse
import re
import shutil
from functools import partial
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
from measuring import by_command, by_python, timed
from peers import TIER, iminuit_fit, laddu_fit

from sbi_vm import fit, generate, gpd_cff
from sbi_vm.papers.experiments import experiment, luminosity_for
from sbi_vm.priors import AmplitudePrior
from sbi_vm.pseudodata.angle_files import to_frame
from sbi_vm.simulators import VectorMesonSimulator
from sbi_vm.simulators.vector_meson.detectors import ToyDetector
from sbi_vm.simulators.vector_meson.lab_events import LabGenerator
from sbi_vm.simulators.vector_meson.models import rho_like
from sbi_vm.simulators.vector_meson.runs import Run

FIFTEEN_BINS = "Q2 = [2.0, 2.08, 2.16, 2.24, 2.32, 2.4]\nminus_t = [0.6, 0.9, 1.2, 1.5]"


def _our_fit(settings: dict[str, object]) -> np.ndarray:
    posterior = fit(settings, cross_checks=False, progress=False).bins[0].posterior
    assert posterior.ess >= 1000
    return np.vstack([posterior.theta.mean(0), posterior.theta])


def _with_events(theta: torch.Tensor, events: float) -> dict[str, object]:
    """Whatever the size of the amplitudes."""
    trial = experiment(TIER, theta, luminosity_for(TIER, 1e4), 1, ToyDetector())
    shortfall = 1e4 / sum(len(run["data"]) for run in trial["run"])
    return experiment(TIER, theta, luminosity_for(TIER, events * shortfall), 20, ToyDetector())


def one_bin(folder: Path) -> None:
    """Median times, and the pull RMS of the natural-parity amplitudes."""
    _our_fit(_with_events(AmplitudePrior().sample(), 1e3))
    for events, truths in ((1e4, 9), (1e5, 3), (1e6, 3)):
        fits = {"sbi-vm": _our_fit, "iminuit": iminuit_fit}
        fits |= {"laddu": laddu_fit} if events < 1e6 else {}
        seconds, pulls = ({name: [] for name in fits} for _ in range(2))
        for theta in AmplitudePrior().sample((truths,)):
            settings = _with_events(theta, events)
            for name, fitter in fits.items():
                taken, rows = timed(partial(fitter, settings))
                seconds[name].append(taken)
                pulls[name].append(((rows[0] - theta.numpy()) / rows[1:].std(0))[:9])
        for name in fits:
            rms = np.sqrt(np.mean(np.square(pulls[name])))
            print(f"{events:.0e} events, {name}: {np.median(seconds[name]):.2f} s, pulls {rms:.1f}")


def simulation(folder: Path) -> None:
    for tier, count in (("unpolarized", 200_000), ("full", 20_000)):
        job = partial(VectorMesonSimulator(tier), AmplitudePrior(tier).sample((count,)))
        print(f"simulations a second, {tier}: {count / timed(job)[0]:,.0f}")
    generators = [LabGenerator(Run(10.6, 0.85), "rho0", rho_like) for _ in range(5)]
    rates = sorted(1e6 / timed(partial(generator.events, 1e6))[0] for generator in generators)
    print("unweighted events a second: {2:,.0f} ({0:,.0f} to {4:,.0f})".format(*rates))


def _set_bins(path: Path, bins: str) -> None:
    path.write_text(re.sub(r"minus_t = \[.*\]", bins, path.read_text(), count=1))


def _both(name: str, words: str, call: str, folder: Path) -> None:
    costs = []
    for measure, job in ((by_command, words), (by_python, f"sbi_vm.{call}")):
        shutil.rmtree(folder / "out", ignore_errors=True)
        costs.append(measure(job, folder))
    print("| {} | {} | {} |".format(name, *costs))


def whole_analysis(folder: Path) -> None:
    """15 bins of 10,000 events, at three energies, with the report."""
    for tier in ("unpolarized", "full"):
        # A fifth of the events lie beyond these bins.
        path = generate(folder / tier, tier=tier, meson="rho0", events=175_000, progress=False)
        _set_bins(path, FIFTEEN_BINS)
        _both(f"15 bins, {tier}", f"fit {path} -o out", f"fit('{path}').save('out')", folder)


def streaming(folder: Path) -> None:
    for events in (10**6, 10**7):
        path = generate(folder / "large", events=events, mc_factor=10, progress=False)
        one_bin = "minus_t = [0.6, 1.8]"
        for name, bins in (("one bin", one_bin), ("15 bins", FIFTEEN_BINS.replace("1.5]", "1.8]"))):
            _set_bins(path, bins)
            print(f"{events:.0e} events, {name}: {by_command(f'fit {path} -o out', folder)}")
        shutil.rmtree(path.parent)


def start_up(folder: Path) -> None:
    (folder / "wrong.toml").write_text("mesn = 'phi'")
    print(f"--help: {by_command('--help', folder)}")
    print(f"an error in the settings: {by_command('fit wrong.toml', folder, status=2)}")


def _write_gpd_tables(folder: Path, count: int) -> None:
    low, high = np.array([[0.05, -0.9, 2], [0.3, -0.5, 6]])
    points = pd.DataFrame(low + (high - low) * torch.rand(count, 3).numpy())
    table = gpd_cff(points.set_axis(["xi", "t", "Q2"], axis=1)).loc[:, :"ImH"]
    errors = 0.05 * table["ImH"]
    table.assign(ReH_err=errors, ImH_err=errors).to_csv(folder / "cff.csv", index=False)


def features(folder: Path) -> None:
    """The other commands, on a small and a large input."""
    both = partial(_both, folder=folder)
    for count in (10**4, 10**5):
        both(
            f"generate, {count:,} events",
            f"generate -o out --events {count}",
            f"generate('out', events={count})",
        )
        for kind in ("root", "lund"):
            both(
                f"generate, {count:,} events as {kind}",
                f"generate -o out --events {count} --mc-factor 5 --format {kind}",
                f"generate_lab('out', events={count}, mc_factor=5, file_format='{kind}')",
            )
            shutil.rmtree(folder / "lab", ignore_errors=True)
            (folder / "out").rename(folder / "lab")
            for method in ("auto", "ml") if kind == "root" else ("auto",):
                both(
                    f"fit of those, {method}",
                    f"fit lab/analysis.toml -o out --method {method}",
                    f"fit('lab/analysis.toml', method='{method}').save('out')",
                )
    table = files("sbi_vm") / "data/compass_rho0_sdme.csv"
    both("fit-sdme, COMPASS", f"fit-sdme {table} -o out", f"fit_sdme('{table}').save('out')")
    for count in (5000, 50_000):
        both(
            f"train, {count:,} simulations",
            f"train -o out --simulations {count}",
            f"train('out', simulations={count})",
        )
    for count in (30_000, 300_000):
        generator = LabGenerator(Run(10.6), "phi")
        sample = generator.detect(generator.events(count), keep_lost=True)
        to_frame(sample).to_parquet(folder / "mc.parquet")
        both(
            f"train-surrogate, {count:,} events",
            "train-surrogate mc.parquet -o out",
            "train_surrogate('mc.parquet').save('out')",
        )
    for count in (20, 2000):
        _write_gpd_tables(folder, count)
        both(f"gpd cff, {count:,} points", "gpd cff cff.csv", "gpd_cff('cff.csv')")
        both(
            f"gpd fit, {count:,} points", "gpd fit cff.csv -o out", "gpd_fit('cff.csv').save('out')"
        )
    load = "from sbi_vm.tasks import load_task; task = load_task('{}'); sbi_vm."
    for name, truths in (("gpd-basis", 500), ("unpolarized", 100)):
        both(
            f"calibrate {name}, {truths} truths",
            f"calibrate {name} -o out --truths {truths}",
            f"calibrate; {load.format(name)}calibrate(task.exact, task.simulator, task.prior, "
            f"num_truths={truths}).save('out')",
        )
    for count in (1000, 10_000):
        both(
            f"compare DDPM and NSF, {count:,} simulations",
            f"compare gpd-basis -o out --estimators ddpm,nsf --simulations {count}",
            f"compare; {load.format('gpd-basis')}compare(task.prior, task.simulator, "
            f"['ddpm', 'nsf'], exact=task.exact, num_simulations={count}).save('out')",
        )


def main() -> None:
    jobs = (start_up, simulation, one_bin, whole_analysis, streaming, features)
    parts = {part.__name__: part for part in jobs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--seed", type=int, default=70)
    options = parser.parse_args()
    for name in options.parts:
        torch.manual_seed(options.seed)
        with TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()

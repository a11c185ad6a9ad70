"""Times of the main jobs, through Python and the command line."""

import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import numpy as np
import torch
from peers import TIER, iminuit_fit
from toy_study import experiment, luminosity_for

from sbi_vm import fit, generate
from sbi_vm.priors import AmplitudePrior
from sbi_vm.simulators import VectorMesonSimulator
from sbi_vm.simulators.vector_meson.detectors import ToyDetector
from sbi_vm.simulators.vector_meson.lab_events import LabGenerator
from sbi_vm.simulators.vector_meson.models import rho_like
from sbi_vm.simulators.vector_meson.runs import Run

Outcome = TypeVar("Outcome")
COMMAND = Path(sys.executable).with_name("sbi-vm")


def timed(job: Callable[[], Outcome]) -> tuple[float, Outcome]:
    start = time.perf_counter()
    outcome = job()
    return time.perf_counter() - start, outcome


def command(*arguments: object) -> float:
    return timed(partial(subprocess.run, [COMMAND, *map(str, arguments)], capture_output=True))[0]


def one_bin(events: float, truths: int) -> None:
    rows = []
    for theta in AmplitudePrior().sample((truths,)):
        settings = experiment(TIER, theta, luminosity_for(TIER, events), 20, ToyDetector())
        ours, result = timed(partial(fit, settings, cross_checks=False, progress=False))
        theirs, replicas = timed(partial(iminuit_fit, settings))
        draws, truth = result.bins[0].posterior.theta.numpy(), theta.numpy()
        pulls = (draws.mean(0) - truth) / draws.std(0), (replicas[0] - truth) / replicas[1:].std(0)
        rows.append([ours, theirs, *(np.sqrt(np.mean(pull[:9] ** 2)) for pull in pulls)])
    layout = (
        "one bin, {:.0e} events: {:.2f} s against iminuit's {:.2f} s; pull RMS {:.1f} and {:.1f}"
    )
    print(layout.format(events, *np.median(rows, 0)), flush=True)


def whole_analysis(folder: Path, tier: str) -> None:
    path = generate(folder / tier, tier=tier, meson="rho0", events=150_000, progress=False)
    bins = "Q2 = [2.0, 2.08, 2.16, 2.24, 2.32, 2.4]\nminus_t = [0.6, 0.9, 1.2, 1.5]"
    path.write_text(path.read_text().replace("minus_t = [0.6, 0.9, 1.2, 1.5, 1.8]", bins))
    seconds = command("fit", path, "-o", folder / tier)
    assert (folder / tier / "report.html").exists()
    print(f"15 bins from files, {tier}: {seconds:.0f} s", flush=True)


def main() -> None:
    torch.manual_seed(70)
    for events, truths in ((1e4, 7), (1e5, 3), (1e6, 1)):
        one_bin(events, truths)
    for tier, count in (("unpolarized", 100_000), ("full", 10_000)):
        job = partial(VectorMesonSimulator(tier), AmplitudePrior(tier).sample((count,)))
        print(f"simulations a second, {tier}: {count / timed(job)[0]:,.0f}")
    seconds, found = timed(partial(LabGenerator(Run(10.6, 0.85), "rho0", rho_like).events, 500_000))
    print(f"unweighted events a second: {len(found['t']) / seconds:,.0f}")
    with TemporaryDirectory() as scratch:
        (Path(scratch) / "wrong.toml").write_text("mesn = 'phi'")
        print(f"--help: {command('--help'):.2f} s", end="; ")
        print(f"an error in the settings: {command('fit', Path(scratch) / 'wrong.toml'):.2f} s")
        for tier in ("unpolarized", "full"):
            whole_analysis(Path(scratch), tier)


if __name__ == "__main__":
    main()

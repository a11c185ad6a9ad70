"""Calibration of `fit` under real conditions, in the unpolarized tier."""

import argparse
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from joblib import Parallel, delayed
from toy_study import pulls_and_coverage

from sbi_vm import InputError, fit
from sbi_vm.papers.experiments import experiment, luminosity_for
from sbi_vm.priors import AmplitudePrior
from sbi_vm.pseudodata.angle_files import to_frame
from sbi_vm.seeding import seeded
from sbi_vm.simulators.vector_meson.amplitudes import TIERS
from sbi_vm.simulators.vector_meson.detectors import ToyDetector
from sbi_vm.simulators.vector_meson.lab_events import LabGenerator
from sbi_vm.simulators.vector_meson.observables import cross_sections
from sbi_vm.simulators.vector_meson.runs import clas12_runs

TIER = TIERS["unpolarized"]


@dataclass(frozen=True)
class Condition:
    events: float = 1e4
    mc_factor: float = 20
    background: float = 0
    luminosity_error: float = 0


CONDITIONS = {
    "100 events": Condition(events=100, mc_factor=200),
    "1e4 events": Condition(),
    "1e6 events": Condition(events=1e6, mc_factor=2),
    "30% background": Condition(background=0.3),
    "MC = data": Condition(mc_factor=1),
    "3% luminosity": Condition(luminosity_error=0.03),
}


def with_background(data: pd.DataFrame, generator: LabGenerator, share: float) -> pd.DataFrame:
    """Isotropic events under the peak, less a sideband twice as wide."""
    flat = to_frame(generator.monte_carlo(12 * len(data))).drop(columns="weight")
    expected = len(data) * share / (1 - share)
    under, beside = (int(torch.poisson(torch.tensor(n * expected))) for n in (1, 2))
    extra = flat.iloc[: under + beside].assign(
        helicity=torch.randint(2, (under + beside,)).numpy() * 2 - 1,
        weight=np.repeat([1, -0.5], [under, beside]),
    )
    return pd.concat([data.assign(weight=1.0), extra], join="inner")


def one_truth(condition: Condition, seed: int, index: int) -> tuple[np.ndarray, ...] | None:
    torch.set_num_threads(1)
    with seeded(seed, index):
        theta, luminosity = AmplitudePrior().sample(), luminosity_for(TIER, condition.events)
        tables = []
        for run in clas12_runs(TIER):
            actual = luminosity * (1 + condition.luminosity_error * float(torch.randn(())))
            (table,) = experiment(TIER, theta, actual, condition.mc_factor, ToyDetector(), [run])[
                "run"
            ]
            if condition.background:
                table["data"] = with_background(
                    table["data"], LabGenerator.of_angles(run), condition.background
                )
            tables.append(
                table | {"luminosity": luminosity, "luminosity_error": condition.luminosity_error}
            )
    try:
        result = fit(
            {"meson": "phi", "run": tables}, cross_checks=False, seed=index, progress=False
        )
    except InputError:
        return None
    (fitted,) = result.bins
    sigmas = torch.tensor(fitted.draws[["sigma_T", "sigma_L"]].to_numpy())
    sigma_pulls, _ = pulls_and_coverage(
        sigmas, torch.stack(cross_sections(TIER.amplitudes(theta))[:2])
    )
    flags = np.array([bool(result.problems), fitted.posterior.route.startswith("network")])
    return *pulls_and_coverage(fitted.posterior.theta, theta), sigma_pulls, flags


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conditions", nargs="+", default=list(CONDITIONS), choices=CONDITIONS)
    parser.add_argument("--truths", type=int, default=200)
    parser.add_argument("--seed", type=int, default=61)
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    for name in options.conditions:
        tasks = (
            delayed(one_truth)(CONDITIONS[name], options.seed, i) for i in range(options.truths)
        )
        rows = [row for row in Parallel(options.jobs)(tasks) if row]
        pull, covered, sigma_pulls, flags = map(np.stack, zip(*rows, strict=True))
        print(
            f"{name}: {len(rows)} fitted, {flags[:, 0].sum()} with a failed check, "
            f"{flags[:, 1].mean():.0%} from the network; pull RMS {np.sqrt(np.mean(pull**2)):.3f}, "
            f"coverage {covered.mean():.3f}, mean σ_T and σ_L pulls {sigma_pulls.mean(0).round(2)}",
            flush=True,
        )


if __name__ == "__main__":
    main()

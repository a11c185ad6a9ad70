"""The shipped models, alone and corrected, against the exact sampler on the same likelihood."""

import argparse
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from toy_study import pulls_and_coverage

from sbi_vm import AmplitudeModel
from sbi_vm.amplitudes.likelihood.density import Likelihood
from sbi_vm.amplitudes.posterior.exact import exact_posterior
from sbi_vm.amplitudes.posterior.routes import auto_posterior
from sbi_vm.papers.experiments import experiment, likelihood_of, luminosity_for
from sbi_vm.priors import AmplitudePrior
from sbi_vm.seeding import seeded
from sbi_vm.simulators.vector_meson.amplitudes import TIERS, Tier
from sbi_vm.simulators.vector_meson.detectors import Detector, ToyDetector
from sbi_vm.simulators.vector_meson.family import random_detector
from sbi_vm.simulators.vector_meson.runs import Run, clas12_runs

HELD_OUT: dict[str, Callable[[], Detector]] = {
    "six-sector": lambda: random_detector("six-sector"),
    "3, 10 or 12 sectors": lambda: random_detector("held-out stress"),
    "14° smearing": lambda: ToyDetector(
        cos_theta_resolution=0.14, azimuth_resolution=math.radians(14)
    ),
}
# Events, beam polarization, target polarization, and whether there is only one beam energy.
MULTIMODAL = [
    (1e4, 0, 0.02, False),
    (1e5, 0.01, 0.01, False),
    (3e3, 0.1, 0.05, True),
    (1e4, 0, 0.8, True),
]


def one_bin(
    tier: Tier, detector: Detector, events: float = 1e4, runs: list[Run] | None = None
) -> tuple[Tensor, Likelihood]:
    theta, luminosity = AmplitudePrior(tier.name).sample(), luminosity_for(tier, events)
    mc_factor = min(10, 4e5 / events)
    return theta, likelihood_of(experiment(tier, theta, luminosity, mc_factor, detector, runs))


def scores(tier: Tier, draws: Tensor, exact: Tensor) -> np.ndarray:
    """Width and shift; of the natural-parity amplitudes in the unpolarized tier."""
    both = torch.stack([draws.std(0), (draws.mean(0) - exact.mean(0)).abs()]) / exact.std(0)
    return both[:, : 9 if tier.name == "unpolarized" else None].numpy()


def medians(rows: list[np.ndarray]) -> str:
    return "width {:.3f}, shift {:.2f}σ".format(*np.median(np.concatenate(rows, 1), 1))


def nominal(tier: Tier, truths: int) -> None:
    model, found, seconds, routes = AmplitudeModel.shipped(tier.name), defaultdict(list), [], []
    auto_posterior(one_bin(tier, ToyDetector())[1])
    for _ in range(truths):
        _, likelihood = one_bin(tier, ToyDetector())
        start = time.perf_counter()
        exact = exact_posterior(likelihood).theta
        middle = time.perf_counter()
        auto = auto_posterior(likelihood)
        seconds.append((middle - start, time.perf_counter() - middle))
        routes.append(auto.route)
        found["auto"].append(scores(tier, auto.theta, exact))
        found["network"].append(scores(tier, model.propose(likelihood).sample(4096), exact))
    for name, rows in found.items():
        print(f"  {name}: {medians(rows)}")
    for name, (slow, fast) in {
        "median": np.median(seconds, 0),
        "mean": np.mean(seconds, 0),
    }.items():
        print(f"  {name} time: exact {slow:.3f} s, auto {fast:.3f} s, ratio {slow / fast:.2f}")
    print(f"  {dict(Counter(routes))}", flush=True)


def held_out(tier: Tier, truths: int, compared: int) -> None:
    model = AmplitudeModel.shipped(tier.name)
    for name, make_detector in HELD_OUT.items():
        rows, covered, distances = [], [], []
        for index in range(truths):
            detector = make_detector()
            theta, likelihood = one_bin(tier, detector)
            draws = model.propose(likelihood).sample(2000)
            covered.append(pulls_and_coverage(draws, theta)[1])
            if index < compared:
                rows.append(scores(tier, draws, exact_posterior(likelihood).theta))
                distances.append(model.distance(detector))
        print(f"  {name}: {medians(rows)}, coverage {np.mean(covered):.3f}", end=", ")
        print(f"distance {np.median(distances):.2f}", flush=True)


def multimodal(tier: Tier, truths: int) -> None:
    """The reference has four times the usual particles. A draw has its nearest neighbour's mode."""
    errors, smallest, routes = [], [], []
    for events, beam, target, one_energy in MULTIMODAL * truths:
        runs = [
            replace(
                run,
                beam_polarization=beam,
                target_polarization=target * bool(run.target_polarization),
            )
            for run in clas12_runs(tier)
            if not one_energy or run.beam_energy > 10
        ]
        _, likelihood = one_bin(tier, ToyDetector(), events * (3 if one_energy else 1), runs)
        reference = exact_posterior(likelihood, num_particles=2048)
        weights = reference.mode.bincount() / len(reference.mode)
        if (heavy := weights >= 0.05).sum() > 1:
            auto = auto_posterior(likelihood)
            nearest = torch.cdist(auto.theta.float(), reference.theta[::2].float()).argmin(1)
            found = reference.mode[::2][nearest].bincount(minlength=len(weights)) / len(nearest)
            errors.append(float((found - weights)[heavy].abs().max()))
            smallest.append(float(found[heavy].min()))
            routes.append(auto.route)
    print(f"  {len(errors)} multimodal cases: worst weight error {max(errors):.3f}", end=", ")
    print(f"lightest mode found with {min(smallest):.3f}; {dict(Counter(routes))}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiers", nargs="+", default=list(TIERS))
    parser.add_argument("--parts", nargs="+", default=["nominal", "held-out", "multimodal"])
    parser.add_argument("--seed", type=int, default=55)
    options = parser.parse_args()
    parts = {
        "nominal": lambda tier: nominal(tier, 40),
        "held-out": lambda tier: held_out(tier, 80, 15),
        "multimodal": lambda tier: multimodal(tier, 3),
    }
    torch.set_num_threads(1)
    for name in options.tiers:
        print(name)
        for part in options.parts:
            with seeded(options.seed, list(parts).index(part)):
                parts[part](TIERS[name])


if __name__ == "__main__":
    main()

"""Calibration and interval widths of `fit`, each truth with its own events, MC and detector."""

import argparse
from collections import Counter

import numpy as np
import torch
from joblib import Parallel, delayed
from toy_study import cramer_rao, pulls_and_coverage, varied_detector

from sbi_vm import fit
from sbi_vm.papers.experiments import experiment, luminosity_for
from sbi_vm.priors import AmplitudePrior
from sbi_vm.seeding import seeded
from sbi_vm.simulators.vector_meson.amplitudes import TIERS
from sbi_vm.simulators.vector_meson.detectors import ToyDetector


def one_truth(options: argparse.Namespace, index: int) -> dict[str, np.ndarray]:
    torch.set_num_threads(1)
    tier = TIERS[options.tier]
    with seeded(options.seed, index):
        theta = AmplitudePrior(tier.name).sample()
        if options.no_unnatural:
            theta[["_U" in name for name in tier.parameter_names]] = 0
        # Every other truth has the CLAS12-like detector itself.
        detector = varied_detector() if index % 2 else ToyDetector()
        settings = experiment(
            tier, theta, luminosity_for(tier, options.events), options.mc_factor, detector
        )
        limit = (
            theta * np.nan if options.no_unnatural else cramer_rao(tier, theta, settings, detector)
        )
    if options.shapes_only:
        settings["run"] = [{**run, "luminosity": None} for run in settings["run"]]
    (fitted,) = fit(
        settings, method=options.method, cross_checks=False, seed=index, progress=False
    ).bins
    draws = fitted.posterior.theta
    if options.shapes_only:
        draws, theta = draws / draws.norm(dim=1, keepdim=True), theta / theta.norm()
    low, high = np.quantile(draws, [0.16, 0.84], axis=0)
    pull, covered = pulls_and_coverage(draws, theta)
    return {
        "pull": pull,
        "covered": covered,
        "width": (high - low) / 2 / limit.numpy(),
        "converged": np.array(fitted.posterior.converged),
        "alarm": np.array(fitted.best_fit.goodness.p_value < 1e-3),
        "events": np.array(fitted.kinematics["events"]),
        "route": np.array(fitted.posterior.route),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tier", choices=TIERS)
    parser.add_argument("--method", default="auto")
    parser.add_argument("--truths", type=int, default=500)
    parser.add_argument("--events", type=float, default=10_000)
    parser.add_argument("--mc-factor", type=float, default=50)
    parser.add_argument("--no-unnatural", action="store_true", help="truths with U = 0")
    parser.add_argument("--shapes-only", action="store_true", help="fit without luminosities")
    parser.add_argument("--seed", type=int, default=2030)
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    rows = Parallel(options.jobs)(delayed(one_truth)(options, i) for i in range(options.truths))
    pull, covered, width, converged, alarm, events, route = (
        np.stack([row[key] for row in rows]) for key in rows[0]
    )
    print(vars(options), f"median events {np.median(events):.0f}")
    print(dict(Counter(route.tolist())))
    print(f"converged {converged.mean():.3f}, failed goodness of fit {alarm.mean():.3f}")
    print(f"mean pull of T11 {pull[:, 0].mean():+.3f} ± {pull[:, 0].std() / len(pull) ** 0.5:.3f}")
    if options.no_unnatural:
        return
    rms, widths, coverage = np.sqrt(np.mean(pull**2)), pull.std(0), covered.mean(0)
    print(f"pooled: pull RMS {rms:.3f}, 68% coverage {covered.mean():.3f}")
    print(f"per parameter: pull width {widths.min():.2f} to {widths.max():.2f}", end=", ")
    print(f"coverage {coverage.min():.3f} to {coverage.max():.3f}")
    calibrated = (
        abs(rms - 1) <= 0.05
        and abs(covered.mean() - 0.68) <= 0.03
        and abs(widths - 1).max() <= 0.15
        and abs(coverage - 0.68).max() <= 0.075
    )
    print("calibrated" if calibrated else "NOT calibrated")
    if not options.shapes_only:
        names = TIERS[options.tier].parameter_names
        used = ["_U" not in name or options.tier != "unpolarized" for name in names]
        print(f"median width / Cramér-Rao: {np.median(width[:, used]):.3f}", end=" ")
        print(f"(CLAS12-like alone {np.median(width[::2, used]):.3f})", end="; ")
        print(f"largest median of one parameter {np.median(width[:, used], 0).max():.3f}")


if __name__ == "__main__":
    main()

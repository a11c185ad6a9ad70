"""Time for one bin's exact posterior, given the response; and a check of its effective size."""

import argparse
import time

import numpy as np
import torch

from sbi_vm.amplitudes.posterior.exact import exact_posterior
from sbi_vm.papers.experiments import experiment, likelihood_of, luminosity_for
from sbi_vm.priors import AmplitudePrior
from sbi_vm.seeding import seeded
from sbi_vm.simulators.vector_meson.amplitudes import TIERS
from sbi_vm.simulators.vector_meson.detectors import ToyDetector


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiers", nargs="+", default=list(TIERS))
    parser.add_argument("--truths", type=int, default=20)
    parser.add_argument("--events", type=float, default=10_000)
    options = parser.parse_args()
    for name in options.tiers:
        seconds, sizes, differences = [], [], []
        for index in range(options.truths):
            with seeded(7, index):
                theta = AmplitudePrior(name).sample()
                settings = experiment(
                    TIERS[name],
                    theta,
                    luminosity_for(TIERS[name], options.events),
                    10,
                    ToyDetector(),
                )
                first = exact_posterior(likelihood_of(settings))
                start = time.perf_counter()
                second = exact_posterior(first.likelihood)
                seconds.append(time.perf_counter() - start)
            sizes.append(second.ess)
            differences.append((first.theta.mean(0) - second.theta.mean(0)) / second.theta.std(0))
        # Two independent runs differ by √(2/n) standard deviations, if each has n effective draws.
        observed = 2 / float(torch.stack(differences).square().mean())
        print(
            f"{name}: median {np.median(seconds):.2f} s, worst {max(seconds):.2f} s; smallest "
            f"reported ESS {min(sizes):.0f}; mean ESS from repeated runs {observed:.0f}"
        )


if __name__ == "__main__":
    main()

"""DDPM alone on the unpolarized simulator, against two exact posteriors of generated events."""

import argparse
import time

import torch

from sbi_vm import DDPM, calibrate, fit
from sbi_vm.papers.experiments import experiment
from sbi_vm.simulators.vector_meson.detectors import ToyDetector
from sbi_vm.tasks import load_task


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=235)
    parser.add_argument("--simulations", type=int, default=1_000_000)
    parser.add_argument("--truths", type=int, default=30)
    options = parser.parse_args()
    torch.manual_seed(11)
    task, start = load_task("unpolarized"), time.perf_counter()
    simulator, theta = task.simulator, task.prior.sample((options.simulations,))
    x = simulator(theta)
    print(f"simulated in {time.perf_counter() - start:.0f} s")
    inference, start = DDPM(task.prior, show_progress_bars=False), time.perf_counter()
    inference.append_simulations(theta, x).train(max_seconds=options.seconds)
    print(f"trained in {time.perf_counter() - start:.0f} s")
    posterior = inference.build_posterior()

    network, exact = [], {"given the same moments": [], "given all the events": []}
    for truth in task.prior.sample((options.truths,)):
        settings = experiment(simulator.tier, truth, simulator.luminosity, 20, ToyDetector())
        data = [
            {k: torch.tensor(v.to_numpy()) for k, v in run["data"].items()}
            for run in settings["run"]
        ]
        x_o = simulator.summarize(data)
        network.append(posterior.sample((1000,), x_o))
        exact["given the same moments"].append(task.exact.sample_batched((1000,), x_o[None])[:, 0])
        exact["given all the events"].append(
            fit(settings, cross_checks=False, progress=False).bins[0].posterior.theta
        )
    draws = torch.stack(network, 1)
    for name, parts in exact.items():
        reference = torch.stack(parts, 1)
        width = draws.std(0) / reference.std(0)
        shift = (draws.mean(0) - reference.mean(0)).abs() / reference.std(0)
        print(f"median width and shift against the exact posterior {name}:")
        print(f"  natural parity {width[:, :9].median():.3f}, {shift[:, :9].median():.2f}")
        print(f"  all parameters {width.median():.3f}, {shift.median():.2f}")
    calibration = calibrate(posterior, simulator, num_draws=200, progress=False)
    print(f"pooled 68% coverage {calibration.coverage().mean():.3f}. {calibration.verdict}")


if __name__ == "__main__":
    main()

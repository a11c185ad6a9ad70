"""DDPM with default settings on two moons and SLCP, and its training loop against sbi's."""

import argparse
import time
import warnings
from copy import deepcopy
from pathlib import Path

import numpy as np
import torch
from joblib import Parallel, delayed
from sbi.inference import NPE
from sbi.utils.metrics import c2st
from sbibm_tasks import TASKS, references

from sbi_vm import DDPM
from sbi_vm.ddpm.trainer import SilentTracker


def sbibm_c2st(reference: torch.Tensor, draws: torch.Tensor) -> float:
    size = 10 * draws.shape[1]
    settings = {"hidden_layer_sizes": (size, size), "max_iter": 10_000}
    return float(c2st(reference, draws, classifier="mlp", classifier_kwargs=settings))


def throughput(epochs: int = 3) -> None:
    """The same network and simulations, with each loop's own defaults."""
    prior, simulator = TASKS["slcp"]
    theta = prior.sample((100_000,))
    x = simulator(theta)
    ours = DDPM(prior, show_progress_bars=False).append_simulations(theta, x)
    network = ours.train(max_num_epochs=1)
    theirs = NPE(
        prior, lambda *_: deepcopy(network), tracker=SilentTracker(), show_progress_bars=False
    )
    theirs.append_simulations(theta, x)
    for name, trainer, count in (("DDPM", ours, 4 * epochs), ("sbi's loop", theirs, epochs)):
        start = time.perf_counter()
        with warnings.catch_warnings(action="ignore"):
            trainer.train(max_num_epochs=count)
        rate = trainer.summary["epochs_trained"][-1] * len(theta) / (time.perf_counter() - start)
        print(f"{name}: {rate:.0f} simulations a second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds sbibm/")
    parser.add_argument("parts", nargs="*", default=[*TASKS, "throughput"])
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    torch.manual_seed(5)
    for name in options.parts:
        if name == "throughput":
            throughput()
            continue
        prior, simulator = TASKS[name]
        theta = prior.sample((100_000,))
        inference, start = DDPM(prior, show_progress_bars=False), time.perf_counter()
        inference.append_simulations(theta, simulator(theta)).train()
        seconds = time.perf_counter() - start
        observations, reference = references(options.data, name)
        draws = inference.build_posterior().sample_batched((10_000,), observations, False)
        pairs = zip(reference.unbind(1), draws.unbind(1), strict=True)
        scores = Parallel(options.jobs)(delayed(sbibm_c2st)(*pair) for pair in pairs)
        print(f"{name}: {seconds:.0f} s; C2ST {np.round(scores, 3)}, mean {np.mean(scores):.3f}")


if __name__ == "__main__":
    main()

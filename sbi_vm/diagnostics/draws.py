"""Draws from any sbi posterior, for many observations."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution
from tqdm.auto import tqdm

from sbi_vm.errors import InputError

__all__ = ["Simulator", "draw", "parameter_names", "simulate"]

Simulator = Callable[[Tensor], Tensor]

_ROWS_PER_CALL = 10_000


def parameter_names(prior: Distribution, count: int) -> list[str]:
    return list(getattr(prior, "parameter_names", [f"theta_{index}" for index in range(count)]))


def simulate(simulator: Simulator, theta: Tensor) -> tuple[Tensor, Tensor]:
    """Pairs (theta, x), without the failed simulations that sbi drops from training too."""
    x = torch.as_tensor(simulator(theta), dtype=torch.float32)
    if x.dim() < 2 or len(x) != len(theta):
        raise InputError(
            f"For {len(theta)} rows of theta the simulator gave shape {tuple(x.shape)}. "
            "It must return one row for each."
        )
    valid = x.flatten(1).isfinite().all(1)
    if not valid.any():
        raise InputError("Every simulation holds NaN or infinity. Check the simulator.")
    return theta[valid], x[valid]


def draw(posterior: Any, x: Tensor, count: int, progress: bool = False) -> Tensor:
    """Shape (count, observations, parameters)."""

    def for_batch(batch: Tensor) -> Tensor:
        try:
            return posterior.sample_batched((count,), batch, show_progress_bars=False)
        except NotImplementedError:
            each = [
                posterior.sample((count,), x=one[None], show_progress_bars=False) for one in batch
            ]
            return torch.stack(each, 1)

    batches = x.split(max(1, _ROWS_PER_CALL // count))
    bar = tqdm(batches, "Sampling", disable=not progress, delay=1, leave=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Capping max_sampling_batch_size|torch.triangular_solve")
        return torch.cat([for_batch(batch).detach().cpu() for batch in bar], 1)

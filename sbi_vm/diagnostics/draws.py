"""Simulations, and draws from any sbi posterior, in batches that workers can share."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from sbi_vm.errors import InputError
from sbi_vm.parallel import run_tasks
from sbi_vm.seeding import new_streams

__all__ = ["Simulator", "draw", "draw_batch", "parameter_names", "simulate"]

Simulator = Callable[[Tensor], Tensor]

_ROWS_PER_CALL, _SIMULATIONS_PER_CALL = 10_000, 2000


def parameter_names(prior: Distribution, count: int) -> list[str]:
    return list(getattr(prior, "parameter_names", [f"theta_{index}" for index in range(count)]))


def _simulate_batch(simulator: Simulator, theta: Tensor) -> Tensor:
    x = torch.as_tensor(simulator(theta), dtype=torch.float32, device=theta.device)
    if x.dim() < 2 or len(x) != len(theta):
        raise InputError(
            f"For {len(theta)} rows of theta the simulator gave shape {tuple(x.shape)}. "
            "It must return one row for each."
        )
    return x


def simulate(simulator: Simulator, theta: Tensor, progress: bool = False) -> tuple[Tensor, Tensor]:
    """Pairs (theta, x), without the failed simulations that sbi drops from training too."""
    # Copies, or each worker would be sent all that its batch is a view of.
    tasks = [(simulator, batch.clone()) for batch in theta.split(_SIMULATIONS_PER_CALL)]
    label = "Simulating" if progress else None
    x = torch.cat(run_tasks(_simulate_batch, tasks, new_streams(len(tasks)), label))
    valid = x.flatten(1).isfinite().all(1)
    if not valid.any():
        raise InputError("Every simulation holds NaN or infinity. Check the simulator.")
    return theta[valid], x[valid]


def draw_batch(posterior: Any, x: Tensor, count: int) -> Tensor:
    """Shape (count, observations, parameters), on the CPU."""
    x = x.to(getattr(posterior, "_device", "cpu"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Capping max_sampling_batch_size|torch.triangular_solve")
        try:
            draws = posterior.sample_batched((count,), x, show_progress_bars=False)
        except NotImplementedError:
            each = [posterior.sample((count,), x=one[None], show_progress_bars=False) for one in x]
            draws = torch.stack(each, 1)
    return draws.detach().cpu()


def draw(posterior: Any, x: Tensor, count: int, progress: bool = False) -> Tensor:
    """`draw_batch` for any number of observations."""
    tasks = [(posterior, part.clone(), count) for part in x.split(max(1, _ROWS_PER_CALL // count))]
    label = "Sampling" if progress else None
    return torch.cat(run_tasks(draw_batch, tasks, new_streams(len(tasks)), label), 1)

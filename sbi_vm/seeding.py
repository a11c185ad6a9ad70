"""Reproducible random streams that leave the caller's own untouched."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from sbi_vm.errors import InputError

__all__ = ["new_seed", "new_streams", "seeded", "spread_rows"]


@contextmanager
def seeded(seed: int, *task: int) -> Iterator[None]:
    """Give torch and NumPy an independent stream for each task, such as a bin's number."""
    if seed < 0:
        raise InputError(f"The seed must be 0 or more, not {seed}.")
    state = int(np.random.SeedSequence(seed, spawn_key=task).generate_state(1)[0])
    gpus, before = (
        range(torch.cuda.device_count() * torch.cuda.is_initialized()),
        np.random.get_state(),
    )
    with torch.random.fork_rng(gpus):
        torch.manual_seed(state)
        np.random.seed(state)  # users' simulators often draw from it
        try:
            yield
        finally:
            np.random.set_state(before)


def new_seed() -> int:
    """A seed that follows from the current stream."""
    return int(torch.randint(2**31, ()))


def new_streams(count: int) -> list[tuple[int, int]]:
    """Arguments of `seeded` for some tasks, which follow from the current stream."""
    seed = new_seed()
    return [(seed, number) for number in range(count)]


def spread_rows(total: int, most: int) -> np.ndarray:
    """A row from each of at most `most` equal stretches, always the same ones.

    Every n-th row would miss half of a file whose rows alternate, such as in helicity.
    """
    edges = np.linspace(0, total, min(total, most) + 1).astype(int)
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])

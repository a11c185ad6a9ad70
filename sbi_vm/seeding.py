"""Reproducible random streams that leave the caller's own untouched."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from sbi_vm.errors import InputError

__all__ = ["seeded"]


@contextmanager
def seeded(seed: int, *task: int) -> Iterator[None]:
    """Give torch an independent stream for each task, such as a bin's number."""
    if seed < 0:
        raise InputError(f"The seed must be 0 or more, not {seed}.")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(int(np.random.SeedSequence(seed, spawn_key=task).generate_state(1)[0]))
        yield

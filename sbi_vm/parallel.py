"""Independent tasks, on whichever joblib backend the caller has chosen."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from joblib import Parallel, delayed, effective_n_jobs
from joblib.parallel import get_active_backend
from tqdm.auto import tqdm

from sbi_vm.seeding import seeded

__all__ = ["one_thread", "run_tasks"]

Result = TypeVar("Result")


@contextmanager
def one_thread() -> Iterator[None]:
    """Sums then round alike on every worker."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _run(function: Callable[..., Result], stream: tuple[int, ...], task: tuple[Any, ...]) -> Result:
    with one_thread(), seeded(*stream):
        return function(*task)


def run_tasks(
    function: Callable[..., Result],
    tasks: Iterable[tuple[Any, ...]],
    streams: Sequence[tuple[int, ...]],
    description: str | None,
) -> list[Result]:
    """`function(*task)` for each task, on one thread and with its own random stream.

    So the results do not depend on the number of workers. Choose those with
    `joblib.parallel_config`. A progress bar shows if there is a `description`.
    """
    backend, jobs = get_active_backend()
    jobs = min(effective_n_jobs(jobs), max(len(streams), 1))
    mode = "generator" if backend.supports_return_generator else "list"
    calls = (delayed(_run)(function, s, task) for s, task in zip(streams, tasks, strict=True))
    results = Parallel(jobs, return_as=mode)(calls)
    return list(tqdm(results, description, len(streams), disable=not description, delay=0.5))

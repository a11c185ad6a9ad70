"""Independent tasks, on whichever joblib backend the caller has chosen."""

import ctypes
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from threading import Lock
from typing import Any

import torch
from joblib import Parallel, delayed, effective_n_jobs, parallel_config
from joblib.parallel import get_active_backend
from tqdm.auto import tqdm

from sbi_vm.seeding import seeded

__all__ = ["in_threads", "one_thread", "releasing_memory", "run_tasks", "stream_tasks"]


# Torch's default follows OMP_NUM_THREADS, which joblib and dask set for their workers.
_THREADS = min(torch.get_num_threads(), 4)
_ONE_TASK_AT_A_TIME = Lock()
# Only glibc has it, and needs it.
_trim_heap = getattr(sys.platform == "linux" and ctypes.CDLL(None), "malloc_trim", int)


@contextmanager
def one_thread() -> Iterator[None]:
    """Sums then round alike on every worker."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Like `map`, with only a few items in memory. `function` must draw no random numbers."""
    with one_thread(), ThreadPoolExecutor(_THREADS) as pool:
        running: deque[Future[Result]] = deque()
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > _THREADS:
                yield running.popleft().result()
        yield from (future.result() for future in running)


def releasing_memory[Item](items: Iterable[Item]) -> Iterator[Item]:
    """The items. Small results pin the heap between torch's freed arrays, at 2 MB for each bin."""
    for count, item in enumerate(items, 1):
        yield item
        if count % 25 == 0:
            _trim_heap(0)


def _run[Result](
    function: Callable[..., Result], stream: tuple[int, ...], task: tuple[Any, ...]
) -> Result:
    with one_thread(), seeded(*stream):
        return function(*task)


def _run_on_worker(*call: Any) -> Any:
    # The threads of a dask worker share one random generator.
    with _ONE_TASK_AT_A_TIME, parallel_config("sequential", n_jobs=1):
        return _run(*call)


def stream_tasks[Result](
    function: Callable[..., Result],
    tasks: Iterable[tuple[Any, ...]],
    streams: Sequence[tuple[int, ...]],
    description: str | None,
) -> Iterator[Result]:
    """`function(*task)` for each task, on one thread and with its own random stream.

    So the results do not depend on the number of workers. Choose those with
    `joblib.parallel_config`. A progress bar shows if there is a `description`.
    """
    _, jobs = get_active_backend()
    calls = ((function, stream, task) for stream, task in zip(streams, tasks, strict=True))
    if len(streams) < 2 or jobs in (None, 1):
        results = (_run(*call) for call in calls)
    else:
        jobs = min(effective_n_jobs(jobs), len(streams))
        parallel = Parallel(max(jobs, 2), return_as="generator", batch_size=1)
        results = parallel(delayed(_run_on_worker)(*call) for call in calls)
    yield from tqdm(
        releasing_memory(results), description, len(streams), disable=not description, delay=0.5
    )


def run_tasks[Result](
    function: Callable[..., Result],
    tasks: Iterable[tuple[Any, ...]],
    streams: Sequence[tuple[int, ...]],
    description: str | None,
) -> list[Result]:
    """All of `stream_tasks` at once."""
    return list(stream_tasks(function, tasks, streams, description))

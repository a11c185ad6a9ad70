"""Where independent tasks run."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager

from sbi_vm.errors import InputError

__all__ = ["collect_garbage_rarely", "default_jobs", "workers"]

_MOST_BY_DEFAULT = 8  # login nodes are shared


def collect_garbage_rarely() -> None:
    """For our own processes, in which each pass over torch's many objects takes 0.1 s."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def default_jobs(useful: int = _MOST_BY_DEFAULT) -> int:
    from joblib import cpu_count

    return max(1, min(cpu_count(), _MOST_BY_DEFAULT, useful))


@contextmanager
def workers(jobs: int = 1, scheduler: str | None = None) -> Iterator[None]:
    """Run the enclosed calls' tasks in `jobs` processes, or on the cluster of a dask scheduler."""
    from joblib import parallel_config

    if scheduler is None:
        # Idle workers give their memory back before a large result is saved.
        with parallel_config(
            "loky", n_jobs=jobs, initializer=collect_garbage_rarely, idle_worker_timeout=15
        ):
            yield
        return
    try:
        from distributed import Client

        client = Client(scheduler, timeout=10)
    except ImportError as error:
        raise InputError("A scheduler needs dask: pip install 'sbi-vm[cluster]'.") from error
    except (OSError, ValueError) as error:
        raise InputError(f"No dask scheduler answers at {scheduler}. Check the address.") from error
    with client, parallel_config("dask", n_jobs=-1):
        client.wait_for_workers(1)  # a batch queue may not have started any yet
        yield

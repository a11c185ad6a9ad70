"""Time and peak memory."""

import re
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import psutil

_COMMAND = Path(sys.executable).with_name("sbi-vm")
_TIMED_CALL = """
import time, sbi_vm
{function}
start = time.perf_counter()
{call}
print(time.perf_counter() - start)
"""


class Cost(NamedTuple):
    seconds: float
    gigabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.{2 if self.seconds < 1 else 1}f} s, {self.gigabytes:.1f} GB"


def timed[Outcome](job: Callable[[], Outcome]) -> tuple[float, Outcome]:
    start = time.perf_counter()
    outcome = job()
    return time.perf_counter() - start, outcome


def _run(arguments: list[str | Path], folder: Path, status: int) -> tuple[Cost, str]:
    """The memory is that of the process and its workers together."""
    with TemporaryFile("w+") as log:
        start, peak = time.perf_counter(), 0
        process = psutil.Popen(arguments, cwd=folder, stdout=log, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
                process.wait(0.1)
        cost = Cost(time.perf_counter() - start, peak / 1e9)
        log.seek(0)
        output = log.read()
    if process.returncode != status:
        raise RuntimeError(f"{arguments} failed:\n{output}")
    return cost, output


def by_command(words: str, folder: Path, status: int = 0) -> Cost:
    return _run([_COMMAND, *words.split()], folder, status)[0]


def by_python(call: str, folder: Path) -> Cost:
    """A first call in a new process. Its time leaves out the import."""
    script = _TIMED_CALL.format(function=re.split("[(;]", call)[0], call=call)
    cost, output = _run([sys.executable, "-c", script], folder, 0)
    return cost._replace(seconds=float(output.split()[-1]))

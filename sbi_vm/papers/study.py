"""What every study takes and gives."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from sbi_vm.io.report import Section
from sbi_vm.parallel import run_tasks
from sbi_vm.seeding import new_streams

__all__ = ["Effort", "Findings", "Headline", "Study"]


class Headline(NamedTuple):
    """A figure as the paper states it, beside ours."""

    quantity: str
    paper: str
    ours: str


@dataclass(frozen=True)
class Findings:
    """`table` holds the numbers behind the sections' figures."""

    headlines: Sequence[Headline]
    sections: Sequence[Section]
    table: pd.DataFrame


@dataclass(frozen=True)
class Effort:
    """How large a study is, and the name of its progress bar."""

    quick: bool
    label: str | None

    def size[Value](self, full: Value, quick: Value) -> Value:
        return quick if self.quick else full

    def each[Value](
        self, function: Callable[..., Value], tasks: Iterable[tuple[Any, ...]]
    ) -> list[Value]:
        tasks = list(tasks)
        return run_tasks(function, tasks, new_streams(len(tasks)), self.label)


Study = Callable[[Effort], Findings]

"""What the reader of every format hands on: its columns, and a way to read some of them."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

__all__ = ["Layout", "Lists", "Part"]


@dataclass(frozen=True)
class Lists:
    """A list in each row: `counts` of the `values`, one row after another."""

    counts: np.ndarray
    values: np.ndarray

    def at(self, index: int | np.ndarray) -> np.ndarray:
        """One entry of each list, or NaN where it has no such entry."""
        there = (index >= 0) & (index < self.counts)
        places = self.counts.cumsum() - self.counts + np.where(there, index, 0).astype(int)
        return self.take(np.where(there, places, -1))

    def take(self, places: np.ndarray) -> np.ndarray:
        """The values at these places, with NaN for −1."""
        if places.min(initial=0) >= 0:
            return self.values.take(places)
        if not len(self.values):
            return np.full(len(places), np.nan, np.float32)
        return np.where(places >= 0, self.values.take(places), np.float32("nan"))


class Part(NamedTuple):
    """Some rows. Each column is an array, a Series or `Lists`."""

    rows: int
    columns: dict[str, Any]


@dataclass(frozen=True)
class Layout:
    """An open table.

    Attributes:
        names: the members of a record are joined by dots.
        read: the named columns, in one part or more.
        lists: the columns that have a list in each row.
        standard: the format's own name for some of ours.
    """

    kind: str
    names: Sequence[str]
    read: Callable[[Sequence[str]], Iterator[Part]]
    lists: Collection[str] = ()
    standard: Mapping[str, str] = field(default_factory=dict)

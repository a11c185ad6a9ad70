"""Rows sorted into numbered groups, which wait in a file once they outgrow a budget of memory."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from tempfile import gettempdir
from threading import Lock
from typing import IO, NamedTuple

import numpy as np

from sbi_vm.errors import InputError

__all__ = ["RowStore", "Spill"]

Part = Sequence[np.ndarray]

_MEMORY_BYTES = 2**26
_SMALLEST_PART = 2**16


class _Place(NamedTuple):
    offset: int
    shape: tuple[int, int]


class Spill:
    """The unbuffered file and the budget that several stores, and their threads, share."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._lock, self._room = file, Lock(), _MEMORY_BYTES

    def put(self, part: Part) -> Part | _Place:
        with self._lock:
            self._room -= sum(column.nbytes for column in part)
            if self._room >= 0:
                return part
            try:
                place = _Place(self._file.seek(0, 2), (len(part), len(part[0])))
                np.stack(part).tofile(self._file)
            except OSError as error:
                raise InputError(
                    f"The sorted rows do not fit in {gettempdir()} ({error.strerror or error}). "
                    "Set TMPDIR to a folder with room for about 60 bytes a row."
                ) from error
            return place

    def get(self, kept: Part | _Place) -> Part:
        if not isinstance(kept, _Place):
            return kept
        with self._lock:
            self._file.seek(kept.offset)
            values = np.fromfile(self._file, np.float32, np.prod(kept.shape))
        return list(values.reshape(kept.shape))


class RowStore:
    """Parts of a table, as float32 columns. Without a `spill` they all stay in memory."""

    def __init__(self, spill: Spill | None) -> None:
        self._spill = spill
        self._parts: dict[int, list[Part | _Place]] = defaultdict(list)
        self.sizes: Counter[int] = Counter()

    def append(self, columns: Part, groups: np.ndarray) -> None:
        """Rows of group −1 are dropped."""
        columns = [np.ascontiguousarray(column, np.float32) for column in columns]
        counts = np.bincount(groups + 1)
        if counts.max(initial=0) < len(groups):
            order = np.argsort(groups.astype(np.int16), kind="stable")[counts[0] :]
            columns = [column.take(order) for column in columns]
        ends = counts[1:].cumsum()
        for group in np.flatnonzero(counts[1:]).tolist():
            part = [column[ends[group] - counts[group + 1] : ends[group]] for column in columns]
            self._parts[group].append(self._spill.put(part) if self._spill else part)
            self.sizes[group] += len(part[0])

    def parts(self, group: int) -> Iterator[Part]:
        """The group's rows in order, with small parts joined."""
        waiting: list[Part] = []
        rows, stored = 0, self._parts[group]
        for number, kept in enumerate(stored, 1):
            waiting.append(self._spill.get(kept) if self._spill else kept)  # type: ignore[arg-type]
            rows += len(waiting[-1][0])
            if rows >= _SMALLEST_PART or number == len(stored):
                columns = zip(*waiting, strict=True)
                yield waiting[0] if len(waiting) == 1 else list(map(np.concatenate, columns))
                waiting, rows = [], 0

"""Rows sorted into numbered groups, in a file, so that only one group need be in memory."""

from collections import defaultdict
from typing import IO

import numpy as np

__all__ = ["RowStore"]


class RowStore:
    """Arrays are float32, with a row of the table in each column. Stores may share a file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._width = file, 0
        self._parts: dict[int, list[tuple[int, int]]] = defaultdict(list)

    def append(self, values: np.ndarray, groups: np.ndarray) -> None:
        """Rows of group −1 are dropped."""
        order, self._width = np.argsort(groups.astype(np.int16), kind="stable"), len(values)
        ends = np.bincount(groups + 1).cumsum()
        for group, rows in enumerate(np.split(order, ends[:-1]), -1):
            if group >= 0 and len(rows):
                self._parts[group].append((self._file.seek(0, 2), len(rows)))
                self._file.write(values.take(rows, 1).data)

    def __getitem__(self, group: int) -> np.ndarray:
        parts, start = self._parts[group], 0
        values = np.empty((self._width, sum(rows for _, rows in parts)), np.float32)
        for offset, rows in parts:
            self._file.seek(offset)
            part = np.frombuffer(self._file.read(4 * rows * self._width), np.float32)
            values[:, start : start + rows] = part.reshape(-1, rows)
            start += rows
        return values

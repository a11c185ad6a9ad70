"""The bin of each event."""

import math

import numpy as np

from sbi_vm.amplitudes.bin_tree import bin_tree
from sbi_vm.amplitudes.column_names import AZIMUTHS, TRUE
from sbi_vm.amplitudes.events.column_checks import NOT_FINITE, row_error
from sbi_vm.amplitudes.events.columns import EventColumns
from sbi_vm.amplitudes.settings import Analysis

__all__ = ["Binning"]


class Binning:
    """The edges decide the sign of t, and the range of an azimuth."""

    def __init__(self, analysis: Analysis) -> None:
        edges, self._grid = analysis.edges, analysis.bins
        self.names, self.count = list(edges[0]), len(edges)
        ranges = np.array([[one[name] for name in self.names] for one in edges])
        self._lows, self._highs = ranges.reshape(len(edges), len(self.names), 2).T
        self._tree = [np.array(field) for field in zip(*bin_tree(edges), strict=True)]

    def __call__(self, columns: EventColumns, kept: np.ndarray, suffix: str = "") -> np.ndarray:
        """Each row's bin, or −1 outside them all."""
        values = [self._values(columns, kept, axis, suffix) for axis in range(len(self.names))]
        if self.names and not self._grid:
            return self._listed(np.array(values))
        numbers = np.zeros(len(kept), int)
        for column, edges in zip(values, self._grid.values(), strict=True):
            position = np.searchsorted(edges, column, "right") - 1
            inside = (numbers >= 0) & (position >= 0) & (position < len(edges) - 1)
            numbers = np.where(inside, numbers * (len(edges) - 1) + position, -1)
        return numbers

    def _values(self, columns: EventColumns, kept: np.ndarray, axis: int, end: str) -> np.ndarray:
        name, low, high = self.names[axis], self._lows[axis].min(), self._highs[axis].max()
        values = columns(name + end).astype(float)
        if len(bad := np.flatnonzero(kept & ~np.isfinite(values))):
            raise row_error(columns.table, name + end, values, bad, NOT_FINITE)
        if name in ("t", "minus_t"):
            return np.copysign(values, -1 if high <= 0 else 1)
        if name.removesuffix(TRUE) in AZIMUTHS:
            return values + 2 * math.pi * ((values < low) * 1.0 - (values >= high))
        return values

    def _listed(self, values: np.ndarray) -> np.ndarray:
        axis, edge, below, number = self._tree
        rows = np.arange(values.shape[1])
        node, values = np.zeros(len(rows), int), np.nan_to_num(values, nan=-np.inf)
        while (number[node] < 0).any():
            node = below[node] + (values[axis[node], rows] >= edge[node])
        found = number[node]
        inside = (self._lows[:, found] <= values) & (values < self._highs[:, found])
        return np.where(inside.all(0), found, -1)

"""Events that are there more than once, found within a fixed amount of memory."""

from collections.abc import Mapping, Sequence

import numpy as np

from sbi_vm.errors import InputError

__all__ = ["Fingerprints", "check_repeats"]

_MOST_KEPT = 2**18
_HARMLESS = 10
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_HALF, _LEADING = np.uint64(32), np.uint64(2**64 - 2**32)


def _mix(state: np.ndarray | np.uint64, column: np.ndarray) -> np.ndarray:
    mixed = (state ^ np.asarray(column, np.float32).view(np.uint32)) * _MIXER
    return (mixed ^ (mixed >> np.uint64(29))) * _MIXER


class Fingerprints:
    """The smallest hashes of the rows. Copies share a hash, so they stay or go together.

    Samples that are compared need different seeds, or their copies would be shuffled alike.

    Attributes:
        by_chance: the same with one angle shuffled. Rounded values repeat as often there.
        limit: no larger hash is kept.
    """

    def __init__(self, seed: int) -> None:
        self.hashes = self.by_chance = np.zeros(0, np.uint64)
        self.tables = self.rows = np.zeros(0, np.int64)
        self.labels: list[str] = []
        self.limit, self._random = np.uint64(2**64 - 1), np.random.default_rng(seed)

    def add(
        self, label: str, first_row: int, chosen: np.ndarray, values: Mapping[str, np.ndarray]
    ) -> None:
        if self.labels[-1:] != [label]:
            self.labels.append(label)
        # cos θ alone sets the leading bits, so most rows of a large file need no more work.
        leading = _mix(np.uint64(0), values["cos_theta"]) & _LEADING
        chosen = np.flatnonzero(chosen & (leading <= self.limit))
        state = leading = leading.take(chosen)
        for name in sorted(values.keys() - {"phi_decay"}):
            state = _mix(state, values[name].take(chosen))
        phi = values["phi_decay"].take(chosen)
        own, shuffled = (
            leading | (_mix(state, angles) >> _HALF)
            for angles in (phi, self._random.permutation(phi))
        )
        self.hashes, self.by_chance = (
            np.append(self.hashes, own),
            np.append(self.by_chance, shuffled),
        )
        self.rows = np.append(self.rows, first_row + chosen)
        self.tables = np.append(self.tables, np.full(len(chosen), len(self.labels) - 1))
        while len(self.hashes) > _MOST_KEPT and self.limit > 2**32:
            self.limit >>= np.uint64(1)
            small = self.hashes <= self.limit
            self.hashes = self.hashes[small]
            self.rows, self.tables = self.rows[small], self.tables[small]
            self.by_chance = self.by_chance[self.by_chance <= self.limit]


def check_repeats(samples: Sequence[Fingerprints]) -> list[str]:
    """An error if many rows of these samples repeat, and a note if a few do."""
    limit = min(sample.limit for sample in samples)
    hashes = np.concatenate([sample.hashes for sample in samples])
    by_chance = np.concatenate([sample.by_chance for sample in samples])
    repeated, expected = (_repeated(h[h <= limit]) for h in (hashes, by_chance))
    if len(repeated) <= 2 * len(expected) + _HARMLESS * bool(len(expected)):
        return []
    places = [
        (sample.labels[sample.tables[i]], sample.rows[i])
        for sample in samples
        for i in np.flatnonzero(sample.hashes == repeated[0])[:2]
    ]
    (first, first_row), (second, second_row) = places[:2]
    count = round(len(repeated) * 2**64 / (int(limit) + 1))
    finding = (
        f"{second}: data row {second_row} is the same event as data row {first_row} of {first}. "
        f"In all, {'about ' * bool(limit < 2**64 - 1)}{count:,} events are repeated."
    )
    if len(repeated) > _HARMLESS:
        raise InputError(
            f"{finding} Remove the duplicates, or the file that is given twice. To count an "
            "event twice on purpose, give it a weight of 2."
        )
    return [finding]


def _repeated(hashes: np.ndarray) -> np.ndarray:
    hashes = np.sort(hashes)
    return hashes[1:][hashes[1:] == hashes[:-1]]

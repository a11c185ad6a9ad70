"""Listed bins, split by their own edges until each stands alone, as in a k-d tree."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from typing import NamedTuple

__all__ = ["Node", "bin_tree"]

_Bins = Sequence[Mapping[str, tuple[float, float]]]


class Node(NamedTuple):
    """Values under `edge` go on to node `below`, and the others to the next. A leaf has a `bin`."""

    axis: int
    edge: float
    below: int
    bin: int = -1


def bin_tree(bins: _Bins) -> list[Node]:
    """The root comes first, and axes count in the first bin's order. Overlaps are a ValueError."""
    names, nodes = list(bins[0]), {}
    waiting, size = [(0, list(range(len(bins))))], 1
    while waiting:
        place, members = waiting.pop()
        if len(members) == 1:
            nodes[place] = Node(0, float("inf"), place, members[0])
            continue
        splits = [(*_best_edge([bins[m][name] for m in members]), name) for name in names]
        larger, edge, name = min(splits, default=(len(members), 0.0, ""))
        if larger == len(members):
            raise ValueError(
                f"bins {members[0]} and {members[1]} overlap; fit them in separate analyses"
            )
        nodes[place] = Node(names.index(name), edge, size)
        waiting.append((size + 1, [m for m in members if bins[m][name][1] > edge]))
        waiting.append((size, [m for m in members if bins[m][name][0] < edge]))
        size += 2
    return [nodes[place] for place in range(size)]


def _best_edge(ranges: list[tuple[float, float]]) -> tuple[int, float]:
    """The fewest ranges that the larger side of an edge can have, and that edge."""
    lows, highs = map(sorted, zip(*ranges, strict=True))
    return min(
        (max(bisect_left(lows, edge), len(highs) - bisect_right(highs, edge)), edge)
        for edge in set(highs)
    )

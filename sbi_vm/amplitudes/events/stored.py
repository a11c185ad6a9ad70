"""One bin's rows as they wait in the store, and a random part of them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sbi_vm.io.store import RowStore
from sbi_vm.simulators.vector_meson.runs import Columns

__all__ = ["StoredBin", "subsample"]

# Feed-in is subtracted with the kept rows alone, so more of those are kept.
_FEED_IN_BOOST = 4


@dataclass(frozen=True)
class StoredBin:
    """One file's rows in one bin, which can be passed over in parts again and again."""

    store: RowStore
    number: int
    names: dict[str, int]

    def __len__(self) -> int:
        return self.store.sizes[self.number]

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        for part in self.store.parts(self.number):
            # A DataFrame lends its columns read-only, which torch does not take.
            writable = (np.require(part[index], requirements="W") for index in self.names.values())
            yield dict(zip(self.names, map(torch.from_numpy, writable), strict=True))

    def whole(self) -> dict[str, Tensor]:
        columns, start = {name: torch.empty(len(self)) for name in self.names}, 0
        for part in self:
            rows = slice(start, start := start + len(part["weight"]))
            for name, values in part.items():
                columns[name][rows] = values
        return columns

    def without(self, name: str) -> "StoredBin":
        return StoredBin(
            self.store, self.number, {n: i for n, i in self.names.items() if n != name}
        )


def subsample(parts: Iterable[Columns], share: float, bin_number: int) -> dict[str, Tensor]:
    """A fixed random `share` of the rows, weighted to stand for them all."""
    random, kept = np.random.default_rng(0), []
    for part in parts:
        chance = np.array(share, np.float32)
        if "source_bin" in part:
            source = part["source_bin"].numpy()
            foreign = (source >= 0) & (source != bin_number)
            chance = np.where(foreign, min(1, _FEED_IN_BOOST * share), chance)
        weight = part["weight"].numpy()
        rows = np.flatnonzero(random.random(len(weight), np.float32) < chance)
        columns = {name: values.numpy().take(rows) for name, values in part.items()}
        kept.append(columns | {"weight": (weight / chance).take(rows)})
    return {
        name: torch.from_numpy(np.concatenate([part.pop(name) for part in kept]))
        for name in list(kept[0])
    }

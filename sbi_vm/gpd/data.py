"""Measurements of GPDs, and their errors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sbi_vm.simulators.gpd.flavours import CHARGE_WEIGHTED
from sbi_vm.simulators.gpd.operators import Functionals, Kind

__all__ = ["Channel", "GPDData", "Noise", "to_tensor"]


def to_tensor(table: pd.DataFrame | pd.Series) -> Tensor:
    """A copy, since pandas may give a read-only or reversed view."""
    return torch.from_numpy(table.to_numpy(float).copy())


class Channel(NamedTuple):
    """One function: F⁺ or F⁻ of H or E, in one flavour combination."""

    gpd: str = "H"
    flavour: str = CHARGE_WEIGHTED
    plus: bool = True

    def __str__(self) -> str:
        return f"{self.gpd}{'⁺' if self.plus else '⁻'} ({self.flavour})"


@dataclass(frozen=True)
class Noise:
    """A block-diagonal covariance, as batches of equal blocks: their rows, and their matrices."""

    batches: list[tuple[Tensor, Tensor]]

    @classmethod
    def independent(cls, errors: Tensor) -> "Noise":
        return cls([(torch.arange(len(errors))[:, None], errors[:, None, None] ** 2)])

    @property
    def errors(self) -> Tensor:
        rows = torch.cat([rows.flatten() for rows, _ in self.batches])
        variances = torch.cat(
            [blocks.diagonal(dim1=1, dim2=2).flatten() for _, blocks in self.batches]
        )
        return variances[rows.argsort()].sqrt()

    def select(self, kept: Tensor) -> "Noise":
        """The noise of the rows where `kept` is true, numbered afresh."""
        number, batches = kept.cumsum(0) - 1, []
        for rows, blocks in self.batches:
            patterns, which = np.unique(kept[rows].numpy(), axis=0, return_inverse=True)
            for index, pattern in enumerate(map(torch.from_numpy, patterns)):
                chosen = torch.from_numpy(which.flatten() == index)
                if pattern.any():
                    batches.append(
                        (number[rows[chosen][:, pattern]], blocks[chosen][:, pattern][..., pattern])
                    )
        return Noise(batches)

    def factors(self, rows_per_chunk: int = 4096) -> Iterator[tuple[Tensor, Tensor]]:
        """Rows and Cholesky factors, a chunk of blocks at a time."""
        for rows, blocks in self.batches:
            size = max(1, rows_per_chunk // rows.shape[1])
            yield from zip(rows.split(size), torch.linalg.cholesky(blocks).split(size), strict=True)

    def whiten(self, columns: Tensor) -> Tensor:
        """Independent unit-variance combinations of the rows, in an order of its own."""
        solve = torch.linalg.solve_triangular
        parts = [
            solve(factor, columns[rows], upper=False).flatten(0, 1)
            for rows, factor in self.factors()
        ]
        return torch.cat(parts)

    def sample(self, count: int) -> Tensor:
        draws = torch.randn(len(self.errors), count, dtype=torch.float64)
        for rows, factor in self.factors():
            draws[rows] = factor @ draws[rows]
        return draws.T


@dataclass(frozen=True)
class GPDData:
    """Data on any channels. `channel` indexes `channels`.

    Attributes:
        replicas: the user's own, with NaN for the data that came without any.
    """

    functionals: Functionals
    values: Tensor
    noise: Noise
    channels: tuple[Channel, ...]
    channel: Tensor
    replicas: Tensor | None = None

    @classmethod
    def of_one_function(cls, functionals: Functionals, values: Tensor, errors: Tensor) -> "GPDData":
        """Independent data on the charge-weighted H. Odd moments measure H⁻, and the rest H⁺."""
        odd = (functionals.kind > 0) & (functionals.kind % 2 == 1)
        return cls(
            functionals,
            values,
            Noise.independent(errors),
            (Channel(), Channel(plus=False)),
            odd.long(),
        )

    def __len__(self) -> int:
        return len(self.values)

    def by_channel(self) -> dict[Channel, Tensor]:
        """A mask of rows for each channel that has any, with H⁺ first."""
        masks = {channel: self.channel == index for index, channel in enumerate(self.channels)}
        ordered = sorted(masks, key=lambda channel: (channel.gpd != "H", not channel.plus))
        return {channel: masks[channel] for channel in ordered if masks[channel].any()}

    def select(self, kept: Tensor) -> "GPDData":
        replicas = None if self.replicas is None else self.replicas[:, kept]
        return GPDData(
            self.functionals[kept],
            self.values[kept],
            self.noise.select(kept),
            self.channels,
            self.channel[kept],
            replicas,
        )

    def only(self, channels: Sequence[Channel]) -> "GPDData":
        return self.select(
            torch.tensor([channel in channels for channel in self.channels])[self.channel]
        )

    def with_values(self, values: Tensor) -> "GPDData":
        return replace(self, values=values, replicas=None)

    def draw_replicas(self, count: int) -> Tensor:
        """The user's replicas as far as they go, and otherwise Gaussian ones."""
        draws = self.values + self.noise.sample(count)
        if self.replicas is not None:
            own = self.replicas[:count]
            draws[: len(own)] = torch.where(own.isnan(), draws[: len(own)], own)
        return draws

    def chi2(self, predictions: Tensor) -> float:
        return float(self.noise.whiten((predictions - self.values)[:, None]).square().sum())

    def typical_size(self) -> float:
        """A rough size of the GPD, from whatever was measured."""
        kind, size = self.functionals.kind, self.values.abs() + self.noise.errors
        if (kind < Kind.VALUE).any():
            return float(size[kind < Kind.VALUE].median()) / torch.pi
        return float((size * kind.clamp(min=1) ** 2).median())

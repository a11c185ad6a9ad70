"""Measurements of GPDs, and their errors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sbi_vm.errors import InputError, suggestion
from sbi_vm.simulators.gpd.flavours import CHARGE_WEIGHTED, FLAVOURS
from sbi_vm.simulators.gpd.operators import Functionals, Kind

__all__ = ["GPDS", "Channel", "DataSet", "GPDData", "Noise", "to_tensor"]

GPDS = ("H", "E", "Ht", "Et")


def to_tensor(table: pd.DataFrame | pd.Series) -> Tensor:
    """A copy, since pandas may give a read-only or reversed view."""
    return torch.from_numpy(table.to_numpy(float).copy())


class Channel(NamedTuple):
    """One function: F⁺ or F⁻ of one of `GPDS`, in one flavour combination."""

    gpd: str = "H"
    flavour: str = CHARGE_WEIGHTED
    plus: bool = True

    @property
    def axial(self) -> bool:
        return self.gpd.endswith("t")

    @classmethod
    def checked(cls, gpd: str, flavour: str, plus: bool = True) -> "Channel":
        for kind, word, choices in (("GPD", gpd, GPDS), ("flavour", flavour, FLAVOURS)):
            if word not in choices:
                raise InputError(f"Unknown {kind} '{word}'. {suggestion(word, choices)}")
        return cls(gpd, flavour, plus)

    @classmethod
    def of_moment(cls, gpd: str, flavour: str, n: int) -> "Channel":
        """Even moments measure F⁺ of H and E, and odd ones F⁺ of H̃ and Ẽ."""
        return cls.checked(gpd, flavour, n % 2 == cls(gpd).axial)

    def __str__(self) -> str:
        return f"{self.gpd}{'⁺' if self.plus else '⁻'} ({self.flavour})"


class DataSet(NamedTuple):
    """Data that share a factor on their errors, and a normalization with this relative error."""

    name: str = "data"
    normalization_error: float = 0.0


@dataclass(frozen=True)
class Noise:
    """A block-diagonal covariance, as batches of equal blocks: their rows, and their matrices."""

    batches: list[tuple[Tensor, Tensor]]

    @classmethod
    def independent(cls, errors: Tensor) -> "Noise":
        return cls([(torch.arange(len(errors))[:, None], errors[:, None, None] ** 2)])

    @property
    def errors(self) -> Tensor:
        variances = torch.empty(sum(rows.numel() for rows, _ in self.batches), dtype=torch.float64)
        for rows, blocks in self.batches:
            variances[rows] = blocks.diagonal(dim1=1, dim2=2).double()
        return variances.sqrt()

    @classmethod
    def joined(cls, parts: Sequence["Noise"]) -> "Noise":
        """Of independent tables, one after the other."""
        starts = accumulate((len(part.errors) for part in parts), initial=0)
        pairs = zip(parts, starts, strict=False)
        return cls([(rows + at, blocks) for part, at in pairs for rows, blocks in part.batches])

    def dense(self) -> Tensor:
        covariance = self.errors.diag()
        for rows, blocks in self.batches:
            covariance[rows[:, :, None], rows[:, None]] = blocks
        return covariance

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

    def whiten(self, columns: Tensor, transposed: bool = False) -> Tensor:
        """L⁻¹ · columns, or L⁻ᵀ · columns, where LLᵀ is the covariance."""
        white = torch.empty_like(columns)
        for rows, factor in self.factors():
            white[rows] = torch.linalg.solve_triangular(
                factor.mT if transposed else factor, columns[rows], upper=transposed
            )
        return white

    def sample(self, count: int) -> Tensor:
        draws = torch.randn(len(self.errors), count, dtype=torch.float64)
        for rows, factor in self.factors():
            draws[rows] = factor @ draws[rows]
        return draws.T


@dataclass(frozen=True)
class GPDData:
    """Data on any channels. `channel` indexes `channels`, and `dataset` indexes `datasets`.

    Replicas, or values with a full covariance, are one measurement of a function. A fit weights
    them by the rough part of their errors alone, and their whole `spread` is propagated through it.

    Attributes:
        noise: the stated covariance, without the data sets' normalizations.
        weighting: the covariance by which a fit weights the data.
        spread: a square root of the covariance of such a function, with zeros for other data.
        replicas: the user's own, with NaN for the data that came without any.
    """

    functionals: Functionals
    values: Tensor
    noise: Noise
    channels: tuple[Channel, ...]
    channel: Tensor
    datasets: tuple[DataSet, ...]
    dataset: Tensor
    weighting: Noise
    spread: Tensor
    replicas: Tensor | None = None

    @classmethod
    def of_one_function(cls, functionals: Functionals, values: Tensor, errors: Tensor) -> "GPDData":
        """Independent data on the charge-weighted H. Odd moments measure H⁻, and the rest H⁺."""
        odd = (functionals.kind > 0) & (functionals.kind % 2 == 1)
        noise = Noise.independent(errors)
        return cls(
            functionals,
            values,
            noise,
            (Channel(), Channel(plus=False)),
            odd.long(),
            (DataSet(),),
            torch.zeros_like(functionals.kind),
            noise,
            values.new_zeros(len(values), 0),
        )

    def __len__(self) -> int:
        return len(self.values)

    def by_channel(self) -> dict[Channel, Tensor]:
        """A mask of rows for each channel that has any, with H⁺ first."""
        masks = {channel: self.channel == index for index, channel in enumerate(self.channels)}
        ordered = sorted(masks, key=lambda channel: (GPDS.index(channel.gpd), not channel.plus))
        return {channel: masks[channel] for channel in ordered if masks[channel].any()}

    @property
    def default_flavour(self) -> str:
        """That of all the data, if they have one."""
        flavours = {channel.flavour for channel in self.by_channel()}
        return flavours.pop() if len(flavours) == 1 else CHARGE_WEIGHTED

    def select(self, kept: Tensor) -> "GPDData":
        replicas = None if self.replicas is None else self.replicas[:, kept]
        return GPDData(
            self.functionals[kept],
            self.values[kept],
            self.noise.select(kept),
            self.channels,
            self.channel[kept],
            self.datasets,
            self.dataset[kept],
            self.weighting.select(kept),
            self.spread[kept],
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
        errors = draws.new_tensor([dataset.normalization_error for dataset in self.datasets])
        return draws * (errors * torch.randn(count, len(errors))).exp()[:, self.dataset]

    def chi2(self, predictions: Tensor) -> float:
        return float(self.noise.whiten((predictions - self.values)[:, None]).square().sum())

    def typical_size(self) -> float:
        """A rough size of the GPD, from whatever was measured."""
        kind, size = self.functionals.kind, self.values.abs() + self.noise.errors
        if (kind < Kind.VALUE).any():
            return float(size[kind < Kind.VALUE].median()) / torch.pi
        return float((size * kind.clamp(min=1) ** 2).median())

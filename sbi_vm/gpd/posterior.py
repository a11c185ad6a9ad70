"""What every method returns: something that draws GPDs."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sbi_vm.errors import InputError
from sbi_vm.gpd.data import Channel, GPDData, to_tensor
from sbi_vm.simulators.gpd.operators import GPD, Functionals, Kind, is_physical

__all__ = ["EnsembleOfGPDs", "GPDPosterior", "Term", "WithClosureError", "with_summary"]

# Each combination in terms of F⁺ and F⁻.
_MIXES = {"plus": (1, 0), "minus": (0, 1), "quark": (0.5, 0.5), "antiquark": (0.5, -0.5)}


class Term(NamedTuple):
    """One channel's part of some quantities: `weights` times the values of `wanted`.

    The weights are a factor for each functional, or a matrix with a row for each quantity.
    """

    channel: Channel
    wanted: Functionals
    weights: Tensor

    @classmethod
    def plain(cls, wanted: Functionals, channel: Channel) -> "Term":
        return cls(channel, wanted, torch.ones(len(wanted), dtype=torch.float64))

    def applied_to(self, values: Tensor) -> Tensor:
        """For rows of values of `wanted`."""
        return values * self.weights if self.weights.dim() == 1 else values @ self.weights.T


def with_summary(table: pd.DataFrame, summary: Tensor) -> pd.DataFrame:
    """Add `mean`, `sd` and `prior_fraction`, from the rows of `GPDPosterior.summary_of`."""
    mean, variance, from_prior = summary.numpy()
    share = (from_prior + 1e-300) / (variance + 1e-300)
    return table.assign(mean=mean, sd=np.sqrt(variance), prior_fraction=share)


def _values_at(points: pd.DataFrame) -> Iterator[tuple[Tensor, list[Term]]]:
    """Rows of the table, and the terms whose sum they are."""
    x, xi, t, Q2 = to_tensor(points[["x", "xi", "t", "Q2"]]).T
    wanted = Functionals(torch.full(x.shape, Kind.VALUE), x.abs().clamp(min=1e-12), xi, t, Q2)
    for positions in points.groupby(["gpd", "flavour", "combination"]).indices.values():
        rows, first, terms = torch.tensor(positions), points.iloc[positions[0]], []
        for plus, share in zip((True, False), _MIXES[first["combination"]], strict=True):
            if share:
                channel = Channel(first["gpd"], first["flavour"], plus)
                parity = x[rows].sign() if plus != channel.axial else torch.ones_like(x[rows])
                terms.append(Term(channel, wanted[rows], share * parity))
        yield rows, terms


class GPDPosterior(ABC):
    """Predictions are linear functionals, so the same calls give GPDs, CFFs and moments."""

    @abstractmethod
    def draws_of(self, terms: Sequence[Term]) -> Tensor:
        """Of the terms' sum: shape (draw, quantity). Row i is the same GPD in every call."""

    def mean_of(self, terms: Sequence[Term]) -> Tensor:
        return self.draws_of(terms).mean(0)

    def summary_of(self, terms: Sequence[Term]) -> Tensor:
        """Rows for the mean, the variance, and the prior's part of that where it is known."""
        draws = self.draws_of(terms)
        return torch.stack([draws.mean(0), draws.var(0), torch.full_like(draws[0], torch.nan)])

    def draws(self, wanted: Functionals, channel: Channel) -> Tensor:
        return self.draws_of([Term.plain(wanted, channel)])

    def mean(self, wanted: Functionals, channel: Channel) -> Tensor:
        return self.mean_of([Term.plain(wanted, channel)])

    def mean_and_variances(self, wanted: Functionals, channel: Channel) -> Tensor:
        return self.summary_of([Term.plain(wanted, channel)])

    def predict(self, data: GPDData) -> Tensor:
        """The posterior mean of each datum, before any normalization of its data set."""
        predictions = torch.empty_like(data.values)
        for channel, rows in data.by_channel().items():
            predictions[rows] = self.mean(data.functionals[rows], channel)
        return predictions

    def draws_at(self, points: pd.DataFrame) -> Tensor:
        """Draws of the GPD at the rows of a table from `read_points`."""
        rows, parts = zip(*_values_at(points), strict=True)
        return torch.cat([self.draws_of(terms) for terms in parts], 1)[:, torch.cat(rows).argsort()]

    def bands(self, points: pd.DataFrame) -> pd.DataFrame:
        """The table of `read_points`, with `mean`, `sd`, `prior_fraction` and `physical`."""
        summary = torch.empty(3, len(points), dtype=torch.float64)
        for rows, terms in _values_at(points):
            summary[:, rows] = self.summary_of(terms)
        physical = is_physical(*to_tensor(points[["xi", "t"]]).T)
        return with_summary(points, summary).assign(physical=physical.numpy())


@dataclass(frozen=True)
class EnsembleOfGPDs(GPDPosterior):
    """Functions that each give all the members of one channel, along their first axis."""

    members: Mapping[Channel, GPD]
    losses: Mapping[str, pd.DataFrame] = field(default_factory=dict)

    def draws_of(self, terms: Sequence[Term]) -> Tensor:
        parts = [t.applied_to(self._values(t.wanted, t.channel).double()) for t in terms]
        return torch.stack(parts).sum(0)

    @torch.no_grad()
    def _values(self, wanted: Functionals, channel: Channel) -> Tensor:
        if channel not in self.members:
            raise InputError(
                f"{channel} was asked for, but this method fitted only "
                f"{', '.join(map(str, self.members))}. Change the points, or use 'gaussian'."
            )
        if (wanted.kind == Kind.VALUE).all():
            columns = torch.stack([wanted.x, wanted.xi, wanted.t, wanted.Q2])[..., None]
            return torch.cat(
                [self.members[channel](*part)[..., 0] for part in columns.split(1024, 1)], 1
            )
        return wanted(self.members[channel], points_per_call=8)


@dataclass(frozen=True, kw_only=True)
class WithClosureError(EnsembleOfGPDs):
    """An ensemble whose variance also has the mean square of its closure error.

    Every draw of `reference` is a GPD that could have given the data. The ensemble's error on it,
    had it been the truth, is the difference between the two, so no second training is needed.
    """

    reference: GPDPosterior

    def mean_of(self, terms: Sequence[Term]) -> Tensor:
        return super().draws_of(terms).mean(0)

    def draws_of(self, terms: Sequence[Term]) -> Tensor:
        own, truths = super().draws_of(terms), self.reference.draws_of(terms)
        index = torch.arange(len(truths))
        # Each member takes errors of either sign in turn, which keeps the mean.
        signs = 1 - 2 * (index[:, None] % 2)
        return own[index // 2 % len(own)] + signs * (truths - own.mean(0))

    def summary_of(self, terms: Sequence[Term]) -> Tensor:
        own = super().draws_of(terms)
        mean, variance, from_prior = self.reference.summary_of(terms)
        bias = (own.mean(0) - mean).square()
        return torch.stack([own.mean(0), own.var(0) + variance + bias, from_prior + bias])

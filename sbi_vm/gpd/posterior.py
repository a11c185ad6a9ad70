"""What every method returns: something that draws GPDs."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sbi_vm.errors import InputError
from sbi_vm.gpd.data import Channel, GPDData, to_tensor
from sbi_vm.simulators.gpd.operators import GPD, Functionals, Kind, is_physical

__all__ = ["EnsembleOfGPDs", "GPDPosterior"]

# Each combination in terms of F⁺ and F⁻.
_MIXES = {"plus": (1, 0), "minus": (0, 1), "quark": (0.5, 0.5), "antiquark": (0.5, -0.5)}


def _parts(points: pd.DataFrame) -> Iterator[tuple[Tensor, Tensor, Functionals, Channel]]:
    """Rows of the table, the factor with which a channel enters each, and what to evaluate."""
    x, xi, t, Q2 = to_tensor(points[["x", "xi", "t", "Q2"]]).T
    wanted = Functionals(torch.full(x.shape, Kind.VALUE), x.abs().clamp(min=1e-12), xi, t, Q2)
    for positions in points.groupby(["gpd", "flavour", "combination"]).indices.values():
        rows, first = torch.tensor(positions), points.iloc[positions[0]]
        for plus, share in zip((True, False), _MIXES[first["combination"]], strict=True):
            if share:
                parity = x[rows].sign() if plus else torch.ones_like(x[rows])
                yield (
                    rows,
                    share * parity,
                    wanted[rows],
                    Channel(first["gpd"], first["flavour"], plus),
                )


class GPDPosterior(ABC):
    """Predictions are linear functionals, so the same calls give GPDs, CFFs and moments."""

    @abstractmethod
    def draws(self, wanted: Functionals, channel: Channel) -> Tensor:
        """Shape (draw, functional). Row i belongs to the same GPD in every call."""

    def mean_and_variances(self, wanted: Functionals, channel: Channel) -> Tensor:
        """Rows for the mean, the variance, and the prior's part of that where it is known."""
        draws = self.draws(wanted, channel).double()
        return torch.stack([draws.mean(0), draws.var(0), torch.full_like(draws[0], torch.nan)])

    def predict(self, data: GPDData) -> Tensor:
        """The posterior mean of each datum."""
        predictions = torch.empty_like(data.values)
        for channel, rows in data.by_channel().items():
            predictions[rows] = self.mean(data.functionals[rows], channel)
        return predictions

    def mean(self, wanted: Functionals, channel: Channel) -> Tensor:
        return self.draws(wanted, channel).double().mean(0)

    def draws_at(self, points: pd.DataFrame) -> Tensor:
        """Draws of the GPD at the rows of a table from `read_points`."""
        parts = [
            (rows, share * self.draws(wanted, channel))
            for rows, share, wanted, channel in _parts(points)
        ]
        total = torch.zeros(len(parts[0][1]), len(points), dtype=torch.float64)
        for rows, part in parts:
            total[:, rows] += part
        return total

    def bands(self, points: pd.DataFrame) -> pd.DataFrame:
        """The table of `read_points`, with `mean`, `sd`, `prior_fraction` and `physical`."""
        totals = torch.zeros(3, len(points), dtype=torch.float64)
        # F⁺ and F⁻ are measured by different data, and are independent.
        for rows, share, wanted, channel in _parts(points):
            factors = torch.stack([share, share**2, share**2])
            totals[:, rows] += factors * self.mean_and_variances(wanted, channel)
        xi, t = to_tensor(points[["xi", "t"]]).T
        mean, variance, from_prior = totals.numpy()
        return points.assign(
            mean=mean,
            sd=np.sqrt(variance),
            prior_fraction=(from_prior + 1e-300) / (variance + 1e-300),
            physical=is_physical(xi, t).numpy(),
        )


@dataclass(frozen=True)
class EnsembleOfGPDs(GPDPosterior):
    """Functions that each give all the members of one channel, along their first axis."""

    members: Mapping[Channel, GPD]
    losses: Mapping[str, pd.DataFrame] = field(default_factory=dict)

    @torch.no_grad()
    def draws(self, wanted: Functionals, channel: Channel) -> Tensor:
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

"""The posterior of one `SectorPrior`: a mixture, over envelopes, of closed-form Gaussians."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from sbi_vm.gpd.data import GPDData
from sbi_vm.gpd.evidence import Envelopes, fit_hyperparameters
from sbi_vm.gpd.linear import LinearPosterior
from sbi_vm.gpd.posterior import Term
from sbi_vm.gpd.prior import Rows, SectorPrior

__all__ = ["DRAWS", "Sector", "square_root"]

DRAWS = 400
_MOST_DIRECTIONS = 384
# A direction in which the prior varies by less than this share of the noise tells nothing.
_LEAST_SIGNAL = 0.02
_ROWS_AT_ONCE = 2048


def square_root(covariance: Tensor) -> Tensor:
    variances, axes = torch.linalg.eigh(covariance)
    return axes * variances.clamp(min=0).sqrt()


class Sector:
    """The fit to `data`, which are all on this prior's GPDs, and may be none."""

    def __init__(self, prior: SectorPrior, data: GPDData, seed: int) -> None:
        self.prior, self.seed = prior, seed
        masks = data.by_channel()
        parts = [prior.rows(data.functionals[mask], channel) for channel, mask in masks.items()]
        order = torch.cat([torch.arange(0), *(mask.nonzero()[:, 0] for mask in masks.values())])
        rows = Rows.joined(parts or [prior.no_rows()])[order.argsort()]
        self.members, self.calibration = fit_hyperparameters(prior, data, rows)

        factors = self.calibration.error_factors[data.dataset, None]
        axes = self._directions(data, rows, factors)
        reading = data.weighting.whiten(axes, transposed=True) / factors
        scaled = reading * self.calibration.normalizations[data.dataset, None]
        values, noise = data.values @ reading, self._noise(data, axes, reading)
        self.solutions = [
            LinearPosterior(self._read(scaled, rows, member), values, noise)
            for member in self.members
        ]

    def _designs(self, rows: Rows, member: Envelopes) -> Iterator[tuple[Tensor, Tensor]]:
        for chunk in torch.arange(len(rows.t)).split(_ROWS_AT_ONCE):
            yield chunk, self.prior.design(rows[chunk], *member)

    def _read(self, reading: Tensor, rows: Rows, member: Envelopes) -> Tensor:
        parts = (reading[chunk].T @ design for chunk, design in self._designs(rows, member))
        return sum(parts, torch.zeros(()))

    def _values(self, rows: Rows, member: Envelopes, coefficients: Tensor) -> Tensor:
        """For each row of coefficients. It spares forming the design."""
        features = self.prior.features(rows, *member)
        tables = coefficients.unflatten(1, (features.shape[1], -1))
        return torch.stack([(features @ table * rows.smooth).sum(1) for table in tables])

    def _directions(self, data: GPDData, rows: Rows, factors: Tensor) -> Tensor:
        """Orthonormal combinations of the weighted data: those in which prior draws differ."""
        if len(data) <= _MOST_DIRECTIONS:
            return torch.eye(len(data), dtype=torch.float64)
        size = self.prior.design(rows[torch.arange(1)], *self.members[0]).shape[1]
        shape = len(self.members), _MOST_DIRECTIONS // len(self.members), size
        white = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
        draws = torch.cat(
            [self._values(rows, *pair) for pair in zip(self.members, white, strict=True)]
        )
        white = data.weighting.whiten(draws.T / factors) / len(draws) ** 0.5
        axes, signals, _ = torch.linalg.svd(white, full_matrices=False)
        return axes[:, signals > _LEAST_SIGNAL]

    def _noise(self, data: GPDData, axes: Tensor, reading: Tensor) -> Tensor:
        """A square root of the covariance of `data.values @ reading`."""
        # A replica holds the noise twice. Only a misfit beyond that adds to the replicas' spread.
        misfit = (self.calibration.error_factors[data.dataset] * data.weighting.errors).square()
        own = (1 - 2 * data.spread.square().sum(1) / misfit).clamp(min=0)
        by_dataset = data.values[:, None] * (
            data.dataset[:, None] == torch.arange(len(data.datasets))
        )
        common = torch.cat([data.spread, by_dataset @ square_root(self.calibration.covariance)], 1)
        propagated = reading.T @ common
        return square_root(axes.T @ (own[:, None] * axes) + propagated @ propagated.T)

    def combined(self, terms: Sequence[Term]) -> Iterator[Iterator[Tensor]]:
        """For each chunk of the terms' sums, each member's rows in terms of its coefficients."""
        rows = [self.prior.rows(term.wanted, term.channel) for term in terms]

        def of_member(chunk: Tensor, member: Envelopes) -> Tensor:
            parts = [
                term.weights[chunk, None] * self.prior.design(own[chunk], *member)
                if term.weights.dim() == 1
                else self._read(term.weights[chunk].T, own, member)
                for term, own in zip(terms, rows, strict=True)
            ]
            return sum(parts[1:], parts[0])

        for chunk in torch.arange(len(terms[0].weights)).split(_ROWS_AT_ONCE):
            yield (of_member(chunk, member) for member in self.members)

    @cached_property
    def coefficients(self) -> list[Tensor]:
        """Each member's share of the draws."""
        generator = torch.Generator().manual_seed(self.seed)
        return [one.sample(DRAWS // len(self.solutions), generator) for one in self.solutions]

    def draws(self, terms: Sequence[Term]) -> Tensor:
        parts = [
            torch.cat([own @ rows.T for own, rows in zip(self.coefficients, chunk, strict=True)])
            for chunk in self.combined(terms)
        ]
        # Unshuffled, the members of different sectors would always be paired alike.
        order = torch.randperm(DRAWS, generator=torch.Generator().manual_seed(self.seed))
        return torch.cat(parts, 1)[order]

    def mean(self, terms: Sequence[Term]) -> Tensor:
        parts = []
        for term in terms:
            rows = self.prior.rows(term.wanted, term.channel)
            members = zip(self.members, self.solutions, strict=True)
            values = torch.cat(
                [self._values(rows, member, one.mean[None]) for member, one in members]
            )
            parts.append(term.applied_to(values.mean(0)))
        return torch.stack(parts).sum(0)

    def summary(self, terms: Sequence[Term]) -> Tensor:
        """Rows for the mean, the variance, and its part that is not the data's noise."""
        parts = [
            torch.stack(
                [
                    torch.stack([rows @ one.mean, *one.variances_of(rows)])
                    for one, rows in zip(self.solutions, chunk, strict=True)
                ]
            )
            for chunk in self.combined(terms)
        ]
        members = torch.cat(parts, 2)
        found = members.mean(0)
        found[1:] += members[:, 0].var(0, correction=0)
        return found

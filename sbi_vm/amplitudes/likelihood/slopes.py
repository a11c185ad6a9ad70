"""How the cross section falls within a bin."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from sbi_vm.amplitudes.events.columns import TRUE
from sbi_vm.errors import InputError
from sbi_vm.simulators.vector_meson.response import whitener
from sbi_vm.simulators.vector_meson.runs import Columns

__all__ = ["SlopeMatcher", "Slopes", "coordinates"]

_LARGEST_EXPONENT = 6.0


def coordinates(columns: Columns, names: Sequence[str], suffix: str = "") -> Tensor:
    rows = [columns.get(name + suffix, columns[name]) for name in names]
    return torch.stack([r if n == "t" else r.log() for n, r in zip(names, rows, strict=True)])


@dataclass(frozen=True)
class Slopes:
    """The cross section within a bin, over its value at `centre`: Q^2a x_B^b exp(c t)."""

    names: tuple[str, ...] = ()
    values: Tensor = field(default_factory=lambda: torch.zeros(0))
    centre: Tensor = field(default_factory=lambda: torch.zeros(0, 1))

    def by_name(self) -> dict[str, float]:
        values = self.values.tolist()
        return {f"slope_{name}": value for name, value in zip(self.names, values, strict=True)}

    def __call__(self, mc: Columns) -> Tensor | float:
        return self.at(coordinates(mc, self.names, TRUE).sub_(self.centre)) if self.names else 1.0

    def at(self, centred: Tensor) -> Tensor:
        return (self.values @ centred).clamp_(-_LARGEST_EXPONENT, _LARGEST_EXPONENT).exp_()


@dataclass(frozen=True)
class SlopeMatcher:
    """Finds the slopes at which the MC has the data's mean reconstructed kinematics.

    Attributes:
        coordinates: of each run's MC about the centre, reconstructed and true.
    """

    flat: Slopes
    coordinates: Sequence[Sequence[Tensor]]
    sums: Tensor
    counts: Tensor
    variances: Tensor

    def step(self, expected: Sequence[Tensor], slopes: Slopes) -> tuple[Tensor, float]:
        """Newton's step, and the χ² of the difference that it removes."""
        residual, size = self.sums.clone(), len(self.sums)
        jacobian, covariance = torch.zeros(2, size, size, dtype=torch.float64)
        for (seen, true), rows, count, variance in zip(
            self.coordinates, expected, self.counts, self.variances, strict=True
        ):
            share = rows * slopes.at(true)
            share /= share.sum()
            mean = (seen * share).sum(1)
            residual -= count * mean
            seen = seen - mean[:, None]
            jacobian += count * ((seen * share) @ true.T)
            covariance += (seen * (variance * share + (count * share) ** 2)) @ seen.T
        white = whitener(covariance)
        step = torch.linalg.pinv(white @ jacobian) @ white @ residual
        return step.float(), float((white @ residual).square().sum())

    def solve(self, expected: Sequence[Tensor]) -> Slopes:
        values = torch.zeros(len(self.sums))
        for _ in range(12):
            step, chi2 = self.step(expected, replace(self.flat, values=values))
            values = values + step
            if chi2 < 1:
                return replace(self.flat, values=values)
        raise InputError(
            "No slope within the bin gives the MC the data's mean Q2, xB and t. Check that the MC "
            "covers the bin, and has the same cuts."
        )

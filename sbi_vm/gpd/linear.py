"""The posterior of standard normal coefficients, given linear data with unit errors."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sbi_vm.simulators import BasisSimulator

__all__ = ["ExactBasisPosterior", "LinearPosterior"]


@dataclass(frozen=True)
class LinearPosterior:
    """Along the orthonormal rows of `axes` the variance is `variances`; elsewhere it is still 1."""

    mean: Tensor
    axes: Tensor
    variances: Tensor

    @classmethod
    def solve(
        cls, chunks: Iterable[tuple[Tensor, Tensor]], count: int, size: int
    ) -> "LinearPosterior":
        """From `count` rows of the design and the data, by diagonalizing the smaller side."""
        pull = torch.zeros(size, dtype=torch.float64)
        gram = pull.new_zeros(size, size) if count > size else None
        kept = [pull.new_zeros(0, size)]
        for design, values in chunks:
            pull += values @ design
            if gram is None:
                kept.append(design)
            else:
                gram.addmm_(design.T, design)
        design = torch.cat(kept)
        precisions, vectors = torch.linalg.eigh(design @ design.T if gram is None else gram)
        useful = precisions > max(1e-8, 1e-15 * float(precisions.sum()))
        precisions, axes = precisions[useful], vectors[:, useful].T
        if gram is None:
            axes = axes @ design / precisions[:, None].sqrt()
        variances = 1 / (1 + precisions)
        return cls((axes @ pull * variances) @ axes, axes, variances)

    def scale_noise(self, white: Tensor) -> Tensor:
        """Give rows of standard normal numbers the posterior's covariance."""
        return white + (white @ self.axes.T * (self.variances.sqrt() - 1)) @ self.axes

    def variances_of(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The variance of each row · coefficients, and the part that is not the data's noise."""
        along = (rows @ self.axes.T).square()
        unseen = (rows.square().sum(1) - along.sum(1)).clamp(min=0)
        return unseen + along @ self.variances, unseen + along @ self.variances**2


class ExactBasisPosterior:
    """The exact posterior of `BasisSimulator` and `BasisPrior`, for `calibrate` and `compare`."""

    def __init__(self, simulator: BasisSimulator) -> None:
        self._errors = simulator.errors.double()
        self._design = simulator.design.double() / self._errors[:, None]

    def sample_batched(self, sample_shape: tuple[int, ...], x: Tensor, **kwargs: Any) -> Tensor:
        count, size = self._design.shape
        draws = []
        for one in x:
            solved = LinearPosterior.solve([(self._design, one / self._errors)], count, size)
            white = torch.randn(*sample_shape, size, dtype=torch.float64)
            draws.append(solved.mean + solved.scale_noise(white))
        return torch.stack(draws, -2).float()

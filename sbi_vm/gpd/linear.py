"""The posterior of standard normal coefficients, given linear data with unit weights."""

from typing import Any

import torch
from torch import Tensor

from sbi_vm.simulators import BasisSimulator

__all__ = ["ExactBasisPosterior", "LinearPosterior"]


class LinearPosterior:
    """With the gain G = Aᵀ(1 + AAᵀ)⁻¹, the mean is G·values, and its error is
    (1 − GA)·coefficients + G·noise.

    Args:
        design: A, with a row for each value.
        noise: a square root of the noise's covariance. The default, the identity, gives Bayes'
            posterior. Any other is propagated without changing the weights.
    """

    def __init__(self, design: Tensor, values: Tensor, noise: Tensor | None = None) -> None:
        identity = torch.eye(len(design), dtype=torch.float64)
        self._design, self._noise = design, identity if noise is None else noise
        gram = design @ design.T
        self._factor = torch.linalg.cholesky(gram + (1 + 1e-15 * gram.trace()) * identity)
        self.mean = self._solve(values[None])[0] @ design

    def _solve(self, rows: Tensor) -> Tensor:
        return torch.cholesky_solve(rows.T, self._factor).T

    def sample(self, count: int, generator: torch.Generator | None = None) -> Tensor:
        prior, noise = (
            torch.randn(count, part.shape[1], generator=generator, dtype=torch.float64)
            for part in (self._design, self._noise)
        )
        seen = prior @ self._design.T + noise @ self._noise.T
        return self.mean + prior - self._solve(seen) @ self._design

    def variances_of(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The variance of each row · coefficients, and the part that is not the data's noise."""
        gains = self._solve(rows @ self._design.T)
        unseen = (rows - gains @ self._design).square().sum(1)
        return unseen + (gains @ self._noise).square().sum(1), unseen

    def covariance_with(self, rows: Tensor) -> Tensor:
        """Of each row · coefficients (first axis) with each coefficient."""
        gains = self._solve(rows @ self._design.T)
        unseen = rows - gains @ self._design
        seen = gains @ self._noise @ self._noise.T - unseen @ self._design.T
        return unseen + self._solve(seen) @ self._design


class ExactBasisPosterior:
    """The exact posterior of `BasisSimulator` and `BasisPrior`, for `calibrate` and `compare`."""

    def __init__(self, simulator: BasisSimulator) -> None:
        errors = simulator.errors.double()[:, None]
        axes, self._design = torch.linalg.qr(simulator.design.double() / errors)
        self._compress = axes / errors

    def sample_batched(self, sample_shape: tuple[int, ...], x: Tensor, **kwargs: Any) -> Tensor:
        count = torch.Size(sample_shape).numel()
        draws = [
            LinearPosterior(self._design, values).sample(count).view(*sample_shape, -1)
            for values in x.double() @ self._compress
        ]
        return torch.stack(draws, -2).float()

"""The SDMEs that the data measure, with no amplitudes behind them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sbi_vm.amplitudes.checks.hypotheses import Chi2
from sbi_vm.amplitudes.likelihood.joint import Marginal
from sbi_vm.simulators.vector_meson.observables import (
    SDME_NAMES,
    cross_section_weights,
    sdme_weights,
)

__all__ = ["FreeSDMEs"]

# The bilinears are of order one. So wide a prior only keeps unmeasured directions finite.
_LOOSE = 0.1
_UNMEASURED = 1.0


@dataclass(frozen=True)
class FreeSDMEs:
    """They are linear in the data and free of any prior, so they can be averaged and fitted.

    Attributes:
        shifts: their changes under independent combinations of the scale errors, at 1σ.
        sigma_U: σ_T + εσ_L found in the same way, and its error, if the luminosities are known.
    """

    values: pd.Series
    covariance: pd.DataFrame
    shifts: pd.DataFrame
    sigma_U: tuple[float, float] | None

    @classmethod
    def of(cls, marginal: Marginal, epsilon: float) -> Self:
        likelihood = marginal.likelihood
        design, size = likelihood.design, len(likelihood.reference)
        covariance = torch.linalg.inv(design.T @ design + _LOOSE * torch.eye(size))
        y = covariance @ design.T @ likelihood.observed
        shape = y + likelihood.reference * (1 - likelihood.norm @ y)
        weights = torch.nn.functional.pad(sdme_weights(epsilon), (0, size - 28))
        total = cross_section_weights(epsilon, likelihood.tier)
        values = weights @ shape / (total @ shape)
        by_shape = (weights - torch.outer(values, total)) / (total @ shape)
        jacobian = by_shape - torch.outer(by_shape @ likelihood.reference, likelihood.norm)
        own = jacobian @ covariance @ jacobian.T
        kept = own.diagonal() < _UNMEASURED**2
        names = [name for name, keep in zip(SDME_NAMES, kept, strict=True) if keep]
        shifts = jacobian[kept] @ covariance @ design.T @ marginal.scale_shifts
        total = likelihood.scale**2 * total
        sigma_U = (
            float(total @ (likelihood.reference + y)),
            float(total @ covariance @ total) ** 0.5,
        )
        return cls(
            pd.Series(values[kept].numpy(), names),
            pd.DataFrame(own[kept][:, kept].numpy(), names, names),
            pd.DataFrame(shifts.numpy(), names),
            sigma_U if marginal.sums.absolute else None,
        )

    def against(self, c: Tensor, epsilon: float) -> Chi2:
        """The difference from the SDMEs of these bilinears. Its p-value is an upper limit."""
        theirs = sdme_weights(epsilon) @ c[:28] / (cross_section_weights(epsilon) @ c[:28])
        shift = (self.values - pd.Series(theirs.numpy(), SDME_NAMES))[self.values.index].to_numpy()
        return Chi2(float(shift @ np.linalg.solve(self.covariance, shift)), len(shift))

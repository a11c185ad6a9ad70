"""The errors of values that measure a function: replicas, or a full covariance."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.stats import norm, rankdata
from sklearn.covariance import ledoit_wolf_shrinkage
from torch import Tensor

from sbi_vm.gpd.data import Noise

__all__ = ["Errors", "from_covariance", "from_replicas"]

# The share of each variance that is taken as rough in any case, so that no weight is infinite.
_LEAST_ROUGH = 0.01


class Errors(NamedTuple):
    """The fields of `GPDData` with these names, for one table."""

    noise: Noise
    weighting: Noise
    spread: Tensor

    @classmethod
    def pointwise(cls, noise: Noise) -> "Errors":
        return cls(noise, noise, noise.errors.new_zeros(len(noise.errors), 0))


def _of_function(covariance: Tensor, spread: Tensor) -> Errors:
    """The rough part of a value's error is what would remain if all the others were known."""
    floored = spread @ spread.T + _LEAST_ROUGH * covariance.diag().diag()
    rough = torch.cholesky_inverse(torch.linalg.cholesky(floored)).diag().rsqrt()
    noise = Noise([(torch.arange(len(covariance))[None], covariance[None])])
    return Errors(noise, Noise.independent(rough), spread)


def from_covariance(covariance: Tensor) -> Errors:
    return _of_function(covariance, torch.linalg.cholesky(covariance))


def from_replicas(replicas: np.ndarray, widths: np.ndarray) -> Errors:
    """Rank correlations with these widths, which a few wild replicas (rows) cannot spoil.

    For χ² the correlations are shrunk, since there are seldom more replicas than data.
    """
    scores = norm.ppf(rankdata(replicas, axis=0) / (len(replicas) + 1))
    shrinkage = max(float(ledoit_wolf_shrinkage(scores)), 1 / len(replicas))
    spread = torch.tensor(scores / np.linalg.norm(scores, axis=0) * widths).T
    sample = spread @ spread.T
    return _of_function(sample.lerp(sample.diag().diag(), shrinkage), spread)

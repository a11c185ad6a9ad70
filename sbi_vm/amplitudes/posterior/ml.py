"""The conventional fit: the maximum of the likelihood, with no prior on the amplitudes."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from sbi_vm.amplitudes.likelihood.density import Likelihood
from sbi_vm.amplitudes.posterior.exact import NUM_DRAWS, BinPosterior

__all__ = ["maximum_likelihood"]

_STARTS = 24


def maximum_likelihood(likelihood: Likelihood, replicates: Tensor) -> BinPosterior:
    """Gaussian draws about the maximum, with Minuit's covariance or else the bootstrap's.

    Args:
        replicates: the change of the likelihood's measurements in each, as a column.
    """
    # The skewness is an expansion about the peak, and can have false maxima far from it.
    gaussian = likelihood.gaussian
    z, _ = gaussian.search(_STARTS, 60)
    best = likelihood.parameters_of(likelihood.maximize(z)[0])[0]
    covariance: Tensor | None
    if replicates.shape[1]:
        resampled = (replace(gaussian, observed=gaussian.observed + r) for r in replicates.T)
        shifts = torch.cat([one.parameters_of(one.maximize(z)[0]) for one in resampled])
        shifts -= gaussian.parameters_of(z)
        covariance = shifts.T @ shifts / len(shifts)
    else:
        covariance = _hesse(likelihood, best)
    valid = covariance is not None
    values, vectors = torch.linalg.eigh(
        torch.eye(len(best)).double() if covariance is None else covariance
    )
    noise = torch.randn(NUM_DRAWS, len(best), dtype=torch.float64)
    return BinPosterior(
        likelihood,
        best + noise @ (vectors * values.clamp(min=0).sqrt()).T,
        torch.zeros(NUM_DRAWS, dtype=torch.long),
        NUM_DRAWS,
        math.nan,
        valid,
        "ml",
        remark="" if valid else "Minuit found no valid minimum, so the errors mean nothing.",
        maximum=best,
    )


def _hesse(likelihood: Likelihood, best: Tensor) -> Tensor | None:
    """The covariance of the gauge-fixed parameters, if Minuit confirms the minimum."""
    from iminuit import Minuit

    to_column = likelihood.columns_of(likelihood.scale * torch.eye(len(best), dtype=torch.float64))

    def evaluate(theta: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = likelihood.of_columns(to_column @ torch.tensor(theta)[:, None])
        return -float(value), -(to_column.T @ gradient)[:, 0].numpy()

    start = (best / likelihood.scale).numpy()
    minuit = Minuit(lambda x: evaluate(x)[0], start, grad=lambda x: evaluate(x)[1])
    minuit.errordef, minuit.strategy, minuit.errors = Minuit.LIKELIHOOD, 0, 0.01
    minuit.migrad().hesse()
    return likelihood.scale**2 * torch.tensor(np.array(minuit.covariance)) if minuit.valid else None

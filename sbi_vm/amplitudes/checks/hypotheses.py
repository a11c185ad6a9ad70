"""What a bin's Gaussian likelihood says without the prior: fit quality, tests and free SDMEs."""

import math
from dataclasses import dataclass
from functools import cached_property

import pandas as pd
import torch
from scipy.stats import chi2
from torch import Tensor

from sbi_vm.amplitudes.likelihood.forms import GaussianLikelihood
from sbi_vm.amplitudes.posterior.exact import BinPosterior
from sbi_vm.simulators.vector_meson.intensity import bilinears_by_column
from sbi_vm.simulators.vector_meson.observables import (
    SDME_NAMES,
    cross_section_weights,
    sdme_weights,
)

__all__ = ["BestFit", "Chi2", "FreeSDMEs"]

_HYPOTHESES = {"SCHC": ("T01", "T10", "T1m1", "U01", "U10", "U1m1"), "T10 = 0": ("T10",)}
# The bilinears are of order one. So wide a prior only keeps unmeasured directions finite.
_LOOSE = 1e-2
_UNMEASURED = 1.0
_STARTS = 24


@dataclass(frozen=True)
class Chi2:
    chi2: float
    degrees_of_freedom: int

    @property
    def p_value(self) -> float:
        """NaN if there are no degrees of freedom."""
        return float(chi2.sf(self.chi2, self.degrees_of_freedom))

    def __str__(self) -> str:
        return (
            f"χ² = {self.chi2:.1f} for {self.degrees_of_freedom} degrees of freedom "
            f"(p = {self.p_value:.2g})"
        )


@dataclass(frozen=True)
class FreeSDMEs:
    """The SDMEs that the data measure, with no amplitudes behind them.

    Attributes:
        difference: from the best amplitudes' SDMEs. Its p-value is an upper limit.
    """

    values: pd.Series
    covariance: pd.DataFrame
    difference: Chi2


class BestFit:
    """The maximum of a likelihood, sought from the best draw in each mode and from others."""

    def __init__(self, likelihood: GaussianLikelihood, posterior: BinPosterior) -> None:
        self.likelihood = likelihood
        theta, mode = posterior.theta[::8], posterior.mode[::8]
        z = likelihood.columns_of(theta if posterior.maximum is None else posterior.maximum[None])
        value = likelihood.of_columns(z)[0]
        starts = [value.where(mode[: len(value)] == m, -math.inf).argmax() for m in mode.unique()]
        # The posterior may hardly visit the deepest minimum, so many draws start a search.
        spread = z[:, :: -(-z.shape[1] // _STARTS)]
        found, _ = likelihood.maximize(torch.cat([z[:, torch.stack(starts)], spread], 1))
        self.z, best = likelihood.maximize(found)
        self.goodness = Chi2(-2 * best, likelihood.degrees_of_freedom)

    @cached_property
    def c(self) -> Tensor:
        return bilinears_by_column(self.z, self.likelihood.tier)[:, 0]

    def tests(self) -> dict[str, Chi2]:
        """Likelihood ratios, with a degree of freedom for each component that is set to zero.

        That is conservative where some of them could not be told apart anyway.
        """
        found, tier = {}, self.likelihood.tier
        for name, zeros in _HYPOTHESES.items():
            held = torch.tensor([n.removesuffix("_flip") in zeros for n in tier.amplitude_names])
            starts = self.z + 0.05 * torch.randn(len(self.z), 3) * torch.arange(3)
            _, value = self.likelihood.maximize(starts, free=1.0 * ~held.repeat(2)[:, None])
            found[name] = Chi2(max(-2 * value - self.goodness.chi2, 0.0), 2 * int(held.sum()))
        return found

    def free_sdmes(self, epsilon: float) -> FreeSDMEs:
        likelihood, c = self.likelihood, self.c
        precision = likelihood.curvature(c) + _LOOSE * torch.eye(len(c))
        free = c + torch.linalg.solve(precision, likelihood.of_bilinears(c[:, None])[1][:, 0])
        weights = torch.nn.functional.pad(sdme_weights(epsilon), (0, len(c) - 28))
        total = cross_section_weights(epsilon, likelihood.tier)
        constrained = weights @ c / (total @ c)
        jacobian = (weights - torch.outer(constrained, total)) / (total @ c)
        covariance = jacobian @ torch.linalg.solve(precision, jacobian.T)
        kept = covariance.diagonal() < _UNMEASURED**2
        shift, covariance = (jacobian @ (free - c))[kept], covariance[kept][:, kept]
        names = [name for name, keep in zip(SDME_NAMES, kept, strict=True) if keep]
        return FreeSDMEs(
            pd.Series((constrained[kept] + shift).numpy(), names),
            pd.DataFrame(covariance.numpy(), names, names),
            Chi2(float(shift @ torch.linalg.solve(covariance, shift)), len(names)),
        )

"""What a bin's likelihood says without the prior: its best fit, and tests of hypotheses."""

import math
from dataclasses import dataclass

import torch
from scipy.stats import chi2

from sbi_vm.amplitudes.posterior.exact import BinPosterior
from sbi_vm.simulators.vector_meson.intensity import bilinears_by_column

__all__ = ["BestFit", "Chi2"]

_HYPOTHESES = {"SCHC": ("T01", "T10", "T1m1", "U01", "U10", "U1m1"), "T10 = 0": ("T10",)}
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


class BestFit:
    """The maximum of a likelihood, sought from the best draw in each mode and from others."""

    def __init__(self, posterior: BinPosterior) -> None:
        likelihood = self.likelihood = posterior.likelihood
        theta, mode = posterior.theta[::8], posterior.mode[::8]
        z = likelihood.columns_of(theta if posterior.maximum is None else posterior.maximum[None])
        value = likelihood.value(bilinears_by_column(z, likelihood.tier))
        starts = [value.where(mode[: len(value)] == m, -math.inf).argmax() for m in mode.unique()]
        # The posterior may hardly visit the deepest minimum, so many draws start a search.
        spread = z[:, :: -(-z.shape[1] // _STARTS)]
        self.z, self.value = likelihood.maximize(torch.cat([z[:, torch.stack(starts)], spread], 1))
        self.c = bilinears_by_column(self.z, likelihood.tier)[:, 0]
        misfit = -2 * float(likelihood.gaussian.value(self.c[:, None]))
        self.goodness = Chi2(misfit, likelihood.degrees_of_freedom)

    def tests(self) -> dict[str, Chi2]:
        """Likelihood ratios, with a degree of freedom for each component that is set to zero.

        That is conservative where some of them could not be told apart anyway.
        """
        found, tier = {}, self.likelihood.tier
        for name, zeros in _HYPOTHESES.items():
            held = torch.tensor([n.removesuffix("_flip") in zeros for n in tier.amplitude_names])
            starts = self.z + 0.05 * torch.randn(len(self.z), 3) * torch.arange(3)
            _, value = self.likelihood.maximize(starts, free=~held.repeat(2))
            found[name] = Chi2(max(2 * (self.value - value), 0.0), 2 * int(held.sum()))
        return found

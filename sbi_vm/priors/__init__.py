"""Priors, as torch distributions with a true `support`."""

from sbi_vm.priors.amplitude import AmplitudePrior
from sbi_vm.priors.gpd import BasisPrior, DoubleDistributionPrior

__all__ = ["AmplitudePrior", "BasisPrior", "DoubleDistributionPrior"]

"""Priors for the GPD simulators."""

import torch
from torch.distributions import Independent, Normal, Uniform

from sbi_vm.simulators.gpd.simulators import DD_RANGES

__all__ = ["BasisPrior", "DoubleDistributionPrior"]


class DoubleDistributionPrior(Independent):
    """Flat over the ranges that `DoubleDistributionSimulator` has tabulated."""

    def __init__(self) -> None:
        low, high = torch.tensor(list(DD_RANGES.values())).T
        super().__init__(Uniform(low, high, validate_args=False), 1, validate_args=False)
        self.parameter_names = list(DD_RANGES)


class BasisPrior(Independent):
    """Standard normal coefficients for `BasisSimulator`."""

    def __init__(self, num_modes: int = 10) -> None:
        super().__init__(Normal(torch.zeros(num_modes), torch.ones(num_modes)), 1)
        self.parameter_names = [f"mode_{index}" for index in range(num_modes)]

"""What a GPD fit found, and its checks."""

from dataclasses import dataclass

import pandas as pd
import torch
from scipy.stats import chi2

from sbi_vm.gpd.data import GPDData
from sbi_vm.gpd.gaussian import GaussianPosterior
from sbi_vm.gpd.posterior import GPDPosterior
from sbi_vm.io.report import Check

__all__ = ["GPDFindings"]


@dataclass(frozen=True)
class GPDFindings:
    """All of a `GPDResult` but its files. The report is made from it."""

    method: str
    posterior: GPDPosterior
    data: GPDData
    predictions: torch.Tensor
    bands: pd.DataFrame
    closure: dict[str, float] | None
    notes: list[str]
    seed: int

    @property
    def chi2(self) -> float:
        """Of the posterior mean."""
        return self.data.chi2(self.predictions)

    @property
    def checks(self) -> list[Check]:
        passed = bool(chi2.sf(self.chi2, len(self.data)) > 1e-3)
        message = f"χ² = {self.chi2:.1f} for {len(self.data)} data."
        if isinstance(self.posterior, GaussianPosterior) and self.posterior.error_factor > 1:
            message += (
                " No smooth GPD describes them, so their errors were multiplied by "
                f"{self.posterior.error_factor:.1f} for the bands."
            )
        elif not passed:
            message += " The fit does not describe the data, so do not trust its bands."
        found = [Check("Goodness of fit", passed, message)]
        if self.closure:
            message = (
                f"On pseudo-data from a known GPD, the error is {self.closure['error']:.0%} of the "
                f"GPD's RMS, and the 1σ band covers {self.closure['coverage_1']:.0%} of the truth."
            )
            found.append(Check("Closure", self.closure["coverage_1"] >= 0.5, message))
        return found

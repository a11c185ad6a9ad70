"""Fitting bins one by one, so that a bad one never costs the others."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import pandas as pd
import torch
from torch import Tensor
from tqdm.auto import tqdm

from sbi_vm.amplitudes.exact import ExactPosterior
from sbi_vm.amplitudes.profile import prior_fractions
from sbi_vm.amplitudes.quantities import Conventions, quantities, quantity_tensors, summarize
from sbi_vm.errors import InputError
from sbi_vm.io.report import Check
from sbi_vm.seeding import seeded

__all__ = ["FittedBin", "SkippedBin", "TooFewEventsError", "describe", "fit_each"]

_MIN_FIT_PROBABILITY = 1e-3
_MIN_MODE_WEIGHT = 0.01


class TooFewEventsError(InputError):
    """A bin that is too thin to fit, although nothing is wrong with the files."""


@dataclass(frozen=True)
class SkippedBin:
    number: int
    message: str
    bad_input: bool


@dataclass(frozen=True)
class FittedBin:
    """One bin's posterior.

    Attributes:
        kinematics: means and edges. Its `epsilon` is the one at which the SDMEs are quoted.
        measured: published values and errors to show beside the fit, indexed by quantity.
    """

    number: int
    kinematics: dict[str, float]
    posterior: ExactPosterior
    conventions: Conventions
    measured: pd.DataFrame = field(default_factory=pd.DataFrame)

    @cached_property
    def draws(self) -> pd.DataFrame:
        """A column for each quantity."""
        return quantities(self.posterior.theta, self.kinematics["epsilon"], self.conventions)

    @cached_property
    def summary(self) -> pd.DataFrame:
        def stacked(theta: Tensor) -> Tensor:
            columns = quantity_tensors(theta, self.kinematics["epsilon"], self.conventions)
            return torch.stack(list(columns.values()), 1)

        fractions = prior_fractions(self.posterior.likelihood, self.posterior.theta, stacked)
        return summarize(self.draws, fractions.numpy())

    @cached_property
    def checks(self) -> list[Check]:
        return [_convergence(self.posterior), *_goodness(self.posterior), _orientation(self.draws)]

    @property
    def mode_weights(self) -> list[float]:
        weights = self.posterior.mode.bincount() / len(self.posterior.mode)
        return weights[weights >= _MIN_MODE_WEIGHT].tolist()


def describe(kinematics: dict[str, float]) -> str:
    return ", ".join(f"{name} = {value:.4g}" for name, value in kinematics.items())


def fit_each(
    labels: list[str], fit_bin: Callable[[int], FittedBin], seed: int, progress: bool
) -> tuple[list[FittedBin], list[SkippedBin]]:
    """Each bin has its own random stream. It is an error if none can be fitted."""
    fitted, skipped = [], []
    for number, label in enumerate(
        tqdm(labels, "Fitting", unit="bin", disable=not progress, delay=0.5)
    ):
        with seeded(seed, number):
            try:
                fitted.append(fit_bin(number))
            except (InputError, torch.linalg.LinAlgError) as error:
                message = f"Bin {number}{label and f' ({label})'} was not fitted. {error}"
                bad_input = not isinstance(error, TooFewEventsError)
                skipped.append(SkippedBin(number, message, bad_input))
    if not fitted:
        first = max(skipped, key=lambda bin_: bin_.bad_input)
        raise InputError(first.message + (" No other bin could be fitted." if labels[1:] else ""))
    return fitted, skipped


def _convergence(posterior: ExactPosterior) -> Check:
    message = f"At least {posterior.ess:.0f} effective draws; R-hat at most {posterior.rhat:.3f}."
    if not posterior.converged:
        message += " The intervals are uncertain: compare with another seed."
    return Check("Convergence", posterior.converged, message)


def _goodness(posterior: ExactPosterior) -> list[Check]:
    goodness = posterior.goodness
    if goodness is None or math.isnan(goodness.p_value):
        return []
    passed = goodness.p_value >= _MIN_FIT_PROBABILITY
    message = (
        f"χ² = {goodness.chi2:.1f} for {goodness.degrees_of_freedom} degrees of freedom "
        f"(p = {goodness.p_value:.2g})."
    )
    if not passed:
        message += " No amplitudes describe this input: check it before using the result."
    return [Check("Goodness of fit", passed, message)]


def _orientation(draws: pd.DataFrame) -> Check:
    """The wrong sign of Φ swaps T11 and T1m1 and fits perfectly, so χ² cannot catch it."""
    if (draws["abs_T1m1"] > draws["abs_T11"]).mean() < 0.99:
        return Check("Sign of Φ", True, "|T1m1| is not clearly above |T11|.")
    message = "|T1m1| is above |T11|, as happens with the wrong sign of Φ. Check 'phi_convention'."
    return Check("Sign of Φ", False, message)

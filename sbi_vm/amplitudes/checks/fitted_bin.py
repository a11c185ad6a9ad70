"""One bin's posterior, with its summaries and checks."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sbi_vm.amplitudes.checks.hypotheses import BestFit, Chi2, FreeSDMEs
from sbi_vm.amplitudes.checks.profile import prior_fractions
from sbi_vm.amplitudes.checks.projections import Projections, Rosenbluth
from sbi_vm.amplitudes.likelihood.forms import GaussianLikelihood
from sbi_vm.amplitudes.posterior.exact import BinPosterior
from sbi_vm.amplitudes.posterior.unseen_flip import ratio_with_flip
from sbi_vm.amplitudes.quantities import Conventions, quantities, quantity_tensors, summarize
from sbi_vm.io.report import Check
from sbi_vm.priors.amplitude import PriorKind
from sbi_vm.simulators.vector_meson.intensity import bilinears_by_column

__all__ = ["CrossChecks", "FittedBin"]

_MIN_FIT_PROBABILITY = 1e-3
_MIN_MODE_WEIGHT = 0.01
_LINEAR_STEP = 1e-5


@dataclass(frozen=True)
class CrossChecks:
    """Whichever of these a fit has made. `R_with_flip` holds draws."""

    tests: dict[str, Chi2] = field(default_factory=dict)
    R_with_flip: Tensor | None = None
    R_with_flip_converged: bool = True
    free_sdmes: FreeSDMEs | None = None
    projections: Projections | None = None
    rosenbluth: Rosenbluth | None = None


@dataclass(frozen=True)
class FittedBin:
    """One bin of a `Result`.

    Attributes:
        kinematics: means and edges. Its `epsilon` is the one at which the SDMEs are quoted.
        test: the likelihood whose χ² measures the goodness of fit.
        measured: published values and errors to show beside the fit, indexed by quantity.
        findings: further numbers for the table of diagnostics.
    """

    number: int
    kinematics: dict[str, float]
    posterior: BinPosterior
    test: GaussianLikelihood
    conventions: Conventions
    measured: pd.DataFrame = field(default_factory=pd.DataFrame)
    findings: dict[str, float] = field(default_factory=dict)
    cross_checks: CrossChecks = field(default_factory=CrossChecks)

    @cached_property
    def best_fit(self) -> BestFit:
        return BestFit(self.test, self.posterior)

    def cross_checked(self, prior: PriorKind, **checks: object) -> "FittedBin":
        """With these cross-checks and those that need only the likelihood, and the summary made."""
        changes = {"tests": self.best_fit.tests(), **checks}
        if not self.conventions.tier.has_flip and self.posterior.maximum is None:
            changes["R_with_flip"], changes["R_with_flip_converged"] = ratio_with_flip(
                self.test, prior
            )
        checked = replace(self, cross_checks=CrossChecks(**changes))  # type: ignore[arg-type]
        checked.__dict__["best_fit"] = self.best_fit
        _ = checked.summary  # while still on a worker
        del checked.__dict__["draws"]  # quicker to make again than to send
        return checked

    @cached_property
    def draws(self) -> pd.DataFrame:
        """A column for each quantity."""
        theta, maximum = self.posterior.theta, self.posterior.maximum
        settings = self.kinematics["epsilon"], self.conventions
        if maximum is None:
            return quantities(theta, *settings)
        centre = quantities(maximum[None], *settings).iloc[0]
        nearby = quantities(maximum + _LINEAR_STEP * (theta - theta.mean(0)), *settings)
        return centre + (nearby - centre) / _LINEAR_STEP

    @cached_property
    def summary(self) -> pd.DataFrame:
        def stacked(theta: Tensor) -> Tensor:
            columns = quantity_tensors(theta, self.kinematics["epsilon"], self.conventions)
            return torch.stack(list(columns.values()), 1)

        posterior, fractions = self.posterior, np.zeros(self.draws.shape[1])
        if posterior.maximum is None:
            fractions = prior_fractions(posterior.likelihood, posterior.theta, stacked).numpy()
        parts = [summarize(self.draws, fractions)]
        if (ratio := self.cross_checks.R_with_flip) is not None:
            parts.append(
                summarize(pd.DataFrame({"R_with_flip": ratio.numpy()}), np.full(1, np.nan))
            )
        return pd.concat(parts, ignore_index=True)

    @property
    def mode_weights(self) -> list[float]:
        weights = self.posterior.mode.bincount() / len(self.posterior.mode)
        return weights[weights >= _MIN_MODE_WEIGHT].tolist()

    @property
    def mode_summaries(self) -> pd.DataFrame:
        parts = []
        for mode, weight in enumerate(self.mode_weights):
            draws = self.draws[(self.posterior.mode == mode).numpy()]
            moments = summarize(draws, np.zeros(draws.shape[1])).loc[:, "quantity":"q84"]
            parts.append(pd.DataFrame({"mode": mode, "weight": weight, **moments}))
        return pd.concat(parts)

    @cached_property
    def nuisance_means(self) -> pd.DataFrame:
        """Each nuisance's mean given each draw, in units of its prior width."""
        test = self.test
        c = bilinears_by_column(test.columns_of(self.posterior.theta), test.tier)
        residual = test.residual(c)
        means = {name: (shift @ residual).numpy() for name, shift in test.nuisances.items()}
        return pd.DataFrame(means, self.draws.index)

    @cached_property
    def checks(self) -> list[Check]:
        checks = [_sampling(self.posterior), _orientation(self.draws)]
        if not math.isnan((goodness := self.best_fit.goodness).p_value):
            advice = "No amplitudes describe this input: check it before using the result."
            checks.insert(
                1, _probability("Goodness of fit", goodness.p_value, f"{goodness}.", advice)
            )
        if projections := self.cross_checks.projections:
            p_value = projections.probability
            finding = f"The projections have a posterior-predictive probability of {p_value:.2g}."
            advice = "The MC does not describe the angles: check the acceptance and the background."
            checks.append(_probability("Closure", p_value, finding, advice))
        if not self.cross_checks.R_with_flip_converged:
            message = "Its sampler did not converge, so 'R_with_flip' is rough. R is unaffected."
            checks.append(Check("R with flip amplitudes", False, message))
        return checks


def _probability(name: str, p_value: float, finding: str, advice: str) -> Check:
    passed = p_value >= _MIN_FIT_PROBABILITY
    return Check(name, passed, finding if passed else f"{finding} {advice}")


def _sampling(posterior: BinPosterior) -> Check:
    sentences = [f"Route: {posterior.route}.", posterior.remark]
    if check := posterior.importance:
        sentences.append(
            f"Importance weights keep {check.efficiency:.0%} of the network's draws, with Pareto "
            f"k = {check.pareto_k:.2f}."
        )
    if not math.isnan(posterior.rhat):
        sentences.append(
            f"At least {posterior.ess:.0f} effective draws; R-hat at most {posterior.rhat:.3f}."
        )
    if not posterior.converged:
        sentences.append("The intervals are uncertain: compare with another seed or method.")
    return Check("Convergence", posterior.converged, " ".join(filter(None, sentences)))


def _orientation(draws: pd.DataFrame) -> Check:
    """The wrong sign of Φ swaps T11 and T1m1 and fits perfectly, so χ² cannot catch it."""
    if (draws["abs_T1m1"] > draws["abs_T11"]).mean() < 0.99:
        return Check("Sign of Φ", True, "|T1m1| is not clearly above |T11|.")
    message = "|T1m1| is above |T11|, as happens with the wrong sign of Φ. Check 'phi_convention'."
    return Check("Sign of Φ", False, message)

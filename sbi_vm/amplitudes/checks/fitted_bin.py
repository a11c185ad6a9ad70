"""One bin's posterior, with its summaries and checks."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from sbi_vm.amplitudes.checks.free_sdmes import FreeSDMEs
from sbi_vm.amplitudes.checks.hypotheses import BestFit, Chi2
from sbi_vm.amplitudes.checks.limits import upper_limits
from sbi_vm.amplitudes.checks.projections import Projections
from sbi_vm.amplitudes.checks.runs import Contrasts, Rosenbluth
from sbi_vm.amplitudes.posterior.exact import BinPosterior
from sbi_vm.amplitudes.posterior.unseen_flip import ratio_with_flip
from sbi_vm.amplitudes.quantities import (
    Conventions,
    named_quantities,
    quantities,
    summarize,
)
from sbi_vm.io.report import Check
from sbi_vm.priors.amplitude import PriorKind
from sbi_vm.samplers.chains import MIN_ESS

__all__ = ["CrossChecks", "FittedBin"]

_MIN_FIT_PROBABILITY = 1e-3
_MIN_MODE_WEIGHT = 0.01
_LINEAR_STEP = 1e-5


@dataclass(frozen=True)
class CrossChecks:
    """Whichever of these a fit has made. `R_with_flip` holds draws."""

    tests: dict[str, Chi2] = field(default_factory=dict)
    R_with_flip: Tensor | None = None
    R_with_flip_ess: float = math.inf
    projections: Projections | None = None
    rosenbluth: Rosenbluth | None = None


@dataclass(frozen=True)
class FittedBin:
    """One bin of a `Result`.

    Attributes:
        kinematics: the quoted point, and the edges. The SDMEs are quoted at its `epsilon`.
        measured: published values and errors to show beside the fit, indexed by quantity.
        findings: further numbers for the table of diagnostics.
        average: a summary of the means over the bin.
        contrasts: of each run with the others.
        common_checks: those that all bins pass or fail together.
    """

    number: int
    kinematics: dict[str, float]
    posterior: BinPosterior
    conventions: Conventions
    measured: pd.DataFrame = field(default_factory=pd.DataFrame)
    findings: dict[str, float] = field(default_factory=dict)
    free_sdmes: FreeSDMEs | None = None
    average: pd.DataFrame | None = None
    contrasts: Contrasts = field(default_factory=dict)
    common_checks: tuple[Check, ...] = ()
    cross_checks: CrossChecks = field(default_factory=CrossChecks)

    @cached_property
    def best_fit(self) -> BestFit:
        return BestFit(self.posterior)

    def _changed(self, *kept: str, **changes: Any) -> "FittedBin":
        """`replace`, with these cached properties carried over."""
        changed = replace(self, **changes)
        vars(changed).update({name: vars(self)[name] for name in kept if name in vars(self)})
        return changed

    def cross_checked(self, prior: PriorKind, **checks: Any) -> "FittedBin":
        """With these cross-checks and those that need only the likelihood, and the summary made."""
        checks["tests"] = self.best_fit.tests()
        if not self.conventions.tier.has_flip and self.posterior.maximum is None:
            checks["R_with_flip"], checks["R_with_flip_ess"] = ratio_with_flip(
                self.posterior, prior
            )
        checked = self._changed("best_fit", cross_checks=CrossChecks(**checks))
        _ = checked.summary  # while still on a worker
        return checked

    def among_others(self, order: Tensor, checks: tuple[Check, ...]) -> "FittedBin":
        """With its draws in the order that goes with the other bins', and the common checks."""
        # In place, since a second copy of a thousand bins' draws is half a gigabyte.
        for draws in (self.posterior.theta, self.posterior.mode):
            draws.copy_(draws[order])
        return self._changed("best_fit", "summary", common_checks=checks)

    @property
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
            return named_quantities(theta, self.kinematics["epsilon"], self.conventions)[1]

        posterior, draws = self.posterior, self.draws
        fraction = _prior_fractions(posterior, draws) * (posterior.maximum is None)
        table = summarize(draws).assign(prior_fraction=fraction, prior_dominated=fraction > 0.5)
        parts = [
            table.assign(upper_limit=upper_limits(self.best_fit, posterior.theta, stacked, table))
        ]
        if (ratio := self.cross_checks.R_with_flip) is not None:
            with_flip = summarize(pd.DataFrame({"R_with_flip": ratio.numpy()}))
            parts.append(with_flip.assign(prior_dominated=False))
        return pd.concat(parts, ignore_index=True)

    @property
    def mode_weights(self) -> list[float]:
        weights = self.posterior.mode.bincount() / len(self.posterior.mode)
        return weights[weights >= _MIN_MODE_WEIGHT].tolist()

    @property
    def mode_summaries(self) -> pd.DataFrame:
        parts, draws = [], self.draws
        for mode, weight in enumerate(self.mode_weights):
            moments = summarize(draws[(self.posterior.mode == mode).numpy()])
            parts.append(pd.DataFrame({"mode": mode, "weight": weight, **moments}))
        return pd.concat(parts)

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
        if self.cross_checks.R_with_flip_ess < MIN_ESS:
            message = "Its sampler did not converge, so 'R_with_flip' is rough. R is unaffected."
            checks.append(Check("R with flip amplitudes", False, message))
        return [*checks, *self.common_checks]


def _prior_fractions(posterior: BinPosterior, draws: pd.DataFrame) -> np.ndarray:
    """The share of each variance that is not the data's noise.

    A mean follows each whitened measurement by its covariance with that measurement's prediction.
    For Gaussians the result is the prior's share of the precision.
    """
    likelihood, values = posterior.likelihood, draws.to_numpy()
    residuals = likelihood.residual(likelihood.deviation(likelihood.bilinears_of(posterior.theta)))
    response = residuals.numpy() @ (values - values.mean(0)) / len(values)
    return (1 - (response**2).sum(0) / values.var(0).clip(1e-300)).clip(0, 1)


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
    if posterior.route == "network alone":
        sentences.append("These draws are not exact: the network's errors are not corrected.")
    if not posterior.converged:
        sentences.append("The intervals are uncertain: compare with another seed or method.")
    return Check("Convergence", posterior.converged, " ".join(filter(None, sentences)))


def _orientation(draws: pd.DataFrame) -> Check:
    """The wrong sign of Φ swaps T11 and T1m1 and fits perfectly, so χ² cannot catch it."""
    if (draws["abs_T1m1"] > draws["abs_T11"]).mean() < 0.99:
        return Check("Sign of Φ", True, "|T1m1| is not clearly above |T11|.")
    message = (
        "|T1m1| is above |T11|, as happens with the wrong sign of Φ. With files of angles, check "
        "'phi_convention'. With momenta, check that each belongs to its particle."
    )
    return Check("Sign of Φ", False, message)

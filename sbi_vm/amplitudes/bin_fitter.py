"""From one bin's rows to its posterior and cross-checks."""

from dataclasses import dataclass, field, replace

import torch

from sbi_vm.amplitudes.checks.fitted_bin import FittedBin
from sbi_vm.amplitudes.checks.projections import projections, rosenbluth
from sbi_vm.amplitudes.events.rows import BinRows
from sbi_vm.amplitudes.likelihood.bin_model import BinModel, Estimate
from sbi_vm.amplitudes.likelihood.of_events import event_likelihood
from sbi_vm.amplitudes.likelihood.s_wave import without_s_wave
from sbi_vm.amplitudes.network.model import AmplitudeModel
from sbi_vm.amplitudes.posterior.exact import BinPosterior, scale_free_prior
from sbi_vm.amplitudes.posterior.ml import maximum_likelihood
from sbi_vm.amplitudes.posterior.routes import posterior_by
from sbi_vm.amplitudes.quantities import Conventions
from sbi_vm.amplitudes.settings import Analysis, Method
from sbi_vm.errors import InputError
from sbi_vm.io.checkpoints import Record
from sbi_vm.seeding import new_seed, seeded
from sbi_vm.simulators.vector_meson.intensity import bilinears_by_column
from sbi_vm.simulators.vector_meson.kinematics import MESONS, t_min

__all__ = ["BinFitter"]


@dataclass(frozen=True)
class BinFitter:
    """What a worker needs besides a bin's rows."""

    analysis: Analysis
    method: Method
    network: AmplitudeModel | None
    cross_checks: bool
    device: str
    others: dict[int, Estimate] = field(default_factory=dict)

    def estimate(self, rows: BinRows) -> Estimate:
        rows = BinModel(**vars(rows))
        model, slopes = rows.model(self.others)
        likelihood, _ = event_likelihood(model)
        best, _ = likelihood.maximize(model.first_fit, 50)
        return rows.estimate(model, slopes, bilinears_by_column(best, rows.tier)[:, 0])

    def fit(self, task: tuple[BinRows, Record | None]) -> FittedBin:
        rows, finished = task
        analysis, (model, slopes) = self.analysis, BinModel(**vars(rows)).model(self.others)
        findings = slopes.by_name()
        if self.others:
            findings["feed_in"] = 1 - model.count / rows.kinematics["events"]
        if analysis.s_wave:
            model, s_wave = without_s_wave(model)
            findings |= s_wave
        likelihood, test = event_likelihood(model)
        checks_seed = new_seed()
        if finished:
            posterior = BinPosterior.from_record(likelihood, finished)
        elif self.method == "ml":
            posterior = maximum_likelihood(model, analysis.bootstrap)
        else:
            t_prime = self._t_prime(rows) if analysis.threshold_envelope else None
            prior = scale_free_prior(likelihood, analysis.prior, t_prime)
            network = self.network or AmplitudeModel.shipped(rows.tier.name)
            posterior = posterior_by(self.method, likelihood, prior, network.to(self.device))
        # The costly terms and the `ml` design hold the bin's rows, which must not outlive it.
        light = test if self.method == "ml" else replace(likelihood, costly_term=None)
        posterior = replace(posterior, likelihood=light)
        opposite = analysis.sign_convention == "opposite"
        conventions = Conventions(rows.tier, analysis.absolute, analysis.gauge, opposite)
        fitted = FittedBin(
            rows.number, rows.kinematics, posterior, test, conventions, findings=findings
        )
        if not self.cross_checks:
            return fitted
        theta = posterior.theta[::16] if posterior.maximum is None else posterior.maximum[None]
        c, epsilon = (
            bilinears_by_column(test.columns_of(theta), rows.tier).T,
            rows.kinematics["epsilon"],
        )
        with seeded(checks_seed):
            return fitted.cross_checked(
                analysis.prior,
                free_sdmes=fitted.best_fit.free_sdmes(epsilon),
                projections=projections(model, c, epsilon),
                rosenbluth=rosenbluth(model, c.mean(0)),
            )

    def _t_prime(self, rows: BinRows) -> float:
        Q2, xB, t, weight = (
            torch.cat([run.data[name] for run in rows.runs]).double()
            for name in ("Q2", "xB", "t", "weight")
        )
        forward = t_min(Q2, xB, MESONS[self.analysis.meson])
        t_prime = float(((forward - t).clamp(min=0) * weight).nansum() / weight.sum())
        if not t_prime > 0:
            raise InputError(
                f"Its events have no t′ > 0 for meson = '{self.analysis.meson}', which "
                "'threshold_envelope' needs. Check the meson, and the columns Q2, xB and t."
            )
        return t_prime

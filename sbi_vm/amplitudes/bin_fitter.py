"""The two tasks of one bin: from its rows to its sums, and from its likelihood to its results."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from sbi_vm.amplitudes.checks.fitted_bin import FittedBin
from sbi_vm.amplitudes.checks.free_sdmes import FreeSDMEs
from sbi_vm.amplitudes.checks.nuisances import bin_average, nuisance_findings
from sbi_vm.amplitudes.checks.projections import histograms_for, projections
from sbi_vm.amplitudes.checks.runs import contrasts, rosenbluth
from sbi_vm.amplitudes.column_names import KINEMATICS
from sbi_vm.amplitudes.events.rows import BinRows
from sbi_vm.amplitudes.likelihood.joint import Marginal
from sbi_vm.amplitudes.likelihood.sums import BinSums, sum_bin
from sbi_vm.amplitudes.network.model import AmplitudeModel
from sbi_vm.amplitudes.posterior.exact import BinPosterior, scale_free_prior
from sbi_vm.amplitudes.posterior.ml import maximum_likelihood
from sbi_vm.amplitudes.posterior.routes import posterior_by
from sbi_vm.amplitudes.quantities import Conventions
from sbi_vm.amplitudes.settings import Analysis, Method
from sbi_vm.errors import InputError
from sbi_vm.io.checkpoints import Record
from sbi_vm.seeding import new_seed, seeded
from sbi_vm.simulators.vector_meson.kinematics import MESONS, t_min

__all__ = ["BinFitter", "Summed"]

_FURTHEST_POINT = 3.0  # from the data's mean, in units of their spread


class Summed(NamedTuple):
    """`t_prime` is the events' mean, if the prior needs it."""

    sums: BinSums
    t_prime: float | None


@dataclass(frozen=True)
class BinFitter:
    """What a worker needs besides the bin."""

    analysis: Analysis
    method: Method
    network: AmplitudeModel | None
    cross_checks: bool
    device: str

    def __post_init__(self) -> None:
        # The runs may hold whole DataFrames, which must not travel with every task.
        light = self.analysis.model_copy(update={"run": [], "variation": []})
        object.__setattr__(self, "analysis", light)

    def sum(self, rows: BinRows) -> Summed:
        analysis, chosen = self.analysis, self._chosen_point(rows)
        means = {name: rows.kinematics[name] for name in KINEMATICS if name in rows.kinematics}
        sums = sum_bin(
            rows,
            means | chosen,
            analysis.s_wave,
            histograms_for(rows.kinematics["events"]) if self.cross_checks else None,
            analysis.bootstrap * (self.method == "ml"),
        )
        if chosen:
            at_mean = sums.model.offsets({name: torch.tensor([x]) for name, x in means.items()})
            if set(chosen) - set(sums.model.names) or at_mean.abs().max() > _FURTHEST_POINT:
                raise InputError(
                    f"Its events do not surround the point {chosen} of 'quote_at'. Choose a point "
                    "among them, in variables that both the data and the MC have."
                )
            # The means of other variables, such as W, do not belong to that point.
            others = set(analysis.edges[rows.number]) - {*KINEMATICS, "epsilon"}
            sums = replace(
                sums, kinematics={n: x for n, x in sums.kinematics.items() if n not in others}
            )
        return Summed(sums, self._t_prime(rows) if analysis.threshold_envelope else None)

    def _chosen_point(self, rows: BinRows) -> dict[str, float]:
        choice, edges = self.analysis.quote_at, self.analysis.edges[rows.number]
        point: dict[str, float] = {}
        if choice == "centre":
            point = {n: sum(ends) / 2 for n, ends in edges.items() if n in (*KINEMATICS, "minus_t")}
        elif choice != "mean":
            point = {str(name): value for name, value in choice[rows.number].items()}
        return {
            n.removeprefix("minus_"): -abs(x) if n.endswith("t") else x for n, x in point.items()
        }

    def fit(self, task: tuple[Marginal, float | None, Record | None]) -> FittedBin:
        """The record, if there is one, holds the bin's draws from a killed fit."""
        marginal, t_prime, finished = task
        analysis, sums, likelihood = self.analysis, marginal.sums, marginal.likelihood
        checks_seed = new_seed()
        if finished:
            posterior = BinPosterior.from_record(likelihood, finished)
        elif self.method == "ml":
            posterior = maximum_likelihood(likelihood, marginal.replicates)
        else:
            prior = scale_free_prior(likelihood, analysis.prior, t_prime)
            network = None
            if self.method != "exact":
                network = (self.network or AmplitudeModel.shipped(likelihood.tier.name)).to(
                    self.device
                )
            posterior = posterior_by(self.method, likelihood, prior, network)
        opposite = analysis.sign_convention == "opposite"
        c = likelihood.bilinears_of(posterior.theta)
        typical = (
            c[:, ::16] if posterior.maximum is None else likelihood.bilinears_of(posterior.maximum)
        )
        with seeded(checks_seed):
            fitted = FittedBin(
                sums.number,
                sums.kinematics,
                posterior,
                Conventions(likelihood.tier, sums.absolute, analysis.gauge, opposite),
                findings=nuisance_findings(marginal, typical.mean(1)),
                free_sdmes=FreeSDMEs.of(marginal, sums.kinematics["epsilon"]),
                average=bin_average(marginal, c),
                contrasts=contrasts(marginal, typical.mean(1)),
            )
            if not self.cross_checks:
                return fitted
            return fitted.cross_checked(
                analysis.prior,
                projections=projections(marginal, typical),
                rosenbluth=rosenbluth(marginal, typical.mean(1)),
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

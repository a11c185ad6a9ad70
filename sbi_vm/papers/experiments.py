"""Pseudo-experiments of one bin, and the amplitude paper's grid of them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from sbi_vm.amplitudes.checks.fitted_bin import FittedBin
from sbi_vm.amplitudes.column_names import KINEMATICS
from sbi_vm.amplitudes.events.event_data import open_events
from sbi_vm.amplitudes.fit import fit
from sbi_vm.amplitudes.likelihood.density import Likelihood
from sbi_vm.amplitudes.likelihood.joint import marginalize
from sbi_vm.amplitudes.likelihood.sums import sum_bin
from sbi_vm.amplitudes.quantities import quantities
from sbi_vm.amplitudes.settings import load_analysis
from sbi_vm.pseudodata.angle_files import to_frame
from sbi_vm.seeding import new_seed
from sbi_vm.simulators.vector_meson.amplitudes import Tier
from sbi_vm.simulators.vector_meson.detectors import Detector, ToyDetector
from sbi_vm.simulators.vector_meson.gauge import fix_gauge
from sbi_vm.simulators.vector_meson.lab_events import LabGenerator
from sbi_vm.simulators.vector_meson.models import TruthModel
from sbi_vm.simulators.vector_meson.runs import Run, clas12_runs

__all__ = ["Point", "experiment", "fit_once", "grid", "likelihood_of", "luminosity_for", "rms"]

_TYPICAL_ACCEPTANCE = 0.36
_Q2, _MINUS_T, _XB = (1.6, 2.2, 2.8), (0.6, 0.9, 1.2, 1.5, 1.8), 0.3
# The paper's, in the bins that it compares with a likelihood fit.
_CENTRAL_EVENTS = {"unpolarized": 7500, "longitudinal": 7500, "full": 24_000}
_MC_FACTOR = 20


def rms(values: Any) -> float:
    return float((values**2).mean() ** 0.5)


def luminosity_for(tier: Tier, events: float) -> float:
    """Each run's luminosity, for about this many events in all if Σ|A|² = 1."""
    return events / (len(clas12_runs(tier)) * _TYPICAL_ACCEPTANCE)


def experiment(
    tier: Tier,
    theta: Tensor,
    luminosity: float,
    mc_factor: float,
    detector: Detector,
    runs: Sequence[Run] | None = None,
    **cell: tuple[float, float],
) -> dict[str, Any]:
    """Settings for `fit`, with fresh data and MC."""
    tables = []
    for run in runs or clas12_runs(tier):
        generator = LabGenerator.of_angles(run, tier.amplitudes(theta), detector, **cell)
        data = to_frame(generator.data(luminosity))
        acceptance = float(generator.quadrature(1024)["weight"].sum()) / (4 * torch.pi)
        mc = to_frame(generator.monte_carlo(int(mc_factor * max(len(data), 10) / acceptance)))
        tables.append({**asdict(run), "data": data, "mc": mc, "luminosity": luminosity})
    return {"meson": "phi", "run": tables}


def likelihood_of(settings: Any) -> Likelihood:
    """Of the first bin."""
    with open_events(load_analysis(settings)) as events:
        rows = events.rows(0)
    point = {name: rows.kinematics[name] for name in KINEMATICS if name in rows.kinematics}
    return marginalize({0: sum_bin(rows, point)})[0][0].likelihood


def fit_once(settings: dict[str, Any], cross_checks: bool = False, **options: Any) -> FittedBin:
    seed = new_seed()
    return fit(settings, cross_checks=cross_checks, seed=seed, progress=False, **options).bins[0]


@dataclass(frozen=True)
class Point:
    """One bin, in which the amplitudes are those of the model at its centre."""

    tier: Tier
    model: TruthModel
    Q2: float = _Q2[1]
    minus_t: float = _MINUS_T[2]
    detector: Detector = field(default_factory=ToyDetector)

    @property
    def theta(self) -> Tensor:
        amplitudes = self.model(*torch.tensor([self.Q2, _XB, -self.minus_t]))
        return self.tier.parameters(fix_gauge(amplitudes[: self.tier.num_amplitudes], self.tier))

    def experiment(
        self, luminosity_factor: float = 1.0, mc_factor: float = _MC_FACTOR
    ) -> dict[str, Any]:
        """All points of a model share one luminosity."""
        central = float(Point(self.tier, self.model).theta.square().sum())
        events = luminosity_factor * _CENTRAL_EVENTS[self.tier.name] / central
        return experiment(
            self.tier,
            self.theta,
            luminosity_for(self.tier, events),
            mc_factor,
            self.detector,
            None,
            Q2=(self.Q2 - 0.2, self.Q2 + 0.2),
            t=(-self.minus_t - 0.15, -self.minus_t + 0.15),
        )

    def against_truth(self, fitted: FittedBin) -> pd.DataFrame:
        """A row for each quantity."""
        truth = quantities(self.theta[None], fitted.kinematics["epsilon"], fitted.conventions)
        draws = fitted.draws
        columns = {"truth": truth.iloc[0], "mean": draws.mean(), "sd": draws.std()}
        columns |= {"q16": draws.quantile(0.16), "q84": draws.quantile(0.84)}
        table = pd.DataFrame(columns).rename_axis("quantity").reset_index()
        return table.assign(
            pull=(table["mean"] - table["truth"]) / table["sd"],
            Q2=self.Q2,
            minus_t=self.minus_t,
            events=fitted.kinematics["events"],
        )

    def recover(self, method: str = "auto") -> pd.DataFrame:
        return self.against_truth(fit_once(self.experiment(), method=method))


def grid(point: Point, quick: bool = False, windows: Sequence[float] = _Q2) -> list[Point]:
    """Five values of |t| in three windows of Q²."""
    windows, values = (windows[-1:], _MINUS_T[-2:]) if quick else (windows, _MINUS_T)
    return [replace(point, Q2=Q2, minus_t=minus_t) for Q2 in windows for minus_t in values]

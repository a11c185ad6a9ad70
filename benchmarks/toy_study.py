"""Pseudo-experiments that the benchmarks share."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sbi_vm.amplitudes.event_data import open_events
from sbi_vm.amplitudes.event_likelihood import event_likelihood
from sbi_vm.amplitudes.generate import to_frame
from sbi_vm.amplitudes.likelihoods import Likelihood
from sbi_vm.amplitudes.settings import load_analysis
from sbi_vm.simulators.vector_meson.amplitudes import Tier
from sbi_vm.simulators.vector_meson.detectors import Detector, ToyDetector
from sbi_vm.simulators.vector_meson.events import EventGenerator
from sbi_vm.simulators.vector_meson.intensity import basis, bilinears
from sbi_vm.simulators.vector_meson.runs import Run, clas12_runs

_TYPICAL_ACCEPTANCE = 0.36


def luminosity_for(tier: Tier, events: float) -> float:
    """Each run's luminosity, for about this many events in all under the default prior."""
    return events / (len(clas12_runs(tier)) * _TYPICAL_ACCEPTANCE)


def varied_detector() -> ToyDetector:
    """A detector like the CLAS12-like one, with every parameter changed at random."""
    nominal = ToyDetector()
    names = ("polar_loss", "polar_tilt", "gap_width", "modulation")
    names += ("cos_theta_resolution", "azimuth_resolution")
    changes = {name: getattr(nominal, name) * float(0.6 + 0.8 * torch.rand(())) for name in names}
    return replace(nominal, sectors=int(torch.randint(4, 9, ())), **changes)


def experiment(
    tier: Tier,
    theta: Tensor,
    luminosity: float,
    mc_factor: float,
    detector: Detector,
    runs: list[Run] | None = None,
) -> dict[str, Any]:
    """Settings for `fit`, with fresh data and MC."""
    runs, tables = runs or clas12_runs(tier), []
    for run in runs:
        generator = EventGenerator(run, detector)
        data = to_frame(generator.data(tier.amplitudes(theta), luminosity))
        acceptance = float(generator.quadrature(1024)["weight"].sum()) / (4 * torch.pi)
        mc = to_frame(generator.monte_carlo(int(mc_factor * max(len(data), 10) / acceptance)))
        tables.append({**asdict(run), "data": data, "mc": mc, "luminosity": luminosity})
    return {"meson": "phi", "run": tables}


def likelihood_of(settings: dict[str, Any]) -> Likelihood:
    with open_events(load_analysis(settings)) as events:
        return event_likelihood(events.rows(0).model({})[0])[0]


def pulls_and_coverage(draws: Tensor, truth: Tensor) -> tuple[np.ndarray, np.ndarray]:
    low, high = np.quantile(draws, [0.16, 0.84], axis=0)
    covered = (low <= truth.numpy()) & (truth.numpy() <= high)
    return ((draws.mean(0) - truth) / draws.std(0)).numpy(), covered


def cramer_rao(
    tier: Tier, theta: Tensor, settings: dict[str, Any], detector: ToyDetector
) -> Tensor:
    """The errors of the extended unbinned likelihood, with this acceptance and no smearing."""
    c = bilinears(tier.amplitudes(theta.double()), tier).float()
    information = torch.zeros(len(c), len(c))
    for run, table in zip(clas12_runs(tier), settings["run"], strict=True):
        columns = EventGenerator(run, detector).quadrature(8192)
        states = torch.randint(2, (2, 8192)) * 2.0 - 1
        columns |= {"helicity": states[0], "target_spin": states[1]}
        g = basis(run.events(columns, "_true"), tier)
        information += (g * (table["luminosity"] * columns["weight"] / (c @ g))) @ g.T
    jacobian = torch.func.jacfwd(lambda t: bilinears(tier.amplitudes(t), tier))(theta.double())
    return torch.linalg.inv(jacobian.T @ information.double() @ jacobian).diagonal().abs().sqrt()

"""What the benchmarks of pseudo-experiments share."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sbi_vm.simulators.vector_meson.amplitudes import Tier
from sbi_vm.simulators.vector_meson.detectors import ToyDetector
from sbi_vm.simulators.vector_meson.intensity import basis, bilinears
from sbi_vm.simulators.vector_meson.lab_events import LabGenerator
from sbi_vm.simulators.vector_meson.runs import clas12_runs


def varied_detector() -> ToyDetector:
    """A detector like the CLAS12-like one, with every parameter changed at random."""
    nominal = ToyDetector()
    names = ("polar_loss", "polar_tilt", "gap_width", "modulation")
    names += ("cos_theta_resolution", "azimuth_resolution")
    changes = {name: getattr(nominal, name) * float(0.6 + 0.8 * torch.rand(())) for name in names}
    return replace(nominal, sectors=int(torch.randint(4, 9, ())), **changes)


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
        columns = LabGenerator.of_angles(run, detector=detector).quadrature(8192)
        states = torch.randint(2, (2, 8192)) * 2.0 - 1
        columns |= {"helicity": states[0], "target_spin": states[1]}
        g = basis(run.events(columns, "_true"), tier)
        information += (g * (table["luminosity"] * columns["weight"] / (c @ g))) @ g.T
    jacobian = torch.func.jacfwd(lambda t: bilinears(tier.amplitudes(t), tier))(theta.double())
    return torch.linalg.inv(jacobian.T @ information.double() @ jacobian).diagonal().abs().sqrt()

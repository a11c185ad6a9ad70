"""The conventional fit of one unpolarized bin: iminuit on a NumPy likelihood with its gradient."""

from typing import Any

import numpy as np
import torch
from iminuit import Minuit

from sbi_vm.simulators.vector_meson.amplitudes import TIERS
from sbi_vm.simulators.vector_meson.intensity import basis, bilinears
from sbi_vm.simulators.vector_meson.runs import Run

TIER = TIERS["unpolarized"]
_UNIT = TIER.amplitudes(torch.eye(16).double())
_FORMS = (
    bilinears(_UNIT[:, None] + _UNIT, TIER) - bilinears(_UNIT[:, None] - _UNIT, TIER)
).numpy() / 4


def _basis(table: dict[str, Any], key: str) -> np.ndarray:
    """Of the reconstructed angles, for resolution is ignored. The MC has no net helicity."""
    columns = {name: torch.tensor(values.to_numpy()) for name, values in table[key].items()}
    events = Run(table["beam_energy"], table["beam_polarization"] * (key == "data")).events(columns)
    if key == "data":
        return torch.cat([basis(part, TIER) for part in events.chunks()], 1).double().numpy()
    parts = zip(events.chunks(), columns["weight"].split(4096), strict=True)
    return table["luminosity"] * sum((basis(e, TIER) @ w).double().numpy() for e, w in parts)


def iminuit_fit(settings: dict[str, Any], starts: int = 5, replicates: int = 30) -> np.ndarray:
    """The best fit in the first row, and its bootstrap replicates in the others."""
    design = np.concatenate([_basis(table, "data") for table in settings["run"]], 1)
    yields, random = sum(_basis(table, "mc") for table in settings["run"]), np.random.default_rng(0)

    def minimum(start: np.ndarray, weight: np.ndarray) -> tuple[float, np.ndarray]:
        def value(theta: np.ndarray) -> float:
            c = theta @ (theta @ _FORMS)
            return yields @ c - weight @ np.log(c @ design)

        def gradient(theta: np.ndarray) -> np.ndarray:
            half = theta @ _FORMS
            return 2 * half @ (yields - design @ (weight / (theta @ half @ design)))

        minuit = Minuit(value, start, grad=gradient)
        minuit.errordef, minuit.strategy, minuit.errors = Minuit.LIKELIHOOD, 0, 0.01
        theta = np.array(minuit.migrad().values)
        return minuit.fval, theta * np.repeat(np.sign(theta[[0, 9]]), [9, 7])

    ones = np.ones(design.shape[1])
    _, best = min(
        (minimum(random.normal(0, 0.25, 16), ones) for _ in range(starts)), key=lambda f: f[0]
    )
    return np.array(
        [best, *(minimum(best, 1.0 * random.poisson(ones))[1] for _ in range(replicates))]
    )

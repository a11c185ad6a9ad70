"""The conventional fit of one unpolarized bin, in iminuit and in laddu. Both ignore resolution.

Each gives its best fit in the first row, and the bootstrap replicates in the others.
"""

import math
from typing import Any

import laddu
import numpy as np
import pandas as pd
import torch
from iminuit import Minuit

from sbi_vm.simulators.vector_meson.amplitudes import TIERS, helicity_matrices
from sbi_vm.simulators.vector_meson.intensity import basis, bilinears
from sbi_vm.simulators.vector_meson.response import Summary
from sbi_vm.simulators.vector_meson.runs import Run

TIER = TIERS["unpolarized"]
_STARTS, _REPLICATES = np.random.default_rng(0).normal(0, 0.25, (5, 16)), 30
_VARIABLES = ("cos_theta", "phi_decay", "phi_prod", "epsilon", "P_b")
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
    return table["luminosity"] * Summary(TIER).total(events, columns["weight"]).numpy()


def _with_positive_signs(theta: np.ndarray) -> np.ndarray:
    return theta * np.repeat(np.sign(theta[..., [0, 9]]), [9, 7], -1)


def iminuit_fit(settings: dict[str, Any]) -> np.ndarray:
    """On a NumPy likelihood with its gradient, and with the MC summed once."""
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
        return minuit.fval, _with_positive_signs(theta)

    ones = np.ones(design.shape[1])
    _, best = min((minimum(start, ones) for start in _STARTS), key=lambda f: f[0])
    return np.array(
        [best, *(minimum(best, 1.0 * random.poisson(ones))[1] for _ in range(_REPLICATES))]
    )


def _laddu_model() -> laddu.Model:
    """Coherent sums of amplitude × function, which laddu normalizes once and compiles best."""
    free = {name: laddu.parameter(name, initial=0.1) for name in TIER.parameter_names}
    amplitudes = [
        laddu.complex(free[f"re_{name}"], free.get(f"im_{name}", 0.0))
        for name in TIER.amplitude_names
    ]
    cos, phi, Phi, epsilon, polarization = map(laddu.scalar, _VARIABLES)
    sin, norm = (1 - cos * cos).sqrt(), math.sqrt(3 / (8 * math.pi))
    decay = [-norm * sin * laddu.cis(phi), norm * 2**0.5 * cos, norm * sin * laddu.cis(-phi)]
    total = 0
    for helicity in (1, -1):
        plus, minus = (1 + epsilon).sqrt() / 2, helicity * (1 - epsilon).sqrt() / 2
        photon = [
            -(plus + minus) * laddu.cis(-Phi),
            epsilon.sqrt(),
            (plus - minus) * laddu.cis(Phi),
        ]
        share = ((1 + helicity * polarization) / 2).sqrt()
        for parity in helicity_matrices(torch.eye(9).double()):
            terms = [
                amplitude
                * (share * sum(float(F[m, n]) * decay[m] * photon[n] for m, n in F.nonzero()))
                for amplitude, F in zip(amplitudes, parity[:, 0], strict=True)
                if F.any()
            ]
            total += sum(terms).norm_sqr()
    return laddu.Model(total)


def _laddu_dataset(settings: dict[str, Any], key: str) -> laddu.Dataset:
    rows = pd.concat(
        table[key].assign(
            P_b=table["beam_polarization"] * table[key].get("helicity", 0.0),
            weight=table["luminosity"] * table[key]["weight"] if key == "mc" else 1.0,
        )
        for table in settings["run"]
    )
    scalars = {name: rows[name].to_numpy(float) for name in _VARIABLES}
    return laddu.Dataset.from_arrays(
        p4s={}, scalars=scalars, weights=rows["weight"].to_numpy(float)
    )


def laddu_fit(settings: dict[str, Any]) -> np.ndarray:
    data, mc = (_laddu_dataset(settings, key) for key in ("data", "mc"))
    likelihood = laddu.Likelihood([laddu.ExtendedNLL(_laddu_model(), data=data, accepted_mc=mc)])
    config = laddu.ganesh.LBFGSBConfig(error_mode="skip")
    starts = (dict(zip(TIER.parameter_names, row, strict=True)) for row in _STARTS.tolist())
    best = min((likelihood.fit(x, config=config) for x in starts), key=lambda fit: fit.objective)
    replicates = likelihood.bootstrap_fit(_REPLICATES, best.values, config=config).draws
    order = [likelihood.parameter_names.index(name) for name in TIER.parameter_names]
    return _with_positive_signs(np.vstack([best.values, replicates])[:, order])

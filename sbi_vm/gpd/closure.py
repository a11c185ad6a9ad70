"""Closure tests: fit the data that a known GPD would give, and compare."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from tqdm.auto import tqdm

from sbi_vm.gpd.batches import network_flavour
from sbi_vm.gpd.data import Channel, GPDData
from sbi_vm.gpd.posterior import GPDPosterior
from sbi_vm.gpd.pvdnn import PVSettings, fit_pvdnn
from sbi_vm.seeding import seeded
from sbi_vm.simulators.gpd.operators import GPD, Functionals, Kind
from sbi_vm.simulators.gpd.surrogate import surrogate, surrogate_terms

__all__ = [
    "algorithmic_error",
    "closure_against",
    "closure_points",
    "fit_surrogate",
    "scan_pvdnn",
    "score",
]


def closure_points(data: GPDData, max_points: int = 40) -> Functionals:
    """Fifty values of x, evenly spread over (0, 1), at some of the data's kinematic points."""
    kinematics = data.functionals.points[0]
    chosen = kinematics[
        torch.linspace(0, len(kinematics) - 1, min(max_points, len(kinematics))).long()
    ]
    x = (torch.arange(50, dtype=torch.float64) + 0.5) / 50
    xi, t, Q2 = chosen.repeat_interleave(len(x), 0).T
    return Functionals(torch.full(xi.shape, Kind.VALUE), x.repeat(len(chosen)), xi, t, Q2)


def score(
    posterior: GPDPosterior, points: Functionals, truth: Tensor, channel: Channel
) -> dict[str, float]:
    """The RMS error as a fraction of the truth's RMS, and the coverage of the 1σ and 2σ bands.

    `truth` may have a row for each of several truths.
    """
    mean, variance, _ = posterior.mean_and_variances(points, channel)
    error = (mean - truth).abs()
    return {
        "error": float(error.norm() / truth.norm()),
        "coverage_1": float((error <= variance.sqrt()).double().mean()),
        "coverage_2": float((error <= 2 * variance.sqrt()).double().mean()),
    }


def closure_against(
    reference: GPDPosterior, posterior: GPDPosterior, data: GPDData
) -> dict[str, float]:
    """`score` on the data's first channel, with every draw of `reference` as the truth."""
    channel = next(iter(data.by_channel()))
    points = closure_points(data.only([channel]))
    return score(posterior, points, reference.draws(points, channel), channel)


def fit_surrogate(posterior: GPDPosterior, data: GPDData, channel: Channel) -> GPD:
    """The PV paper's test function that is closest to a posterior's mean."""
    points = closure_points(data)
    terms = surrogate_terms(points.x, points.xi, points.t, points.Q2)
    return surrogate(torch.linalg.pinv(terms.T, rtol=1e-10) @ posterior.mean(points, channel))


def algorithmic_error(
    method: Callable[[GPDData], GPDPosterior], data: GPDData, truth: GPD, channel: Channel
) -> dict[str, float]:
    """`score`, and the χ² per datum, on noiseless data with the real kinematics and errors."""
    data, points = data.only([channel]), closure_points(data)
    pseudo_data = data.with_values(data.functionals(truth))
    posterior = method(pseudo_data)
    values = truth(points.x, points.xi, points.t, points.Q2)
    chi2 = pseudo_data.chi2(posterior.predict(pseudo_data)) / len(data)
    return score(posterior, points, values, channel) | {"chi2_per_datum": chi2}


def scan_pvdnn(
    data: GPDData,
    scans: Mapping[str, Sequence[Any]],
    settings: PVSettings | None = None,
    truth: GPD | None = None,
    seed: int = 0,
    progress: bool = True,
) -> pd.DataFrame:
    """The PV paper's tuning: the algorithmic error, as each named setting is varied in turn.

    The truth is by default the surrogate of a first fit to the data's central values.
    """
    base = replace(settings or PVSettings(replicas=8), noise=False)
    channel = Channel("H", network_flavour(data, "pvdnn"))
    with seeded(seed):
        truth = truth or fit_surrogate(fit_pvdnn(data, base, progress=False), data, channel)
    rows = []
    changes = [(name, value) for name, values in scans.items() for value in values]
    for name, value in tqdm(changes, "Scanning", disable=not progress):
        method = partial(fit_pvdnn, settings=replace(base, **{name: value}), progress=False)
        with seeded(seed):
            rows.append(
                {"setting": name, "value": value, **algorithmic_error(method, data, truth, channel)}
            )
    return pd.DataFrame(rows)

"""Pseudo-data from a known GPD, and a fit's slices against it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sbi_vm.gpd.data import Channel, GPDData
from sbi_vm.gpd.gaussian import GaussianPosterior
from sbi_vm.gpd.posterior import EnsembleOfGPDs, GPDPosterior, WithClosureError
from sbi_vm.simulators.gpd.flavours import CHARGE_WEIGHTED
from sbi_vm.simulators.gpd.operators import GPD, Functionals

__all__ = [
    "beside_default",
    "exact_data",
    "relative_error",
    "score_in_words",
    "slice_points",
    "with_truth",
]


def exact_data(
    truths: Mapping[bool, GPD],
    kinds: list[int],
    kinematics: Tensor,
    flavour: str = CHARGE_WEIGHTED,
) -> GPDData:
    """Without noise, but with errors of 5%.

    Args:
        truths: H⁺ under True, and H⁻ under False if there are odd moments.
        kinematics: rows of ξ, t and Q².
    """
    functionals = Functionals.grid(kinds, *kinematics.T)
    odd = (functionals.kind > 0) & (functionals.kind % 2 == 1)
    values, errors = torch.zeros(2, len(odd), dtype=torch.float64)
    for plus, truth in truths.items():
        values[odd != plus] = functionals[odd != plus](truth)
    for kind in kinds:
        # Re passes through zero, where a relative error would vanish.
        sizes = values[functionals.kind == kind].abs()
        errors[functionals.kind == kind] = 0.05 * sizes.clamp(min=0.3 * sizes.median())
    channels = Channel("H", flavour), Channel("H", flavour, plus=False)
    return replace(GPDData.of_one_function(functionals, values, errors), channels=channels)


def beside_default(name: str, network: EnsembleOfGPDs, data: GPDData) -> dict[str, GPDPosterior]:
    """A network with its paper's band and with the closure error, and the default method."""
    reference = GaussianPosterior(data)
    return {
        f"{name} with its own band": network,
        name: WithClosureError(network.members, reference=reference),
        "gaussian": reference,
    }


def slice_points(
    kinematics: Sequence[Sequence[float]], combination: str = "plus", flavour: str = CHARGE_WEIGHTED
) -> pd.DataFrame:
    slices = pd.DataFrame(kinematics, columns=["xi", "t", "Q2"])
    points = slices.merge(pd.DataFrame({"x": np.linspace(0.01, 0.99, 99)}), how="cross")
    return points.assign(gpd="H", flavour=flavour, combination=combination)


def with_truth(
    posterior: GPDPosterior, points: pd.DataFrame, truths: Mapping[bool, GPD]
) -> pd.DataFrame:
    def alone(truth: GPD) -> GPD:
        return lambda *point: truth(*point)[None]

    flavour = points["flavour"].iloc[0]
    known = EnsembleOfGPDs(
        {Channel("H", flavour, plus): alone(truth) for plus, truth in truths.items()}
    )
    return posterior.bands(points).assign(truth=known.draws_at(points)[0].numpy())


def relative_error(bands: pd.DataFrame) -> float:
    """The RMS error over the truth's RMS."""
    return float(np.linalg.norm(bands["mean"] - bands["truth"]) / np.linalg.norm(bands["truth"]))


def score_in_words(bands: pd.DataFrame) -> str:
    """`relative_error`, and the 1σ coverage."""
    error = (bands["mean"] - bands["truth"]).abs()
    return f"{relative_error(bands):.0%}, {(error <= bands['sd']).mean():.0%}"

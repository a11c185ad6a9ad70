"""From amplitudes to the named quantities of the results, and their summary."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sbi_vm.simulators.vector_meson import observables
from sbi_vm.simulators.vector_meson.amplitudes import (
    TIERS,
    Tier,
    negate_longitudinal_photon,
    to_components,
)
from sbi_vm.simulators.vector_meson.gauge import Gauge, fix_gauge, gauge_zeros
from sbi_vm.simulators.vector_meson.intensity import bilinears

__all__ = ["Conventions", "named_quantities", "of_bilinears", "quantities", "summarize"]

_UNPOLARIZED = TIERS["unpolarized"]


@dataclass(frozen=True)
class Conventions:
    """How amplitudes are reported. Unless `absolute`, they are scaled to σ_T + εσ_L = 1."""

    tier: Tier
    absolute: bool
    gauge: Gauge = "principal"
    opposite_sign: bool = False


def quantities(theta: Tensor, epsilon: float, conventions: Conventions) -> pd.DataFrame:
    """One column for each reported quantity, and one row for each row of theta."""
    names, values = named_quantities(theta, epsilon, conventions)
    return pd.DataFrame(values.numpy(), columns=names, copy=False)


def named_quantities(
    theta: Tensor, epsilon: float, conventions: Conventions
) -> tuple[list[str], Tensor]:
    """The same, differentiable."""
    tier = conventions.tier
    amplitudes = fix_gauge(tier.amplitudes(theta.double()), tier, conventions.gauge)
    c = bilinears(amplitudes, _UNPOLARIZED)
    if not conventions.absolute:
        amplitudes = amplitudes / (c @ observables.cross_section_weights(epsilon)).sqrt()[:, None]
    shown = negate_longitudinal_photon(amplitudes) if conventions.opposite_sign else amplitudes

    zeros = gauge_zeros(tier, conventions.gauge)
    free = {name: place for place, name in enumerate(tier.component_names) if name not in zeros}
    derived, values = of_bilinears(c, epsilon, conventions.absolute)
    flips = observables.flip_invariants(amplitudes) if tier.has_flip else {}
    names = [*free, *(f"abs_{name}" for name in tier.amplitude_names), *derived, *flips]
    parts = to_components(shown)[:, list(free.values())], shown.abs(), values, *flips.values()
    return names, torch.column_stack(parts)


@lru_cache(64)
def _linear_weights(epsilon: float) -> Tensor:
    """Of σ_T, σ_L, σ_U and σ_U times each SDME."""
    sigma_T, sigma_U, both = (observables.cross_section_weights(e) for e in (0, epsilon, 1))
    return torch.vstack([sigma_T, both - sigma_T, sigma_U, observables.sdme_weights(epsilon)]).T


def of_bilinears(c: Tensor, epsilon: float, absolute: bool) -> tuple[list[str], Tensor]:
    """The cross sections, with σ_U = σ_T + εσ_L, and R and the SDMEs, for each row of c."""
    sigmas, rest = (c[:, : _UNPOLARIZED.num_bilinears] @ _linear_weights(epsilon)).tensor_split(
        [3], 1
    )
    values = torch.cat([sigmas, sigmas[:, 1:2] / sigmas[:, :1], rest / sigmas[:, 2:]], 1)
    names, first = (
        ["sigma_T", "sigma_L", "sigma_U", "R", *observables.SDME_NAMES],
        0 if absolute else 3,
    )
    return names[first:], values[:, first:]


def summarize(draws: pd.DataFrame) -> pd.DataFrame:
    """Moments and quantiles, with one row for each quantity."""
    values = np.sort(draws.to_numpy().T)
    q16, q50, q84 = np.quantile(values, [0.16, 0.5, 0.84], axis=1)
    moments = {"mean": values.mean(1), "sd": values.std(1, ddof=1)}
    return pd.DataFrame({"quantity": draws.columns, **moments, "q16": q16, "q50": q50, "q84": q84})

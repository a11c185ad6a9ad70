"""From amplitudes to the named quantities of the results, and their summary."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from torch import Tensor

from sbi_vm.simulators.vector_meson import observables
from sbi_vm.simulators.vector_meson.amplitudes import (
    Tier,
    negate_longitudinal_photon,
    to_components,
)
from sbi_vm.simulators.vector_meson.gauge import Gauge, fix_gauge, gauge_zeros

__all__ = ["Conventions", "quantities", "quantity_tensors", "summarize"]

# The significance below which a quantity is consistent with zero: 95% for one real number, and
# for the modulus of two, which stays away from zero even when both vanish.
_SIGNED_THRESHOLD, _MODULUS_THRESHOLD = 1.96, 2.75
# Clearly over a half: the fraction itself is uncertain by about 0.1.
_PRIOR_DOMINATED = 0.6


@dataclass(frozen=True)
class Conventions:
    """How amplitudes are reported. Unless `absolute`, they are scaled to σ_T + εσ_L = 1."""

    tier: Tier
    absolute: bool
    gauge: Gauge = "principal"
    opposite_sign: bool = False


def quantities(theta: Tensor, epsilon: float, conventions: Conventions) -> pd.DataFrame:
    """One column for each reported quantity, and one row for each row of theta."""
    columns = quantity_tensors(theta, epsilon, conventions)
    return pd.DataFrame({name: values.numpy() for name, values in columns.items()})


def quantity_tensors(theta: Tensor, epsilon: float, conventions: Conventions) -> dict[str, Tensor]:
    tier = conventions.tier
    amplitudes = fix_gauge(tier.amplitudes(theta.double()), tier, conventions.gauge)
    sigma_T, sigma_L, R = observables.cross_sections(amplitudes)
    if not conventions.absolute:
        amplitudes = amplitudes / (sigma_T + epsilon * sigma_L).sqrt()[:, None]
    shown = negate_longitudinal_photon(amplitudes) if conventions.opposite_sign else amplitudes

    columns = dict(zip(tier.component_names, to_components(shown).T, strict=True))
    for name in gauge_zeros(tier, conventions.gauge):
        del columns[name]
    columns |= {f"abs_{n}": a.abs() for n, a in zip(tier.amplitude_names, shown.T, strict=True)}
    if conventions.absolute:
        columns |= {"sigma_T": sigma_T, "sigma_L": sigma_L}
    columns["R"] = R
    sdmes = observables.sdmes(amplitudes, epsilon)
    columns |= dict(zip(observables.SDME_NAMES, sdmes.T, strict=True))
    if tier.has_flip:
        columns |= observables.flip_invariants(amplitudes)
    return columns


def summarize(draws: pd.DataFrame, prior_fraction: np.ndarray) -> pd.DataFrame:
    """Moments, quantiles, the prior's share and upper limits, with one row for each quantity."""
    q16, q50, q84 = np.quantile(draws, [0.16, 0.5, 0.84], axis=0)
    is_modulus = (draws.min() >= 0) & draws.columns.str.match("abs_|re_[TU]11$")
    threshold = np.where(is_modulus, _MODULUS_THRESHOLD, _SIGNED_THRESHOLD)
    consistent_with_zero = abs(q50) < threshold * np.where(q50 > 0, q50 - q16, q84 - q50)
    return pd.DataFrame(
        {
            "quantity": draws.columns,
            "mean": draws.mean().to_numpy(),
            "sd": draws.std().to_numpy(),
            "q16": q16,
            "q50": q50,
            "q84": q84,
            "prior_fraction": prior_fraction,
            "prior_dominated": prior_fraction > _PRIOR_DOMINATED,
            "upper_limit": np.where(
                consistent_with_zero, np.quantile(abs(draws), 0.95, axis=0), np.nan
            ),
        }
    )

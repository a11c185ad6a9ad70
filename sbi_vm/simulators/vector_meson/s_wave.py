"""A natural-parity S wave under the vector meson, with photon helicity 0 or 1.

It has the symmetries of T00 and T01, with 1/√4π in place of Y₀ = √(3/4π) cosθ. So its terms come
from the vector meson's own bilinears, divided by √3 cosθ once for each S wave in the product.
"""

import torch
from torch import Tensor

from sbi_vm.simulators.vector_meson.amplitudes import Tier, from_components
from sbi_vm.simulators.vector_meson.intensity import Events, basis, bilinears

__all__ = ["s_wave_bases", "s_wave_bilinears", "s_wave_intensity"]


def s_wave_bilinears(amplitudes: Tensor, s_wave: Tensor, tier: Tier) -> Tensor:
    """The coefficients of `s_wave_bases`. `s_wave` holds Re S₀, Im S₀, Re S₁ and Im S₁."""
    scalar = torch.nn.functional.pad(from_components(s_wave), (1, amplitudes.shape[-1] - 3))
    crossed = (bilinears(amplitudes + scalar, tier) - bilinears(amplitudes - scalar, tier)) / 2
    return torch.cat([crossed, bilinears(scalar, tier).expand_as(crossed)], -1)


def s_wave_bases(events: Events, tier: Tier) -> Tensor:
    """The functions of the interference, then those of the S wave alone."""
    cos, phi = events.cos_theta, events.phi_decay
    sin = 2 * ((1 - cos**2).clamp(min=0) / 3).sqrt()
    # With helicity 0 on one side, the terms "1" and "P2" come as 3 cos²θ times the first.
    crossed = {"1": 3**0.5 * cos, "cos": sin * phi.cos(), "sin": sin * phi.sin()}
    return torch.cat(
        [basis(events, tier, crossed), basis(events, tier, {"1": torch.ones_like(cos)})]
    )


def s_wave_intensity(amplitudes: Tensor, s_wave: Tensor, events: Events, tier: Tier) -> Tensor:
    """What each S wave (leading axes) adds to W in each event."""
    coefficients = s_wave_bilinears(amplitudes, s_wave, tier).to(events.cos_theta)
    return torch.cat([coefficients @ s_wave_bases(part, tier) for part in events.chunks()], -1)

"""A natural-parity S wave under the vector meson, with photon helicity 0 or 1.

It has the symmetries of T00 and T01, with 1/√4π in place of Y₀ = √(3/4π) cosθ. So its terms come
from the vector meson's own bilinears, divided by √3 cosθ once for each S wave in the product.
"""

from dataclasses import replace

import torch
from torch import Tensor

from sbi_vm.simulators.vector_meson.amplitudes import Tier, from_components
from sbi_vm.simulators.vector_meson.intensity import Events, basis, bilinears

__all__ = ["s_wave_bases", "s_wave_bilinears", "s_wave_intensity"]

_SMALLEST_COSINE = 1e-5


def s_wave_bilinears(amplitudes: Tensor, s_wave: Tensor, tier: Tier) -> Tensor:
    """The coefficients of `s_wave_bases`. `s_wave` holds Re S₀, Im S₀, Re S₁ and Im S₁."""
    scalar = torch.nn.functional.pad(from_components(s_wave), (1, amplitudes.shape[-1] - 3))
    crossed = (bilinears(amplitudes + scalar, tier) - bilinears(amplitudes - scalar, tier)) / 2
    return torch.cat([crossed, bilinears(scalar, tier).expand_as(crossed)], -1)


def s_wave_bases(events: Events, tier: Tier) -> Tensor:
    """The functions of the interference, then those of the S wave alone, in double precision."""
    events = Events(*(column.double() for column in vars(events).values()))
    cos = torch.where(events.cos_theta.abs() < _SMALLEST_COSINE, _SMALLEST_COSINE, events.cos_theta)
    crossed = basis(replace(events, cos_theta=cos), tier) / (3**0.5 * cos)
    return torch.cat([crossed, basis(replace(events, cos_theta=torch.ones_like(cos)), tier) / 3])


def s_wave_intensity(amplitudes: Tensor, s_wave: Tensor, events: Events, tier: Tier) -> Tensor:
    """What each S wave (leading axes) adds to W in each event."""
    coefficients = s_wave_bilinears(amplitudes.to(torch.complex128), s_wave.double(), tier)
    return torch.cat([coefficients @ s_wave_bases(part, tier) for part in events.chunks()], -1)

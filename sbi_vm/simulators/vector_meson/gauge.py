"""The directions that no measurement sees, and the conventions that remove them.

The global phase and the recoil rotation R(α) together act as two independent phases, one on each
of the combinations (X⁰ ± iX¹)/√2. In that *phase basis* every flat direction of every tier is the
phase of one group of components, and the default gauge makes the first of each group positive.
"""

import math
from typing import Literal

import torch
from torch import Tensor

from sbi_vm.simulators.vector_meson.amplitudes import AMPLITUDE_NAMES, Tier

__all__ = [
    "Gauge",
    "fix_gauge",
    "from_phase_basis",
    "gauge_zeros",
    "log_orbit_volume",
    "phase_groups",
    "reflections",
    "rotate_recoil",
    "to_phase_basis",
]

Gauge = Literal["principal", "im_U11", "im_T00_flip"]

_GROUP_SIZES = {"unpolarized": [5, 4], "longitudinal": [9], "full": [9, 9]}


def phase_groups(tier: Tier) -> list[int]:
    """Sizes of the consecutive groups, in the phase basis, that each have a free phase."""
    return _GROUP_SIZES[tier.name]


def to_phase_basis(amplitudes: Tensor) -> Tensor:
    if amplitudes.shape[-1] == 9:
        return amplitudes
    kept, flipped = amplitudes.chunk(2, -1)
    return torch.cat([kept + 1j * flipped, kept - 1j * flipped], -1) / math.sqrt(2)


def from_phase_basis(combinations: Tensor) -> Tensor:
    if combinations.shape[-1] == 9:
        return combinations
    plus, minus = combinations.chunk(2, -1)
    return torch.cat([plus + minus, 1j * (minus - plus)], -1) / math.sqrt(2)


def rotate_recoil(amplitudes: Tensor, angle: Tensor) -> Tensor:
    """R(α): mix the non-flip and flip amplitudes. `angle` broadcasts with the batch."""
    kept, flipped = amplitudes.chunk(2, -1)
    cos, sin = angle.cos()[..., None], angle.sin()[..., None]
    return torch.cat([cos * kept - sin * flipped, sin * kept + cos * flipped], -1)


def reflections(tier: Tier) -> Tensor:
    """A group of signs for the components, one row each, with the identity first.

    They conjugate T, conjugate U and negate U. Only polarization tells their images apart, no
    prior does, and they keep the default gauge.
    """
    imaginary = torch.arange(2 * tier.num_amplitudes) % 2 == 1
    unnatural = torch.tensor(["_U" in name for name in tier.component_names])
    generators = [imaginary & ~unnatural, imaginary & unnatural, unnatural]
    signs = torch.ones(1, len(imaginary))
    for negated in generators[: 2 if tier.name == "unpolarized" else 3]:
        signs = torch.cat([signs, torch.where(negated, -signs, signs)])
    return signs


def _make_first_positive(group: Tensor) -> Tensor:
    first = group[..., :1]
    return torch.cat([first.abs().to(group), group[..., 1:] * torch.exp(-1j * first.angle())], -1)


def fix_gauge(amplitudes: Tensor, tier: Tier, gauge: Gauge = "principal") -> Tensor:
    """The equivalent amplitudes with T11 ≥ 0, and U11 ≥ 0 for an unpolarized target.

    `gauge` chooses the recoil rotation of the full tier: `principal` makes |T11_flip| smallest,
    and the others set the named component to zero.
    """
    groups = to_phase_basis(amplitudes).split(phase_groups(tier), -1)
    principal = from_phase_basis(torch.cat([_make_first_positive(g) for g in groups], -1))
    if gauge == "principal" or not tier.has_flip:
        return principal
    index = AMPLITUDE_NAMES.index(gauge.removeprefix("im_"))
    return _make_first_positive(rotate_recoil(principal, _angle_that_makes_real(principal, index)))


def _angle_that_makes_real(amplitudes: Tensor, index: int) -> Tensor:
    """The smallest α that puts one amplitude in phase with T11, or else comes closest to it."""

    def misalignment(angle: float) -> Tensor:
        rotated = rotate_recoil(amplitudes, amplitudes.real.new_tensor(angle))
        return (rotated[..., index] * rotated[..., 0].conj()).imag

    # A bilinear is offset + cos·cos 2α + sin·sin 2α.
    offset = (misalignment(0) + misalignment(math.pi / 2)) / 2
    cos, sin = misalignment(0) - offset, misalignment(math.pi / 4) - offset
    opening = torch.acos((-offset / torch.hypot(cos, sin)).nan_to_num().clamp(-1, 1))
    first, second = torch.atan2(sin, cos) + opening, torch.atan2(sin, cos) - opening
    return torch.where(first.cos() >= second.cos(), first, second) / 2


def gauge_zeros(tier: Tier, gauge: Gauge) -> tuple[str, ...]:
    """The components that are zero by construction. The paper's rotations do not always exist."""
    return ("im_T11",) if tier.has_flip and gauge != "principal" else tier.gauge_zeros


def log_orbit_volume(amplitudes: Tensor, tier: Tier) -> Tensor:
    """The factor between an invariant density of all components and that of the parameters."""
    groups = to_phase_basis(amplitudes).split(phase_groups(tier), -1)
    return torch.stack([torch.log(2 * math.pi * g[..., 0].abs()) for g in groups]).sum(0)

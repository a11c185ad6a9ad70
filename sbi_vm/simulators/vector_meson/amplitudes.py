"""The helicity amplitudes, and the real parameters that each kind of target determines.

`amplitudes` is always a complex tensor whose last axis follows `AMPLITUDE_NAMES`: the nine
nucleon non-flip amplitudes, and in the full tier the nine flip amplitudes after them.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

__all__ = [
    "AMPLITUDE_NAMES",
    "HELICITIES",
    "TIERS",
    "Tier",
    "from_components",
    "get_tier",
    "helicity_matrices",
    "negate_longitudinal_photon",
    "to_components",
]

# (meson, photon) helicity of the independent amplitudes. Parity forbids U00.
HELICITIES = {
    "T11": (1, 1),
    "T00": (0, 0),
    "T01": (0, 1),
    "T10": (1, 0),
    "T1m1": (1, -1),
    "U11": (1, 1),
    "U01": (0, 1),
    "U10": (1, 0),
    "U1m1": (1, -1),
}
AMPLITUDE_NAMES = (*HELICITIES, *(f"{name}_flip" for name in HELICITIES))


def to_components(amplitudes: Tensor) -> Tensor:
    """Real and imaginary parts, interleaved along the last axis."""
    return torch.stack([amplitudes.real, amplitudes.imag], -1).flatten(-2)


def from_components(components: Tensor) -> Tensor:
    """The inverse of `to_components`."""
    return torch.complex(components[..., 0::2], components[..., 1::2])


@dataclass(frozen=True)
class Tier:
    """What a set of target polarizations can measure."""

    name: str
    num_amplitudes: int
    num_bilinears: int
    gauge_zeros: tuple[str, ...]

    @property
    def has_flip(self) -> bool:
        return self.num_amplitudes > len(HELICITIES)

    @property
    def amplitude_names(self) -> tuple[str, ...]:
        return AMPLITUDE_NAMES[: self.num_amplitudes]

    @cached_property
    def component_names(self) -> tuple[str, ...]:
        return tuple(f"{part}_{name}" for name in self.amplitude_names for part in ("re", "im"))

    @cached_property
    def parameter_names(self) -> tuple[str, ...]:
        return tuple(name for name in self.component_names if name not in self.gauge_zeros)

    @cached_property
    def _free(self) -> list[int]:
        return [self.component_names.index(name) for name in self.parameter_names]

    def amplitudes(self, theta: Tensor) -> Tensor:
        """Complex amplitudes from real parameters."""
        if theta.shape[-1:] != (len(self._free),):
            raise ValueError(
                f"The {self.name} tier has {len(self._free)} parameters, but theta has shape "
                f"{tuple(theta.shape)}. Use a prior of the same tier."
            )
        components = theta.new_zeros(*theta.shape[:-1], len(self.component_names))
        components[..., self._free] = theta
        return from_components(components)

    def parameters(self, amplitudes: Tensor) -> Tensor:
        """Real parameters from amplitudes that are already in the default gauge."""
        return to_components(amplitudes)[..., self._free]


TIERS = {
    tier.name: tier
    for tier in (
        Tier("unpolarized", 9, 28, ("im_T11", "im_U11")),
        Tier("longitudinal", 9, 54, ("im_T11",)),
        Tier("full", 18, 108, ("im_T11", "re_T11_flip")),
    )
}


def get_tier(name: str) -> Tier:
    if name not in TIERS:
        raise ValueError(f"Unknown tier {name!r}. Choose one of {', '.join(TIERS)}.")
    return TIERS[name]


def _parity_completion() -> Tensor:
    completion = torch.zeros(9, 2, 3, 3, dtype=torch.float64)
    for index, (name, (meson, photon)) in enumerate(HELICITIES.items()):
        unnatural = int(name.startswith("U"))
        completion[index, unnatural, 1 + meson, 1 + photon] = (-1) ** (meson - photon + unnatural)
        completion[index, unnatural, 1 - meson, 1 - photon] = 1
    return completion


_COMPLETION = _parity_completion()


def helicity_matrices(amplitudes: Tensor) -> tuple[Tensor, Tensor]:
    """T and U, each indexed (..., flip, meson, photon) with helicities in the order +, 0, −."""
    padded = torch.nn.functional.pad(amplitudes, (0, 18 - amplitudes.shape[-1]))
    both = torch.einsum("...fa,apmn->p...fmn", padded.unflatten(-1, (2, 9)), _COMPLETION.to(padded))
    return both[0], both[1]


def negate_longitudinal_photon(amplitudes: Tensor) -> Tensor:
    """Convert between the two sign conventions, in either direction."""
    signs = [1 if photon else -1 for _, photon in HELICITIES.values()] * 2
    return amplitudes * amplitudes.new_tensor(signs[: amplitudes.shape[-1]])

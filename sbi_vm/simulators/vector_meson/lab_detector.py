"""Detectors that act on lab momenta."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sbi_vm.simulators.vector_meson.detectors import Detector, distance_to_gap
from sbi_vm.simulators.vector_meson.four_vectors import momentum_names
from sbi_vm.simulators.vector_meson.runs import Columns

__all__ = ["MOMENTA", "PARTICLES", "ToyLabDetector", "from_polar", "to_polar"]

PARTICLES = ("electron", "proton", "plus", "minus")
MOMENTA = tuple(name for particle in PARTICLES for name in momentum_names(particle))


def to_polar(columns: Columns, suffix: str = "") -> Tensor:
    """Momentum, polar angle and azimuth: shape (3, particles, events)."""
    x, y, z = torch.stack(
        [torch.stack([columns[name + suffix] for name in momentum_names(p)]) for p in PARTICLES], 1
    )
    across = torch.hypot(x, y)
    return torch.stack([torch.hypot(across, z), torch.atan2(across, z), torch.atan2(y, x)])


def from_polar(polar: Tensor) -> dict[str, Tensor]:
    size, theta, phi = polar
    momenta = size * torch.stack([theta.sin() * phi.cos(), theta.sin() * phi.sin(), theta.cos()])
    return {
        name: momenta[axis, index]
        for index, particle in enumerate(PARTICLES)
        for axis, name in enumerate(momentum_names(particle))
    }


@dataclass(frozen=True)
class ToyLabDetector(Detector):
    """Like CLAS12: six forward sectors up to 35°, and a coarser central barrel for hadrons.

    The gaps between sectors widen towards the beam. All four particles must be seen.
    """

    measured = MOMENTA

    efficiency: float = 0.95
    momentum_resolution: float = 0.01
    angle_resolution: float = 0.002
    central_coarseness: float = 4.0

    def acceptance(self, columns: Columns, beam_energy: float) -> Tensor:
        size, theta, phi = to_polar(columns)
        degrees, is_hadron = theta.rad2deg(), (torch.arange(len(PARTICLES)) > 0)[:, None]
        in_sector = distance_to_gap(phi, 6) * theta.sin() > math.radians(0.8)
        forward = (
            (degrees > 6) & (degrees < 35) & in_sector & (size > torch.where(is_hadron, 0.4, 1))
        )
        central = (degrees >= 35) & (degrees < 125) & (size > 0.25) & is_hadron
        return (self.efficiency * (forward + 0.8 * central)).prod(0)

    def smear(self, columns: Columns, noise: Tensor) -> dict[str, Tensor]:
        polar = to_polar(columns)
        size, theta, _ = polar
        angle = torch.full_like(size, self.angle_resolution)
        widths = torch.stack([self.momentum_resolution * size, angle, angle / theta.sin()])
        widths *= torch.where(theta > math.radians(35), self.central_coarseness, 1)
        return from_polar(polar + widths * noise.view_as(polar))

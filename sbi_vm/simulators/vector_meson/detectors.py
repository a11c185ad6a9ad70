"""What a detector is, and toy detectors at the level of the angles."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from sbi_vm.simulators.vector_meson.kinematics import wrap_angle
from sbi_vm.simulators.vector_meson.runs import Columns

__all__ = ["Detector", "FieldDetector", "SectorDetector", "ToyDetector", "distance_to_gap"]


class Detector(ABC):
    """An acceptance and a resolution. By default the latter is Gaussian in the three angles.

    The methods take the generated columns of many events.

    Attributes:
        measured: the columns that `smear` changes.
    """

    measured: ClassVar[tuple[str, ...]] = ("cos_theta", "phi_decay", "phi_prod")
    cos_theta_resolution: float
    azimuth_resolution: float

    @abstractmethod
    def acceptance(self, columns: Columns, beam_energy: float) -> Tensor:
        """The probability that each generated event is reconstructed."""

    def smear(self, columns: Columns, noise: Tensor) -> dict[str, Tensor]:
        """All that is recorded, given standard normal numbers: a row for each of `measured`."""
        cos = columns["cos_theta"] + self.cos_theta_resolution * noise[0]
        return {
            **columns,
            "cos_theta": 2 * cos.clamp(-1, 1) - cos,
            "phi_decay": wrap_angle(columns["phi_decay"] + self.azimuth_resolution * noise[1]),
            "phi_prod": wrap_angle(columns["phi_prod"] + self.azimuth_resolution * noise[2]),
        }

    def reconstruct(self, columns: Columns, noise: Tensor | None = None) -> dict[str, Tensor]:
        """What is recorded, with states and weights, and the generated values as `…_true`."""
        true = {f"{name}_true": columns[name] for name in self.measured}
        if noise is None:
            noise = torch.randn(len(true), len(columns[self.measured[0]]))
        kept = {n: columns[n] for n in ("helicity", "target_spin", "weight") if n in columns}
        return self.smear(columns, noise) | kept | true


def distance_to_gap(azimuth: Tensor, sectors: int) -> Tensor:
    """The angle to the nearest boundary between sectors, of which one is centred on zero."""
    return wrap_angle(sectors * azimuth + math.pi).abs() / sectors


@dataclass(frozen=True)
class ToyDetector(Detector):
    """The defaults are the CLAS12-like detector.

    η = e(E) (1 − polar_loss cos²θ − polar_tilt cosθ) (1 − gap_depth G(φ)) (1 + modulation cosΦ),
    where e rises with the beam energy and G is a Gaussian dip at each boundary between sectors.
    """

    efficiency: float = 0.7
    polar_loss: float = 0.5
    polar_tilt: float = 0.1
    sectors: int = 6
    gap_depth: float = 0.9
    gap_width: float = math.radians(5)
    modulation: float = 0.15
    cos_theta_resolution: float = 0.05
    azimuth_resolution: float = math.radians(5)

    def acceptance(self, columns: Columns, beam_energy: float) -> Tensor:
        cos, to_gap = columns["cos_theta"], distance_to_gap(columns["phi_decay"], self.sectors)
        return (
            self.efficiency
            * math.tanh(beam_energy / 7)
            * (1 - self.polar_loss * cos**2 - self.polar_tilt * cos)
            * (1 - self.gap_depth * torch.exp(-0.5 * (to_gap / self.gap_width) ** 2))
            * (1 + self.modulation * columns["phi_prod"].cos())
        ).clamp(0, 1)


@dataclass(frozen=True)
class FieldDetector(Detector):
    """A smooth field: the logistic of a sum of plane waves in (θ, φ, Φ).

    Each wave is (amplitude, phase, order in θ, order in φ, order in Φ).
    """

    waves: tuple[tuple[float, ...], ...]
    cos_theta_resolution: float
    azimuth_resolution: float

    def acceptance(self, columns: Columns, beam_energy: float) -> Tensor:
        angles = [columns["cos_theta"].acos(), columns["phi_decay"], columns["phi_prod"]]
        waves = angles[0].new_tensor(self.waves)
        return (waves[:, 0] @ (waves[:, 1:2] + waves[:, 2:] @ torch.stack(angles)).cos()).sigmoid()


@dataclass(frozen=True)
class SectorDetector(Detector):
    """Hard edges: dead gaps in φ, a range of cosθ, and a hole around Φ = 0.

    `dead_fraction` is the share of φ in the gaps, and `hole` the half-width of the hole.
    """

    sectors: int
    dead_fraction: float
    cos_theta_range: tuple[float, float]
    hole: float
    cos_theta_resolution: float
    azimuth_resolution: float

    def acceptance(self, columns: Columns, beam_energy: float) -> Tensor:
        cos, (low, high) = columns["cos_theta"], self.cos_theta_range
        to_gap = distance_to_gap(columns["phi_decay"], self.sectors)
        live = (to_gap > self.dead_fraction * math.pi / self.sectors) & (low < cos) & (cos < high)
        return 0.8 * (live & (columns["phi_prod"].abs() > self.hole)).to(cos)

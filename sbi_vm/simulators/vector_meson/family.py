"""The paper's family of detectors, and random experiments to put them in."""

import math
from typing import Literal, get_args

import torch

from sbi_vm.simulators.vector_meson.amplitudes import Tier
from sbi_vm.simulators.vector_meson.detectors import Detector, FieldDetector, SectorDetector
from sbi_vm.simulators.vector_meson.kinematics import PROTON_MASS
from sbi_vm.simulators.vector_meson.lab_events import LabGenerator
from sbi_vm.simulators.vector_meson.runs import Run, Target

__all__ = ["TRAINING_KINDS", "DetectorKind", "random_detector", "random_experiment"]

DetectorKind = Literal["smooth", "sectors", "stress", "six-sector", "held-out stress"]
TRAINING_KINDS: tuple[DetectorKind, ...] = ("smooth", "sectors", "stress")

# The numbers of sectors, and the range of the cuts' depth.
_GEOMETRIES = {
    "sectors": ((4, 5, 7, 8), (0.1, 1.0)),
    "six-sector": ((6,), (0.1, 1.0)),
    "stress": ((2, 9, 11), (1.0, 2.0)),
    "held-out stress": ((3, 10, 12), (1.0, 2.0)),
}
_WAVES = 10


def _uniform(low: float, high: float) -> float:
    return low + (high - low) * float(torch.rand(()))


def _integer(count: int) -> int:
    return int(torch.randint(count, ()))


def random_detector(kind: DetectorKind | None = None) -> Detector:
    """A detector with its own resolution, from 1° to 9°. By default, of a kind used in training."""
    kind = kind or TRAINING_KINDS[_integer(len(TRAINING_KINDS))]
    if kind not in get_args(DetectorKind):
        raise ValueError(f"Unknown kind {kind!r}. Choose one of {get_args(DetectorKind)}.")
    resolutions = _uniform(0.01, 0.09), math.radians(_uniform(1, 9))
    if kind == "smooth":
        amplitudes, phases = _uniform(0.2, 0.8) * torch.randn(_WAVES), torch.rand(_WAVES) * math.tau
        waves = torch.column_stack([amplitudes, phases, torch.randint(-2, 3, (_WAVES, 3))])
        return FieldDetector(tuple(map(tuple, waves.tolist())), *resolutions)
    sectors, depths = _GEOMETRIES[kind]
    return SectorDetector(
        sectors[_integer(len(sectors))],
        0.25 * _uniform(*depths),
        (-1 + 0.15 * _uniform(*depths), 1 - 0.3 * _uniform(*depths)),
        0.3 * _uniform(*depths),
        *resolutions,
    )


def random_experiment(tier: Tier, detector: Detector | None = None) -> list[LabGenerator]:
    """One to four beam energies, with random ε, polarizations and kinematic cell."""
    detector = detector or random_detector()
    Q2, xB, spread = _uniform(1, 5), _uniform(0.05, 0.45), _uniform(0.02, 0.2)
    beam = 0.0 if _uniform(0, 1) < 0.15 else _uniform(0.3, 0.95)
    targets: list[Target] = ["unpolarized" if tier.name == "unpolarized" else "longitudinal"]
    if tier.has_flip:
        targets = ["transverse"] if _uniform(0, 1) < 0.25 else ["longitudinal", "transverse"]
    polarizations = [0.0 if target == "unpolarized" else _uniform(0.1, 0.95) for target in targets]
    cell = {"Q2": (Q2 * (1 - spread), Q2), "xB": (xB, xB * (1 + spread))}
    energy_transfer = Q2 / (2 * PROTON_MASS * xB)
    # The beam must also supply the scattered lepton's energy, which is Q²/4E at the least.
    threshold = (energy_transfer + math.sqrt(energy_transfer**2 + Q2)) / 2
    energies = [threshold / _uniform(0.15, 0.9) for _ in range(1 + _integer(4))]
    return [
        LabGenerator.of_angles(Run(energy, beam, target, polarization), None, detector, **cell)
        for energy in energies
        for target, polarization in zip(targets, polarizations, strict=True)
    ]

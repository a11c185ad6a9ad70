"""The beam and target of one run, and how they turn a table's columns into `Events`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from sbi_vm.simulators.vector_meson.amplitudes import TIERS, Tier
from sbi_vm.simulators.vector_meson.intensity import Events
from sbi_vm.simulators.vector_meson.kinematics import sin_photon_angle, spin_components

__all__ = [
    "Columns",
    "Run",
    "Target",
    "TargetAxis",
    "clas12_runs",
    "concatenate",
    "select",
    "tier_of",
]

Columns = Mapping[str, Tensor]
Target = Literal["unpolarized", "longitudinal", "transverse"]
TargetAxis = Literal["beam", "photon"]


def select(columns: Columns, rows: Tensor) -> dict[str, Tensor]:
    return {name: values[rows] for name, values in columns.items()}


def concatenate(chunks: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}


@dataclass(frozen=True)
class Run:
    """One beam energy and target setting."""

    beam_energy: float
    beam_polarization: float = 0.0
    target: Target = "unpolarized"
    target_polarization: float = 0.0
    target_axis: TargetAxis = "beam"

    def events(self, columns: Columns, suffix: str = "") -> Events:
        """Events from named columns, taking `name + suffix` wherever that column exists.

        Without `helicity` and `target_spin` the events are put in the +1 states. Columns
        `beam_energy` and `beam_polarization` replace the run's own.
        """

        def column(name: str) -> Tensor:
            return columns.get(name + suffix, columns[name])

        # What is the same for all events is computed once, and takes no memory.
        zeros = columns["cos_theta"].new_zeros(())
        shape = columns["cos_theta"].shape
        energy = column("beam_energy") if "beam_energy" in columns else self.beam_energy
        polarization = columns.get("beam_polarization", self.beam_polarization)
        transverse = self.target == "transverse"
        phi_spin = column("phi_spin") if transverse else zeros
        tilted = self.target != "unpolarized" and self.target_axis == "beam"
        tilt = sin_photon_angle(column("Q2"), column("xB"), energy) if tilted else zeros
        along, across = spin_components(transverse, tilt, phi_spin)
        spin = self.target_polarization * columns.get("target_spin", zeros + 1)
        return Events(
            cos_theta=column("cos_theta"),
            phi_decay=column("phi_decay"),
            phi_prod=column("phi_prod"),
            epsilon=column("epsilon"),
            P_b=(polarization * columns.get("helicity", zeros + 1)).expand(shape),
            S_L=(spin * along).expand(shape),
            S_T=(spin * across).expand(shape),
            phi_spin=phi_spin.expand(shape),
        )


def tier_of(runs: list[Run]) -> Tier:
    """The largest set of parameters that these runs together can measure."""
    targets = {run.target for run in runs}
    if "transverse" in targets:
        return TIERS["full"]
    return TIERS["longitudinal" if "longitudinal" in targets else "unpolarized"]


def clas12_runs(tier: Tier, target_axis: TargetAxis = "beam") -> list[Run]:
    """The paper's programme: three beam energies on each target that the tier needs."""
    targets: dict[str, list[Target]] = {
        "unpolarized": ["unpolarized"],
        "longitudinal": ["longitudinal"],
        "full": ["longitudinal", "transverse"],
    }
    return [
        Run(energy, 0.85, target, 0.0 if target == "unpolarized" else 0.8, target_axis)
        for energy in (6.535, 7.546, 10.6)
        for target in targets[tier.name]
    ]

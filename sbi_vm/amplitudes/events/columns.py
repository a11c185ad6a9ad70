"""Any column of a table of events, in the project's units and conventions, derived if absent."""

import math
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sbi_vm.amplitudes.column_names import ANGLES, AZIMUTHS, DIMENSIONS, KINEMATICS, TRUE
from sbi_vm.amplitudes.settings import Analysis, RunSettings
from sbi_vm.errors import InputError
from sbi_vm.io.tables import Table
from sbi_vm.simulators.vector_meson import kinematics
from sbi_vm.simulators.vector_meson.four_vectors import momentum_names, to_angles

__all__ = ["LARGEST_AZIMUTH", "EventColumns"]

LARGEST_AZIMUTH = 2 * math.pi + 0.01
# What each derived column is made from.
_INPUTS: dict[str, tuple[str, ...]] = dict.fromkeys(("epsilon", "W", "nu", "y"), ("Q2", "xB"))
_INPUTS |= dict.fromkeys(("t_prime", "pT2"), KINEMATICS)
_FROM_MOMENTA = (*ANGLES, "Q2", "xB", "t", "mass", "missing_energy")


class EventColumns:
    """Names ending in `_true` fall back on the reconstructed values."""

    def __init__(self, table: Table, analysis: Analysis, run: RunSettings) -> None:
        self.table, self._analysis, self._run = table, analysis, run
        self._meson = kinematics.MESONS[analysis.meson]
        self._lepton_mass = kinematics.mass_of(kinematics.LEPTONS[analysis.lepton])
        self._cache: dict[str, np.ndarray] = {}
        self._angles: dict[str, dict[str, Tensor]] = {}
        self.used: dict[str, np.ndarray] = {}

    def __len__(self) -> int:
        return len(self.table)

    def has_momenta(self, suffix: str = "") -> bool:
        return "electron_px" + suffix in self.table

    def is_own(self, name: str) -> bool:
        """Whether the column is given or can be derived, without falling back."""
        base, suffix = _split(name)
        if base == "minus_t":
            base = "t"
        if name in self.table or (
            base == "t" and any(t + suffix in self.table for t in ("t", "minus_t"))
        ):
            return True
        if base in _INPUTS:
            sources = (*_INPUTS[base], *["beam_energy"] * (base in ("epsilon", "y")))
            present = [self.is_own(source + suffix) for source in sources]
            return any(present) and all(self.is_own(source) for source in _INPUTS[base])
        if base == "phi_spin" and self._run.spin_azimuth_degrees is None:
            return False
        if base == "beam_energy":
            return "beam_px" + suffix in self.table or (
                "target_px" in self.table and self.has_momenta(suffix)
            )
        return base in (*_FROM_MOMENTA, "phi_spin") and self.has_momenta(suffix)

    def require(self, name: str, remedy: str) -> None:
        if not (self.is_own(name) or self.is_own(_split(name)[0])):
            self.table.require(name, remedy)

    def __call__(self, name: str) -> np.ndarray:
        if name not in self._cache:
            self.require(name, "Add it, or map your own name to it under [columns].")
            own = self.is_own(name)
            self._cache[name] = self._compute(name) if own else self(_split(name)[0])
        return self._cache[name]

    def _compute(self, name: str) -> np.ndarray:
        base, suffix = _split(name)
        if base in ("t", "minus_t"):
            given = [t + suffix for t in (base, "t", "minus_t") if t + suffix in self.table]
            t = self._read(given[0]) if given else self._from_momenta(suffix)["t"].numpy()
            return np.copysign(t, -1 if base == "t" else 1)
        if name in self.table:
            return self._read(name)
        if base == "beam_energy" and not self.has_momenta(suffix):
            return np.linalg.norm([self(n + suffix) for n in momentum_names("beam")], axis=0)
        if base in _INPUTS and not (base == "pT2" and self.has_momenta(suffix)):
            return self.derive(name).numpy()
        return self._from_momenta(suffix)[base].numpy()

    def raw(self, name: str) -> np.ndarray:
        """The file's own numbers. Single precision is kept, which spares a copy."""
        if name not in self.used:
            single = name in self.table and (column := self.table.frame[name]).dtype == np.float32
            self.used[name] = column.to_numpy() if single else self.table.numbers(name)
        return self.used[name]

    def exact(self, name: str) -> np.ndarray:
        """The same values, but the user's own integers stay integers, with all of their bits."""
        values = self(name)
        if name in self.table and values is self.used.get(name):
            own = self.table.frame[name]
            return (
                own.to_numpy() if pd.api.types.is_integer_dtype(own) and not own.hasnans else values
            )
        return values

    def _read(self, name: str) -> np.ndarray:
        base, analysis, values = _split(name)[0], self._analysis, self.raw(name)
        if base in DIMENSIONS and analysis.momentum_unit == "MeV":
            values = values / 1000 ** DIMENSIONS[base]
        if base in AZIMUTHS and analysis.angle_unit == "degrees":
            values = np.radians(values)
        if base in AZIMUTHS[1:] and analysis.phi_convention == "trento":
            values = -values
        if base in AZIMUTHS and (beyond := abs(values) > math.pi).any():
            # What no range of 2π holds stays as it is, to be refused.
            beyond &= abs(values) <= LARGEST_AZIMUTH
            values = np.where(beyond, values - np.copysign(2 * math.pi, values), values)
        if base == "helicity" and analysis.helicity_coding == "0/1":
            values = 2 * values - 1
        return values

    def _tensor(self, name: str) -> Tensor:
        return torch.tensor(self(name), dtype=torch.float64)

    def beam_energy(self, suffix: str) -> float | Tensor:
        given = self.is_own("beam_energy" + suffix) or self.is_own("beam_energy")
        return self._tensor("beam_energy" + suffix) if given else self._run.beam_energy

    def derive(self, name: str) -> Tensor:
        """A kinematic variable from Q², x_B and t, even if the table has it."""
        base, suffix = _split(name)
        Q2, xB, energy = (
            self._tensor("Q2" + suffix),
            self._tensor("xB" + suffix),
            self.beam_energy(suffix),
        )
        transfer = Q2 / (2 * kinematics.PROTON_MASS * xB)
        simple: dict[str, Callable[[], Tensor]] = {
            "epsilon": lambda: kinematics.epsilon(Q2, xB, energy, self._lepton_mass),
            "W": lambda: kinematics.hadronic_mass(Q2, xB),
            "nu": lambda: transfer,
            "y": lambda: transfer / energy,
        }
        if base in simple:
            return simple[base]()
        mass = self._tensor("mass" + suffix) if self.is_own("mass") else None
        frame, t = (
            kinematics.production_frame(Q2, xB, self._meson, mass),
            self._tensor("t" + suffix),
        )
        # Resolution can take an event a little beyond the forward limit, or below threshold.
        if base == "t_prime":
            return (frame.t_min - t).nan_to_num().clamp(min=0)
        return (frame.meson_momentum**2 * (1 - frame.cos_angle(t) ** 2)).nan_to_num().clamp(min=0)

    def _is_given(self, name: str, suffix: str) -> bool:
        return name + suffix in self.table or name in self.table

    def _from_momenta(self, suffix: str) -> dict[str, Tensor]:
        if suffix not in self._angles:
            hadrons = list(self._meson.final_state)
            particles = ("beam", "target", "electron", *hadrons)
            present = [p for p in particles if self._is_given(f"{p}_px", suffix)]
            if len(absent := [name for name in hadrons if name not in present]) > 1:
                raise InputError(
                    f"{self.table.label}: the momenta of '{absent[0]}' and '{absent[1]}' are "
                    f"missing, and only one can be inferred. Check meson = '{self._analysis.meson}'"
                    f", or add '{absent[1]}_px' and the others under [columns]."
                )
            momenta = {n: self._tensor(n + suffix) for p in present for n in momentum_names(p)}
            given = self._is_given("beam_energy", suffix)
            degrees = self._run.spin_azimuth_degrees
            self._angles[suffix] = to_angles(
                momenta,
                self._meson,
                self._tensor("beam_energy" + suffix) if given else self._run.beam_energy,
                self._lepton_mass,
                None if degrees is None else math.radians(degrees),
            )
        return self._angles[suffix]


def _split(name: str) -> tuple[str, str]:
    return name.removesuffix(TRUE), TRUE if name.endswith(TRUE) else ""

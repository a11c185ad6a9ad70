"""Lepton and hadron kinematics on a proton at rest, in GeV."""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import torch
from particle import Particle
from scipy.constants import fine_structure
from torch import Tensor

__all__ = [
    "LEPTONS",
    "MESONS",
    "PROTON_MASS",
    "Meson",
    "epsilon",
    "hadronic_mass",
    "mass_of",
    "photon_flux",
    "production_frame",
    "sin_photon_angle",
    "spin_components",
    "t_min",
    "wrap_angle",
]

Energy = float | Tensor


def mass_of(pdg_id: int) -> float:
    mass_in_mev = Particle.from_pdgid(pdg_id).mass
    assert mass_in_mev is not None
    return mass_in_mev / 1000


@cache
def _pdg_value(identifier: str) -> float:
    import pdg  # its database is slow to open, and few calls need it

    tables = pdg.connect()
    try:
        return float(tables.get(identifier).value)
    finally:
        tables.engine.dispose()


PROTON_MASS = mass_of(2212)
LEPTONS = {"electron": 11, "muon": 13}


@dataclass(frozen=True)
class Meson:
    """A channel γ* p → V B. The angular distribution has the same form in all of them.

    Attributes:
        decay: the PDG's identifier of the decay, where it has measured its share. The ρ and the K*
            decay to two mesons alone.
        isospin_share: of that decay, for these charges.
        final_state: PDG numbers of the recoil (`proton`) and the daughters, by column prefix.
    """

    pdg_id: int
    final_state: dict[str, int]
    decay: str | None = None
    isospin_share: float = 1.0

    @property
    def branching_ratio(self) -> float:
        return self.isospin_share * (_pdg_value(self.decay) if self.decay else 1)

    @property
    def mass(self) -> float:
        return mass_of(self.pdg_id)

    @property
    def width(self) -> float:
        return (Particle.from_pdgid(self.pdg_id).width or 0) / 1000

    @cached_property
    def masses(self) -> dict[str, float]:
        return {name: mass_of(pdg_id) for name, pdg_id in self.final_state.items()}


MESONS = {
    "phi": Meson(333, {"proton": 2212, "plus": 321, "minus": -321}, "M004.1"),
    "rho0": Meson(113, {"proton": 2212, "plus": 211, "minus": -211}),
    "omega": Meson(223, {"proton": 2212, "plus": 211, "minus": -211, "zero": 111}, "M001.1"),
    "kstar": Meson(313, {"proton": 3222, "plus": 321, "minus": -211}, None, 2 / 3),  # K*⁰ Σ⁺
}


def wrap_angle(angle: Tensor) -> Tensor:
    """The same azimuth in [−π, π)."""
    return torch.remainder(angle + math.pi, 2 * math.pi) - math.pi


def _y_and_gamma2(Q2: Tensor, xB: Tensor, beam_energy: Energy) -> tuple[Tensor, Tensor]:
    return Q2 / (2 * PROTON_MASS * xB * beam_energy), (2 * PROTON_MASS * xB) ** 2 / Q2


def epsilon(Q2: Tensor, xB: Tensor, beam_energy: Energy, lepton_mass: float = 0.0) -> Tensor:
    """The photon's linear polarization; negative beyond the beam's reach."""
    y, gamma2 = _y_and_gamma2(Q2, xB, beam_energy)
    unpolarized = y**2 * (1 + gamma2) / 2
    polarized = 1 - y - gamma2 * y**2 / 4 - 2 * unpolarized * lepton_mass**2 / Q2
    return polarized / (polarized + unpolarized)


def photon_flux(Q2: Tensor, xB: Tensor, beam_energy: Energy) -> Tensor:
    """Hand's flux: Γ in dσ/(dx_B dQ² dt) = Γ (dσ_T/dt + ε dσ_L/dt), in GeV⁻²."""
    y, _ = _y_and_gamma2(Q2, xB, beam_energy)
    lepton_part = y**2 / (1 - epsilon(Q2, xB, beam_energy))
    return fine_structure / (2 * math.pi) * lepton_part * (1 - xB) / (xB * Q2)


def sin_photon_angle(Q2: Tensor, xB: Tensor, beam_energy: Energy) -> Tensor:
    """Sine of the lab angle between the virtual photon and the beam."""
    y, gamma2 = _y_and_gamma2(Q2, xB, beam_energy)
    return torch.sqrt(gamma2 * (1 - y - gamma2 * y**2 / 4) / (1 + gamma2))


def spin_components(transverse: bool, sin_angle: Tensor, phi_spin: Tensor) -> tuple[Tensor, Tensor]:
    """(S_L, S_T) about the photon, for a unit spin along or across the beam."""
    cos_angle = torch.sqrt(1 - sin_angle**2)
    if not transverse:
        return cos_angle, sin_angle
    norm = torch.sqrt(1 - (sin_angle * phi_spin.sin()) ** 2)
    return -sin_angle * phi_spin.cos() / norm, cos_angle / norm


def hadronic_mass(Q2: Tensor, xB: Tensor) -> Tensor:
    """W, the mass of the γ*p system."""
    return torch.sqrt(PROTON_MASS**2 + Q2 * (1 - xB) / xB)


class ProductionFrame(NamedTuple):
    """The photon and the meson in the γ*p centre of mass. NaN below threshold."""

    photon_energy: Tensor
    photon_momentum: Tensor
    meson_energy: Tensor
    meson_momentum: Tensor

    @property
    def t_min(self) -> Tensor:
        energy = self.photon_energy - self.meson_energy
        return energy**2 - (self.photon_momentum - self.meson_momentum) ** 2

    def cos_angle(self, t: Tensor) -> Tensor:
        """Of the meson to the photon; beyond ±1 for a t that cannot be reached."""
        return 1 - (self.t_min - t) / (2 * self.photon_momentum * self.meson_momentum)


def production_frame(
    Q2: Tensor, xB: Tensor, meson: Meson, mass: Tensor | None = None
) -> ProductionFrame:
    """`mass` is each event's meson mass, or else the nominal one."""
    m, recoil = meson.mass if mass is None else mass, meson.masses["proton"]
    W = hadronic_mass(Q2, xB)
    W = torch.where(m + recoil <= W, W, torch.nan)
    photon_energy = (W**2 - Q2 - PROTON_MASS**2) / (2 * W)
    meson_energy = (W**2 + m**2 - recoil**2) / (2 * W)
    return ProductionFrame(
        photon_energy,
        torch.sqrt(photon_energy**2 + Q2),
        meson_energy,
        torch.sqrt(meson_energy**2 - m**2),
    )


def t_min(Q2: Tensor, xB: Tensor, meson: Meson, mass: Tensor | None = None) -> Tensor:
    """The (negative) t of forward production, so that t′ = t_min − t. NaN below threshold."""
    return production_frame(Q2, xB, meson, mass).t_min

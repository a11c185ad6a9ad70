"""Lepton and hadron kinematics on a proton at rest, in GeV."""

import math
from dataclasses import dataclass

import torch
from particle import Particle
from scipy.constants import fine_structure
from torch import Tensor

__all__ = [
    "MESONS",
    "PROTON_MASS",
    "Meson",
    "epsilon",
    "photon_flux",
    "sin_photon_angle",
    "spin_components",
    "t_min",
    "wrap_angle",
]


def _mass(pdg_id: int) -> float:
    mass_in_mev = Particle.from_pdgid(pdg_id).mass
    assert mass_in_mev is not None
    return mass_in_mev / 1000


PROTON_MASS = _mass(2212)


@dataclass(frozen=True)
class Meson:
    """A channel γ* p → V B. The angular distribution has the same form in all of them."""

    mass: float
    recoil_mass: float


MESONS = {
    "phi": Meson(_mass(333), PROTON_MASS),
    "rho0": Meson(_mass(113), PROTON_MASS),
    "kstar": Meson(_mass(313), _mass(3222)),  # K*⁰ Σ⁺, with K*⁰ → K⁺π⁻
}


def wrap_angle(angle: Tensor) -> Tensor:
    """The same azimuth in [−π, π)."""
    return torch.remainder(angle + math.pi, 2 * math.pi) - math.pi


def _y_and_gamma2(Q2: Tensor, xB: Tensor, beam_energy: float) -> tuple[Tensor, Tensor]:
    return Q2 / (2 * PROTON_MASS * xB * beam_energy), (2 * PROTON_MASS * xB) ** 2 / Q2


def epsilon(Q2: Tensor, xB: Tensor, beam_energy: float) -> Tensor:
    """Ratio of longitudinal to transverse photon flux; negative beyond the beam's reach."""
    y, gamma2 = _y_and_gamma2(Q2, xB, beam_energy)
    recoil = gamma2 * y**2 / 4
    return (1 - y - recoil) / (1 - y + y**2 / 2 + recoil)


def photon_flux(Q2: Tensor, xB: Tensor, beam_energy: float) -> Tensor:
    """Γ in dσ/(dx_B dQ² dt) = Γ (dσ_T/dt + ε dσ_L/dt), in GeV⁻²."""
    y, _ = _y_and_gamma2(Q2, xB, beam_energy)
    lepton_part = y**2 / (1 - epsilon(Q2, xB, beam_energy))
    return fine_structure / (2 * math.pi) * lepton_part * (1 - xB) / (xB * Q2)


def sin_photon_angle(Q2: Tensor, xB: Tensor, beam_energy: float) -> Tensor:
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


def t_min(Q2: Tensor, xB: Tensor, meson: Meson) -> Tensor:
    """The (negative) t of forward production, so that t′ = t_min − t. NaN below threshold."""
    s = PROTON_MASS**2 + Q2 * (1 - xB) / xB
    W = torch.where(s.sqrt() >= meson.mass + meson.recoil_mass, s.sqrt(), torch.nan)
    photon_energy = (s - Q2 - PROTON_MASS**2) / (2 * W)
    meson_energy = (s + meson.mass**2 - meson.recoil_mass**2) / (2 * W)
    photon_momentum = torch.sqrt(photon_energy**2 + Q2)
    meson_momentum = torch.sqrt(meson_energy**2 - meson.mass**2)
    return (photon_energy - meson_energy) ** 2 - (photon_momentum - meson_momentum) ** 2

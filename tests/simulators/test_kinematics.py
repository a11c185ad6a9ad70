import math

import numpy as np
import pytest
import torch
from scipy.constants import fine_structure

from sbi_vm.simulators.vector_meson import kinematics
from sbi_vm.simulators.vector_meson.kinematics import MESONS
from sbi_vm.simulators.vector_meson.kinematics import PROTON_MASS as M

BEAM, SCATTERED, ANGLE = 10.6, 5.0, 0.22
NU = BEAM - SCATTERED
Q2 = 4 * BEAM * SCATTERED * math.sin(ANGLE / 2) ** 2
POINT = (torch.tensor(Q2).double(), torch.tensor(Q2 / (2 * M * NU)).double())
OUTGOING = SCATTERED * np.array([math.sin(ANGLE), 0, math.cos(ANGLE)])
PHOTON = np.array([0, 0, BEAM]) - OUTGOING


def test_epsilon_and_flux_match_their_lab_frame_forms():
    epsilon = 1 / (1 + 2 * (1 + NU**2 / Q2) * math.tan(ANGLE / 2) ** 2)
    assert float(kinematics.epsilon(*POINT, BEAM)) == pytest.approx(epsilon)
    # Hand's flux per dE′ dΩ, times the Jacobian to dx_B dQ².
    photon_energy = NU - Q2 / (2 * M)
    hand = fine_structure / (2 * math.pi**2) * SCATTERED / BEAM * photon_energy / Q2 / (1 - epsilon)
    jacobian = math.pi / (BEAM * SCATTERED) * NU / float(POINT[1])
    assert float(kinematics.photon_flux(*POINT, BEAM)) == pytest.approx(hand * jacobian)


@pytest.mark.parametrize("spin", [(0, 0, 1), (0.6, 0.8, 0), (-0.28, -0.96, 0)])
def test_spin_components_match_explicit_vectors(spin):
    direction = PHOTON / np.linalg.norm(PHOTON)
    lepton_normal = np.cross([0, 0, 1], OUTGOING)
    spin_normal = np.cross(direction, spin)
    phi_spin = math.atan2(
        np.cross(spin_normal, lepton_normal) @ direction, spin_normal @ lepton_normal
    )
    along, across = kinematics.spin_components(
        spin[2] == 0, kinematics.sin_photon_angle(*POINT, BEAM), torch.tensor(phi_spin)
    )
    assert float(along) == pytest.approx(direction @ spin, rel=1e-5)
    assert float(across) == pytest.approx(np.linalg.norm(spin_normal), rel=1e-5)
    assert spin[2] == 0 or phi_spin == pytest.approx(0)


@pytest.mark.parametrize("meson", MESONS.values(), ids=MESONS)
def test_t_min_puts_a_collinear_meson_on_shell(meson):
    t = float(kinematics.t_min(*POINT, meson))
    recoil_energy = (M**2 + meson.masses["proton"] ** 2 - t) / (2 * M)
    recoil_momentum = math.sqrt(recoil_energy**2 - meson.masses["proton"] ** 2)
    mass_squared = (NU + M - recoil_energy) ** 2 - (np.linalg.norm(PHOTON) - recoil_momentum) ** 2
    assert mass_squared == pytest.approx(meson.mass**2, rel=1e-4)

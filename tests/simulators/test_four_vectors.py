"""Lab kinematics, against `vector` and against explicit spinors."""

import math

import numpy as np
import pytest
import torch
import vector
from torch.testing import assert_close

from sbi_vm.simulators.vector_meson import kinematics
from sbi_vm.simulators.vector_meson.amplitudes import TIERS, helicity_matrices
from sbi_vm.simulators.vector_meson.four_vectors import momentum_names, to_angles, to_momenta
from sbi_vm.simulators.vector_meson.intensity import intensity
from sbi_vm.simulators.vector_meson.kinematics import MESONS, PROTON_MASS, wrap_angle
from sbi_vm.simulators.vector_meson.lab_events import LabGenerator
from sbi_vm.simulators.vector_meson.models import rho_like
from sbi_vm.simulators.vector_meson.observables import cross_sections
from sbi_vm.simulators.vector_meson.runs import Run
from sbi_vm.simulators.vector_meson.s_wave import s_wave_intensity

pytestmark = pytest.mark.filterwarnings("ignore:Setting the dtype:DeprecationWarning:vector")

ELECTRON, MUON = (kinematics.mass_of(pdg_id) for pdg_id in (11, 13))
ANGLES = ("cos_theta", "phi_decay", "phi_prod")


def random_events(meson, energy, lepton_mass, count=300):
    def uniform(low, high):
        return low + (high - low) * torch.rand(count, dtype=torch.float64)

    Q2, y = uniform(1, 3), uniform(0.55, 0.8)
    columns = {"Q2": Q2, "xB": Q2 / (2 * PROTON_MASS * energy * y), "cos_theta": uniform(-1, 1)}
    columns |= {n: uniform(-math.pi, math.pi) for n in ("phi_decay", "phi_prod", "phi_lepton")}
    columns["mass"] = meson.mass + meson.width * uniform(-1, 1)
    columns["t"] = kinematics.t_min(Q2, columns["xB"], meson, columns["mass"]) - uniform(1e-3, 2)
    return columns, to_momenta(columns, meson, energy, lepton_mass)


def four_vector(momenta, particle, mass):
    components = (momenta[name].numpy() for name in momentum_names(particle))
    px, py, pz = components
    return vector.array(
        {"px": px, "py": py, "pz": pz, "E": np.sqrt(px**2 + py**2 + pz**2 + mass**2)}
    )


def assert_same_angles(found, expected, names):
    for name in names:
        assert wrap_angle(found[name] - expected[name]).abs().max() < 1e-6, name


@pytest.mark.parametrize("name", ["phi", "rho0", "kstar"])
@pytest.mark.parametrize(("energy", "lepton_mass"), [(10.6, ELECTRON), (160.0, MUON)])
@pytest.mark.parametrize("unseen", [None, "proton", "minus"])
def test_round_trips(name, energy, lepton_mass, unseen):
    columns, momenta = random_events(MESONS[name], energy, lepton_mass)
    seen = {key: value for key, value in momenta.items() if not key.startswith(f"{unseen}_")}
    found = to_angles(seen, MESONS[name], energy, lepton_mass)
    assert_same_angles(found, columns, ("Q2", "xB", "t", "mass", *ANGLES))
    assert found["missing_energy"].abs().max() < 1e-8
    found["phi_lepton"] = torch.atan2(momenta["electron_py"], momenta["electron_px"])
    assert_close(to_momenta(found, MESONS[name], energy, lepton_mass), momenta, atol=1e-6, rtol=0)


def test_an_event_of_another_generator():
    """From sbhawani/vecmeson_generator, whose header gives these values, with the Trento Φ."""
    momenta = {
        "electron": (-0.174853, 1.320952, 5.116983),
        "proton": (0.368567, -0.324358, 0.744122),
        "plus": (-0.087026, -0.532273, 2.980704),
        "minus": (-0.106688, -0.464321, 1.758191),
    }
    columns = {
        name: torch.tensor([value])
        for particle, momentum in momenta.items()
        for name, value in zip(momentum_names(particle), momentum, strict=True)
    }
    found = to_angles(columns, MESONS["phi"], 10.6, ELECTRON)
    values = [float(found[name]) for name in ("Q2", "t", "xB", "epsilon", *ANGLES)]
    expected = [3.6177, -0.66804, 0.3629, 0.77598, 0.77976, -1.7668, -1.0534]
    assert values == pytest.approx(expected, abs=2e-4)


def test_a_tilted_beam_changes_nothing():
    _, momenta = random_events(MESONS["rho0"], 160.0, MUON)
    expected = to_angles(momenta, MESONS["rho0"], 160.0, MUON)
    zeros = torch.zeros_like(momenta["plus_px"])
    momenta |= {"beam_px": zeros, "beam_py": zeros, "beam_pz": zeros + (160**2 - MUON**2) ** 0.5}
    rotation = torch.linalg.matrix_exp(
        torch.tensor([[0, 0.3, 0.2], [-0.3, 0, 0.1], [-0.2, -0.1, 0]]).double()
    )
    for particle in ("beam", "electron", "proton", "plus", "minus"):
        names = momentum_names(particle)
        momenta |= dict(
            zip(names, rotation @ torch.stack([momenta[n] for n in names]), strict=True)
        )
    assert_same_angles(to_angles(momenta, MESONS["rho0"], 1.0, MUON), expected, expected)


def test_omega_is_analysed_by_the_normal_of_its_plane():
    """Three pions are laid out around the direction of a two-body decay's daughter."""
    omega, pions = MESONS["omega"], MESONS["rho0"]
    columns, momenta = random_events(omega, 10.6, ELECTRON)
    momenta = to_momenta(columns, pions, 10.6, ELECTRON)
    plus, minus = (four_vector(momenta, name, pions.masses[name]) for name in ("plus", "minus"))
    total = plus + minus + four_vector(momenta, "proton", PROTON_MASS)
    in_centre = (plus + minus).boostCM_of(total)
    normal = plus.boostCM_of(total).boostCM_of(in_centre).to_Vector3D().unit()
    first = normal.cross(vector.obj(x=0.3, y=0.5, z=0.8)).unit()
    second = normal.cross(first)
    zero_energy = columns["mass"].numpy() / 3
    size = np.sqrt(zero_energy**2 - omega.masses["zero"] ** 2)
    across = np.sqrt(zero_energy**2 - omega.masses["plus"] ** 2 - size**2 / 4)
    at_rest = {"zero": first * -size, "plus": first * (size / 2) - second * across}
    at_rest["minus"] = first * (size / 2) + second * across
    for name, p in at_rest.items():
        lab = (
            vector.array({"px": p.x, "py": p.y, "pz": p.z, "E": zero_energy})
            .boost_p4(in_centre)
            .boost_p4(total)
        )
        momenta |= dict(
            zip(momentum_names(name), torch.tensor(np.array([lab.px, lab.py, lab.pz])), strict=True)
        )
    assert_same_angles(to_angles(momenta, omega, 10.6, ELECTRON), columns, ("mass", *ANGLES))


def test_with_only_T11_the_decay_plane_follows_the_lepton_plane():
    def only_T11(Q2, xB, t):
        return torch.eye(9)[0].cfloat().expand(len(t), -1)

    cell = {"Q2": (2.0, 2.001), "xB": (0.15, 0.15002)}
    forward = float(kinematics.t_min(torch.tensor(2.0), torch.tensor(0.15), MESONS["phi"]))
    events = LabGenerator(Run(10.6), "phi", only_T11, t=(forward - 0.002, forward), **cell).events(
        40_000
    )
    lepton, plus, minus = (
        four_vector(events, n, 0).to_Vector3D() for n in ("electron", "plus", "minus")
    )
    normal = vector.obj(x=0.0, y=0.0, z=1.0).cross(lepton).unit()
    cos_psi = normal.dot(plus.cross(minus).unit())
    epsilon = float(events["epsilon"].mean())
    assert np.mean(2 * cos_psi**2 - 1) == pytest.approx(epsilon / 2, abs=0.015)
    found = to_angles(events, MESONS["phi"], 10.6, ELECTRON)
    assert (2 * (found["phi_decay"] - found["phi_prod"])).cos().mean() == pytest.approx(
        epsilon / 2, abs=0.015
    )
    assert abs((2 * (found["phi_decay"] + found["phi_prod"])).cos().mean()) < 0.015


PAULI = np.array([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])
GAMMA = np.array([np.diag([1, 1, -1, -1]), *(np.kron([[0, 1], [-1, 0]], s) for s in PAULI)])
METRIC = np.array([1, -1, -1, -1])


def spin_state(direction):
    return np.linalg.eigh(np.tensordot(direction, PAULI, 1))[1][:, 1]


def dirac_spinor(momentum, helicity):
    chi = spin_state(helicity * momentum / np.linalg.norm(momentum))
    return np.linalg.norm(momentum) ** 0.5 * np.concatenate([chi, helicity * chi])


def rate_from_spinors(amplitudes, momenta, energy, helicity, spin):
    """Σ |current · polarization × amplitude × decay|², in the frame of the hadron plane."""
    scattered, recoil, plus, minus = momenta
    beam = np.array([0, 0, energy])
    current = (
        dirac_spinor(scattered, helicity).conj() @ GAMMA[0] @ GAMMA @ dirac_spinor(beam, helicity)
    )
    q, transfer = beam - scattered, energy - np.linalg.norm(scattered)
    z = q / np.linalg.norm(q)
    y = np.cross(q, plus + minus) / np.linalg.norm(np.cross(q, plus + minus))
    x, Q = np.cross(y, z), (q @ q - transfer**2) ** 0.5
    photons = [
        np.r_[0, -(x + 1j * y)] / 2**0.5,
        np.r_[np.linalg.norm(q), transfer * z] / Q,
        np.r_[0, x - 1j * y] / 2**0.5,
    ]
    # The completeness relation has opposite signs for the transverse and longitudinal photons.
    emission = np.array(
        [s * (current * METRIC) @ e.conj() for s, e in zip((-1, 1, -1), photons, strict=True)]
    )

    def lorentz(p, mass):
        return vector.obj(px=p[0], py=p[1], pz=p[2], E=(p @ p + mass**2) ** 0.5)

    def spatial(p):
        return np.array([p.px, p.py, p.pz])

    kaon, other = (lorentz(p, MESONS["phi"].masses["plus"]) for p in (plus, minus))
    total = kaon + other + lorentz(recoil, PROTON_MASS)
    meson = (kaon + other).boostCM_of(total)
    daughter = spatial(kaon.boostCM_of(total).boostCM_of(meson))
    along = spatial(meson) / meson.p
    across = np.cross(y, along)
    mesons = [-(across + 1j * y) / 2**0.5, along, (across - 1j * y) / 2**0.5]
    decay = np.array([e @ daughter for e in mesons]) / np.linalg.norm(daughter)

    # The target moves along −z. A half turn about y takes up and down to its helicities + and −.
    up, down = spin_state([spin @ x, spin @ y, spin @ z])
    T, U = (part.numpy() for part in helicity_matrices(amplitudes))
    F = np.array([[T[0] + U[0], U[1] - T[1]], [T[1] + U[1], T[0] - U[0]]])
    return (
        np.sum(abs(np.einsum("m,slmn,n,l->s", decay, F, emission, np.array([down, -up]))) ** 2)
        / Q**2
    )


@pytest.mark.parametrize("target", ["longitudinal", "transverse"])
def test_helicity_and_spin_signs_follow_from_dirac_spinors(target):
    energy, azimuth, amplitudes = 10.6, 0.7, torch.randn(18, dtype=torch.complex128)
    _, momenta = random_events(MESONS["phi"], energy, 0.0, count=12)
    columns = to_angles(momenta, MESONS["phi"], energy, 0.0, azimuth)
    states = torch.tensor([[1, 1, -1, -1] * 3, [1, -1, 1, -1] * 3]).double()
    columns |= {"helicity": states[0], "target_spin": states[1]}
    direction = np.array(
        [0, 0, 1] if target == "longitudinal" else [math.cos(azimuth), math.sin(azimuth), 0]
    )
    vectors = torch.stack(list(momenta.values())).T.reshape(-1, 4, 3).numpy()
    rates = [
        rate_from_spinors(amplitudes, p, energy, h, s * direction)
        for p, (h, s) in zip(vectors, states.T.tolist(), strict=True)
    ]
    expected = torch.tensor(rates) * (1 - columns["epsilon"]) / 2 * 3 / (4 * math.pi)
    assert_close(intensity(amplitudes, Run(energy, 1.0, target, 1.0).events(columns)), expected)


def test_s_wave_terms_complete_the_square():
    """With only T00 and S₀, W = ε |T00 Y₀ + S₀/√4π|²."""
    columns, _ = random_events(MESONS["rho0"], 10.6, 0.0)
    columns["cos_theta"][0], columns["epsilon"] = 0, torch.full_like(columns["Q2"], 0.6)
    events, amplitudes = Run(10.6).events(columns), (0.8 + 0.1j) * torch.eye(9)[1].cdouble()
    added = s_wave_intensity(
        amplitudes, torch.tensor([0.2, -0.3, 0, 0]).double(), events, TIERS["unpolarized"]
    )
    total = 3**0.5 * amplitudes[1] * columns["cos_theta"] + (0.2 - 0.3j)
    assert_close(
        intensity(amplitudes, events) + added,
        0.6 * total.abs() ** 2 / (4 * math.pi),
        atol=1e-5,
        rtol=0,
    )


def test_generated_events_follow_the_cross_section():
    generator = LabGenerator(Run(10.6, 0.85), "rho0", lambda *point: rho_like(*point)[:, :9])
    edges = [
        torch.linspace(*limits, 31).double() for limits in (generator.Q2, generator.xB, generator.t)
    ]
    grid = torch.cartesian_prod(*((e[1:] + e[:-1]) / 2 for e in edges))
    Q2, xB, t = grid.T
    sigma_T, sigma_L, _ = cross_sections(rho_like(*grid.T.float())[:, :9])
    density = kinematics.photon_flux(Q2, xB, 10.6) * (
        sigma_T + kinematics.epsilon(Q2, xB, 10.6) * sigma_L
    )
    density *= (kinematics.epsilon(Q2, xB, 10.6) > 0) & (
        t < kinematics.t_min(Q2, xB, MESONS["rho0"])
    )
    volume = math.prod(float(e[-1] - e[0]) for e in edges)
    assert generator.cross_section == pytest.approx(float(density.mean()) * volume, rel=0.02)
    events = generator.events(50_000)
    assert len(events["t"]) == pytest.approx(50_000, rel=0.025)
    assert len(events["t"].unique()) > 0.99 * len(events["t"])
    for name, values in zip(("Q2", "xB", "t"), grid.T, strict=True):
        assert events[name].mean() == pytest.approx(
            float(values @ density / density.sum()), rel=0.01
        )
    quartiles = events["mass"].quantile(torch.tensor([0.25, 0.75])) - MESONS["rho0"].mass
    half_width = MESONS["rho0"].width / 2 * math.tan(math.atan(6) / 2)
    assert quartiles.tolist() == pytest.approx([-half_width, half_width], abs=0.004)

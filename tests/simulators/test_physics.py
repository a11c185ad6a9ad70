import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from sbi_vm.simulators.vector_meson import gauge, observables
from sbi_vm.simulators.vector_meson.amplitudes import (
    AMPLITUDE_NAMES,
    TIERS,
    from_components,
    negate_longitudinal_photon,
)
from sbi_vm.simulators.vector_meson.intensity import (
    Events,
    basis,
    bilinears,
    bilinears_by_column,
    intensity,
    pull_back,
)

GOLDEN = json.loads((Path(__file__).parents[1] / "data/intensity.json").read_text())
FULL = TIERS["full"]


def random_amplitudes(*shape):
    return torch.randn(*shape, dtype=torch.complex128)


def random_events(count, tier=FULL):
    """Pure beam and target states, where W comes closest to zero."""
    u = torch.rand(8, count, dtype=torch.float64)
    tilt = math.pi * u[5]
    return Events(
        cos_theta=2 * u[0] - 1,
        phi_decay=2 * math.pi * u[1],
        phi_prod=2 * math.pi * u[2],
        epsilon=u[3],
        P_b=(u[4] - 0.5).sign(),
        S_L=tilt.cos() * (tier.name != "unpolarized"),
        S_T=tilt.sin() * (tier.name == "full"),
        phi_spin=2 * math.pi * u[6],
    )


@pytest.mark.parametrize("case", GOLDEN, ids=lambda case: case["case"])
def test_golden_values(case):
    def check(actual, expected):
        assert_close(actual, torch.tensor(expected, dtype=torch.float64), rtol=0, atol=1e-12)

    values = [complex(*case["amplitudes"][name]) for name in AMPLITUDE_NAMES]
    amplitudes = torch.tensor(values, dtype=torch.complex128)
    columns = {key: [point[key] for point in case["points"]] for key in case["points"][0]}
    expected = columns.pop("W")
    events = Events(**{k: torch.tensor(v, dtype=torch.float64) for k, v in columns.items()})
    check(intensity(amplitudes, events), expected)
    sigma_T, sigma_L, _ = observables.cross_sections(amplitudes)
    check(torch.stack([sigma_T, sigma_L]), [case["sigma_T"], case["sigma_L"]])
    sdmes = case["sdmes_at_epsilon_0p8"]
    check(observables.sdmes(amplitudes, 0.8), [sdmes[name] for name in observables.SDME_NAMES])


@pytest.mark.parametrize(
    ("name", "rank"), [("unpolarized", 16), ("longitudinal", 17), ("full", 34)]
)
def test_jacobian_rank(name, rank):
    tier = TIERS[name]
    components = torch.randn(2 * tier.num_amplitudes, dtype=torch.float64)
    events = random_events(400, tier)
    jacobian = torch.func.jacrev(lambda c: intensity(from_components(c), events))(components)
    on_slice = torch.func.jacrev(lambda t: intensity(tier.amplitudes(t), events))(components[:rank])
    assert torch.linalg.matrix_rank(jacobian) == torch.linalg.matrix_rank(on_slice) == rank


def test_basis_functions_are_independent(tier):
    assert torch.linalg.matrix_rank(basis(random_events(500), tier)) == tier.num_bilinears


@pytest.mark.parametrize("name", ["principal", "im_U11", "im_T00_flip"])
def test_gauges_keep_the_intensity_and_forget_the_flat_directions(tier, name):
    amplitudes, events = random_amplitudes(50, tier.num_amplitudes), random_events(50, tier)
    moved = amplitudes * torch.exp(torch.tensor(0.7j, dtype=torch.complex128))
    if tier.name == "unpolarized":
        moved[:, 5:] *= 1j
    if tier.has_flip:
        moved = gauge.rotate_recoil(moved, 6 * torch.rand(50, dtype=torch.float64))
    fixed = gauge.fix_gauge(amplitudes, tier, name)
    assert_close(intensity(moved, events), intensity(amplitudes, events))
    assert_close(intensity(fixed, events), intensity(amplitudes, events))
    assert_close(gauge.fix_gauge(moved, tier, name), fixed)


def test_default_gauge_loses_nothing(tier):
    fixed = gauge.fix_gauge(random_amplitudes(50, tier.num_amplitudes), tier)
    assert_close(tier.amplitudes(tier.parameters(fixed)), fixed)


def test_principal_gauge_minimizes_the_flip_of_T11():
    amplitudes = random_amplitudes(20, 18)
    angles = torch.linspace(0, math.pi, 20_000, dtype=torch.float64)
    smallest = gauge.rotate_recoil(amplitudes[:, None], angles)[..., 9].abs().amin(1)
    assert_close(gauge.fix_gauge(amplitudes, FULL)[:, 9].abs(), smallest, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["im_U11", "im_T00_flip"])
def test_paper_gauges_recover_amplitudes_given_in_them(name):
    amplitudes = random_amplitudes(18)
    amplitudes[9:] *= 0.1
    amplitudes[0] = 2
    index = AMPLITUDE_NAMES.index(name[3:])
    amplitudes[index] = 0.6
    moved = gauge.rotate_recoil(amplitudes, torch.tensor(1.0, dtype=torch.float64))
    assert_close(gauge.fix_gauge(moved, FULL, name), amplitudes)


def test_positivity():
    sparse = random_amplitudes(300, 18) * (torch.rand(300, 18) < 0.2)
    sparse[:, 0] += 0.1
    assert intensity(sparse, random_events(2000)).min() > -1e-14
    assert torch.linalg.eigvalsh(observables.spin_density_matrix(sparse, 0.7)).min() > -1e-14


def test_spin_density_matrix_holds_the_r04_elements():
    amplitudes = random_amplitudes(18)
    rho = observables.spin_density_matrix(amplitudes, 0.6).real
    assert_close(rho[[1, 0, 0], [1, 1, 2]], observables.sdmes(amplitudes, 0.6)[:3])


def test_schc_relations():
    amplitudes = torch.zeros(9, dtype=torch.complex128)
    amplitudes[:2] = random_amplitudes(2)
    r = dict(zip(observables.SDME_NAMES, observables.sdmes(amplitudes, 0.8).tolist(), strict=True))
    R = float(observables.cross_sections(amplitudes)[2])
    assert r.pop("r04_00") == pytest.approx(0.8 * R / (1 + 0.8 * R))
    assert r["r1_1m1"] == pytest.approx(0.5 / (1 + 0.8 * R))
    assert r.pop("r1_1m1") == pytest.approx(-r.pop("im_r2_1m1"))
    assert r.pop("re_r5_10") == pytest.approx(-r.pop("im_r6_10"))
    assert r.pop("im_r7_10") == pytest.approx(r.pop("re_r8_10"))
    assert list(r.values()) == pytest.approx([0] * 16, abs=1e-14)


@pytest.mark.parametrize("name", ["unpolarized", "longitudinal"])
def test_each_tier_is_the_full_one_with_polarization_and_flip_switched_off(name):
    tier, amplitudes = TIERS[name], random_amplitudes(9)
    events = random_events(100, tier)
    assert_close(bilinears(amplitudes, tier) @ basis(events, tier), intensity(amplitudes, events))
    assert bilinears(amplitudes, FULL)[54:].abs().max() < 1e-14


@pytest.mark.parametrize("name", ["unpolarized", "longitudinal"])
def test_lower_tiers_see_flip_amplitudes_as_the_full_one_does(name):
    amplitudes, tier = torch.randn(7, 18, dtype=torch.complex128), TIERS[name]
    expected = bilinears(amplitudes, TIERS["full"])[:, : tier.num_bilinears]
    assert_close(bilinears(amplitudes, tier), expected)


def test_families_give_the_papers_longitudinal_meson_blocks():
    """Eqs. 20, 23, 26, 29, 33 and 36, which are all that remains at cos θ = 1."""
    amplitudes = random_amplitudes(18)
    e = replace(random_events(50), cos_theta=torch.ones(50, dtype=torch.float64))
    u, lo, s, n = (family[1, 1] for family in observables.structure_functions(amplitudes).values())
    eps, phi, spin = e.epsilon, e.phi_prod, e.phi_prod - e.phi_spin
    plus, minus = 2 * (eps * (1 + eps)).sqrt(), 2 * (eps * (1 - eps)).sqrt()

    def even(f):
        bare = (
            f[0, 0] + eps * f[1, 1] - plus * phi.cos() * f[1, 0] - eps * (2 * phi).cos() * f[2, 0]
        )
        return bare.real + e.P_b * minus * phi.sin() * f[1, 0].imag

    def odd(f):
        polarized = minus * phi.cos() * f[1, 0].real - (1 - eps**2).sqrt() * f[0, 0].real
        bare = plus * phi.sin() * f[1, 0].imag + eps * (2 * phi).sin() * f[2, 0].imag
        return e.P_b * polarized - bare

    W = even(u) + e.S_L * odd(lo) + e.S_T * (spin.sin() * even(-1j * n) + spin.cos() * odd(s))
    assert_close(intensity(amplitudes, e), 3 / (4 * math.pi) * W)


def test_flip_invariants():
    amplitudes = random_amplitudes(18)
    rotated = gauge.rotate_recoil(amplitudes, torch.tensor(0.4, dtype=torch.float64))
    invariants = observables.flip_invariants(amplitudes)
    assert_close(observables.flip_invariants(rotated), invariants)
    assert_close(invariants["im_n_00"], 2 * (amplitudes[10] * amplitudes[1].conj()).imag)


def test_other_sign_convention_is_a_half_turn_of_the_lepton_plane():
    amplitudes, events = random_amplitudes(18), random_events(50)
    turned = replace(events, phi_prod=events.phi_prod + math.pi, phi_spin=events.phi_spin + math.pi)
    negated = negate_longitudinal_photon(amplitudes)
    assert_close(intensity(negated, turned), intensity(amplitudes, events))


def test_pull_back_is_the_gradient(tier):
    z = torch.randn(2 * tier.num_amplitudes, 5, dtype=torch.float64)
    gradient = torch.randn(tier.num_bilinears, 5, dtype=torch.float64)
    _, automatic = torch.func.vjp(lambda z: bilinears_by_column(z, tier), z)
    assert_close(pull_back(z, gradient, tier), automatic(gradient)[0])

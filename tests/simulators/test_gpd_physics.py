import math

import pytest
import torch
from scipy.integrate import quad
from torch.testing import assert_close

from sbi_vm import DDPM, calibrate
from sbi_vm.ddpm import DDPMConfig
from sbi_vm.embeddings import TableEmbedding
from sbi_vm.priors import DoubleDistributionPrior
from sbi_vm.simulators import DoubleDistributionSimulator
from sbi_vm.simulators.gpd import relations
from sbi_vm.simulators.gpd.basis import Envelope, features, shape_functions, shapes_of
from sbi_vm.simulators.gpd.double_distribution import d_term_modes, power_series_gpd
from sbi_vm.simulators.gpd.goloskokov_kroll import goloskokov_kroll
from sbi_vm.simulators.gpd.operators import (
    ExcisedRule,
    Functionals,
    Kind,
    compton_form_factor,
    mellin_moment,
)
from sbi_vm.simulators.gpd.shapes import Shapes, shadow_modes
from sbi_vm.simulators.gpd.spectator import spectator
from sbi_vm.simulators.gpd.surrogate import surrogate
from sbi_vm.tasks import load_task


def double(*values):
    return torch.tensor(values, dtype=torch.float64).squeeze()


XI, T, Q2 = double(0.2, -0.3, 4.0)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("H", 222.878821651 + 1448.94236736j),
        ("E", -223.917271051 - 1206.58824561j),
        ("Ht", 12.4054171554 + 15.4003240857j),
        ("Et", 349.730421221 + 425.302245168j),
    ],
)
def test_gk_form_factors_match_direct_integration(name, expected):
    """Reference values at ξ = 0.001, t = −0.1, Q² = 4. Their imaginary parts are Gepard's too."""
    value = compton_form_factor(goloskokov_kroll(name), *double(0.001, -0.1, 4), name.endswith("t"))
    assert complex(value) == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("x", [-0.1, 0.05, 0.3, 0.97])
@pytest.mark.parametrize("order", [1, 2])
def test_closed_form_is_the_integral_of_the_double_distribution(x, order):
    def integrand(beta):
        bracket = (1 - beta) ** 2 - ((x - beta) / 0.2) ** 2
        return beta**-0.4 * (1 + 2 * beta**0.5) * (3 / 4, 15 / 16)[order - 1] * bracket**order / 0.2

    expected = quad(integrand, max(0, (x - 0.2) / 0.8), (x + 0.2) / 1.2, epsabs=0, epsrel=1e-11)[0]
    value = power_series_gpd(double(x), XI, double(0.4), double(1, 2), order)
    assert float(value) == pytest.approx(expected, rel=1e-9)


def test_sea_is_smooth_through_its_removable_pole():
    values = compton_form_factor(goloskokov_kroll(), XI, -2 / 3 + 1e-4 * double(-1, 0, 1), Q2)
    assert complex(values[1]) == pytest.approx(complex(values[::2].mean()), rel=1e-6)


def test_principal_value_rules_against_cauchy_quadrature():
    gpd = surrogate(torch.ones(10).double())
    expected = quad(
        lambda x: -2 * x / (0.2 + x) * float(gpd(double(x), XI, T, Q2)),
        0,
        1,
        weight="cauchy",
        wvar=0.2,
    )[0]
    assert float(compton_form_factor(gpd, XI, T, Q2).real) == pytest.approx(expected, rel=1e-9)
    errors = [
        abs(float(compton_form_factor(gpd, XI, T, Q2, rule=ExcisedRule(n)).real) / expected - 1)
        for n in (181, 18_001)
    ]
    assert errors[0] > 0.02 > 10 * errors[1]


def test_form_factors_are_differentiable():
    def real_part(t):
        return compton_form_factor(goloskokov_kroll(), XI, t, Q2).real

    assert torch.autograd.gradcheck(real_part, T.clone().requires_grad_(), eps=1e-4, atol=1e-4)


def test_sum_rules():
    zero = double(0)
    anomalous = [relations.form_factor(goloskokov_kroll("E", q, False), zero, Q2) for q in "ud"]
    assert_close(torch.stack(anomalous), double(1.67, -2.03), rtol=1e-3, atol=0)
    quarks = [relations.form_factor(spectator(q, False), zero, Q2) for q in "ud"]
    assert_close(torch.stack(quarks), double(2.006, 1.002), rtol=5e-4, atol=0)
    H, E = goloskokov_kroll("H", "u"), goloskokov_kroll("E", "u")
    forward = quad(
        lambda x: x * float(H(double(x), zero, zero, Q2) + E(double(x), zero, zero, Q2)), 1e-6, 1
    )
    assert float(relations.angular_momentum(H, E, Q2)) == pytest.approx(forward[0] / 2, rel=1e-3)


@pytest.mark.parametrize("n", range(1, 8))
def test_polynomiality_holds_for_gk_and_the_basis_but_not_the_spectator_model(n):
    def violation(gpd):
        residual = relations.polynomiality_residual(gpd, n, double(-2), Q2)
        return float(residual.abs().max() / mellin_moment(gpd, n, XI, double(-2), Q2).abs().max())

    def prior_modes(x, xi, t, Q2):
        shapes = shape_functions(x, xi, n % 2 == 0).flatten(1).T
        modes = torch.cat(
            features(shapes, T[None], Q2.flatten()[:1], Envelope.typical(n % 2 == 0)), 1
        )
        return modes.T.view(-1, *x.shape)

    assert violation(goloskokov_kroll(plus=n % 2 == 0)) < 1e-8
    assert violation(prior_modes) < 1e-4
    assert n in (1, 7) or violation(spectator(plus=n % 2 == 0)) > 1e-3


def test_d_term_gives_the_subtraction_constant_and_c():
    def gpd(x, xi, t, Q2):
        return goloskokov_kroll()(x, xi, t, Q2) - 2 * 1.5 * d_term_modes(x, xi)[0]

    constant = relations.subtraction_constant(gpd, double(0.05, 0.2, 0.5), T, Q2)
    assert_close(constant, double(-6, -6, -6), atol=1e-3, rtol=0)
    change = [relations.generalized_form_factors(f, 2, T, Q2) for f in (gpd, goloskokov_kroll())]
    assert_close(change[0] - change[1], double(0, -1.5 / 5))


def test_functionals_in_any_order_match_the_plain_operators():
    xi, gk = double(0.01, 0.3), goloskokov_kroll()
    data = Functionals.grid([Kind.IMAGINARY, 4, Kind.REAL], xi, T, Q2)
    cff, order = compton_form_factor(gk, xi, T, Q2), torch.randperm(6)
    expected = torch.cat([cff.imag, mellin_moment(gk, 4, xi, T, Q2), cff.real])
    assert_close(data[order](gk, points_per_call=1), expected[order])
    on_line = Functionals(torch.zeros(2).long(), xi, xi, data.t[:2], data.Q2[:2])
    assert_close(math.pi * shapes_of(on_line, True), shapes_of(data, True)[:2])


@pytest.mark.parametrize("axial", [False, True])
def test_closed_form_moments_and_splined_cffs_match_integrals_of_the_shapes(axial):
    centres, xi = torch.arange(-4, 3, 0.7).double(), torch.linspace(0.1, 0.3, 40).double()
    for n in range(1, 8):
        shapes = Shapes(centres, (1.0, 4.0), n % 2 == axial, axial)
        expected = mellin_moment(lambda x, xi, t, Q2, f=shapes: f(x, xi), n, XI, T, Q2)
        found = shapes.of(Functionals.grid([n], XI[None], T, Q2))[0]
        assert_close(found, expected, rtol=2e-3, atol=1e-6)
    shapes = Shapes(centres, (1.0, 4.0), True, axial)
    cffs = compton_form_factor(lambda x, xi, t, Q2: shapes(x, xi), xi, T, Q2, axial).T
    found = shapes.of(Functionals.grid([Kind.REAL, Kind.IMAGINARY], xi, T, Q2))
    assert_close(found, torch.cat([cffs.real, cffs.imag]), rtol=1e-3, atol=1e-3)


def test_shadow_modes_are_large_but_give_no_cff_and_no_moment():
    def gpd(x, xi, t, Q2):
        x, xi = torch.broadcast_tensors(x, xi)
        return shadow_modes(Functionals(torch.zeros(len(x)).long(), x, xi, x, x)).T

    assert gpd(torch.linspace(0, 1, 50).double(), XI, T, Q2).abs().max() > 0.5
    seen = [compton_form_factor(gpd, XI, T, Q2, axial).abs() for axial in (False, True)]
    seen += [mellin_moment(gpd, n, XI, T, Q2).abs() for n in range(1, 8)]
    assert torch.stack(seen).max() < 1e-8


def test_tabulated_simulator_matches_its_gpd():
    u = torch.rand(3, 10)
    data = Functionals.grid(
        [Kind.REAL, Kind.IMAGINARY, 2], 0.005 * 100 ** u[0], -u[1], 2 + 8 * u[2]
    )
    simulator, theta = (
        DoubleDistributionSimulator(data, torch.ones(30)),
        DoubleDistributionPrior().sample((5,)),
    )
    exact = data(lambda *point: simulator.gpd(theta, *point))
    assert ((simulator.mean(theta) - exact).abs() / exact.abs().mean(0)).max() < 1e-3
    assert float((simulator(theta[:1].expand(500, -1)) - exact[0]).std()) == pytest.approx(
        1, abs=0.03
    )


def test_exact_posterior_of_the_basis_simulator_is_calibrated():
    task = load_task("gpd-basis")
    result = calibrate(task.exact, task.simulator, task.prior)
    assert result.passed
    assert result.summary["posterior_sd"].min() < 0.05


def test_table_embedding_ignores_row_order_and_trains():
    task = load_task("gpd-dd")
    data, theta = task.simulator.data, task.prior.sample((5000,))
    x, order = task.simulator(theta), torch.randperm(len(data))
    embedding, shuffled = TableEmbedding(data), TableEmbedding(data[order])
    shuffled.load_state_dict(embedding.state_dict())
    assert_close(shuffled(x[:3, order]), embedding(x[:3]), atol=1e-4, rtol=1e-4)
    inference = DDPM(task.prior, embedding, DDPMConfig(depth=1, epochs=8))
    inference.append_simulations(theta, x).train()
    means = inference.build_posterior().sample_batched((20,), x[:100]).mean(0)
    assert torch.corrcoef(torch.stack([means[:, -2], theta[:100, -2]]))[0, 1] > 0.8

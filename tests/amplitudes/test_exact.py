"""The sampler and the likelihoods, against answers that are found another way."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import experiment, with_runs
from scipy.optimize import minimize
from torch.testing import assert_close

from sbi_vm.amplitudes.checks.fitted_bin import FittedBin
from sbi_vm.amplitudes.likelihood.density import Likelihood
from sbi_vm.amplitudes.posterior.exact import BinPosterior, exact_posterior
from sbi_vm.amplitudes.posterior.routes import auto_posterior
from sbi_vm.amplitudes.quantities import Conventions
from sbi_vm.amplitudes.simulator_likelihood import simulator_likelihood
from sbi_vm.papers.experiments import likelihood_of
from sbi_vm.priors import AmplitudePrior
from sbi_vm.pseudodata.angle_files import example_theta
from sbi_vm.simulators import VectorMesonSimulator
from sbi_vm.simulators.vector_meson.amplitudes import TIERS
from sbi_vm.simulators.vector_meson.detectors import ToyDetector
from sbi_vm.simulators.vector_meson.intensity import basis, bilinears
from sbi_vm.simulators.vector_meson.observables import cross_section_weights
from sbi_vm.simulators.vector_meson.response import Response
from sbi_vm.simulators.vector_meson.runs import Run, clas12_runs

UNPOLARIZED = TIERS["unpolarized"]
BLURRED = ToyDetector(cos_theta_resolution=0.15, azimuth_resolution=0.25)


def measuring(tier, theta, strength):
    """Every bilinear, with the same error and no noise."""
    c, design = (
        bilinears(tier.amplitudes(theta.double()), tier),
        strength * torch.eye(tier.num_bilinears).double(),
    )
    return Likelihood.of_linear(tier, 1.0, design @ c, design, cross_section_weights(1.0, tier), c)


@pytest.mark.parametrize("kind", ["physical", "box"])
def test_sampler_matches_importance_sampling_from_the_prior(tier, kind):
    prior = AmplitudePrior(tier.name, kind, scale=0.4 if kind == "box" else 1)
    strength = 1.8 if kind == "physical" else 1.1
    likelihood = measuring(tier, example_theta(tier, "rho0", 0.75), strength)

    def features(theta):
        return torch.cat([theta, theta.abs().log()], 1)

    theta = prior.sample((150_000,)).double()
    weights = likelihood.log_prob(theta).softmax(0)
    assert 1500 < 1 / weights.square().sum() < 75_000
    draws = features(exact_posterior(likelihood, prior).theta)
    assert ((draws.mean(0) - weights @ features(theta)) / draws.std(0)).abs().max() < 0.15


def test_conjugate_modes_of_an_unpolarized_beam_have_equal_weight():
    simulator = VectorMesonSimulator(events=1e6, runs=[Run(7.0), Run(10.6)])
    x = simulator(example_theta(UNPOLARIZED, "phi", 0.75))
    posterior = exact_posterior(simulator_likelihood(simulator, x))
    im_T00 = posterior.theta[:, 2]
    assert posterior.converged
    assert posterior.mode.max() >= 1
    assert im_T00.abs().min() > 0.1
    assert float((im_T00 > 0).double().mean()) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("luminosity", [200, 2000])
def test_gradients_and_curvature(luminosity):
    theta = example_theta(UNPOLARIZED, "rho0", 0.75).double()
    settings = with_runs(experiment(UNPOLARIZED, theta, luminosity), beam_polarization_error=0.1)
    likelihood = likelihood_of(settings)
    z = likelihood.columns_of(theta[None]).T
    value, gradient, _ = likelihood.expand(z)
    steps = 1e-6 * torch.eye(18).double()
    assert_close(
        (likelihood.expand(z + steps)[0] - value) / 1e-6, gradient[0], rtol=1e-3, atol=0.02
    )
    best = likelihood.gaussian.maximize(z.T)[0].T
    _, gradient, curvature = likelihood.gaussian.expand(best)
    numerical = (gradient - likelihood.gaussian.expand(best + steps)[1]) / 1e-6
    assert (numerical - curvature[0]).norm() < 0.05 * curvature.norm()


def chi2_per_measurement(tier, make_settings, absolute=True, repeats=12):
    values = []
    for _ in range(repeats):
        theta = AmplitudePrior(tier.name, concentration=100).sample().double()
        settings = make_settings(theta)
        likelihood = likelihood_of(settings if absolute else with_runs(settings, luminosity=None))
        if not absolute:
            theta = theta / (likelihood.norm @ likelihood.bilinears_of(theta)).sqrt()
        measured = len(likelihood.observed) - likelihood.unmeasured
        values.append(-2 * float(likelihood.gaussian.log_prob(theta)) / measured)
    return np.mean(values)


@pytest.mark.parametrize("absolute", [True, False])
def test_covariance_holds_with_heavy_smearing_and_little_mc(tier, absolute):
    def make(theta):
        return experiment(tier, theta, 8000, BLURRED, 12_000)

    repeats = 4 if tier.has_flip else 12
    assert chi2_per_measurement(tier, make, absolute, repeats) == pytest.approx(1, abs=0.2)


def test_covariance_holds_with_subtracted_background():
    flat = torch.zeros(16)
    flat[[0, 1]] = 0.5

    def make(theta):
        signal, under, beside = (
            experiment(UNPOLARIZED, t, 6000, BLURRED) for t in (theta, flat, flat)
        )
        for run, *others in zip(signal["run"], under["run"], beside["run"], strict=True):
            parts = zip((run, *others), (1, 1, -1), strict=True)
            run["data"] = pd.concat(part["data"].assign(weight=w) for part, w in parts)
        return signal

    assert chi2_per_measurement(UNPOLARIZED, make) == pytest.approx(1, abs=0.2)


def test_ignoring_resolution_fails_the_same_check():
    def make(theta):
        settings = experiment(UNPOLARIZED, theta, 8000, BLURRED)
        for run in settings["run"]:
            run["mc"] = run["mc"].filter(regex="(?<!_true)$")
        return settings

    assert chi2_per_measurement(UNPOLARIZED, make, repeats=3) > 3


@pytest.mark.parametrize("luminosity", [150, 5000])
def test_small_calibration_study(luminosity):
    pulls = []
    # One truth's pulls are correlated: with 30 truths, the RMS still scatters by 0.08.
    for theta in AmplitudePrior().sample((30,)):
        draws = auto_posterior(likelihood_of(experiment(UNPOLARIZED, theta, luminosity))).theta
        pulls.append((draws.mean(0) - theta) / draws.std(0))
    assert float(torch.stack(pulls).square().mean().sqrt()) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(
    ("luminosity", "overlap", "shift"), [(300, 0.4, 0.45), (900, 0.6, 0.25), (5000, 0.6, 0.25)]
)
@pytest.mark.parametrize("absolute", [True, False])
def test_with_perfect_resolution_the_posterior_is_near_the_textbook_one(
    absolute, luminosity, overlap, shift
):
    """The isotropic part of W_ref makes a difference that is noise, and falls with the events."""
    theta = example_theta(UNPOLARIZED, "phi", 0.75)
    sharp = ToyDetector(cos_theta_resolution=0, azimuth_resolution=0)
    settings = experiment(UNPOLARIZED, theta, luminosity, sharp, 300_000)
    for run in settings["run"]:
        # Without kinematics, the amplitudes are constant in the bin, as the textbook has them.
        run |= {key: run[key].drop(columns=["Q2", "xB", "t"]) for key in ("data", "mc")}
    likelihood = likelihood_of(settings if absolute else with_runs(settings, luminosity=None))
    draws = auto_posterior(likelihood).theta
    c, textbook = bilinears(UNPOLARIZED.amplitudes(draws), UNPOLARIZED), 0
    for run, table in zip(clas12_runs(UNPOLARIZED), settings["run"], strict=True):
        data, mc = (
            {n: torch.tensor(table[key][n].to_numpy()) for n in table[key]}
            for key in ("data", "mc")
        )
        expected = c @ Response.from_monte_carlo(mc, run, UNPOLARIZED, luminosity).yields
        textbook += (c @ basis(run.events(data), UNPOLARIZED).double()).log().sum(1)
        textbook -= expected if absolute else len(table["data"]) * expected.log()
    if not absolute:
        draws = draws / (likelihood.norm @ likelihood.bilinears_of(draws)).sqrt()[:, None]
    weights = (textbook - likelihood.log_prob(draws)).softmax(0)
    assert 1 / float(weights.square().sum()) > overlap * len(draws)
    assert ((weights @ draws - draws.mean(0)) / draws.std(0)).abs().max() < shift


def test_a_mode_that_tempering_loses_is_recovered():
    """With a flip amplitude this large, the prior steers most particles into a worse mode."""
    theta = torch.tensor([
        0.208, -0.398, -0.1, -0.016, -0.013, -0.322, 0.017, -0.024, -0.024, 0.045, 0.004, 0.03,
        -0.143, -0.096, 0.036, -0.174, 0.117, 0.005, -0.63, -0.029, -0.002, 0.009, 0.188, -0.021,
        0.011, -0.153, -0.019, 0.029, -0.065, 0.059, 0.051, -0.049, 0.105, -0.06,
    ])  # fmt: skip
    likelihood = likelihood_of(experiment(TIERS["full"], theta, 4600)).gaussian
    for _ in range(4):
        draws = exact_posterior(likelihood).theta
        assert ((draws.mean(0) - theta) / draws.std(0)).square().mean() < 3


def test_prior_fraction_is_the_priors_share_of_a_gaussian_precision():
    tier = TIERS["longitudinal"]
    theta = example_theta(tier, "rho0", 0.75).double()
    likelihood = measuring(tier, theta, 300)
    jacobian = 300 * torch.func.jacrev(lambda t: bilinears(tier.amplitudes(t), tier))(theta)
    for share in (0.0, 0.75):
        precision = jacobian.T @ jacobian / (1 - share)
        draws = torch.distributions.MultivariateNormal(theta, precision_matrix=precision).sample(
            (4096,)
        )
        posterior = BinPosterior(
            likelihood, draws, torch.zeros(4096).long(), 4096, 1, True, "exact sampler"
        )
        summary = FittedBin(0, {"epsilon": 0.6}, posterior, Conventions(tier, True)).summary
        assert (summary["prior_fraction"] - share).abs().max() < 0.12
        assert (summary["prior_dominated"] == (share > 0.5)).all()


def test_an_upper_limit_is_where_chi2_has_risen_by_5():
    """Against a scan with SciPy's minimizer."""
    theta = example_theta(UNPOLARIZED, "phi", 0.75)
    likelihood = likelihood_of(experiment(UNPOLARIZED, theta, 3000)).gaussian
    fitted = FittedBin(
        0, {"epsilon": 0.6}, auto_posterior(likelihood), Conventions(UNPOLARIZED, True)
    )
    limit = fitted.summary.set_index("quantity").loc["abs_U11", "upper_limit"]

    def chi2(others):
        return -2 * float(likelihood.log_prob(torch.tensor(np.insert(others, 9, limit))))

    starts = fitted.posterior.theta[fitted.posterior.theta[:, 9].topk(3).indices]
    lowest = min(minimize(chi2, np.delete(start.numpy(), 9)).fun for start in starts)
    assert lowest + 2 * fitted.best_fit.value == pytest.approx(5, abs=0.3)

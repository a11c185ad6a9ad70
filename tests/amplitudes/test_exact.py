"""The sampler and the likelihoods, against answers that are found another way."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from sbi_vm.amplitudes.checks.profile import prior_fractions
from sbi_vm.amplitudes.likelihood.forms import GaussianLikelihood, UnbinnedLikelihood
from sbi_vm.amplitudes.likelihood.of_events import EventModel, event_likelihood
from sbi_vm.amplitudes.likelihood.samples import RunSample
from sbi_vm.amplitudes.posterior.exact import exact_posterior
from sbi_vm.amplitudes.simulator_likelihood import simulator_likelihood
from sbi_vm.priors import AmplitudePrior
from sbi_vm.pseudodata.angle_files import example_theta
from sbi_vm.simulators import VectorMesonSimulator
from sbi_vm.simulators.vector_meson.amplitudes import TIERS
from sbi_vm.simulators.vector_meson.detectors import ToyDetector
from sbi_vm.simulators.vector_meson.intensity import basis, bilinears
from sbi_vm.simulators.vector_meson.lab_events import LabGenerator
from sbi_vm.simulators.vector_meson.response import Response
from sbi_vm.simulators.vector_meson.runs import Run, clas12_runs

UNPOLARIZED = TIERS["unpolarized"]
BLURRED = ToyDetector(cos_theta_resolution=0.15, azimuth_resolution=0.25)


def samples(tier, theta, luminosity, detector=BLURRED, num_generated=60_000):
    found = []
    for run in clas12_runs(tier):
        generator = LabGenerator.of_angles(run, tier.amplitudes(theta), detector)
        data = generator.data(luminosity)
        mc = generator.monte_carlo(num_generated)
        response = Response.from_monte_carlo(mc, run, tier, luminosity)
        found.append(RunSample(run.events(data), torch.ones(len(data["t"])), response))
    return found


def likelihoods(runs, absolute=True):
    return event_likelihood(EventModel(runs, absolute))


@pytest.mark.parametrize("kind", ["hierarchical", "box"])
def test_sampler_matches_importance_sampling_from_the_prior(tier, kind):
    prior = AmplitudePrior(tier.name, kind, scale=0.4 if kind == "box" else 1)
    truth = example_theta(tier, "rho0", 0.75).double()
    design = torch.eye(tier.num_bilinears).double()[None] * (2.5 if kind == "box" else 1.5)
    observed = design[0] @ bilinears(tier.amplitudes(truth), tier)
    likelihood = GaussianLikelihood(tier, 1.0, observed, design)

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


@pytest.mark.parametrize("absolute", [True, False])
@pytest.mark.parametrize(
    ("luminosity", "form"), [(200, UnbinnedLikelihood), (2000, GaussianLikelihood)]
)
def test_forms_and_their_gradients(luminosity, form, absolute):
    theta = example_theta(UNPOLARIZED, "rho0", 0.75).double()
    likelihood, _ = likelihoods(samples(UNPOLARIZED, theta, luminosity), absolute)
    assert isinstance(likelihood, form)
    c = bilinears(UNPOLARIZED.amplitudes(theta), UNPOLARIZED)[:, None].requires_grad_()
    value, gradient = likelihood.of_bilinears(c)
    assert_close(gradient, torch.autograd.grad(value, c)[0])
    unchanged = abs(likelihood.log_prob(2 * theta) - likelihood.log_prob(theta)) < 0.01
    assert unchanged != absolute


def chi2_per_measurement(tier, make_samples, absolute=True, repeats=12):
    values = []
    for _ in range(repeats):
        theta = AmplitudePrior(tier.name, concentration=100).sample().double()
        _, likelihood = likelihoods(make_samples(theta), absolute)
        values.append(-2 * float(likelihood.log_prob(theta)) / len(likelihood.observed))
    return np.mean(values)


@pytest.mark.parametrize("absolute", [True, False])
def test_covariance_holds_with_heavy_smearing_and_little_mc(tier, absolute):
    def make(theta):
        return samples(tier, theta, 8000, num_generated=12_000)

    repeats = 4 if tier.has_flip else 12
    assert chi2_per_measurement(tier, make, absolute, repeats) == pytest.approx(1, abs=0.2)


def test_covariance_holds_with_subtracted_background():
    flat = torch.zeros(16)
    flat[[0, 1]] = 0.5

    def make(theta):
        parts = [samples(UNPOLARIZED, t, 6000) for t in (theta, flat, flat)]
        return [
            RunSample(
                s.events + b.events + side.events,
                torch.cat([s.weight, b.weight, -side.weight]),
                s.response,
            )
            for s, b, side in zip(*parts, strict=True)
        ]

    assert chi2_per_measurement(UNPOLARIZED, make) == pytest.approx(1, abs=0.2)


def test_ignoring_resolution_fails_the_same_check():
    def make(theta):
        return [
            replace(s, response=replace(s.response, true=s.response.reconstructed))
            for s in samples(UNPOLARIZED, theta, 8000)
        ]

    assert chi2_per_measurement(UNPOLARIZED, make, repeats=3) > 3


@pytest.mark.parametrize("luminosity", [150, 5000])
def test_small_calibration_study(luminosity):
    pulls = []
    # One truth's pulls are correlated: with 30 truths, the RMS still scatters by 0.08.
    for theta in AmplitudePrior().sample((30,)):
        likelihood, _ = likelihoods(samples(UNPOLARIZED, theta, luminosity, ToyDetector()))
        draws = exact_posterior(likelihood).theta
        pulls.append((draws.mean(0) - theta) / draws.std(0))
    assert float(torch.stack(pulls).square().mean().sqrt()) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("absolute", [True, False])
def test_with_perfect_resolution_the_likelihood_is_the_textbook_one(absolute):
    theta = example_theta(UNPOLARIZED, "phi", 0.75)
    sharp = ToyDetector(cos_theta_resolution=0, azimuth_resolution=0)
    runs = samples(UNPOLARIZED, theta, 3000, sharp, num_generated=500_000)
    likelihood, gaussian = likelihoods(runs, absolute)
    draws = exact_posterior(likelihood).theta[::16]
    c = bilinears(UNPOLARIZED.amplitudes(draws), UNPOLARIZED)
    textbook = 0
    for run in runs:
        expected = c @ run.response.yields
        textbook += (c @ basis(run.events, UNPOLARIZED).double()).log().sum(1)
        textbook -= expected if absolute else run.count * expected.log()
    assert (likelihood.log_prob(draws) - textbook).std() < 0.05
    assert (gaussian.log_prob(draws) - textbook).std() > 0.1


def test_a_mode_that_tempering_loses_is_recovered():
    """With a flip amplitude this large, the prior steers most particles into a worse mode."""
    theta = torch.tensor([
        0.208, -0.398, -0.1, -0.016, -0.013, -0.322, 0.017, -0.024, -0.024, 0.045, 0.004, 0.03,
        -0.143, -0.096, 0.036, -0.174, 0.117, 0.005, -0.63, -0.029, -0.002, 0.009, 0.188, -0.021,
        0.011, -0.153, -0.019, 0.029, -0.065, 0.059, 0.051, -0.049, 0.105, -0.06,
    ])  # fmt: skip
    _, likelihood = likelihoods(samples(TIERS["full"], theta, 4600, ToyDetector()))
    for _ in range(4):
        draws = exact_posterior(likelihood).theta
        assert ((draws.mean(0) - theta) / draws.std(0)).square().mean() < 3


def test_prior_fraction_is_the_priors_share_of_a_gaussian_precision():
    tier = TIERS["longitudinal"]
    theta = example_theta(tier, "rho0", 0.75).double()
    design = 300 * torch.eye(54).double()
    c = bilinears(tier.amplitudes(theta), tier)
    likelihood = GaussianLikelihood(tier, 1.0, design @ c, design[None])
    jacobian = design @ torch.func.jacrev(lambda t: bilinears(tier.amplitudes(t), tier))(theta)
    for share in (0.0, 0.75):
        precision = jacobian.T @ jacobian / (1 - share)
        draws = torch.distributions.MultivariateNormal(theta, precision_matrix=precision).sample(
            (4000,)
        )
        assert (prior_fractions(likelihood, draws, lambda t: t) - share).abs().max() < 0.12

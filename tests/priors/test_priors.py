import pytest
import torch
from torch.distributions import MultivariateNormal, biject_to
from torch.testing import assert_close

from sbi_vm.priors import AmplitudePrior
from sbi_vm.simulators.vector_meson.amplitudes import negate_longitudinal_photon

kinds = pytest.mark.parametrize("kind", ["physical", "hierarchical", "isotropic", "box"])


@kinds
def test_draws_lie_in_a_support_with_a_correct_bijection(tier, kind):
    prior = AmplitudePrior(tier.name, kind, scale=2.0, t_prime=0.2)
    theta = prior.sample((200,)).double()
    assert theta.shape == (200, len(prior.parameter_names))
    assert prior.log_prob(theta).isfinite().all()
    assert prior.log_prob(-theta).isneginf().all()
    transform = biject_to(prior.support)
    free = transform.inv(theta)
    assert_close(transform(free), theta)
    assert prior.support.check(transform(5 * torch.randn_like(free))).all()
    jacobian = torch.autograd.functional.jacobian(transform, free[0])
    assert_close(transform.log_abs_det_jacobian(free[0], theta[0]), jacobian.slogdet()[1])


@pytest.mark.parametrize("kind", ["physical", "hierarchical", "isotropic"])
def test_density_describes_the_draws(tier, kind):
    prior = AmplitudePrior(tier.name, kind, t_prime=0.3)
    theta = prior.sample((4000,)).double()
    # Integration by parts: E[θ_i ∂_i log p] = −1, for each parameter.
    theta.requires_grad_()
    virial = theta * torch.autograd.grad(prior.log_prob(theta).sum(), theta)[0]
    inside = [name not in ("re_T11", "im_T11_flip") for name in prior.parameter_names]
    pulls = (virial.mean(0) + 1) / virial.std(0) * 4000**0.5
    assert pulls[inside].abs().max() < 4


@pytest.mark.parametrize("kind", ["physical", "hierarchical", "box"])
def test_normalization_agrees_with_the_gaussian(tier, kind):
    """The mean of min(1, q/p) under p and of min(1, p/q) under q are the same overlap."""
    p, q = (
        AmplitudePrior(tier.name, kind, 0.4 if kind == "box" else 1),
        AmplitudePrior(tier.name, "hierarchical" if kind == "physical" else "isotropic"),
    )

    def overlap(source, other):
        theta = source.sample((3000 if tier.has_flip else 100_000,)).double()
        ratio = (other.log_prob(theta) - source.log_prob(theta)).exp().clamp(max=1)
        return ratio.mean(), ratio.var() / len(ratio)

    (first, first_variance), (second, second_variance) = overlap(p, q), overlap(q, p)
    error = (first_variance + second_variance).sqrt()
    assert abs(first - second) < 4 * error
    assert error < 0.25 * first


def test_isotropic_is_a_gaussian(tier):
    size = 2 * tier.num_amplitudes
    density = AmplitudePrior(tier.name, "isotropic", scale=3.0).density
    gaussian = MultivariateNormal(torch.zeros(size), 9 / size * torch.eye(size))
    components = gaussian.sample((10,))
    assert_close(density.value_and_gradient(components.T)[0], gaussian.log_prob(components))


def test_hand_written_gradient(tier):
    density = AmplitudePrior(tier.name, t_prime=0.1).density
    components = density.sample(20).requires_grad_()
    value, gradient = density.value_and_gradient(components)
    assert_close(gradient, torch.autograd.grad(value.sum(), components)[0])


@kinds
def test_no_units_and_no_preferred_sign(tier, kind):
    prior = AmplitudePrior(tier.name, kind)
    theta = prior.sample((20,)).double()
    rescaled = AmplitudePrior(tier.name, kind, scale=100.0).log_prob(100 * theta)
    assert_close(
        rescaled + theta.shape[1] * torch.tensor(100.0).double().log(), prior.log_prob(theta)
    )
    negated = tier.parameters(negate_longitudinal_photon(tier.amplitudes(theta)))
    assert_close(prior.log_prob(negated), prior.log_prob(theta))


def test_threshold_envelope_spares_flips_that_conserve_angular_momentum():
    prior = AmplitudePrior("full", "box", t_prime=0.01)
    largest = dict(zip(prior.parameter_names, prior.sample((5000,)).abs().amax(0), strict=True))
    assert 0.09 < largest["re_T00_flip"] < 0.1 / 0.938
    assert largest["re_T01_flip"] > 0.9


@pytest.mark.parametrize("arguments", [{"tier": "polarised"}, {"kind": "flat"}, {"scale": -1}])
def test_bad_arguments_are_named(arguments):
    with pytest.raises(ValueError, match=str(*arguments.values())):
        AmplitudePrior(**arguments)

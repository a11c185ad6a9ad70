import json

import pytest
import torch
from sbi.inference.posteriors import DirectPosterior
from sbi.utils import BoxUniform
from torch import nn
from torch.distributions import Dirichlet, Independent, LogNormal, Normal
from torch.testing import assert_close

from sbi_vm import DDPM, InputError
from sbi_vm.ddpm import PRESETS, DDPMConfig, DDPMPosterior
from sbi_vm.ddpm.process import CosineSchedule, LinearSchedule
from sbi_vm.priors import AmplitudePrior

SMALL = DDPMConfig(width=48, depth=2, encoder_depth=1, batch_size=256)
# Units far from one, and far from each other.
UNITS = torch.tensor([1e4, 1e-3])
PRIOR = Independent(Normal(torch.zeros(2), UNITS), 1)
X_O = torch.tensor([0.5, -1.0]) * 300
MEAN, SD = X_O / 300 / 1.04 * UNITS, 0.2 / 1.04**0.5 * UNITS


def simulate(theta):
    return 300 * (theta / UNITS + 0.2 * torch.randn_like(theta))


def trained(prior, simulator, count=2000, epochs=2, config=SMALL, **kwargs):
    theta = prior.sample((count,))
    inference = DDPM(prior, config=config, show_progress_bars=False, **kwargs)
    inference.append_simulations(theta, simulator(theta)).train(max_num_epochs=epochs)
    return inference


@pytest.fixture(scope="module")
def gaussian():
    torch.manual_seed(0)
    return trained(PRIOR, simulate, 20_000, 8)


@pytest.fixture(scope="module")
def two_modes():
    torch.manual_seed(0)
    prior = BoxUniform(-torch.ones(1), torch.ones(1))
    return trained(prior, lambda t: t.abs() + 0.05 * torch.randn_like(t), 20_000, 12)


@pytest.mark.parametrize("sampler", ["deterministic", "ancestral"])
def test_samplers_match_the_analytic_posterior(gaussian, sampler):
    posterior = gaussian.build_posterior(sampler=sampler)
    assert isinstance(posterior, DirectPosterior)
    z = (posterior.sample((4000,), X_O) - MEAN) / SD
    assert z.mean(0).abs().max() < 0.15
    assert (z.std(0) - 1).abs().max() < 0.08


@pytest.mark.parametrize("sampler", ["deterministic", "ancestral"])
def test_samplers_resolve_two_modes(two_modes, sampler):
    draws = two_modes.build_posterior(sampler=sampler).sample((4000,), torch.tensor([0.6]))
    assert float((draws > 0).float().mean()) == pytest.approx(0.5, abs=0.07)
    assert float((draws.abs() - 0.6).abs().median()) == pytest.approx(0.034, rel=0.25)


def test_log_prob_and_map_match_the_analytic_posterior(gaussian):
    posterior, exact = gaussian.build_posterior(), Independent(Normal(MEAN, SD), 1)
    theta = exact.sample((200,))
    assert (posterior.log_prob(theta, X_O) - exact.log_prob(theta)).abs().mean() < 0.15
    assert ((posterior.map(X_O, num_iter=20) - MEAN) / SD).abs().max() < 0.3


def test_densities_are_normalized_and_agree_on_a_bounded_prior(two_modes):
    posterior = two_modes.build_posterior().set_default_x(torch.tensor([0.6]))
    grid = torch.linspace(-0.999, 0.999, 2000)
    assert float(posterior.log_prob(grid[:, None]).exp().mean() * 2) == pytest.approx(1, abs=0.01)
    assert posterior.log_prob(torch.tensor([[1.5]])).isneginf()
    theta, log_prob = posterior.sample_and_log_prob((3000,))
    assert (log_prob - posterior.log_prob(theta)).abs().quantile(0.99) < 0.02
    # Importance weights of an exact density measure lengths.
    inside = (theta[:, 0].abs() - 0.6).abs() < 0.05
    assert float((inside / log_prob.exp()).mean()) == pytest.approx(0.2, rel=0.06)


def test_batched_observations_keep_their_order(gaussian):
    posterior, x = gaussian.build_posterior(), torch.stack([X_O, -X_O, 0 * X_O])
    draws = posterior.sample_batched((5, 100), x)
    assert draws.shape == (5, 100, 3, 2)
    assert ((draws.mean((0, 1)) - torch.stack([MEAN, -MEAN, 0 * MEAN])) / SD).abs().max() < 0.3
    batched = posterior.log_prob_batched(draws[0, :4], x)
    assert_close(batched[:, 1], posterior.log_prob(draws[0, :4, 1], x[1]), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "prior",
    [
        BoxUniform(torch.zeros(2), torch.ones(2)),
        Independent(LogNormal(torch.zeros(2), torch.ones(2)), 1),
        Dirichlet(torch.ones(3)),
        AmplitudePrior("full", "box"),
    ],
    ids=lambda prior: type(prior).__name__,
)
def test_an_odd_observation_warns_and_stays_in_the_support(prior):
    posterior = trained(prior, lambda t: t + 0.1 * torch.randn_like(t)).build_posterior()
    with pytest.warns(UserWarning, match="outside the training"):
        draws = posterior.sample((200,), torch.full(prior.event_shape, -1e3))
    assert prior.support.check(draws).all()


def test_embedding_net_is_trained_saved_and_loaded(tmp_path):
    def embedding():
        return nn.Sequential(nn.Flatten(), nn.Linear(10, 4))

    def trials(theta):
        return torch.stack([simulate(theta) for _ in range(5)], 1)

    given = embedding()
    posterior = trained(PRIOR, trials, embedding_net=given).build_posterior()
    assert not torch.equal(posterior.posterior_estimator.embedding_net[1].weight, given[1].weight)
    posterior.save(tmp_path)
    assert {file.name for file in tmp_path.glob("[!.]*")} == {"model.json", "model.safetensors"}
    theta = PRIOR.sample((3,))
    x = trials(theta[:1])
    loaded = DDPMPosterior.load(tmp_path, PRIOR, embedding())
    assert_close(loaded.log_prob(theta, x), posterior.log_prob(theta, x))
    with pytest.raises(InputError, match="Sequential"):
        DDPMPosterior.load(tmp_path, PRIOR)


def test_models_that_do_not_fit_are_refused(gaussian, tmp_path):
    gaussian.build_posterior().save(tmp_path)
    with pytest.raises(InputError, match="another support"):
        DDPMPosterior.load(tmp_path, BoxUniform(torch.zeros(2), torch.ones(2)))
    (tmp_path / "model.safetensors").write_bytes(b"broken")
    with pytest.raises(InputError, match="cannot load"):
        DDPMPosterior.load(tmp_path, PRIOR)
    (tmp_path / "model.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="newer format"):
        DDPMPosterior.load(tmp_path, PRIOR)


def test_proposals_are_refused(gaussian):
    theta = PRIOR.sample((20,))
    proposal = gaussian.build_posterior().set_default_x(X_O)
    with pytest.raises(NotImplementedError, match="proposal"):
        DDPM(PRIOR).append_simulations(theta, simulate(theta), proposal=proposal)


def test_sbi_keywords_are_accepted(capsys):
    theta = PRIOR.sample((300,))
    inference = DDPM(PRIOR, config=SMALL).append_simulations(theta, torch.randn(300, 2))
    estimator = inference.train(max_num_epochs=200, stop_after_epochs=5, show_train_summary=True)
    assert inference.summary["epochs_trained"][0] < 45
    assert "Epochs trained" in capsys.readouterr().out
    posterior = inference.build_posterior(estimator, prior=PRIOR, sample_with="direct")
    assert posterior.sample(x=torch.zeros(2)).shape == (2,)


def test_training_leaves_no_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trained(PRIOR, simulate)
    assert not list(tmp_path.iterdir())


def test_only_the_papers_schedule_stops_short_of_pure_noise():
    end = torch.ones(1)
    assert float(LinearSchedule().angles(end).cos() ** 2) == pytest.approx(0.13, abs=0.005)
    assert float(CosineSchedule().angles(end).cos() ** 2) < 1e-12


def test_paper_recipe_learns_the_posterior():
    config = PRESETS["paper"].model_copy(update={"width": 64, "learning_rate": 3e-3})
    posterior = trained(PRIOR, simulate, 20_000, 25, config).build_posterior()
    z = (posterior.sample((1000,), X_O) - MEAN) / SD
    assert z.mean(0).abs().max() < 0.6
    assert (z.std(0) - 1).abs().max() < 0.25

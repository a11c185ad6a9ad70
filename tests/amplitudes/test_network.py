"""The shipped models, their correction, their training, and the embedding nets."""

import math
import shutil
import subprocess
import sys
import time
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from helpers import experiment, fit, in_memory, run_cli, with_runs
from sbi.inference import NPE
from sbi.neural_nets import MAFConfig
from test_exact import measuring
from torch.testing import assert_close

from sbi_vm import DDPM, AmplitudeModel, InputError, generate, train
from sbi_vm.amplitudes.posterior.exact import exact_posterior, scale_free_prior
from sbi_vm.amplitudes.posterior.routes import auto_posterior, network_posterior
from sbi_vm.amplitudes.posterior.target import AmplitudeTarget
from sbi_vm.ddpm.trainer import SilentTracker
from sbi_vm.ddpm.training import train as train_estimator
from sbi_vm.embeddings import EventEmbedding, MomentEmbedding, PrecisionEmbedding
from sbi_vm.embeddings.local_fit import LocalFit, Measurement
from sbi_vm.io.output import load_tensors
from sbi_vm.papers.experiments import likelihood_of
from sbi_vm.priors import AmplitudePrior
from sbi_vm.pseudodata.angle_files import example_theta
from sbi_vm.samplers import ImportanceCheck, correct
from sbi_vm.simulators import EventSimulator, FamilySimulator, PrecisionSimulator
from sbi_vm.simulators.vector_meson.amplitudes import TIERS
from sbi_vm.simulators.vector_meson.detectors import SectorDetector, ToyDetector
from sbi_vm.simulators.vector_meson.family import random_detector
from sbi_vm.simulators.vector_meson.lab_events import LabGenerator

LONGITUDINAL = TIERS["longitudinal"]


def example(tier, absolute=True):
    theta = example_theta(tier, "rho0", 0.75)
    settings = experiment(tier, theta, 5000, random_detector("six-sector"))
    return likelihood_of(settings if absolute else with_runs(settings, luminosity=None))


def errors(draws, exact):
    """The worst shift, and the worst error of a width."""
    draws, exact = (theta / theta.norm(dim=1, keepdim=True) for theta in (draws, exact))
    shift = (draws.mean(0) - exact.mean(0)) / exact.std(0)
    return float(shift.abs().max()), float((draws.std(0) / exact.std(0) - 1).abs().max())


@pytest.mark.parametrize("absolute", [True, False])
def test_shipped_models_on_a_held_out_detector(tier, absolute):
    likelihood = example(tier, absolute)
    exact = exact_posterior(likelihood).theta
    alone, corrected = network_posterior(likelihood), auto_posterior(likelihood)
    assert alone.importance.efficiency > 0.01
    assert not alone.remark
    assert corrected.route.startswith("network")
    shift, width = errors(alone.theta, exact)
    assert shift < 0.5
    assert width < 0.3
    shift, width = errors(corrected.theta, exact)
    assert shift < 0.2
    assert width < 0.12


@pytest.mark.parametrize(("shift", "stretch"), [(1.5, 1), (0, 0.5), (0, 1.6)])
def test_wrong_draws_are_corrected(shift, stretch):
    likelihood = example(LONGITUDINAL)
    exact = exact_posterior(likelihood).theta
    mean, typical = exact.mean(0), exact[likelihood.log_prob(exact).median(0).indices]
    wrong = mean + stretch * (exact[::4] - mean) + shift * (typical - mean)
    target = AmplitudeTarget(likelihood, scale_free_prior(likelihood))
    corrected = correct(target, target.place(wrong))
    assert corrected.way == "moves"
    assert corrected.check.efficiency < 0.1
    worst, width = errors(target.monitor(corrected.draws.z), exact)
    assert worst < 0.2
    assert width < 0.1


def test_the_importance_check_knows_a_heavy_tail():
    x = torch.randn(20_000)
    mild, heavy = (ImportanceCheck.of(x**2 * (1 - 1 / variance) / 2) for variance in (1.2, 20))
    assert mild.efficiency == pytest.approx(math.sqrt(2 * 1.2 - 1.2**2), abs=0.02)
    assert mild.pareto_k < 0.35
    assert heavy.pareto_k > 0.7


def test_an_unfamiliar_bin_goes_to_the_exact_sampler():
    possible = measuring(LONGITUDINAL, example_theta(LONGITUDINAL, "rho0", 0.75), 100)
    impossible = replace(possible, observed=40 * torch.randn(54).double())
    assert auto_posterior(impossible).route == "exact sampler"
    assert not network_posterior(impossible).converged


def test_whitening_is_inverted_exactly(tier):
    theta = AmplitudePrior(tier.name).sample((2, 20))
    measurement = Measurement(tier, *PrecisionSimulator(tier.name, 2).measure(theta))
    local = LocalFit.at(measurement, measurement.descend(measurement.spectral_start()))
    assert_close(
        local.unwhiten(measurement, local.whiten(measurement, theta)), theta, atol=1e-3, rtol=0
    )


def test_distance_grows_away_from_the_family():
    model = AmplitudeModel.shipped("unpolarized")
    narrow = SectorDetector(1, 0.7, (0.3, 1.0), 2.0, 0.3, 0.6)
    assert model.distance(narrow) > 3 * model.distance(ToyDetector())
    mc = LabGenerator.of_angles(EventSimulator().runs[2]).monte_carlo(400_000)
    assert model.distance(mc) == pytest.approx(model.distance(ToyDetector()), abs=0.1)


def test_an_ensemble_trained_on_ones_own_mc(tmp_path):
    path = generate(tmp_path / "input", events=8000, mc_factor=10, progress=False)
    arguments = ["--analysis", path, "--members", 2, "--simulations", 3000, "--epochs", 3]
    assert run_cli("train", "-o", tmp_path / "model", *arguments).exit_code == 0
    first, second = AmplitudeModel.load(tmp_path / "model").members
    assert not first.net.output.weight.equal(second.net.output.weight)
    own, shipped = (
        fit(in_memory(path), model=m).bins[0].posterior for m in (tmp_path / "model", None)
    )
    assert errors(own.theta, shipped.theta)[0] < 0.25
    assert "already holds a model" in run_cli("train", "-o", tmp_path / "model", *arguments).stderr
    with pytest.raises(InputError, match="--tier longitudinal"):
        AmplitudeModel.load(tmp_path / "model").propose(example(LONGITUDINAL))
    with pytest.raises(InputError, match="cannot load the model"):
        fit(path, model=tmp_path)


def test_training_goes_on_after_a_kill(tmp_path, monkeypatch):
    options = {"simulations": 2000, "epochs": 8, "progress": False}
    script = f"import sbi_vm; sbi_vm.train({str(tmp_path)!r}, **{options})"
    checkpoint = tmp_path / "unfinished/member_0.checkpoint"
    with subprocess.Popen([sys.executable, "-c", script]) as process:
        while process.poll() is None and not checkpoint.exists():
            time.sleep(0.01)
        process.kill()
    with pytest.raises(InputError, match="other settings"):
        train(tmp_path, **options | {"epochs": 9})
    kept = shutil.copy(checkpoint, tmp_path / "kept")

    def no_fresh_start(*arguments):
        assert arguments[-1].read_bytes() == kept.read_bytes()
        history = train_estimator(*arguments)
        assert history.validation_loss[0] == load_tensors(kept)[1]["validation_loss"][0]
        assert history.epochs > load_tensors(kept)[1]["epochs"]

    monkeypatch.setattr("sbi_vm.amplitudes.network.training.training_pairs", None)
    monkeypatch.setattr("sbi_vm.amplitudes.network.training.train_estimator", no_fresh_start)
    train(tmp_path, **options)
    assert len(AmplitudeModel.load(tmp_path).members) == 1
    assert not checkpoint.parent.exists()


EMBEDDINGS = {
    "moments": lambda: (FamilySimulator(detectors=2), MomentEmbedding(122, 32)),
    "events": lambda: (EventSimulator(events=60), EventEmbedding(width=32)),
    "precision": lambda: (PrecisionSimulator(experiments=4), PrecisionEmbedding(width=32)),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", EMBEDDINGS)
def test_each_embedding_is_informative_and_trains_with_any_estimator(name):
    prior, (simulator, embedding) = AmplitudePrior(), EMBEDDINGS[name]()
    theta = prior.sample((600,))
    x = simulator(theta)
    with torch.no_grad():
        features = torch.nn.functional.pad(embedding(x), (0, 1), value=1).double()
    size = theta[:, :1].double()
    guess = features[300:] @ torch.linalg.lstsq(features[:300], size[:300]).solution
    assert torch.corrcoef(torch.cat([guess, size[300:]], 1).T)[0, 1] > 0.5

    scaling = "independent" if name == "moments" else "none"
    config = MAFConfig(embedding_net=embedding, z_score_condition=scaling, num_transforms=2)
    before = deepcopy(embedding.state_dict())
    for inference in (DDPM(prior, embedding), NPE(prior, config, tracker=SilentTracker())):
        inference.append_simulations(theta[:200], x[:200])
        estimator = inference.train(training_batch_size=60, max_num_epochs=2)
        assert estimator.sample((5,), x[:2]).isfinite().all()
        weights = estimator.embedding_net.state_dict()
        trained = [weights[key] for key in weights if key.endswith("first.weight")][-1]
        assert not trained.equal(
            [before[key] for key in before if key.endswith("first.weight")][-1]
        )


def test_the_event_embedding_reads_a_weighted_set():
    simulator, embedding = EventSimulator(events=60), EventEmbedding()
    x = simulator(AmplitudePrior().sample((1,)))
    padded = torch.cat([x[:, torch.randperm(x.shape[1])], x * torch.tensor([1] * 8 + [0, 1])], 1)
    assert_close(embedding(padded), embedding(x), atol=1e-4, rtol=0)
    data = [
        LabGenerator.of_angles(run, torch.eye(9)[0].cfloat()).data(500) for run in simulator.runs
    ]
    total = sum(len(columns["t"]) for columns in data)
    assert simulator.summarize(data)[:, -2].sum() == pytest.approx(total)


@pytest.mark.parametrize("name", ["events", "precision"])
def test_standardized_input_is_refused(name):
    simulator, embedding = EMBEDDINGS[name]()
    x = simulator(AmplitudePrior().sample((20,)))
    with pytest.raises(ValueError, match="z_score_condition"):
        embedding((x - x.mean(0)) / (x.std(0) + 1e-6))

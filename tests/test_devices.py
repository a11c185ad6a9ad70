"""Code for a GPU, run on torch's fake tensors: they track devices, but compute nothing."""

import pytest
import torch
from helpers import run_cli
from torch._subclasses.fake_tensor import FakeTensorMode

from sbi_vm.ddpm import PRESETS, DiffusionEstimator
from sbi_vm.ddpm.storage import support_transform
from sbi_vm.priors import AmplitudePrior
from sbi_vm.simulators.vector_meson import intensity
from sbi_vm.tasks import load_task

# Any device but the CPU shows a tensor that was left behind, and this one needs no hardware.
ELSEWHERE = torch.device("meta")


@pytest.fixture(autouse=True)
def _forget_fake_tensors():
    yield
    intensity._product_weights.cache_clear()


@pytest.mark.parametrize("name", ["unpolarized", "full", "gpd-basis", "gpd-dd"])
def test_simulators_follow_theta(name):
    task = load_task(name)
    theta = task.prior.sample((5,))
    shape = task.simulator(theta).shape
    with FakeTensorMode(allow_non_fake_inputs=True):
        x = task.simulator(theta.to(ELSEWHERE))
    assert (x.device, x.shape) == (ELSEWHERE, shape)


@pytest.mark.parametrize("preset", PRESETS)
def test_the_estimator_trains_and_samples_on_another_device(preset):
    prior = AmplitudePrior("full")
    config = PRESETS[preset].model_copy(update={"sampling_steps": 2})
    estimator = DiffusionEstimator(config, (34,), (3,), support_transform(prior)).to(ELSEWHERE)
    theta, x = prior.to(ELSEWHERE).sample((5,)), torch.empty(5, 3, device=ELSEWHERE)
    with FakeTensorMode(allow_non_fake_inputs=True):
        results = [estimator.loss(theta, x), prior.log_prob(theta)]
    results.append(estimator.sample((2,), x))
    assert {result.device for result in results} == {ELSEWHERE}


@pytest.mark.parametrize("command", ["train", "calibrate", "compare"])
def test_a_device_that_is_not_there(command, tmp_path):
    result = run_cli(command, "--device", "cuda:99", "-o", tmp_path / "out")
    assert result.exit_code == 2
    assert "'cuda:99' is not available" in result.output
    assert not (tmp_path / "out").exists()

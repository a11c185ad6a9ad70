import math

import pytest
import torch
from sbi.inference import NPE, simulate_for_sbi
from sbi.neural_nets import MAFConfig

from sbi_vm.ddpm.trainer import SilentTracker
from sbi_vm.priors import AmplitudePrior
from sbi_vm.simulators import VectorMesonSimulator
from sbi_vm.simulators.vector_meson.amplitudes import TIERS
from sbi_vm.simulators.vector_meson.detectors import ToyDetector
from sbi_vm.simulators.vector_meson.lab_events import LabGenerator
from sbi_vm.simulators.vector_meson.observables import cross_sections
from sbi_vm.simulators.vector_meson.runs import Run, select

PERFECT = ToyDetector(10, 0, 0, 6, 0, 1, 0, 0, 0)


def test_fast_simulator_matches_event_by_event_generation(tier):
    repeats = 500
    simulator = VectorMesonSimulator(tier.name, events=600)
    theta = AmplitudePrior(tier.name).sample()
    generators = [LabGenerator.of_angles(run, tier.amplitudes(theta)) for run in simulator.runs]
    large = [generator.data(repeats * simulator.luminosity) for generator in generators]
    # Dealing a Poisson sample out at random gives independent Poisson samples.
    hands = [torch.randint(repeats, (len(data["cos_theta"]),)) for data in large]

    def hand(number):
        return [select(d, (h == number).nonzero()[:, 0]) for d, h in zip(large, hands, strict=True)]

    slow = torch.stack([simulator.summarize(hand(number)) for number in range(repeats)])
    fast = simulator(theta.expand(10 * repeats, -1))
    assert fast.shape[1] == {"unpolarized": 76, "longitudinal": 149, "full": 293}[tier.name]

    noisy = fast.amax(0) > fast.amin(0)
    slow, fast = slow[:, noisy].double(), fast[:, noisy].double()
    error = math.sqrt(1.1 / repeats)
    assert ((slow.mean(0) - fast.mean(0)) / fast.std(0)).abs().max() < 4.5 * error
    assert (slow.std(0) / fast.std(0) - 1).abs().max() < 4.5 * error / math.sqrt(2)
    expected = torch.corrcoef(fast.T)
    assert (torch.corrcoef(slow.T) - expected).abs().max() < 5.5 * error
    assert expected.triu(1).abs().max() > 7 * error


def test_yield_is_luminosity_times_cross_section():
    amplitudes = torch.randn(18, dtype=torch.complex128) / 4
    data = LabGenerator.of_angles(Run(10.6, 0.85), amplitudes, PERFECT).data(50_000)
    sigma_T, sigma_L, _ = cross_sections(amplitudes)
    expected = 50_000 * float(sigma_T + data["epsilon"].mean() * sigma_L)
    assert len(data["epsilon"]) == pytest.approx(expected, abs=4 * expected**0.5)


def test_rates_trace_the_rosenbluth_line_from_any_mc():
    runs = [Run(7.0, 0.8), Run(12.0, 0.8)]
    mc = [LabGenerator.of_angles(run, detector=PERFECT).monte_carlo(200_000) for run in runs]
    theta = AmplitudePrior().sample()
    x = VectorMesonSimulator(events=1e12, runs=runs, mc=mc)(theta)
    sigma_T, sigma_L, _ = cross_sections(TIERS["unpolarized"].amplitudes(theta))
    torch.testing.assert_close(x[46:48], sigma_T + x[48:50] * sigma_L, rtol=0.01, atol=0)


def test_no_events_give_finite_features():
    assert VectorMesonSimulator()(torch.zeros(2, 16))[:, :72].abs().max() == 0


def test_wrong_tier_is_named():
    with pytest.raises(ValueError, match="16 parameters"):
        VectorMesonSimulator()(torch.zeros(2, 17))


@pytest.mark.filterwarnings("ignore::UserWarning:sbi", "ignore:Maximum number of epochs")
def test_sbi_trains_a_flow_with_no_adapter():
    prior, simulator = AmplitudePrior(), VectorMesonSimulator()
    theta, x = simulate_for_sbi(simulator, prior, 4000, simulation_batch_size=1000)
    inference = NPE(prior, MAFConfig(), tracker=SilentTracker())
    inference.append_simulations(theta, x).train(max_num_epochs=10, learning_rate=3e-3)
    means = inference.build_posterior().sample_batched((50,), x[:10]).mean(0)
    assert torch.corrcoef(torch.stack([means[:, 1], theta[:10, 1]]))[0, 1] > 0.8

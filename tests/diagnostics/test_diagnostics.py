import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from sbi.inference.posteriors.base_posterior import NeuralPosterior
from sbi.inference.potentials.base_potential import CustomPotentialWrapper
from torch.distributions import Independent, Normal
from typer.testing import CliRunner

from sbi_vm import DDPM, Ensemble, InputError, calibrate, compare, train_ensemble
from sbi_vm.cli import app
from sbi_vm.ddpm import DDPMConfig

PRIOR = Independent(Normal(torch.zeros(3), torch.ones(3)), 1)
SD = 0.5 / 1.25**0.5
TINY = DDPMConfig(width=32, depth=1, encoder_depth=1, epochs=10)


def simulator(theta):
    return theta + 0.5 * torch.randn_like(theta)


class Analytic(NeuralPosterior):
    """The exact posterior, unless it is stretched, shifted or given a false correlation."""

    def __init__(self, stretch=1.0, shift=0.0, correlated=False):
        super().__init__(CustomPotentialWrapper(lambda theta, x_o: theta.sum(-1), PRIOR))
        self.stretch, self.shift, self.correlated = stretch, shift, correlated

    def sample_batched(self, sample_shape, x, **kwargs):
        noise = torch.randn(*sample_shape, len(x), 1 if self.correlated else 3)
        return x / 1.25 + SD * (self.shift + self.stretch * noise)


@pytest.mark.parametrize("num_truths", [60, 500])
def test_an_exact_posterior_passes(num_truths):
    results = [calibrate(Analytic(), simulator, num_truths=num_truths, seed=s) for s in range(20)]
    assert sum(result.passed for result in results) >= 19


@pytest.mark.parametrize(
    ("fault", "word"),
    [({"stretch": 0.8}, "narrow"), ({"stretch": 1.25}, "wide"), ({"shift": 0.3}, "shifted")],
)
def test_a_faulty_posterior_fails_and_its_fault_is_named(fault, word):
    result = calibrate(Analytic(**fault), simulator)
    assert not result.passed
    assert [w for w in ("narrow", "wide", "shifted") if w in result.verdict] == [word]


def test_only_tarp_sees_a_false_correlation():
    result = calibrate(Analytic(correlated=True), simulator, num_truths=3000, num_draws=200)
    assert [check.name for check in result.checks if not check.passed] == ["TARP"]


def test_fixed_truth_coverage_matches_its_analytic_value():
    truth = torch.tensor([0.0, 1.0, 4.0])
    result = calibrate(Analytic(), simulator, truth=truth, num_truths=3000, num_draws=200)
    error, half_width = Normal(-0.2 * truth, 0.4), 0.9945 * SD
    expected = error.cdf(torch.tensor(half_width)) - error.cdf(torch.tensor(-half_width))
    assert result.coverage().tolist() == pytest.approx(expected.tolist(), abs=0.03)
    assert not result.passed


def test_calibration_files(tmp_path):
    result = calibrate(Analytic(), simulator)
    result.save(tmp_path)
    assert "Calibrated over 500" in (tmp_path / "calibration.html").read_text()
    with xr.open_datatree(tmp_path / "calibration.nc") as tree:
        assert np.array_equal(tree.posterior["theta_1"][0], result.draws[..., 1])


def test_variance_budget_recovers_known_components():
    members = [
        [Analytic(shift=2 * sample + torch.randn(3)) for _ in range(10)]
        for sample in torch.randn(100, 3)
    ]
    budget = Ensemble(members).variance_budget(torch.zeros(3), 100).mean() / SD**2
    expected = {"statistical": 1, "model": 5, "initialization": 1, "training_sample": 4}
    assert budget.to_dict() == pytest.approx(expected, rel=0.2)


def test_a_trained_ensemble_is_a_calibrated_sbi_posterior():
    ensemble = train_ensemble(
        PRIOR,
        simulator,
        3000,
        trainer=lambda prior: DDPM(prior, config=TINY, show_progress_bars=False),
    )
    assert isinstance(ensemble, NeuralPosterior)
    assert ensemble.log_prob(torch.zeros(2, 3), x=torch.zeros(3)).isfinite().all()
    assert calibrate(ensemble, simulator, num_truths=100, num_draws=200).passed
    budget = ensemble.variance_budget(torch.zeros(3))
    assert (budget["model"] < 0.1 * budget["statistical"]).all()


def test_compare_runs_every_estimator():
    options = {"num_simulations": 1000, "num_observations": 1, "num_truths": 2, "max_seconds": 1}
    table = compare(PRIOR, simulator, **options).table
    assert list(table.index) == ["ddpm", "maf", "nsf", "fmpe", "npse"]
    assert table.notna().all(axis=None)


@pytest.mark.parametrize(("stretch", "low", "high"), [(1, 0.45, 0.57), (2, 0.65, 0.85)])
def test_compare_scores_against_the_exact_posterior(stretch, low, high):
    estimators = {"tiny": lambda prior: DDPM(prior, config=TINY)}
    options = {"num_simulations": 5000, "num_observations": 1, "num_truths": 20}
    row = compare(PRIOR, simulator, estimators, exact=Analytic(stretch), **options).table.iloc[0]
    assert low < row["c2st"] < high
    assert row["width"] == pytest.approx(1 / stretch, rel=0.12)


def test_unknown_estimator_is_named():
    with pytest.raises(InputError, match="Did you mean 'nsf'"):
        compare(PRIOR, simulator, ["nsff"])


def test_commands_on_a_users_simulator(tmp_path):
    task = tmp_path / "task.py"
    task.write_text(
        "import torch\n"
        "prior = torch.distributions.MultivariateNormal(torch.zeros(3), torch.eye(3))\n"
        "def simulator(theta): return theta + 0.5 * torch.randn_like(theta)\n"
    )

    def run(*arguments):
        arguments = [*map(str, arguments), "-o", str(tmp_path)]
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    assert run("compare", task, "--estimators", "maf", "--max-seconds", 1).exit_code == 0
    assert pd.read_csv(tmp_path / "comparison.csv")["cut_short"].tolist() == [True]
    assert "--model" in run("calibrate", task).stderr
    theta = PRIOR.sample((3000,))
    inference = DDPM(PRIOR, config=TINY)
    inference.append_simulations(theta, simulator(theta)).train()
    inference.build_posterior().save(tmp_path / "model")
    assert (
        "Calibrated" in run("calibrate", task, "--model", tmp_path / "model", "--truths", 50).stdout
    )
    assert run("calibrate", "unpolarized", "--model", tmp_path / "model").exit_code == 2

"""Bias and coverage at one truth, on the analysis's own MC."""

import pandas as pd
import pytest
import torch
from helpers import experiment, run_cli, with_runs

import sbi_vm
from sbi_vm.amplitudes.closure.study import Closure
from sbi_vm.pseudodata.angle_files import example_theta
from sbi_vm.simulators.vector_meson.amplitudes import TIERS

TIER = TIERS["unpolarized"]
THETA = example_theta(TIER, "rho0", 0.75)


def test_a_small_unnatural_amplitude_is_covered():
    """U11/T11 = 0.25 and 3,000 events, where a prior that favours U = 0 fails."""
    settings = experiment(TIER, THETA, 3000, generated=40_000)
    study = sbi_vm.closure(
        settings,
        toys=40,
        truth=lambda Q2, xB, t: TIER.amplitudes(THETA).expand(len(t), -1),
        progress=False,
    )
    table = study.table.set_index("quantity")
    assert all(check.passed for check in study.checks)
    assert table.loc["abs_U11", "limit_coverage"] >= 0.85
    assert table.loc[["r1_1m1", "im_r2_1m1", "r1_00"], "mean_pull"].abs().max() < 1.1
    assert table.filter(like="free_", axis=0)["pull_width"].mean() == pytest.approx(1, abs=0.1)
    assert not any(
        c.passed for c in Closure(study.table.assign(mean_pull=2.0), []).checks if "pull" in c.name
    )


def test_toys_have_the_backgrounds_and_the_scale_errors():
    settings, flat = (
        experiment(TIER, THETA, 3000),
        torch.zeros(16).index_fill(0, torch.arange(2), 0.7),
    )
    under, beside = (experiment(TIER, flat, 3000, generated=10)["run"] for _ in range(2))
    for run, *others in zip(settings["run"], under, beside, strict=True):
        parts = zip((run, *others), (1, 1, -1), strict=True)
        run["data"] = pd.concat(part["data"].assign(weight=w) for part, w in parts)
    study = sbi_vm.closure(with_runs(settings, luminosity_error=0.2), toys=20, progress=False)
    widths = study.table.set_index("quantity")["pull_width"]
    assert widths.filter(like="free_").mean() == pytest.approx(1, abs=0.12)
    assert widths["sigma_U"] == pytest.approx(1, abs=0.45)


def test_the_command(tmp_path):
    path = sbi_vm.generate_lab(tmp_path, events=3000, mc_factor=10, progress=False)
    path.write_text(path.read_text().replace("0.8, 1.1, 1.4,", "0.9,"))
    result = run_cli("closure", path, "--toys", 10, "-o", tmp_path / "out")
    assert result.exit_code == 0
    assert "mean pull passed" in result.stdout
    table = pd.read_csv(tmp_path / "out/closure.csv")
    assert table.query("quantity == 'sigma_U'")["mean_pull"].abs().max() < 1.1
    assert (tmp_path / "out/closure.html").read_text().count("data:image/png") == 1

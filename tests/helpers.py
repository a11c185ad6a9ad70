"""What the tests of whole analyses share."""

import tomllib
from dataclasses import asdict
from functools import partial

import pandas as pd
from typer.testing import CliRunner

import sbi_vm
from sbi_vm.cli import app
from sbi_vm.pseudodata.angle_files import to_frame
from sbi_vm.simulators.vector_meson.lab_events import LabGenerator
from sbi_vm.simulators.vector_meson.runs import clas12_runs

fit = partial(sbi_vm.fit, cross_checks=False, progress=False)


def run_cli(*arguments):
    return CliRunner().invoke(app, [str(word) for word in arguments], catch_exceptions=False)


def in_memory(path):
    """Generated settings with DataFrames, and the first bin only."""
    settings = tomllib.loads(path.read_text())
    for run in settings["run"]:
        for key in ("data", "mc"):
            reader = pd.read_csv if run[key].endswith(".csv") else pd.read_parquet
            run[key] = reader(path.parent / run[key])
    return settings | {"bins": {"minus_t": settings["bins"]["minus_t"][:2]}}


def experiment(tier, theta, luminosity, detector=None, generated=60_000):
    runs = []
    for run in clas12_runs(tier):
        generator = LabGenerator.of_angles(run, tier.amplitudes(theta), detector)
        files = {"data": generator.data(luminosity), "mc": generator.monte_carlo(generated)}
        runs.append(asdict(run) | {key: to_frame(rows) for key, rows in files.items()})
    return with_runs({"meson": "rho0", "run": runs}, luminosity=luminosity)


def with_runs(settings, **changes):
    return settings | {"run": [run | changes for run in settings["run"]]}


def pulls(summary, folder):
    merged = summary.merge(pd.read_csv(folder / "truth.csv"))
    measured = merged[~merged["quantity"].str.startswith("abs_")]
    return (measured["mean"] - measured["value"]) / measured["sd"]


def assert_same_posterior(draws, baseline):
    assert ((draws.mean() - baseline.mean()) / baseline.std()).abs().max() < 0.2
    assert (draws.std() / baseline.std() - 1).abs().median() < 0.05
    assert (draws.std() / baseline.std() - 1).abs().max() < 0.2

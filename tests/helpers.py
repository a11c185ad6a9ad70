"""What the tests of whole analyses share."""

import tomllib
from functools import partial

import pandas as pd
from typer.testing import CliRunner

import sbi_vm
from sbi_vm.cli import app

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


def pulls(summary, folder):
    merged = summary.merge(pd.read_csv(folder / "truth.csv"))
    measured = merged[merged["quantity"].str.match("(re|im)_T|sigma|R|r0")]
    return (measured["mean"] - measured["value"]) / measured["sd"]


def assert_same_posterior(draws, baseline):
    assert ((draws.mean() - baseline.mean()) / baseline.std()).abs().max() < 0.2
    assert (draws.std() / baseline.std() - 1).abs().median() < 0.05

"""Fits that outgrow the memory, and fits that are killed."""

import gc
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import assert_same_posterior, fit, in_memory, run_cli

import sbi_vm
from sbi_vm.amplitudes import bin_fitter
from sbi_vm.amplitudes.events import event_data
from sbi_vm.amplitudes.likelihood.folding import Observables, mean_sums
from sbi_vm.amplitudes.likelihood.model import Model
from sbi_vm.amplitudes.settings import load_analysis
from sbi_vm.io import delimited, store, tables
from sbi_vm.pseudodata.angle_files import example_theta
from sbi_vm.simulators.vector_meson.amplitudes import TIERS
from sbi_vm.simulators.vector_meson.intensity import bilinears


@pytest.fixture(scope="module")
def analysis(tmp_path_factory):
    folder = tmp_path_factory.mktemp("input")
    return sbi_vm.generate(folder, meson="rho0", events=16_000, mc_factor=20, progress=False)


@pytest.fixture(scope="module")
def lab_analysis(tmp_path_factory):
    """With a steep cross section, and feed-in."""
    folder = tmp_path_factory.mktemp("lab")
    return sbi_vm.generate_lab(folder, events=12_000, mc_factor=40, progress=False)


def make_everything_large(monkeypatch, held):
    monkeypatch.setattr(event_data, "_FEWEST_HELD", held)
    monkeypatch.setattr(event_data, "_MOST_HELD", held)
    monkeypatch.setattr(event_data, "_MOST_ROWS_FOR_A_WORKER", 0)
    monkeypatch.setattr(store, "_MEMORY_BYTES", 100_000)
    monkeypatch.setattr(store, "_SMALLEST_PART", 5000)
    monkeypatch.setattr(tables, "_CHUNK_ROWS", 7000)
    monkeypatch.setattr(delimited, "_CHUNK_CHARACTERS", 20_000)


def test_the_means_use_every_row_however_few_are_held(analysis, monkeypatch):
    def folded():
        with event_data.open_events(load_analysis(analysis)) as events:
            run = events.rows(0).runs[0]
            return len(run.mc["weight"]), mean_sums(observables, run, coefficients)

    tier = TIERS["unpolarized"]
    c = bilinears(tier.amplitudes(example_theta(tier, "rho0", 0.75)), tier)
    model = Model(
        tier, ("t",), torch.tensor([[-0.7]]), torch.tensor([[0.1]]), torch.tensor([0.3, 0.05])
    )
    observables, coefficients = (
        Observables(model, c, None),
        torch.cat([c, 0.1 * c.flip(0), 0.01 * c]),
    )
    rows, whole = folded()
    make_everything_large(monkeypatch, 9000)
    held, streamed = folded()
    assert held < rows / 5
    assert (streamed - whole).norm() <= 1e-5 * whole.norm()


def test_parts_of_a_file_are_freed_without_the_garbage_collector(analysis):
    settings = load_analysis(analysis).model_copy(update={"cuts": ["abs(t) > 0.1"]})
    gc.collect()
    gc.disable()
    try:
        with event_data.open_events(settings):
            assert not any(type(thing) is tables.Table for thing in gc.get_objects())
    finally:
        gc.enable()


def test_streaming_keeps_slopes_and_feed_in(lab_analysis, monkeypatch):
    # Enough rows for the derivatives that their choice does not matter.
    monkeypatch.setattr("sbi_vm.amplitudes.likelihood.sums._FEWEST_ROWS", 80_000)
    whole = fit(lab_analysis)
    assert whole.diagnostics["feed_in"].max() > 0.005
    make_everything_large(monkeypatch, 30_000)
    with sbi_vm.workers(jobs=2):
        streamed = fit(lab_analysis)
    for one, other in zip(streamed.bins, whole.bins, strict=True):
        names = ["re_T11", "re_T00", "im_T00", "sigma_T", "sigma_L", "r04_00"]
        assert_same_posterior(one.draws[names], other.draws[names])


@pytest.mark.parametrize("row", [0, 1, 2, 3])
def test_a_surplus_field_is_refused_wherever_a_part_begins(tmp_path, monkeypatch, row):
    monkeypatch.setattr(delimited, "_CHUNK_CHARACTERS", 5)
    for surplus in (",3", ",3,4", ",,4"):
        lines = ["1,2" + surplus * (number == row) for number in range(4)]
        (tmp_path / "t.csv").write_text("\n".join(["a,b", *lines]))
        with pytest.raises(sbi_vm.InputError, match="same number of fields"):
            tables.read_table(tmp_path / "t.csv", ["a", "b"])


def test_a_killed_fit_goes_on_to_the_same_files(analysis, tmp_path, monkeypatch):
    command = [Path(sys.executable).with_name("sbi-vm"), "fit", analysis, "-o", tmp_path / "killed"]
    with subprocess.Popen(command) as process:
        while len(list(tmp_path.glob("killed/.unfinished-fit/*.safetensors"))) < 2:
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    run_cli("fit", analysis, "-o", tmp_path / "whole")
    sampled, original = [], bin_fitter.posterior_by
    monkeypatch.setattr(bin_fitter, "posterior_by", lambda *a: sampled.append(a) or original(*a))
    assert run_cli("fit", analysis, "-o", tmp_path / "killed").exit_code == 0
    assert len(sampled) <= 2
    whole, killed = (
        {
            file.name: file.read_bytes()
            for file in (tmp_path / name).iterdir()
            if file.suffix != ".nc"
        }
        for name in ("whole", "killed")
    )
    assert killed == whole


def test_checkpoints_serve_only_the_same_request(lab_analysis, analysis, tmp_path):
    def summary(settings, **options):
        return fit(settings, checkpoints=tmp_path, **options).summary

    def saved():
        return len(list(tmp_path.iterdir()))

    first, count = summary(lab_analysis), saved()
    pd.testing.assert_frame_equal(summary(lab_analysis), first, check_exact=True)
    next(tmp_path.iterdir()).write_bytes(b"cut short")
    pd.testing.assert_frame_equal(summary(lab_analysis), first, check_exact=True)
    assert saved() == count

    settings = in_memory(analysis)
    results = [summary(settings), summary(settings, seed=1), summary(settings, method="ml")]
    results.append(summary(settings | {"cuts": ["Q2 > 2.01"]}))
    settings["run"][0]["data"] = settings["run"][0]["data"].iloc[1:]
    results.append(summary(settings))
    assert len({tuple(result["mean"]) for result in results}) == len(results)

    fit(analysis, checkpoints=tmp_path)
    count = saved()
    next(analysis.parent.glob("mc_*")).touch()
    fit(analysis, checkpoints=tmp_path)
    assert saved() == count + 4


def test_a_dataframe_is_left_as_it_was(analysis):
    settings = in_memory(analysis) | {"bins": {}}
    copies = [run["mc"].copy() for run in settings["run"]]
    fit(settings)
    assert all(run["mc"].equals(copy) for run, copy in zip(settings["run"], copies, strict=True))


@pytest.mark.parametrize(
    "request_",
    [
        "generate --events",
        "demo --simulations",
        "train --simulations",
        "train --members",
        "calibrate gpd-basis --truths",
        "compare gpd-basis --simulations",
    ],
)
def test_a_request_beyond_the_limits_is_refused(request_, tmp_path):
    result = run_cli(*request_.split(), 10**12, "-o", tmp_path / "out")
    assert result.exit_code == 2
    assert "The number of" in result.output
    assert not (tmp_path / "out").exists()

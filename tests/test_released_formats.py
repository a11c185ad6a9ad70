"""What version 0.1.0 wrote, in format 1, opens whole."""

import json
import os
from pathlib import Path

import arviz_stats
import pandas as pd
import pytest
import torch
import xarray as xr
from helpers import assert_same_posterior, fit, in_memory
from sbi.utils import BoxUniform

import sbi_vm
from sbi_vm.amplitudes.settings import load_analysis
from sbi_vm.ddpm import DDPMPosterior
from sbi_vm.pseudodata.surrogate import DetectorSurrogate
from sbi_vm.tasks import trained_prior

RELEASED = Path(__file__).parent / "data/format_1"
EXPECTED = json.loads((RELEASED / "expected.json").read_text())
PRIOR = BoxUniform(-torch.ones(2), torch.ones(2))


def test_a_result():
    summary = pd.read_csv(RELEASED / "result/summary.csv").set_index("quantity")
    with xr.open_datatree(RELEASED / "result/posterior.nc") as tree:
        assert tree.attrs["format_version"] == 1
        means = arviz_stats.summary(tree, kind="stats", round_to=8)["mean"]
    expected = summary["mean"].drop("R_with_flip")
    assert means.tolist() == pytest.approx(expected.tolist(), abs=1e-5)
    free = RELEASED / "result/free_sdmes.csv"
    (refitted,) = sbi_vm.fit_sdme(free, covariance=free, cross_checks=False).bins
    stored = summary.loc["r04_00"]
    assert refitted.draws["r04_00"].mean() == pytest.approx(stored["mean"], abs=stored["sd"])


def test_a_gpd_result():
    bands = pd.read_csv(RELEASED / "gpd/gpd.csv")
    with xr.open_datatree(RELEASED / "gpd/posterior.nc") as tree:
        draws = tree["posterior"]["gpd"].to_numpy()[0]
        assert tree["constant_data"]["x"].to_numpy().tolist() == bands["x"].tolist()
    assert (abs(draws.mean(0) - bands["mean"]) < 0.2 * bands["sd"]).all()


def test_a_ddpm():
    x, theta, log_prob = (torch.tensor(EXPECTED["ddpm"][n]) for n in ("x", "theta", "log_prob"))
    posterior = DDPMPosterior.load(RELEASED / "ddpm", PRIOR)
    torch.testing.assert_close(posterior.log_prob(theta, x), log_prob, atol=0.02, rtol=0)


def test_a_surrogate():
    momenta = {name: torch.tensor(p) for name, p in EXPECTED["surrogate"]["momenta"].items()}
    acceptance = DetectorSurrogate.load(RELEASED / "surrogate").acceptance(momenta, 10.6)
    assert acceptance.tolist() == pytest.approx(EXPECTED["surrogate"]["acceptance"], abs=1e-3)


def test_an_amplitude_model_and_settings(tmp_path):
    path = sbi_vm.generate(tmp_path, meson="rho0", events=8000, mc_factor=8, progress=False)
    (own,), (exact,) = (
        fit(in_memory(path), **options).bins
        for options in ({"model": RELEASED / "model"}, {"method": "exact"})
    )
    assert own.posterior.importance is not None
    assert_same_posterior(own.draws, exact.draws)
    alone = fit(in_memory(path), model=RELEASED / "model", method="ddpm")
    assert alone.settings["prior"] == trained_prior(RELEASED / "ddpm") == "hierarchical"

    path.write_text((RELEASED / "analysis.toml").read_text())
    assert load_analysis(path).prior == "hierarchical"
    summary = fit(path).summary.set_index("quantity")
    assert summary.loc["re_T00", "mean"] > 0
    assert summary.loc["r04_00", "syst"] > 0


def test_saved_models_have_ordinary_permissions(tmp_path):
    before = os.umask(0o022)
    try:
        DDPMPosterior.load(RELEASED / "ddpm", PRIOR).save(tmp_path)
        DetectorSurrogate.load(RELEASED / "surrogate").save(tmp_path)
    finally:
        os.umask(before)
    assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o644}

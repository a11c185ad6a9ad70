import json

import arviz_stats
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import assert_same_posterior, fit, in_memory, pulls, run_cli

from sbi_vm import InputError, generate


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("input"), meson="rho0", events=12_000, mc_factor=8)


@pytest.fixture
def settings(files):
    return in_memory(files)


@pytest.fixture(scope="module")
def baseline(files):
    return fit(in_memory(files)).bins[0].draws


def test_files_to_results(files, tmp_path):
    assert run_cli("fit", files, "-o", tmp_path, "--seed", 3).exit_code == 0
    summary = pd.read_csv(tmp_path / "summary.csv")
    assert summary["bin"].unique().tolist() == [0, 1, 2, 3]
    assert summary["t"].unique() == pytest.approx([-0.75, -1.05, -1.35, -1.65], abs=0.01)
    assert 0.6 < np.sqrt(np.mean(pulls(summary, files.parent) ** 2)) < 1.4
    limits = summary[summary["bin"] == 0].set_index("quantity")["upper_limit"]
    assert 0 < limits["abs_U1m1"] < 0.2
    assert np.isnan(limits["abs_T01"])
    with xr.open_datatree(tmp_path / "posterior.nc") as tree:
        assert tree.attrs["seed"] == "3"
        assert json.loads(tree.attrs["settings"])["run"][0]["beam_energy"] == 6.535
        means = arviz_stats.summary(tree, var_names="R", round_to=6)["mean"]
    assert means.tolist() == pytest.approx(summary.query("quantity == 'R'")["mean"].tolist(), 1e-4)
    assert (tmp_path / "report.html").read_text().count("data:image/png") == 7


@pytest.mark.parametrize(("name", "count"), [("longitudinal", 17), ("full", 34)])
def test_polarized_tiers(name, count, tmp_path):
    arguments = ["--tier", name, "--meson", "rho0", "--events", 30_000, "--mc-factor", 5]
    assert run_cli("generate", "-o", tmp_path, *arguments).exit_code == 0
    result = fit(in_memory(tmp_path / "analysis.toml") | {"threshold_envelope": True})
    assert not result.problems
    assert result.summary["quantity"].str.match("(re|im)_[TU]").sum() == count
    assert pulls(result.summary, tmp_path).abs().max() < 4
    assert result.bins[0].draws["im_U11"].quantile(0.01) > 0


def test_without_luminosities_only_shapes_are_reported(settings, baseline):
    for run in settings["run"]:
        del run["luminosity"]
    settings["run"][0]["mc"]["weight"] *= 7
    draws = fit(settings | {"reference_epsilon": 0.5}).bins[0].draws
    assert "sigma_T" not in draws
    squares = draws.filter(like="abs_") ** 2
    total = squares.sum(axis=1) - 0.5 * squares["abs_T00"]
    assert total.to_numpy() == pytest.approx(1)
    assert abs(draws["R"].mean() - baseline["R"].mean()) < 2 * draws["R"].std()


def test_other_conventions_and_names_give_the_same_result(settings, baseline):
    for run in settings["run"]:
        for key in ("data", "mc"):
            frame = run[key].drop(columns="epsilon")
            for name in frame.filter(like="phi_prod"):
                frame[name] = -frame[name] % (2 * np.pi)
            frame["t"] *= -1
            run[key] = frame.rename(columns={"cos_theta": "ctH", "xB": " XB ", "t": "minus_t"})
    changes = {
        "phi_convention": "trento",
        "columns": {"ctH": "cos_theta"},
        "bins": {"t": [-0.9, -0.6]},
    }
    assert_same_posterior(fit(settings | changes).bins[0].draws, baseline)


def test_rescaled_weights_and_units_change_only_the_scale(settings, baseline):
    for run in settings["run"]:
        run["data"]["weight"] = 0.25
        run["luminosity"] *= 0.25e-8
    draws = fit(settings).bins[0].draws
    assert_same_posterior(draws[["re_T11", "im_T00"]] / 1e4, baseline[["re_T11", "im_T00"]])


def test_opposite_sign_convention(settings, baseline):
    draws = fit(settings | {"sign_convention": "opposite"}).bins[0].draws
    assert draws["re_T00"].equals(-baseline["re_T00"])
    assert draws[["re_T01", "re_r5_10"]].equals(baseline[["re_T01", "re_r5_10"]])


def test_unknown_helicities_do_not_dilute_the_result(settings, baseline):
    for run in settings["run"]:
        run["data"].loc[::2, "helicity"] = 0
    draws = fit(settings).bins[0].draws
    assert abs(draws["im_T00"].mean() - baseline["im_T00"].mean()) < 2 * draws["im_T00"].std()
    assert draws["im_T00"].std() > baseline["im_T00"].std()


def test_wrong_sign_of_phi_fails_a_check(settings):
    assert "phi_convention" in "".join(fit(settings | {"phi_convention": "trento"}).problems)


def test_wrong_luminosity_fails_the_goodness_of_fit(settings):
    settings["run"][1]["luminosity"] *= 1.4
    assert "Goodness of fit" in "".join(fit(settings).problems)


def test_bad_bins_do_not_cost_the_others(settings, baseline, tmp_path):
    data = settings["run"][1]["data"]
    row = data.index[data["t"] < -0.9][0]
    data.loc[row, "phi_decay"] = np.nan
    result = fit(settings | {"bins": {"minus_t": [0.6, 0.9, 2, 3]}})
    assert [bin_.number for bin_ in result.bins] == [0]
    assert result.bins[0].draws.equals(baseline)
    assert f"'phi_decay' is NaN or empty in data row {row + 1}" in result.problems[0]
    assert "Bin 2 (2 ≤ minus_t < 3) was not fitted. It is empty" in result.problems[1]
    (tmp_path / "posterior.nc").write_text("earlier")
    assert result.save(tmp_path) == tmp_path / "partial"
    assert (tmp_path / "posterior.nc").read_text() == "earlier"


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("data", lambda f: f.drop(columns="phi_prod"), "'phi_prod' is missing"),
        ("data", lambda f: f.drop(columns="helicity"), "beam_polarization = 0"),
        ("data", lambda f: f.assign(helicity=(f.helicity + 1) / 2), "recode a 0/1"),
        ("data", lambda f: f.assign(phi_decay=np.degrees(f.phi_decay)), "radians"),
        ("data", lambda f: f.assign(cos_theta=np.arccos(f.cos_theta)), "cosine"),
        ("data", lambda f: f.assign(t=f.t.shift()), "'t' is NaN or empty in data row 1"),
        ("data", lambda f: f.drop(columns="epsilon").assign(Q2=f.Q2 * 3), "beam_energy = 6.535"),
        ("mc", lambda f: f.drop(columns="weight"), "'weight' is missing"),
        ("mc", lambda f: f[f.t < -1], "has no rows in it"),
        ("mc", lambda f: "absent.parquet", "absent.parquet: no such file"),
    ],
)
def test_bad_tables_are_named(settings, key, change, message):
    settings["run"][0][key] = change(settings["run"][0][key])
    with pytest.raises(InputError, match=message):
        fit(settings)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "beam_energy",
            "beam_enrgy",
            "'beam_enrgy' in [[run]] number 1. Did you mean 'beam_energy'",
        ),
        ("0.85", "85", "'beam_polarization' in [[run]] number 1 is 85"),
        ('"rho0"', '"rho"', "key 'meson' is 'rho'"),
        ("[0.6, 0.9", "[0.9, 0.6", "bins.minus_t"),
        ("luminosity", "# luminosity", "for every run"),
        ("[bins]", "[bins", "not valid TOML"),
        ("beam_energy", 'target = "transverse"\nbeam_energy', "needs 'target_polarization'"),
        ("beam_energy", 'prior = "box"\nbeam_energy', "belongs at the top"),
    ],
)
def test_bad_settings_exit_with_one_message(files, tmp_path, old, new, message):
    (tmp_path / "analysis.toml").write_text(files.read_text().replace(old, new, 1))
    result = run_cli("fit", tmp_path / "analysis.toml", "-o", tmp_path / "out")
    assert result.exit_code == 2
    assert message in result.stderr
    assert "analysis.toml" in result.stderr
    assert not (tmp_path / "out").exists()


def test_generate_does_not_overwrite(files):
    before = files.read_text()
    with pytest.raises(InputError, match="exists already"):
        generate(files.parent, events=100)
    assert files.read_text() == before


def test_demo(tmp_path):
    result = run_cli("demo", "-o", tmp_path, "--simulations", 2000)
    assert result.exit_code == 0
    assert "The network beside the exact posterior" in (tmp_path / "report.html").read_text()
    assert (tmp_path / "model/model.safetensors").exists()
    assert pd.read_csv(tmp_path / "compass/summary.csv")["Q2"].nunique() == 4

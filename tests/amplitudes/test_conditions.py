"""Real conditions, cross-checks and the outputs for publication."""

import tarfile
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from helpers import fit, run_cli, with_runs

import sbi_vm
from sbi_vm.amplitudes.quantities import Conventions, quantities
from sbi_vm.papers.experiments import likelihood_of
from sbi_vm.pseudodata.angle_files import example_theta, to_frame
from sbi_vm.seeding import seeded
from sbi_vm.simulators import VectorMesonSimulator
from sbi_vm.simulators.vector_meson.amplitudes import TIERS
from sbi_vm.simulators.vector_meson.intensity import bilinears, intensity
from sbi_vm.simulators.vector_meson.lab_events import LabGenerator
from sbi_vm.simulators.vector_meson.observables import SDME_NAMES
from sbi_vm.simulators.vector_meson.runs import clas12_runs
from sbi_vm.simulators.vector_meson.s_wave import s_wave_intensity

TIER = TIERS["unpolarized"]
THETA = example_theta(TIER, "rho0", 0.75)
AMPLITUDES = TIER.amplitudes(THETA)
NATURAL = [*TIER.parameter_names[:9], "sigma_T", "sigma_L"]


def experiment(luminosity, factor=None, tier=TIER, generated=150_000):
    """`factor` changes the intensity of the data, given the true events and their columns."""
    runs, amplitudes = [], tier.amplitudes(example_theta(tier, "rho0", 0.75))
    for run in clas12_runs(tier):
        generator = LabGenerator.of_angles(run)
        pool = generator.monte_carlo(int(8 * luminosity))
        states = torch.randint(2, (2, len(pool["t"]))) * 2.0 - 1
        pool |= {"helicity": states[0], "target_spin": states[1]}
        true = run.events(pool, "_true")
        W = intensity(amplitudes, true)
        expected = luminosity * pool.pop("weight") * (factor(W, true, pool) if factor else W)
        assert expected.max() < 1
        data = to_frame(pool)[(torch.rand(len(W)) < expected).numpy()]
        files = {
            "data": data.filter(regex="(?<!_true)$"),
            "mc": to_frame(generator.monte_carlo(generated)),
        }
        runs.append(asdict(run) | files | {"luminosity": luminosity})
    return {"meson": "rho0", "run": runs}


def worst_pull(result, tier=TIER, scale=1.0, names=NATURAL):
    (fitted,) = result.bins
    theta = scale * example_theta(tier, "rho0", 0.75)
    truth = quantities(theta[None], fitted.kinematics["epsilon"], Conventions(tier, True)).iloc[0]
    return ((fitted.draws.mean() - truth) / fitted.draws.std())[names].abs().max()


@pytest.fixture(scope="module")
def nominal():
    torch.manual_seed(1)
    return experiment(20_000)


@pytest.fixture(scope="module")
def checked(nominal):
    variations = [
        {"name": "=up", "source": "<b>efficiency", "mc_weight": "1 + 0.2 * cos_theta^2"},
        {"name": "down", "source": "<b>efficiency", "mc_weight": "1 - 0.1 * cos_theta^2"},
        {"name": "scale", "data_weight": "1.1"},
        {"name": "same", "cuts": ["Q2 > 0"], "mc": [run["mc"] for run in nominal["run"]]},
    ]
    return sbi_vm.fit(nominal | {"variation": variations}, progress=False)


def test_unequal_luminosities_of_the_states():
    tier, kept = TIERS["longitudinal"], {"++": 1, "+-": 0.4, "-+": 0.7, "--": 0.2}

    def factor(W, true, pool):
        return (
            W
            * torch.tensor(list(kept.values()))[
                ((pool["helicity"] < 0) * 2 + (pool["target_spin"] < 0))
            ]
        )

    settings = with_runs(
        experiment(150_000, factor, tier, 600_000), luminosity=150_000 * sum(kept.values()) / 4
    )
    result = fit(with_runs(settings, state_luminosity=kept))
    assert not result.problems
    assert worst_pull(result, tier) < 3.5
    assert "Goodness of fit" in "".join(fit(settings).problems)


def test_a_beam_that_is_never_reversed(nominal):
    runs = [
        run
        | {"data": run["data"].query("helicity < 0").drop(columns="helicity"), "luminosity": 10_000}
        for run in nominal["run"]
    ]
    assert worst_pull(fit(with_runs(nominal | {"run": runs}, state_luminosity={"-": 1}))) < 3.5


def test_an_unpolarized_beam_gives_conjugate_modes():
    def large_phase(W, true, pool):
        return intensity(torch.tensor([0.7, 0.4 + 0.55j, 0.2j, *[0] * 6]), true)

    result = fit(with_runs(experiment(20_000, large_phase), beam_polarization=0))
    modes = result.modes.query("quantity == 'im_T00'")
    assert modes["weight"][modes["mean"] > 0].sum() == pytest.approx(0.5, abs=0.06)
    assert (modes["sd"] < 0.5 * modes["mean"].abs()).all()
    assert "conjugation" in "".join(result.notes)


def test_a_steep_cross_section_is_quoted_at_the_mean_kinematics():
    def factor(W, true, pool):
        return W * torch.exp(10 * (pool["t"] + 0.6))

    result = fit(experiment(100_000, factor))
    (row,) = result.diagnostics.to_dict("records")
    assert row["slope_t"] == pytest.approx(10, abs=0.4)
    assert worst_pull(result, scale=np.exp(5 * (result.bins[0].kinematics["t"] + 0.6))) < 3.5


def test_feed_in_with_other_angles_is_subtracted():
    """The two bins have opposite R, and a third of each one's events come from the other."""
    amplitudes, runs = (
        [AMPLITUDES * torch.tensor([a, b, *[1] * 7]) for a, b in ((1.3, 0.4), (0.5, 1.2))],
        [],
    )

    def smeared(parts):
        frame = pd.concat(map(to_frame, parts))
        return frame.assign(
            t_true=frame["t"], t=frame["t"] + 0.15 * torch.randn(len(frame)).numpy()
        )

    for run in clas12_runs(TIER):
        cells = zip(amplitudes, ((-0.9, -0.6), (-1.2, -0.9)), strict=True)
        generators = [LabGenerator.of_angles(run, truth, t=cell) for truth, cell in cells]
        data = smeared(g.data(20_000) for g in generators)
        mc = smeared(g.monte_carlo(100_000) for g in generators)
        runs.append(
            asdict(run) | {"data": data.drop(columns="t_true"), "mc": mc, "luminosity": 20_000}
        )
    result = fit({"meson": "rho0", "run": runs, "bins": {"minus_t": [0.6, 0.9, 1.2]}})
    for fitted, truth in zip(result.bins, amplitudes, strict=True):
        draws = fitted.draws[["abs_T11", "abs_T00"]]
        assert ((draws.mean() - truth[:2].abs().numpy()) / draws.std()).abs().max() < 3.5
        assert draws.std().max() < 0.04


@pytest.mark.parametrize("luminosity", [700, 20_000])
def test_scale_errors_widen_what_they_touch(luminosity):
    settings = experiment(luminosity)
    plain = fit(settings).bins[0].draws
    wide = fit(with_runs(settings, luminosity_error=0.2)).bins[0].draws
    total = [draws["sigma_T"] + 0.7 * draws["sigma_L"] for draws in (plain, wide)]
    added = np.sqrt(total[1].var() - total[0].var()) / total[0].mean()
    assert added == pytest.approx(0.2 / 3**0.5, rel=0.25)
    assert total[1].mean() == pytest.approx(total[0].mean(), rel=0.04)
    assert wide["r04_00"].std() < 1.1 * plain["r04_00"].std()


@pytest.mark.parametrize("luminosity", [700, 20_000])
def test_polarization_errors_leave_less_to_learn_from_the_asymmetries(luminosity):
    tier = TIERS["longitudinal"]
    settings = experiment(luminosity, tier=tier)
    errors = {"target_polarization_error": 0.1, "dilution_error": 0.1}
    diluted = with_runs(settings, target_polarization=1, dilution=0.8, **errors)
    mean = fit(settings).bins[0].posterior.theta.mean(0)
    points = torch.stack([mean, mean * torch.tensor([1] * 9 + [-1] * 8)])
    loss = [-likelihood_of(s).log_prob(points).diff() for s in (settings, diluted)]
    assert 0 < loss[1] < 0.95 * loss[0]


def test_polarization_errors_match_a_numerical_integral():
    tier = TIERS["longitudinal"]
    settings = experiment(150_000, tier=tier)
    settings["run"] = settings["run"][2:]
    uncertain = with_runs(settings, target_polarization_error=0.1)
    posterior = fit(uncertain).bins[0].posterior
    # With one seed, both have the same first fit, and so the same optimal observables.
    exact, marginal = (seeded(0)(likelihood_of)(s) for s in (settings, uncertain))
    theta, pulls = posterior.theta[::64], torch.linspace(-5, 5, 201).double()
    c = bilinears(tier.amplitudes(theta / exact.scale), tier).T
    polarized = (torch.arange(54) >= 28)[:, None]
    values = [exact.of_bilinears(c * (1 + 0.1 * z * polarized))[0] - z**2 / 2 for z in pulls]
    expected = torch.stack(values).logsumexp(0)
    assert (marginal.log_prob(theta) - expected).std() < 0.15
    assert (exact.log_prob(theta) - expected).std() > 0.5


def test_the_draws_of_all_bins_share_the_luminosity(nominal):
    settings = nominal | {"bins": {"minus_t": [0.6, 0.7, 0.8, 0.9]}}
    plain, result = fit(settings), fit(with_runs(settings, luminosity_error=0.1))
    draws = result.to_datatree()["posterior"]["sigma_U"].to_numpy().reshape(-1, 3)
    names = [f"sigma_U[{number}]" for number in range(3)]
    assert result.covariance.loc[names, names].to_numpy() == pytest.approx(
        np.cov(draws.T), rel=1e-4
    )
    assert np.corrcoef(draws.T).min() > 0.9
    # The luminosity drops out of a ratio of bins, and of the angles.
    alone = np.log(plain.bins[0].draws["sigma_U"] / plain.bins[2].draws["sigma_U"])
    assert np.log(draws[:, 0] / draws[:, 2]).std() == pytest.approx(alone.std(), rel=0.1)
    assert abs(result.bins[0].draws["r04_00"].corr(result.bins[1].draws["r04_00"])) < 0.2
    assert np.corrcoef(result.scale_errors.mean(axis=1), draws[:, 1])[0, 1] < -0.9
    assert result.nuisances["sd"].between(0.5, 0.7).all()


def test_a_polarization_error_is_common_to_the_free_sdmes_of_all_bins():
    settings = experiment(200_000, generated=600_000) | {"bins": {"Q2": [2, 2.2, 2.4]}}
    names = ["re_r8_10[0]", "re_r8_10[1]"]
    plain, result = fit(settings), fit(with_runs(settings, beam_polarization_error=0.1))
    assert plain.free_covariance.loc[names[0], names[1]] == 0
    values = result.free_sdmes.query("sdme == 're_r8_10'")["value"]
    assert result.free_covariance.loc[names[0], names[1]] == pytest.approx(
        values.prod() * 0.1**2 * result.scale_errors.mean(axis=1).var(), rel=0.3
    )


@pytest.mark.parametrize(("column", "cause"), [("helicity", "helicity"), ("target_spin", "spin")])
def test_a_run_with_an_inverted_sign_is_named(column, cause):
    settings = experiment(15_000, tier=TIERS["longitudinal"])
    assert not fit(settings).problems
    settings["run"][1]["data"] = settings["run"][1]["data"].eval(f"{column} = -{column}")
    result = fit(settings)
    assert any("Run 2 differs" in problem and cause in problem for problem in result.problems)
    assert result.summary["failed_checks"].str.contains("Agreement of the runs").all()


def test_negative_mc_weights_subtract(nominal):
    def with_surplus(mc):
        """Forward rows count 3, 3, 3, −5 times in turn, which is once on average."""
        factors = np.resize([3, 3, 3, -5], len(mc))
        return mc.assign(weight=mc["weight"] * np.where(mc["cos_theta"] > 0.3, factors, 1))

    runs = [run | {"mc": with_surplus(run["mc"])} for run in nominal["run"]]
    assert worst_pull(fit(nominal | {"run": runs})) < 3
    unsigned = [run | {"mc": run["mc"].eval("weight = abs(weight)")} for run in runs]
    assert worst_pull(fit(nominal | {"run": unsigned})) > 5


def test_a_bin_column_with_a_slash_is_saved(nominal, tmp_path):
    runs = [
        run | {key: run[key].assign(**{"a/b": run[key]["Q2"]}) for key in ("data", "mc")}
        for run in nominal["run"]
    ]
    fit(nominal | {"run": runs, "bins": {"a/b": [2, 2.2, 2.4]}}).save(tmp_path)
    assert set(pd.read_csv(tmp_path / "summary.csv")["a/b_low"]) == {2, 2.2}


def test_runs_of_one_energy_give_no_rosenbluth_line(nominal):
    first = nominal["run"][0]
    halves = [first | {"cuts": [cut]} for cut in ("Q2 < 2.2", "Q2 >= 2.2")]
    result = sbi_vm.fit(nominal | {"run": halves}, progress=False)
    assert result.rosenbluth.empty


def test_s_wave():
    s_wave = torch.tensor([0.25, 0.1, -0.15, 0.05])

    def factor(W, true, pool):
        return W + s_wave_intensity(AMPLITUDES, s_wave, true, TIER)

    settings = experiment(60_000, factor, generated=300_000)
    assert worst_pull(fit(settings)) > 5
    result = fit(settings | {"s_wave": True})
    assert worst_pull(result) < 3.5
    assert 0.04 < result.diagnostics["s_wave_fraction"].item() < 0.14


def test_simulator_options():
    def features(**options):
        return VectorMesonSimulator(events=30_000, **options)(THETA.expand(4000, -1))[:, :72]

    plain, rates = features(), slice(69, 72)
    relative = features(luminosity_error=0.1)[:, rates].std(0) / plain[:, rates].mean(0)
    assert relative.tolist() == pytest.approx([0.1] * 3, rel=0.1)
    subtracted = features(background=0.3)
    assert ((subtracted.mean(0) - plain.mean(0)) / plain.std(0)).abs().max() < 0.15
    assert 1.25 < (subtracted.std(0) / plain.std(0)).median() < 1.6
    ratio = features(polarization_error=0.3).std(0) / plain.std(0)
    assert ratio[:15].max() < 1.1 < ratio[15:23].max()
    # |S₀|² ε + |S₁|² with four components of 0.1, where the true rate is σ_T + εσ_L.
    gain = features(s_wave=0.1)[:, rates].mean(0) / plain[:, rates].mean(0) - 1
    assert ((gain > 0.03) & (gain < 0.07)).all()


@pytest.mark.parametrize("bootstrap", [0, 30])
def test_maximum_likelihood_agrees_with_the_posterior(bootstrap):
    tier = TIERS["longitudinal"]
    settings = experiment(5000, tier=tier) | {"bootstrap": bootstrap}
    posterior, ml = (fit(settings, method=method).bins[0] for method in ("auto", "ml"))
    assert not [check for check in ml.checks if not check.passed]
    widths = posterior.draws[NATURAL].std()
    assert ((ml.draws[NATURAL].mean() - posterior.draws[NATURAL].mean()) / widths).abs().max() < 0.7
    assert (ml.draws[NATURAL].std() / widths).median() == pytest.approx(1, abs=0.15)


def test_variations_give_errors_by_source(checked):
    table = checked.systematics.set_index(["quantity", "variation"])
    summary = checked.summary.set_index("quantity")
    sigma_T = table.loc["sigma_T"]
    assert sigma_T.loc["scale", "shift"] / summary.loc["sigma_T", "mean"] == pytest.approx(
        0.1, abs=0.005
    )
    assert abs(sigma_T.loc["same", "shift"]) < 0.15 * summary.loc["sigma_T", "stat"]
    shifts = table.loc["r04_00", "shift"]
    assert shifts["=up"] / shifts["down"] == pytest.approx(-2, abs=0.4)
    expected = np.linalg.norm(shifts[["=up", "scale", "same"]])
    assert summary.loc["r04_00", "syst"] == pytest.approx(expected)
    free = checked.free_sdmes.set_index("sdme")
    assert free.loc["r04_00", "syst"] == pytest.approx(expected, rel=0.2)


def test_cross_checks(checked):
    assert not checked.problems
    (fitted,) = checked.bins
    truth = quantities(THETA[None], fitted.kinematics["epsilon"], Conventions(TIER, True)).iloc[0]
    free = fitted.free_sdmes
    difference = free.values - truth[list(SDME_NAMES)]
    assert 8 < difference @ np.linalg.solve(free.covariance, difference) < 50
    widths = np.sqrt(np.diag(free.covariance)) / fitted.draws[list(SDME_NAMES)].std()
    # The amplitudes narrow most SDMEs, but a prior with two scales can widen a few.
    assert widths.median() > 1
    assert widths.min() > 0.8
    line = checked.rosenbluth.set_index("quantity")
    assert ((line["value"] - truth[line.index]) / line["error"]).abs().max() < 3.5
    assert fitted.cross_checks.tests["SCHC"].p_value < 1e-20
    corrected = checked.projections.query("variable == 'cos_theta'")
    r, cos = truth["r04_00"], corrected["centre"]
    expected = 0.75 * (1 - r + (3 * r - 1) * cos**2)
    assert ((corrected["corrected"] - expected) / corrected["corrected_error"]).abs().max() < 4
    summary = checked.summary.set_index("quantity")
    assert checked.diagnostics["R_with_flip_ess"].item() >= 1000
    assert not summary.loc[["re_T11", "R", "sigma_T"], "prior_dominated"].any()
    assert (
        abs(summary.loc["R_with_flip", "mean"] - truth["R"]) < 3 * summary.loc["R_with_flip", "sd"]
    )


def test_true_hypotheses_pass_and_a_wrong_acceptance_fails_the_closure():
    def conserving(W, true, pool):
        return intensity(AMPLITUDES * (torch.arange(9) < 2), true)

    def holed(W, true, pool):
        return W * (1 - 0.3 * (pool["phi_decay"] - 1).abs().lt(0.3))

    tests = sbi_vm.fit(experiment(10_000, conserving), progress=False).bins[0].cross_checks.tests
    assert min(test.p_value for test in tests.values()) > 0.005
    assert "Closure" in "".join(sbi_vm.fit(experiment(20_000, holed), progress=False).problems)


# HEPData's validator leaves its files open.
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore:jsonschema.*is deprecated")
def test_files_for_publication(checked, tmp_path):
    checked.save(tmp_path, hepdata=True)
    assert "<b>efficiency" not in (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;efficiency" in (tmp_path / "report.html").read_text()
    assert "'=up" in set(pd.read_csv(tmp_path / "systematics.csv")["variation"])
    with tarfile.open(tmp_path / "hepdata.tar.gz") as archive:
        archive.extractall(tmp_path / "hepdata", filter="data")
    table = yaml.safe_load((tmp_path / "hepdata/cross_sections.yaml").read_text())
    (entry,) = table["dependent_variables"][0]["values"]
    expected = checked.summary.set_index("quantity").loc["sigma_T"]
    assert entry["value"] == pytest.approx(expected["q50"], rel=1e-3)
    sides = expected[["q16", "q84"]].to_numpy(float) - expected["q50"]
    assert list(entry["errors"][0]["asymerror"].values()) == pytest.approx(sides, rel=1e-3)
    assert entry["errors"][1]["symerror"] == pytest.approx(expected["syst"], rel=1e-3)

    free = tmp_path / "free_sdmes.csv"
    from_csv, from_yaml = (
        sbi_vm.fit_sdme(source, cross_checks=False, progress=False).bins[0]
        for source in (free, tmp_path / "hepdata/free_sdmes.yaml")
    )
    pd.testing.assert_frame_equal(from_yaml.measured, from_csv.measured, rtol=1e-3)
    (refitted,) = sbi_vm.fit_sdme(free, covariance=free, cross_checks=False).bins
    stored = checked.free_sdmes.set_index("sdme")
    assert refitted.measured["error"].tolist() == pytest.approx(
        np.hypot(stored["stat"], stored["syst"]).tolist()
    )
    means = refitted.draws[list(SDME_NAMES)].mean()
    assert (
        (means - stored["constrained"]) / np.hypot(stored["stat"], stored["syst"])
    ).abs().max() < 1
    assert (
        next(
            yaml.safe_load_all(
                (tmp_path / "hepdata/submission.yaml").read_text().split("---", 2)[2]
            )
        )["name"]
        == "Free SDMEs"
    )


def test_the_wrong_sign_of_phi_is_reported_on_the_terminal(tmp_path):
    path = sbi_vm.generate(tmp_path, events=3000, progress=False)
    path.write_text('phi_convention = "trento"\n' + path.read_text().replace("0.9, 1.2, 1.5, ", ""))
    result = run_cli("fit", path, "-o", tmp_path / "out", "--no-cross-checks")
    assert "phi_convention" in result.stderr


def test_a_failed_write_leaves_the_earlier_results_whole(checked, tmp_path, monkeypatch):
    def full_disk(*arguments):
        raise OSError(28, "No space left on device")

    (tmp_path / "summary.csv").write_text("earlier")
    monkeypatch.setattr("sbi_vm.amplitudes.output.report.sections", full_disk)
    with pytest.raises(sbi_vm.InputError, match="No space"):
        checked.save(tmp_path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [
        ("summary.csv", "earlier")
    ]

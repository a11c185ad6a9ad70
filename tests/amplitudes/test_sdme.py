from importlib.resources import files

import numpy as np
import pandas as pd
import pytest
import torch

from sbi_vm import InputError, fit_sdme

COMPASS = pd.read_csv(str(files("sbi_vm") / "data/compass_rho0_sdme.csv"))


@pytest.fixture
def table():
    return COMPASS[COMPASS["Q2"] == 2.8].reset_index(drop=True)


def covariance_of(table, correlation=0.0):
    matrix = np.outer(table["stat"], table["stat"]) * np.where(np.eye(len(table)), 1, correlation)
    return pd.DataFrame(matrix, columns=table["sdme"]).assign(sdme=table["sdme"])


def test_reference_fits_of_compass_rho0():
    result = fit_sdme(COMPASS, prior="isotropic")
    R = result.summary.query("quantity == 'R'")["q50"].to_numpy()
    assert (abs(R - [0.73, 1.01, 1.00, 1.19]) < [0.03, 0.03, 0.03, 0.1]).all()
    assert result.diagnostics["chi2"].tolist() == pytest.approx([1.7, 7.4, 14.6, 7.6], abs=0.2)
    ratios = [(b.draws["re_T00"] / b.draws["re_T11"]).median() for b in result.bins]
    assert ratios == pytest.approx([-0.86, -1.00, -1.04, -1.19], abs=0.04)


@pytest.mark.parametrize("seed", range(6))
def test_the_best_fit_does_not_depend_on_the_random_stream(seed):
    result = fit_sdme(COMPASS[COMPASS["Q2"] == 1.6], seed=seed, cross_checks=False)
    assert result.diagnostics["chi2"].item() == pytest.approx(7.4, abs=0.1)


def test_what_a_subset_leaves_open_is_marked(table):
    result = fit_sdme(table[table["sdme"].isin(["r04_00", "r1_1m1"])])
    marked = result.summary.set_index("quantity")["prior_dominated"]
    assert not marked[["r04_00", "r1_1m1"]].any()
    assert marked[["re_T00", "im_T00", "re_r5_10", "r8_00"]].all()
    assert [check.name for check in result.bins[0].checks] == ["Convergence", "Sign of Φ"]


def test_covariance_enters_chi2_in_the_tables_order(table):
    covariance = covariance_of(table, 0.5)
    result = fit_sdme(table.drop(columns="stat"), covariance=covariance[::-1])
    (fitted,) = result.bins
    total = covariance[table["sdme"]].to_numpy() + np.diag(table["syst"] ** 2)
    residuals = fitted.draws[table["sdme"]].to_numpy() - table["value"].to_numpy()
    chi2 = (residuals * np.linalg.solve(total, residuals.T).T).sum(1)
    scaled = torch.tensor(fitted.draws.filter(regex="^(re|im)_[TU]").to_numpy())
    log_likelihood = fitted.posterior.likelihood.log_prob(scaled)
    assert -2 * log_likelihood.numpy() == pytest.approx(chi2)


def test_bins_keep_file_order_and_survive_a_bad_one():
    table = COMPASS[COMPASS["Q2"] > 1.5][::-1].reset_index(drop=True)
    table.loc[30, "value"] = np.nan
    result = fit_sdme(table)
    assert [(b.number, b.kinematics["Q2"]) for b in result.bins] == [(0, 6.02), (2, 1.6)]
    assert "'value' is NaN or empty in data row 31" in result.problems[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.drop(columns="epsilon"), "'epsilon' is missing"),
        (lambda t: t.replace("re_r5_10", "r5_10"), "'r5_10' in data row 19. Did you mean"),
        (lambda t: pd.concat([t, t[:1]]), "twice"),
        (lambda t: t.assign(stat=0, syst=0), "error above zero"),
        (lambda t: t.assign(value=100 * t.value), "between −1 and 1"),
        (lambda t: t.assign(epsilon=90), "between 0 and 1"),
        (lambda t: t[:0], "no rows"),
    ],
)
def test_bad_tables_are_named(table, change, message):
    with pytest.raises(InputError, match=message):
        fit_sdme(change(table))


def test_bad_covariance_is_named(table):
    with pytest.raises(InputError, match="positive definite"):
        fit_sdme(table, covariance=covariance_of(table, -0.5))


def test_users_text_stays_text_in_the_report(table, tmp_path):
    fit_sdme(table.assign(**{"<script>": 1})).save(tmp_path)
    report = (tmp_path / "report.html").read_text()
    assert "<script>" not in report
    assert "&lt;script&gt;" in report


HEPDATA_BY_SDME = """\
#: name: Table 1
#: description: SDMEs, in two bins
#: Q**2 [GeV**2],1.0 TO 1.3
#: $\\epsilon$,0.9
SDME,Value,stat +,stat -,sys +,sys -
$r^{04}_{00}$,0.4,0.02,-0.04,5%,-5%
Re $r^{5}_{10}$,0.15,0.01,-0.01,0.02,-0.02
"$\\mathrm{Im}\\,r^{2}_{1-1}$",-,,,,

#: Q**2 [GeV**2],2.0
#: $\\epsilon$,0.8
SDME,Value,stat +,stat -,sys +,sys -
$r^1_{1-1}$,0.25,0.03,-0.03,0,0
"""
HEPDATA_BY_KINEMATICS = """\
#: name: Table 2
$-t$ [GeV^2],$-t$ [GeV^2] LOW,$-t$ [GeV^2] HIGH,R04_00,error +,error -
0.2,0.1,0.3,0.4,0.02,-0.02
0.5,0.3,0.7,0.5,0.03,-0.03

$-t$ [GeV^2],$-t$ [GeV^2] LOW,$-t$ [GeV^2] HIGH,Events
0.2,0.1,0.3,4000
"""


def test_hepdata_tables(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text(HEPDATA_BY_SDME, "utf-8-sig", newline="\r\n")
    first, second = fit_sdme(path, cross_checks=False).bins
    assert (first.kinematics, second.kinematics) == (
        {"Q2": 1.15, "epsilon": 0.9},
        {"Q2": 2, "epsilon": 0.8},
    )
    assert first.measured["value"].to_dict() == {"r04_00": 0.4, "re_r5_10": 0.15}
    assert first.measured["error"].tolist() == pytest.approx([0.0013**0.5, 0.0005**0.5])
    assert second.measured.index.tolist() == ["r1_1m1"]

    from_spreadsheet = HEPDATA_BY_SDME.replace("\nRe", "\n,,\n\nRe").replace(",", ";")
    path.write_text("A title\n" + from_spreadsheet.replace("0.15", "0,15"))
    assert fit_sdme(path, cross_checks=False).bins[0].measured.equals(first.measured)

    path.write_text(HEPDATA_BY_KINEMATICS)
    with pytest.raises(InputError, match="give the option 'epsilon'"):
        fit_sdme(path)
    result = fit_sdme(path, epsilon=0.7, cross_checks=False)
    assert [bin_.kinematics["minus_t"] for bin_ in result.bins] == [0.2, 0.5]
    assert "not used: Events" in "".join(result.notes)

    path.write_text(HEPDATA_BY_KINEMATICS.replace("R04_00", "Data"))
    with pytest.raises(InputError, match="no SDME was found"):
        fit_sdme(path)

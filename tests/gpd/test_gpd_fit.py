import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from gpd_examples import AT, POINTS, cff_table, moments, run, tensors, truth
from torch.testing import assert_close

from sbi_vm import InputError, gpd_cff, gpd_fit
from sbi_vm.gpd.gaussian import GaussianPosterior
from sbi_vm.gpd.linear import LinearPosterior
from sbi_vm.papers.gpd_slices import exact_data, slice_points, with_truth
from sbi_vm.simulators.gpd.double_distribution import d_term_modes, power_series_gpd
from sbi_vm.simulators.gpd.goloskokov_kroll import goloskokov_kroll
from sbi_vm.simulators.gpd.operators import Kind


@pytest.fixture
def cff():
    return cff_table()


def test_default_method_from_files(cff, tmp_path):
    for name, table in {"cff": cff, "moments": moments([2, 4, 6]), "at": AT}.items():
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    options = ["--moments", tmp_path / "moments.csv", "--at", tmp_path / "at.csv", "-o", tmp_path]
    assert run("fit", tmp_path / "cff.csv", *options).exit_code == 0
    bands = pd.read_csv(tmp_path / "gpd.csv")
    assert bands["x"].tolist() == pytest.approx(AT["x"].tolist())
    assert np.linalg.norm(bands["mean"] - truth(AT)) < 0.1 * np.linalg.norm(truth(AT))
    assert (abs(bands["mean"] - truth(AT)) < 2 * bands["sd"]).all()
    # Im 𝓗 measures the GPD at x = ξ, and nothing measures it at ξ = 0.
    probes = POINTS.iloc[[2, 2]].assign(x=POINTS["xi"][2], xi=[POINTS["xi"][2], 0])
    shares = gpd_fit(cff, at=probes).bands["prior_fraction"]
    assert shares[0] < 0.3 < 0.7 < shares[1]
    with xr.open_datatree(tmp_path / "posterior.nc") as tree:
        assert tree.posterior["gpd"].std("draw")[0].values == pytest.approx(bands["sd"], rel=0.2)
    header = (tmp_path / "derived.csv").read_text().splitlines()[0]
    assert header == "quantity,flavour,t,Q2,mean,sd,prior_fraction"
    assert (tmp_path / "report.html").read_text().count("data:image/png") == 5


def test_flavours_e_antiquarks_and_forward_limits(cff):
    lattice = pd.concat([moments([1, 2, 3], gpd, f) for gpd in "HE" for f in ("u+d", "u-d")])
    forward = AT.assign(xi=0.0, t=0.0, flavour="d", combination="-")
    forward = forward.assign(value=truth(forward, "H", "d", False)).eval("err = 0.03 * abs(value)")
    wanted = [("E", "d", "minus"), ("H", "u", "plus"), ("H", "u", "minus"), ("H", "u", "antiquark")]
    at = pd.concat([AT.assign(gpd=g, flavour=f, combination=c) for g, f, c in wanted])
    at = pd.concat([at, AT.assign(x=-AT["x"], gpd="H", flavour="u", combination="quark")])
    result = gpd_fit(cff, lattice, forward=forward, at=at)
    means, sds = (result.bands[name].to_numpy().reshape(5, -1) for name in ("mean", "sd"))
    assert result.chi2 < 0.3 * len(result.data)
    for row, model in enumerate([("E", "d", False), ("H", "u", True)]):
        assert np.mean(abs(means[row] - truth(AT, *model)) < 2 * sds[row]) > 0.85
        assert np.linalg.norm(sds[row]) < 0.4 * np.linalg.norm(means[row])
    assert means[3] == pytest.approx((means[1] - means[2]) / 2)
    assert means[4] == pytest.approx(-means[3])


@pytest.mark.parametrize("count", [5, 40])
def test_linear_posterior_against_the_textbook_formula(count):
    design, values, rows, noise = (
        torch.randn(*shape).double() for shape in ((count, 12), (count,), (3, 12), (count, 2))
    )
    solved = LinearPosterior(design, values)
    covariance = torch.linalg.inv(design.T @ design + torch.eye(12))
    assert_close(solved.mean, covariance @ design.T @ values)
    expected = ((rows @ covariance @ rows.T).diag(), (rows @ covariance).square().sum(1))
    assert_close(solved.variances_of(rows), expected)

    solved, shifts = LinearPosterior(design, values, noise), covariance @ design.T @ noise
    covariance = covariance @ covariance + shifts @ shifts.T
    assert_close(solved.covariance_with(rows), rows @ covariance)
    assert_close(solved.sample(20_000).var(0), covariance.diag(), rtol=0.05, atol=0)


def imaginary_over_gk(result):
    fitted = result.cffs(POINTS).query("quantity == 'ImH'")
    return fitted[["mean", "sd"]].to_numpy().T / gpd_cff(POINTS)["ImH"].to_numpy()


def test_replicas_of_a_common_factor_keep_their_size_and_width(cff):
    factors = 1 + 0.2 * torch.special.ndtri((torch.arange(100) + 0.5) / 100).numpy()
    replicas = pd.concat(
        POINTS.assign(replica=i, ReH=f * cff["ReH"], ImH=f * cff["ImH"])
        for i, f in enumerate(factors)
    )
    mean, sd = imaginary_over_gk(gpd_fit(replicas, at=AT))
    assert mean == pytest.approx(1, abs=0.03)
    assert sd == pytest.approx(0.2, rel=0.1)


@pytest.mark.parametrize("noise", [0, 0.05])
def test_a_common_error_in_a_covariance_does_not_pull_the_fit_down(cff, noise):
    values = cff[["ReH", "ImH"]].to_numpy().T * (1 + noise * torch.randn(2, 12).numpy())
    covariance = np.diag((0.05 * values.ravel()) ** 2) + 0.2**2 * np.outer(values, values)
    table = POINTS.assign(ReH=values[0], ImH=values[1])
    mean, sd = imaginary_over_gk(gpd_fit(table, covariance=covariance, at=AT))
    assert mean == pytest.approx(1, abs=0.08)
    assert sd == pytest.approx(0.2, rel=0.1)


def test_normalizations_of_data_sets(cff):
    high = cff.assign(dataset="high", norm=0.2)
    high[["ReH", "ImH"]] *= 1.25
    mean, sd = imaginary_over_gk(gpd_fit(high, at=AT))
    assert mean == pytest.approx(1.25, abs=0.05)
    assert sd / 1.25 == pytest.approx(0.2, rel=0.15)

    result = gpd_fit(pd.concat([cff.assign(dataset="exact"), high]), at=AT)
    fitted = result.datasets.set_index("dataset")
    assert fitted["normalization"].tolist() == pytest.approx([1, 1.25], abs=0.02)
    assert fitted.loc["high", "normalization_sd"] == pytest.approx(0.022, rel=0.5)
    assert imaginary_over_gk(result)[0] == pytest.approx(1, abs=0.04)
    assert result.checks[0].passed


def test_underestimated_errors_fail_the_check_and_are_enlarged_in_their_data_set_alone(cff):
    honest = gpd_fit(cff, moments([2]), at=AT)
    cff[["ReH", "ImH"]] += cff[["ReH_err", "ImH_err"]].to_numpy() * torch.randn(12, 2).numpy()
    cff[["ReH_err", "ImH_err"]] /= 5
    result = gpd_fit(cff, moments([2]), at=AT)
    assert not result.checks[0].passed
    assert "'CFFs'" in result.checks[0].message
    assert honest.posterior.error_factor == pytest.approx(1)
    assert result.datasets["error_factor"].tolist() == pytest.approx([5, 1], rel=0.4)
    assert (abs(result.bands["mean"] - honest.bands["mean"]) < 2 * result.bands["sd"]).all()
    widths = [fit.form_factor("A20", -0.4)["sd"][0] for fit in (honest, result)]
    assert widths[1] == pytest.approx(widths[0], rel=0.3)


def test_many_data_are_compressed_without_loss(cff):
    """Forty copies of each datum, with errors √40 times as large, say the same."""
    copies = pd.concat([cff] * 40)
    copies[["ReH_err", "ImH_err"]] *= 40**0.5
    few, many = imaginary_over_gk(gpd_fit(cff, at=AT)), imaginary_over_gk(gpd_fit(copies, at=AT))
    assert many[0] == pytest.approx(few[0], abs=0.015)
    assert many[1] == pytest.approx(few[1], rel=0.15)


def test_band_holds_a_hard_gpd_with_a_d_term():
    def hard(x, xi, t, Q2):
        sides = [power_series_gpd(s, xi, 0.3 + 0.8 * t, x.new_ones(1), 1) for s in (x, -x)]
        return (
            0.5 * (sides[0] - sides[1]) + 0.3 * x * (1 - x) - d_term_modes(x, xi)[0] / (1 - t) ** 3
        )

    data = exact_data({True: hard}, [Kind.REAL, Kind.IMAGINARY], tensors(POINTS, "xi", "t", "Q2").T)
    bands = with_truth(GaussianPosterior(data), slice_points([(0.2, -0.5, 4.0)]), {True: hard})
    assert ((bands["mean"] - bands["truth"]).abs() < 2 * bands["sd"]).mean() > 0.9


@pytest.mark.parametrize("gpd", ["Ht", "Et"])
def test_axial_gpds(gpd):
    """Ẽ's real part is mostly the pion pole, which lies in |x| < ξ."""
    at = pd.concat([AT.assign(gpd=gpd), AT.assign(gpd=gpd, x=-AT["x"])])
    result = gpd_fit(cff_table([gpd]), at=at)
    assert result.chi2 < 0.2 * len(result.data)
    right, left = result.bands[:16], result.bands[16:]
    assert left["mean"].tolist() == pytest.approx(right["mean"].tolist())
    outer = (AT["x"] > AT["xi"]).to_numpy()
    assert (abs(right["mean"] - truth(AT, gpd)) < 2 * right["sd"])[outer].all()
    assert right["sd"][outer].iloc[-1] < 0.5 * truth(AT, gpd)[outer][-1]


def test_positivity_removes_negative_forward_limits_and_keeps_the_fit(cff):
    forward = AT.assign(xi=0.0, t=0.0)
    free, positive = (gpd_fit(cff, at=forward, positivity=flag) for flag in (False, True))
    shares = [
        (fit.posterior.draws_at(fit.bands) < 0).any(1).double().mean() for fit in (free, positive)
    ]
    assert shares[0] > 0.15
    assert shares[1] < 0.01
    assert positive.chi2 < 0.3 * len(positive.data)
    with pytest.raises(InputError, match="positive forward limit"):
        gpd_fit(None, forward=forward.assign(value=-1.0, err=0.05), positivity=True)


def test_bands_from_real_parts_alone_hold_the_truth():
    kinematics = torch.cartesian_prod(
        torch.linspace(0.08, 0.35, 16), torch.linspace(-0.9, -0.3, 4), torch.tensor([2.0, 6.0])
    )
    truths = {True: goloskokov_kroll()}
    posterior = GaussianPosterior(exact_data(truths, [Kind.REAL], kinematics.double()))
    bands = with_truth(posterior, slice_points([(0.2, -0.6, 4.0)]), truths)
    assert ((bands["mean"] - bands["truth"]).abs() < 2 * bands["sd"]).mean() > 0.9

import io
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from torch.testing import assert_close
from typer.testing import CliRunner

from sbi_vm import InputError, gpd_cff, gpd_fit
from sbi_vm.cli import app
from sbi_vm.gpd.closure import scan_pvdnn
from sbi_vm.gpd.data import Channel
from sbi_vm.gpd.diffusion import fit_ddpm
from sbi_vm.gpd.gaussian import GaussianPosterior
from sbi_vm.gpd.linear import LinearPosterior
from sbi_vm.gpd.nngpd import NNGPDSettings, uncertainty_split
from sbi_vm.gpd.pvdnn import PVSettings, fit_pvdnn
from sbi_vm.gpd.tables import read_data, read_points
from sbi_vm.papers.gpd_slices import exact_data, slice_points, with_truth
from sbi_vm.simulators.gpd.goloskokov_kroll import goloskokov_kroll
from sbi_vm.simulators.gpd.operators import ExcisedRule, Kind, mellin_moment
from sbi_vm.simulators.gpd.relations import polynomiality_residual
from sbi_vm.simulators.gpd.surrogate import surrogate

POINTS = pd.DataFrame(
    {"xi": np.tile(np.geomspace(0.08, 0.3, 6), 2), "t": np.repeat([-0.4, -0.7], 6), "Q2": 4.0}
)
AT = pd.DataFrame({"x": np.linspace(0.8, 0.05, 16), "xi": 0.15, "t": -0.5, "Q2": 4.0})
FEW = PVSettings(replicas=3, width=16, steps=200)


def tensors(frame, *names):
    return torch.tensor(frame[list(names)].to_numpy(float)).T


def truth(at, *arguments):
    return goloskokov_kroll(*arguments)(*tensors(at, "x", "xi", "t", "Q2")).numpy()


def moments(orders, gpd="H", flavour=None):
    tables = []
    for n in orders:
        model = goloskokov_kroll(gpd, flavour or "charge-weighted", n % 2 == 0)
        value = mellin_moment(model, n, *tensors(POINTS, "xi", "t", "Q2")).numpy()
        tables.append(
            POINTS.assign(n=n, value=value, err=0.03 * abs(value), gpd=gpd, flavour=flavour)
        )
    return pd.concat(tables)


@pytest.fixture
def cff():
    table = gpd_cff(POINTS)[["xi", "t", "Q2", "ReH", "ImH"]]
    return table.assign(ReH_err=0.05 * table["ImH"], ImH_err=0.05 * table["ImH"])


def run(*arguments):
    return CliRunner().invoke(app, ["gpd", *map(str, arguments)], catch_exceptions=False)


def test_cff_command(tmp_path):
    (tmp_path / "points.csv").write_text("xB,t,Q2\n0.001998001998,0.1,4\n0.6,-0.1,4\n")
    result = run("cff", tmp_path / "points.csv", "--model", "gk")
    table = pd.read_csv(io.StringIO(result.stdout))
    assert ",".join(table.columns) == "xi,t,Q2,ReH,ImH,ReE,ImE,ReHt,ImHt,ReEt,ImEt"
    assert table["ReEt"][0] == pytest.approx(13507.3870991 + 349.730421221)
    assert "data rows 2." in result.stderr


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
    assert (tmp_path / "report.html").read_text().count("data:image/png") == 3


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
    design, values, rows = (
        torch.randn(*shape).double() for shape in ((count, 12), (count,), (3, 12))
    )
    solved = LinearPosterior.solve(zip(design.split(4), values.split(4), strict=True), count, 12)
    covariance = torch.linalg.inv(design.T @ design + torch.eye(12))
    assert_close(solved.mean, covariance @ design.T @ values)
    expected = ((rows @ covariance @ rows.T).diag(), (rows @ covariance).square().sum(1))
    assert_close(solved.variances_of(rows), expected)


def test_errors_covariances_and_replicas_describe_the_same_noise(cff):
    paired = read_data(cff.assign(ReH_ImH_cov=0.6 * cff["ReH_err"] * cff["ImH_err"]))
    covariance = np.kron([[1, 0.6], [0.6, 1]], np.diag(cff["ImH_err"] ** 2))
    shift = paired.noise.sample(1)[0]
    expected = shift.numpy() @ np.linalg.solve(covariance, shift.numpy())
    assert paired.chi2(paired.values + shift) == pytest.approx(expected)
    assert read_data(cff, covariance=covariance).chi2(paired.values + shift) == pytest.approx(
        expected
    )

    draws = paired.draw_replicas(400)
    draws[0] *= 1000
    replicas = pd.concat(
        POINTS.assign(replica=i, ReH=row[:12], ImH=row[12:]) for i, row in enumerate(draws.numpy())
    )
    summarized = read_data(replicas)
    where = [
        (d.functionals.kind * 100 + d.functionals.t + d.functionals.xi / 10)
        for d in (summarized, paired)
    ]
    order = where[0].argsort()[where[1].argsort().argsort()]
    assert ((summarized.values[order] - paired.values) / paired.noise.errors).abs().max() < 0.25
    found = summarized.noise.batches[0][1][0][order][:, order].numpy()
    errors = paired.noise.errors.numpy()
    assert np.sqrt(found.diagonal()) == pytest.approx(errors, rel=0.2)
    assert np.mean(found.diagonal(12) / errors[:12] ** 2) == pytest.approx(0.6, abs=0.15)
    assert len(gpd_fit(replicas, at=AT).data) == 24


def test_underestimated_errors_fail_the_check_and_are_enlarged(cff):
    honest = gpd_fit(cff, at=AT)
    cff[["ReH", "ImH"]] += cff[["ReH_err", "ImH_err"]].to_numpy() * torch.randn(12, 2).numpy()
    cff[["ReH_err", "ImH_err"]] /= 5
    result = gpd_fit(cff, at=AT)
    assert not result.checks[0].passed
    assert honest.posterior.error_factor == 1
    assert result.posterior.error_factor == pytest.approx(5, rel=0.4)
    assert (abs(result.bands["mean"] - honest.bands["mean"]) < 2 * result.bands["sd"]).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.drop(columns="xi"), "'xi' or 'xB'"),
        (lambda t: t.drop(columns="ImH_err"), "'ImH_err' is missing"),
        (lambda t: t.drop(columns=["ReH", "ImH"]), "Give 'ReH', 'ImH' or both"),
        (lambda t: t.assign(ReH=t.ReH.shift()), "'ReH' is NaN or empty in data row 1"),
        (lambda t: t.assign(ReH_err=0), "above zero"),
        (lambda t: t.assign(xi=t.xi * 100), "between 0 and 1"),
        (lambda t: t.assign(flavour="c"), "'flavour' is 'c'"),
        (lambda t: t.assign(replica=1), "at least 10 replicas"),
        (lambda t: t.assign(ReH_ImH_cov=5), "product of the two errors"),
    ],
)
def test_bad_tables_are_named(cff, change, message):
    with pytest.raises(InputError, match=message):
        gpd_fit(change(cff))


def test_a_part_may_be_missing_from_some_rows(cff):
    cff.loc[:4, ["ImH", "ImH_err"]] = np.nan
    assert len(read_data(cff)) == 19


def test_pv_network_fits_and_reports_its_closure(cff, tmp_path):
    at = pd.concat([AT, AT.assign(x=-AT["x"]), AT[:1].assign(x=1)])
    result = gpd_fit(cff, moments([3]), at=at, method="pvdnn", settings=replace(FEW, steps=600))
    means = result.bands["mean"].to_numpy()
    assert means[:16] == pytest.approx(-means[16:32])
    assert abs(means[-1]) < 1e-12
    assert result.chi2 < 3 * len(result.data)
    assert "cannot use the 12 data on H⁻" in result.notes[0]
    result.save(tmp_path)
    assert (
        "not the uncertainty of the GPD. On pseudo-data" in (tmp_path / "report.html").read_text()
    )


@pytest.mark.parametrize("name", ["lambda_x", "lambda_xi", "lambda_t", "lambda_poly"])
def test_each_penalty_reduces_what_it_measures(cff, name):
    def measure(weight):
        torch.manual_seed(0)
        gpd = fit_pvdnn(read_data(cff), replace(FEW, **{"lambda_x": 0, name: weight})).members[
            Channel()
        ]
        point = [torch.linspace(0.02, 0.9, 30)[None], *torch.tensor([0.1, -0.4, 4.0])]
        if name == "lambda_poly":
            return polynomiality_residual(gpd, 2, *point[2:]).square().mean()
        axis = ["lambda_x", "lambda_xi", "lambda_t"].index(name)
        point[axis] = point[axis] + 0.02 * torch.tensor([[-1], [0], [1]])
        return gpd(*point).diff(2, dim=1).square().mean()

    assert measure(1e5 if name == "lambda_poly" else 10) < 0.3 * measure(0)


def test_scan_on_the_surrogate_with_the_papers_rule_and_trained_beta(cff):
    smooth = surrogate(torch.eye(10).double()[0] * 10)
    data = read_data(cff)
    values = data.functionals(smooth)
    data = data.of_one_function(data.functionals, values, 0.02 * values.abs().mean().expand(24))
    scans = {"lambda_x": [1e-4, 100], "rule": [ExcisedRule()], "train_beta": [True]}
    errors = scan_pvdnn(data, scans, replace(FEW, steps=400), smooth)["error"].tolist()
    assert max(errors[0], errors[3]) < 0.15
    assert errors[1] > 2 * errors[0]
    assert errors[2] > errors[0]
    assert scan_pvdnn(data, {"width": [8]}, FEW)["chi2_per_datum"][0] < 5


def test_nngpd_fits_both_combinations_and_splits_its_uncertainty(cff):
    settings = NNGPDSettings(width=24, depth=2, steps=300, draws=10)
    result = gpd_fit(
        cff,
        moments([1, 2, 3]),
        at=AT.assign(combination="antiquark"),
        method="nngpd",
        settings=NNGPDSettings(steps=1000, draws=20),
    )
    for kind in (-2, 1):
        rows = result.data.functionals.kind == kind
        assert (result.predictions / result.data.values - 1)[rows].abs().median() < 0.15
    assert {"smoothness", "diversity", "KL", "M1"} <= set(
        result.posterior.losses[str(Channel(plus=False))]
    )

    def data_sd(factor):
        data = read_data(
            cff.assign(ReH_err=factor * cff["ReH_err"], ImH_err=factor * cff["ImH_err"])
        )
        return uncertainty_split(data, read_points(AT, "charge-weighted"), settings, 1)[
            "data_sd"
        ].mean()

    assert data_sd(5) > 10 * data_sd(1e-4)


def test_ddpm_method_describes_the_data(cff):
    data = read_data(cff)
    assert data.chi2(fit_ddpm(data, 50_000).predict(data)) < len(data)


def test_networks_refuse_what_they_cannot_fit(cff):
    with pytest.raises(InputError, match="one flavour"):
        gpd_fit(cff, moments([2], "H", "u"), method="nngpd")
    with pytest.raises(InputError, match="fitted only"):
        gpd_fit(
            cff, at=AT.assign(combination="minus"), method="pvdnn", settings=replace(FEW, steps=1)
        )
    with pytest.raises(InputError, match="no datum has a 'flavour'"):
        gpd_fit(cff, at=AT.assign(flavour="u"))


def test_bands_from_real_parts_alone_hold_the_truth():
    kinematics = torch.cartesian_prod(
        torch.linspace(0.08, 0.35, 16), torch.linspace(-0.9, -0.3, 4), torch.tensor([2.0, 6.0])
    )
    truths = {True: goloskokov_kroll()}
    posterior = GaussianPosterior(exact_data(truths, [Kind.REAL], kinematics.double()))
    bands = with_truth(posterior, slice_points([(0.2, -0.6, 4.0)]), truths)
    assert ((bands["mean"] - bands["truth"]).abs() < 2 * bands["sd"]).mean() > 0.9

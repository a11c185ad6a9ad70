from dataclasses import replace

import pandas as pd
import pytest
import torch
from gpd_examples import AT, cff_table, moments, truth

from sbi_vm import InputError, gpd_fit
from sbi_vm.gpd.closure import scan_pvdnn
from sbi_vm.gpd.data import Channel
from sbi_vm.gpd.diffusion import fit_ddpm
from sbi_vm.gpd.nngpd import NNGPDSettings, fit_nngpd, uncertainty_split
from sbi_vm.gpd.pvdnn import PVSettings, fit_pvdnn
from sbi_vm.gpd.tables import read_data, read_points
from sbi_vm.papers.gpd_slices import exact_data, relative_error, slice_points, with_truth
from sbi_vm.simulators.gpd.double_distribution import power_series_gpd
from sbi_vm.simulators.gpd.operators import ExcisedRule
from sbi_vm.simulators.gpd.relations import polynomiality_residual
from sbi_vm.simulators.gpd.surrogate import surrogate

FEW = PVSettings(replicas=3, width=16, steps=200, form="plain", beta=2)


@pytest.fixture
def cff():
    return cff_table()


def test_pv_network_fits_and_reports_its_closure(cff, tmp_path):
    at = pd.concat([AT, AT.assign(x=-AT["x"]), AT[:1].assign(x=1)])
    result = gpd_fit(cff, moments([3]), at=at, method="pvdnn", settings=replace(FEW, form=None))
    means = result.bands["mean"].to_numpy()
    assert means[:16] == pytest.approx(-means[16:32])
    assert abs(means[-1]) < 1e-12
    assert result.chi2 < 3 * len(result.data)
    assert "cannot use the 12 data on H⁻" in result.notes[0]
    result.save(tmp_path)
    assert "The bands shown include it" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("name", ["lambda_x", "lambda_xi", "lambda_t", "lambda_poly"])
def test_each_penalty_reduces_what_it_measures(cff, name):
    # A moment that rises as √ξ pulls the network away from polynomiality.
    data = read_data(cff, moments([2]).eval("value = value * (10 * xi) ** 0.5"))

    def measure(weight):
        torch.manual_seed(0)
        gpd = fit_pvdnn(data, replace(FEW, **{"lambda_x": 0, name: weight})).members[Channel()]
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
    settings = NNGPDSettings(width=24, depth=2, steps=200, draws=10)
    result = gpd_fit(
        cff,
        moments([1, 2, 3]),
        at=AT.assign(combination="antiquark"),
        method="nngpd",
        settings=NNGPDSettings.paper(steps=400, draws=20),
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


def test_default_bands_hold_the_closure_error_and_the_papers_do_not(cff):
    real = cff.drop(columns=["ImH", "ImH_err"])
    wide, own = (
        gpd_fit(real, at=AT, method="pvdnn", settings=FEW, band=band)
        for band in ("closure", "paper")
    )
    assert wide.bands["mean"].tolist() == pytest.approx(own.bands["mean"].tolist())
    pulls = [abs(fit.bands["mean"] - truth(AT)) / fit.bands["sd"] for fit in (wide, own)]
    assert (pulls[0] < 2).mean() > 0.9 > 0.5 > (pulls[1] < 2).mean()
    assert not own.checks[1].passed
    draws = wide.posterior.draws_at(wide.bands)
    assert draws.std(0).numpy() == pytest.approx(wide.bands["sd"], rel=0.2)


def test_nngpd_recovers_a_gpd_that_is_none_of_its_shapes():
    def narrow(x, xi, t, Q2):
        sides = [power_series_gpd(s, xi, 0.3 + t, x.new_tensor([1, 0, 9]), 3) for s in (x, -x)]
        return sides[0] - sides[1]

    low, high = torch.tensor([[0.02, -0.8, 4], [0.5, -0.2, 4]]).double()
    data = exact_data({True: narrow}, [-1, -2, 2, 4, 6], low + (high - low) * torch.rand(100, 3))
    network = fit_nngpd(data, NNGPDSettings(width=48, steps=1000, draws=4), progress=False)
    bands = with_truth(network, slice_points([(0.16, -0.4, 4)]), {True: narrow})
    assert relative_error(bands) < 0.1

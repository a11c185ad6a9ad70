import numpy as np
import pandas as pd
import pytest
import torch
from gpd_examples import AT, cff_table, moments
from scipy.integrate import quad

from sbi_vm import InputError, gpd_fit
from sbi_vm.gpd import derived
from sbi_vm.gpd.data import Channel
from sbi_vm.gpd.posterior import EnsembleOfGPDs
from sbi_vm.simulators.gpd.double_distribution import d_term_modes
from sbi_vm.simulators.gpd.goloskokov_kroll import goloskokov_kroll

HBAR_C, MASS, DIPOLE, D_AT_ZERO = 0.19732698, 0.938272, 1.1, -2.0


def known(gpd):
    def twice(*point):
        return gpd(*point).expand(2, -1, -1)

    return EnsembleOfGPDs({Channel(): twice})


def test_pressure_and_shear_of_a_quadrupole_match_their_closed_form():
    def gpd(x, xi, t, Q2):
        # The first mode has the second moment 2ξ²/5.
        return 2.5 * D_AT_ZERO * d_term_modes(x, xi)[0] / (1 - t / DIPOLE**2) ** 4

    assert derived.form_factors(known(gpd), "D", "charge-weighted", 0, 4)["mean"][
        0
    ] == pytest.approx(D_AT_ZERO)
    r, m = np.array([0.3, 0.6, 1.0]), DIPOLE / HBAR_C
    table = derived.pressure_and_shear(known(gpd), "charge-weighted", r, 4, resolution=0.03)
    # D(r) = D(0) m³ (3 + 3z + z²) e^(−z) / 192π, with z = mr.
    z = m * r
    scale = D_AT_ZERO * m**5 * np.exp(-z) / (192 * np.pi) * HBAR_C**2 / MASS
    expected = np.concatenate([scale * (z**2 - 3 * z - 3) / 6, -scale * z**2 / 4])
    assert table["mean"].to_numpy() == pytest.approx(expected, rel=0.04)


def test_impact_parameter_density_of_a_gaussian():
    slope = 3.0
    posterior = known(lambda x, xi, t, Q2: (1 - x) * torch.exp(slope * t))
    table = derived.impact_parameter_density(posterior, Channel(), [0.2, 0.5], [0, 0.5, 1], 4)
    variance = 2 * slope * HBAR_C**2 + derived.RESOLUTION**2
    expected = (
        (1 - table["x"]) * np.exp(-(table["r"] ** 2) / (2 * variance)) / (2 * np.pi * variance)
    )
    assert table["mean"].tolist() == pytest.approx(expected.tolist(), rel=1e-4)


@pytest.fixture(scope="module")
def result():
    orders = {"H": [1, 2], "E": [1, 2], "Ht": [1]}
    tables = [moments(n, gpd, flavour) for gpd, n in orders.items() for flavour in "ud"]
    return gpd_fit(cff_table(), pd.concat(tables), at=AT)


@pytest.mark.parametrize(
    ("quantity", "parts"),
    [
        ("F1", [(1, "H", 1)]),
        ("F2", [(1, "E", 1)]),
        ("GA", [(1, "Ht", 1)]),
        ("A20", [(1, "H", 2)]),
        ("J", [(0.5, "H", 2), (0.5, "E", 2)]),
    ],
)
def test_derived_table_matches_integrals_of_the_truth(result, quantity, parts):
    def integrand(x):
        point = torch.tensor([x, 0, -0.5, 4], dtype=torch.float64)
        return sum(
            factor * x ** (n - 1) * float(goloskokov_kroll(gpd, "u", n == 2 or gpd == "Ht")(*point))
            for factor, gpd, n in parts
        )

    row = result.derived.query("quantity == @quantity and flavour == 'u' and t == -0.5").iloc[0]
    assert row["mean"] == pytest.approx(quad(integrand, 1e-6, 1, epsrel=1e-4)[0], abs=2 * row["sd"])
    assert row["sd"] < 0.05 * row["mean"]


def test_only_measured_functions_are_reported_and_the_prior_sets_the_rest(result):
    assert "GP" not in set(result.derived["quantity"])
    assert result.form_factor("GP", -0.5, "u")["prior_fraction"][0] == pytest.approx(1)
    assert result.form_factor("C20", -0.5, "u")["mean"][0] == pytest.approx(0, abs=0.02)


def test_new_points_need_no_refit(result):
    far = AT.assign(t=-3.0, Q2=50.0)
    both = result.at(pd.concat([AT, far]))
    assert both["mean"][:16].tolist() == pytest.approx(result.bands["mean"].tolist())
    relative = (both["sd"] / both["mean"].abs()).to_numpy().reshape(2, -1)[:, 12]
    assert relative[1] > 3 * relative[0]
    with pytest.raises(InputError, match="Did you mean 'A20'"):
        result.form_factor("A_20")
    with pytest.raises(InputError, match="`t` must lie between"):
        result.form_factor("A20", t=0.3)

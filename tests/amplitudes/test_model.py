"""Amplitudes that vary within a bin, and the point at which they are quoted."""

from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import fit, with_runs

from sbi_vm import InputError
from sbi_vm.amplitudes.quantities import quantities
from sbi_vm.pseudodata.angle_files import to_frame
from sbi_vm.simulators.vector_meson.amplitudes import TIERS
from sbi_vm.simulators.vector_meson.gauge import fix_gauge
from sbi_vm.simulators.vector_meson.lab_events import LabGenerator
from sbi_vm.simulators.vector_meson.models import shape_at
from sbi_vm.simulators.vector_meson.observables import cross_sections
from sbi_vm.simulators.vector_meson.runs import clas12_runs

TIER = TIERS["unpolarized"]
CELL = {"Q2": (1.6, 2.6), "xB": (0.27, 0.38), "t": (-1.0, -0.4)}
BINS = {"Q2": [1.6, 2.6], "minus_t": [0.4, 1.0]}
SHOWN = ["sigma_T", "sigma_L", "sigma_U", "R", "r04_00", "r5_00", "re_r5_10", "re_r8_10", "r1_1m1"]


def varying(Q2, xB, t):
    amplitudes = shape_at(-t, True)[:, :9]
    amplitudes[:, 1] *= (Q2 / 2) ** 0.8 * torch.exp(-0.5j * (Q2 - 2))
    return (
        amplitudes
        * (30 * torch.exp(1.5 * t - 0.4 * t**2) * (1 - xB) ** 2 / (1 + Q2) ** 1.5)[:, None]
    )


def truth_of(fitted):
    amplitudes = varying(*(torch.tensor([fitted.kinematics[name]]) for name in ("Q2", "xB", "t")))
    theta = TIER.parameters(fix_gauge(amplitudes, TIER))
    return quantities(theta, fitted.kinematics["epsilon"], fitted.conventions).iloc[0]


@pytest.fixture(scope="module")
def noise_free():
    """The data are the MC's own rows, each with the number of events that it stands for."""
    runs = []
    for run in clas12_runs(TIER):
        generator = LabGenerator.of_angles(run, varying, **CELL)
        mc = generator.quadrature(2**16)
        states = [mc | {"helicity": torch.full_like(mc["t"], sign)} for sign in (1, -1)]
        rows = []
        for columns in states:
            true = {n: columns.get(f"{n}_true", v) for n, v in columns.items()}
            weight = 1e6 * mc["weight"] * generator._density(true) / (8 * np.pi)
            rows.append(to_frame(columns | {"weight": weight}).filter(regex="(?<!_true)$"))
        runs.append(asdict(run) | {"data": pd.concat(rows), "mc": to_frame(mc), "luminosity": 1e6})
    return {"meson": "rho0", "run": runs, "bins": BINS}


@pytest.mark.parametrize("point", ["mean", "centre", [{"Q2": 2.2, "minus_t": 0.5}]])
def test_each_value_belongs_to_the_stated_kinematics(noise_free, point):
    result = fit(noise_free | {"quote_at": point})
    (fitted,) = result.bins
    draws, truth = fitted.draws[SHOWN], truth_of(fitted)[SHOWN]
    assert not result.problems
    free = result.free_sdmes.set_index("sdme")
    assert ((free["value"] - truth_of(fitted)[free.index]) / free["stat"]).abs().max() < 0.35
    # The prior of the amplitudes adds its own pull.
    assert ((draws.mean() - truth) / draws.std()).abs().max() < 1
    assert draws["sigma_U"].mean() == pytest.approx(truth["sigma_U"], rel=0.005)
    if point != "mean":
        expected = (2.1, -0.7) if point == "centre" else (2.2, -0.5)
        assert (fitted.kinematics["Q2"], fitted.kinematics["t"]) == pytest.approx(expected)


def test_the_bin_average_is_the_integral_between_the_edges(noise_free):
    result = fit(noise_free)
    steps = (torch.arange(60) + 0.5) / 60
    Q2, t = torch.cartesian_prod(1.6 + steps, -0.4 - 0.6 * steps).T
    sigma_T, sigma_L, _ = cross_sections(varying(Q2, 0 * t + result.bins[0].kinematics["xB"], t))
    table = result.averages.set_index("quantity")[:2]
    average, truth = table["mean"], torch.stack([sigma_T, sigma_L]).mean(1).numpy()
    assert ((average - truth).abs() < table["sd"]).all()
    assert average.sum() == pytest.approx(truth.sum(), rel=0.005)
    assert average["sigma_T"] < 0.9 * result.bins[0].draws["sigma_T"].mean()


def test_a_point_outside_the_bin_is_refused(noise_free):
    with pytest.raises(InputError, match="quote_at"):
        fit(noise_free | {"quote_at": [{"Q2": 9.0}]})


def test_a_smooth_truth_through_heavy_migration():
    def smeared(columns):
        frame = to_frame(columns)
        return frame.assign(
            t_true=frame["t"], t=frame["t"] + 0.08 * torch.randn(len(frame)).numpy()
        )

    run = clas12_runs(TIER)[2]
    generator = LabGenerator.of_angles(run, varying, t=(-1.1, -0.3))
    table = asdict(run) | {"mc": smeared(generator.monte_carlo(300_000))}
    settings = {"meson": "rho0", "run": [table], "bins": {"minus_t": [0.3, 0.55, 0.8, 1.1]}}
    pulls = []
    for _ in range(6):
        data = smeared(generator.data(30_000)).drop(columns="t_true")
        result = fit(with_runs(settings, data=data, luminosity=30_000))
        assert not result.problems
        pulls += [((b.draws.mean() - truth_of(b)) / b.draws.std())[SHOWN] for b in result.bins]
    assert result.diagnostics["feed_in"].min() > 0.08
    assert np.sqrt(np.mean(np.square(pulls))) == pytest.approx(1, abs=0.25)

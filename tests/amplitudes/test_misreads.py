"""Ordinary mistakes in event files give the right rows, or a message that names the cause."""

import json
import math
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import fit
from torch.testing import assert_close

from sbi_vm import InputError
from sbi_vm.amplitudes.events import repeats
from sbi_vm.amplitudes.events.coverage import find_gap
from sbi_vm.amplitudes.events.event_data import open_events
from sbi_vm.amplitudes.settings import load_analysis
from sbi_vm.io.lund import write_lund
from sbi_vm.pseudodata.angle_files import to_frame
from sbi_vm.seeding import seeded
from sbi_vm.simulators.vector_meson.four_vectors import momentum_names, to_angles
from sbi_vm.simulators.vector_meson.kinematics import MESONS, PROTON_MASS, epsilon, mass_of
from sbi_vm.simulators.vector_meson.lab_events import LabGenerator
from sbi_vm.simulators.vector_meson.runs import Run


def events(rows, seed):
    random = np.random.default_rng(seed)
    ranges = {
        "cos_theta": (-1, 1),
        "phi_decay": (-math.pi, math.pi),
        "phi_prod": (-math.pi, math.pi),
    }
    ranges |= {"Q2": (1.8, 2.6), "xB": (0.22, 0.3), "t": (-1.7, -0.5)}
    return pd.DataFrame({name: random.uniform(*edges, rows) for name, edges in ranges.items()})


DATA = events(3000, 0).assign(helicity=[1, -1] * 1500)
MC = events(12_000, 1)


def settings(data=DATA, mc=MC, run=(), **top):
    own = {"data": data, "mc": mc, "beam_energy": 10.6, "beam_polarization": 0.85}
    return {"meson": "phi", "run": [own | dict(run)], **top}


def read(*arguments, **options):
    with open_events(load_analysis(settings(*arguments, **options))) as found:
        (run,) = found.rows(0).runs
        return run, " ".join(found.notes())


def refused(message, *arguments, **options):
    with pytest.raises(InputError, match=message):
        read(*arguments, **options)


def test_cuts_and_bins_see_one_range_of_azimuths():
    turned = DATA.assign(phi_prod=DATA["phi_prod"] % (2 * math.pi))
    for options in ({"cuts": "abs(phi_prod) > 0.5"}, {"bins": {"phi_prod": [2, 5]}}):
        assert_close(read(turned, **options)[0].data, read(**options)[0].data)
    assert len(read(**options)[0].data["t"]) == turned["phi_prod"].between(2, 5).sum()
    refused("from −π to π", turned, cuts="phi_prod < 3 * pi / 2")


def test_a_mapping_must_find_its_column(tmp_path):
    weighted = DATA.assign(sWeight=0.5)
    assert read(weighted, columns={"sWeight": "weight"})[0].data["weight"].mean() == 0.5
    refused("'s_weight' .* Did you mean 'sWeight'", weighted, columns={"s_weight": "weight"})
    refused("'Q2_fit' .* no file has", columns={"Q2_fit": "Q2"})
    weighted[:1500].to_csv(tmp_path / "a.csv")
    DATA[1500:].to_csv(tmp_path / "b.csv")
    refused("b.csv.* lacks it", f"{tmp_path}/*.csv", columns={"sWeight": "weight"})


def test_a_mapping_may_serve_one_variation_alone():
    other = {"name": "other", "mc": [MC.rename(columns={"t": "tt"})]}
    analysis = load_analysis(settings(columns={"tt": "t"}, variation=[other, {"name": "same"}]))
    for one in (analysis, *map(analysis.varied, analysis.variation)):
        with open_events(one) as found:
            assert "t" in found.rows(0).runs[0].mc


@pytest.mark.parametrize(
    ("key", "theirs", "ours"),
    [
        ("data", "sWeight", "weight"),
        ("data", "beam_pol", "beam_polarization"),
        ("mc", "event_weight", "weight"),
        ("mc", "cos_theta_gen", "cos_theta_true"),
        ("mc", "trueQ2", "Q2_true"),
    ],
)
def test_a_near_miss_is_refused_unless_it_is_ignored(key, theirs, ours):
    files = {key: {"data": DATA, "mc": MC}[key].assign(**{theirs: 0.5, "vertex_z": 0})}
    refused(f"'{theirs}' would go unused, but looks like '{ours}'", **files)
    assert "were not used: vertex_z." in read(**files, ignore_columns=[theirs])[1]


def test_weights_from_formulas():
    mc, run = MC.assign(w0=[2, 2, -1] * 4000, weight_up=3), {"luminosity": 1}
    assert read(mc=mc, run=run, mc_weight="w0")[0].mc["weight"].sum() == 12_000
    refused("'weight' is missing", run=run, mc_weight="1.1")
    refused("count 'weight' twice", DATA.assign(weight=0.5), data_weight="2 * weight")
    flagged = DATA.assign(status=[1, 2, 7] * 1000, good=[True, None, False] * 1000)
    assert len(read(flagged, data_weight="(status & 2) > 0")[0].data["t"]) == 2000
    assert len(read(flagged, MC.assign(good=True), cuts="good == 1")[0].data["t"]) == 1000


def test_a_generated_beam_energy_is_used_on_its_own():
    mc = read(mc=MC.assign(beam_energy_true=9.0))[0].mc
    assert_close(mc["epsilon_true"], epsilon(mc["Q2"], mc["xB"], 9.0))
    assert_close(mc["epsilon"], epsilon(mc["Q2"], mc["xB"], 10.6))


@pytest.fixture(scope="module")
def lab():
    with seeded(0):
        generated = LabGenerator(Run(10.6), "phi").events(3000)
    return to_frame(generated).filter(regex="_p[xyz]$").astype(float)


def test_momenta_have_no_convention_for_phi(lab):
    refused("computed from momenta", lab, lab, {"beam_polarization": 0}, phi_convention="trento")
    refused("no scattered electron", lab.drop(columns=momentum_names("electron")), lab)


def test_a_short_file_does_not_make_a_particle_undetected(lab, tmp_path):
    pids = {"electron": 11, **MESONS["phi"].final_state}
    particles = {name: (pid, mass_of(pid)) for name, pid in pids.items()}
    write_lund(lab, tmp_path / "a.lund", particles, 10.6)
    del particles["minus"]
    write_lund(lab[:2], tmp_path / "b.lund", particles, 10.6)
    refused("has events with the particle 'minus'", f"{tmp_path}/*.lund", lab)


def test_a_collider_has_the_angles_of_its_protons_rest_frame(lab):
    masses = {"electron": mass_of(11), "beam": mass_of(11), "target": PROTON_MASS}
    masses |= MESONS["phi"].masses
    moving = lab.assign(beam_px=0, beam_py=0, beam_pz=10.6, target_px=0, target_py=0, target_pz=0)
    for name, mass in masses.items():
        energy = np.sqrt((moving[momentum_names(name)] ** 2).sum(axis=1) + mass**2)
        moving[f"{name}_pz"] = moving[f"{name}_pz"] * math.cosh(1) - energy * math.sinh(1)
    found = read(moving, moving, {"beam_energy": 3.9, "beam_polarization": 0})[0].data
    columns = {name: torch.tensor(lab[name].to_numpy()) for name in lab}
    expected = to_angles(columns, MESONS["phi"], 10.6, mass_of(11))
    for name in ("cos_theta", "phi_decay", "phi_prod", "Q2", "xB", "t", "epsilon"):
        assert_close(found[name], expected[name].float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kept", "where"),
    [
        ("cos_theta < 0.8", r"cos_theta > 0\.(8|79)"),
        ("abs(phi_prod - 1) > 0.2", r"0\.\d+ < phi_prod < 1\.2"),
        ("Q2 > 1.9", r"Q2 < 1\.88"),
        ("t > -1.5", r"t < -1\.5"),
        ("Q2 * (1 / xB - 1) > 5", r"W < 2\.4"),
    ],
)
def test_data_where_the_mc_has_no_events(kept, where):
    refused(f"no events with {where}", mc=MC.query(kept))
    refused(f"no events with {where}", mc=MC.assign(weight=MC.eval(kept) * 1.0))
    assert len(read(mc=MC.query(kept), cuts=kept)[0].data["t"]) == len(DATA.query(kept))


@pytest.mark.parametrize(
    ("rows", "mc_rows"), [(30, 1000), (50_000, 300), (3000, 3000), (500, 50_000)]
)
def test_thin_steep_rounded_or_fixed_mc_raises_no_alarm(rows, mc_rows):
    def columns(frame):
        return {n: torch.tensor(v.to_numpy()).float() for n, v in frame.assign(weight=1).items()}

    for seed in range(5):
        data, mc = events(rows, seed), events(mc_rows, seed + 100)
        steep = data.assign(t=-0.5 - np.random.default_rng(seed).exponential(0.15, rows) % 1.2)
        fixed = mc.assign(Q2=2.2, xB=0.26, t=-1.0)
        for pair in ((steep, mc), (data.round(1), mc), (data, mc.round(2)), (data, fixed)):
            assert find_gap(*map(columns, pair), MESONS["phi"]) is None


def test_repeated_events_and_files(tmp_path, monkeypatch):
    refused("100 events are repeated", pd.concat([DATA, DATA[:100]]))
    assert "row 3001 is the same event as data row 8 " in read(pd.concat([DATA, DATA[7:8]]))[1]
    for name in "ab":
        MC.to_parquet(tmp_path / f"{name}.parquet")
    refused(r"b.parquet: data row (\d+) .* row \1 of .*a.parquet", mc=f"{tmp_path}/*.parquet")
    monkeypatch.setattr(repeats, "_MOST_KEPT", 500)
    twice = settings() | {"run": settings()["run"] * 2}
    with pytest.raises(InputError, match=r"run 2.* run 1.* about [23],"):
        fit(twice)


def test_rounded_events_may_repeat_by_chance():
    data = (
        events(60_000, 2).drop(columns="t").round({"cos_theta": 1, "phi_decay": 1, "phi_prod": 1})
    )
    assert "repeated" not in read(data, run={"beam_polarization": 0})[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": DATA[:0]}, "there are no rows"),
        ({"cuts": "Q2 > 9"}, "3000 fail the cut 'Q2 > 9'"),
        ({"data": DATA.assign(weight=0)}, "3000 have a weight of 0"),
    ],
)
def test_a_run_without_events(change, message):
    (run,) = settings()["run"]
    with pytest.raises(InputError, match=f"run 2 has no events: .*{message}"):
        fit(settings() | {"run": [run, run | change]})


@pytest.mark.parametrize("odd", [-1, 0, 6.9e-310, 1e-38, -0.85, 1])
def test_odd_polarizations(odd):
    data = DATA.assign(beam_polarization=[odd, 0.8, 0.9] * 1000)
    refused(r"'beam_polarization' is .* row 1 \(and 999 more\)", data)
    data.loc[::3, "helicity"] = 0
    assert read(data)[0].run.beam_polarization == pytest.approx(0.85)
    assert read(mc=MC.assign(beam_polarization=odd))[0].run.beam_polarization == 0.85


def test_a_cut_may_not_remove_the_sidebands():
    data = DATA.assign(mass=[1.02, 1.02, 1.06] * 1000, weight=[1, 1, -0.5] * 1000)
    mc = MC.assign(mass=1.02)
    refused("mass_window hold 100% of the negative", data, mc, mass_window=[1.0, 1.04])
    refused("negative weights", data, mc, cuts="abs(mass - 1.02) < 0.02")
    assert read(data, mc, mass_window=[1.0, math.inf])[0].data["weight"].sum() == 1500
    accidentals = data.assign(weight=[1, 1, 1, -0.5] * 750)
    assert read(accidentals, mc, mass_window=[1.0, 1.04])[0].data["weight"].sum() == 1250


def test_a_background_file_is_subtracted(tmp_path):
    background = events(1000, 3).assign(helicity=[1, -1] * 500, weight=0.5)
    background.to_csv(tmp_path / "background.csv", index=False)
    expected = read(pd.concat([DATA.assign(weight=1), background.assign(weight=-0.5)]))[0].data
    for source in (background, tmp_path / "background.csv"):
        assert_close(read(run={"background": source})[0].data, expected)
        (run,) = load_analysis(settings(run={"background": source})).run
        assert json.dumps(run.model_dump()["background"]).endswith(('Frame"', '.csv"'))
    refused("give them as positive", run={"background": background.assign(weight=-0.5)})


def test_the_branching_ratio_is_the_pdgs_and_is_recorded():
    assert MESONS["phi"].branching_ratio == pytest.approx(0.501, abs=0.006)
    assert MESONS["omega"].branching_ratio == pytest.approx(0.892, abs=0.007)
    generated = {"events": 1e5, "Q2": [1.8, 2.6], "xB": [0.22, 0.3], "minus_t": [0.5, 1.7]}
    notes = read(run={"generated": generated, "luminosity": 1})[1]
    assert f"is {MESONS['phi'].branching_ratio:.6g}, by the PDG" in notes


@pytest.mark.parametrize("seed", range(10))
def test_listed_bins_of_any_shape(seed):
    random, listed = np.random.default_rng(seed), []
    for corners in np.sort(random.integers(-6, 7, (60, 2, 2))) / 6:
        new = dict(zip(("cos_theta", "phi_prod"), corners.tolist(), strict=True))
        if any(low == high for low, high in new.values()):
            continue
        pairs = combinations([*listed, new], 2)
        if any(all(a[n][0] < b[n][1] and b[n][0] < a[n][1] for n in a) for a, b in pairs):
            with pytest.raises(InputError, match=f"and {len(listed)} overlap"):
                load_analysis(settings(bin=[*listed, new]))
        else:
            listed.append(new)
    with open_events(load_analysis(settings(bin=listed))) as found:
        for number, ranges in enumerate(listed):
            inside = np.all([DATA[name].between(*edges) for name, edges in ranges.items()], 0)
            assert len(found.data[0].stored(number)) == inside.sum()

"""Events as analysts have them: formats, lab momenta, cuts, units and mistakes."""

import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import fit, in_memory, pulls, run_cli
from torch.testing import assert_close

from sbi_vm import InputError, generate_lab
from sbi_vm.amplitudes.events.columns import EventColumns
from sbi_vm.amplitudes.events.event_data import open_events
from sbi_vm.amplitudes.settings import load_analysis
from sbi_vm.io.lund import write_lund
from sbi_vm.io.root import write_root
from sbi_vm.io.tables import read_table
from sbi_vm.pseudodata.angle_files import to_frame
from sbi_vm.simulators.vector_meson.four_vectors import to_angles
from sbi_vm.simulators.vector_meson.kinematics import MESONS
from sbi_vm.simulators.vector_meson.lab_events import LabGenerator
from sbi_vm.simulators.vector_meson.runs import Run

PARTICLES = {
    "electron": (11, 0.000511),
    "proton": (2212, 0.938),
    "plus": (211, 0.14),
    "minus": (-211, 0.14),
}
MOMENTA = [f"{particle}_p{axis}" for particle in PARTICLES for axis in "xyz"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    return generate_lab(folder, file_format="parquet", meson="rho0", events=40_000, mc_factor=5)


@pytest.fixture
def settings(files):
    """One run and one bin, with few rows."""
    settings = in_memory(files)
    run = settings["run"][2]
    return settings | {
        "run": [run | {"data": run["data"][:1500].copy(), "mc": run["mc"][:12000].copy()}]
    }


def read(settings, number=0):
    with open_events(load_analysis(settings)) as events:
        (run,) = events.rows(number).runs
        return run, " ".join(events.notes())


def changed(settings, **changes):
    return settings | {"run": [settings["run"][0] | changes]}


def test_four_vectors_to_cross_sections(files):
    """The MC is flat, while the cross section falls steeply and events migrate between bins."""
    result = fit(files)
    assert not result.problems
    found = pulls(result.summary, files.parent)
    assert found.abs().max() < 4
    assert 0.6 < found.std() < 1.4
    assert result.diagnostics["feed_in"].min() > 0.02
    assert result.diagnostics["slope_t"].mean() == pytest.approx(2.2, abs=0.4)
    assert "nb/GeV²" in "".join(result.notes)


@pytest.mark.parametrize(("tier", "file_format"), [("longitudinal", "root"), ("full", "lund")])
def test_polarized_targets_from_lab_files(tier, file_format, tmp_path):
    arguments = ["--tier", tier, "--format", file_format, "--events", 24_000, "--mc-factor", 4]
    assert run_cli("generate", "-o", tmp_path, "--meson", "rho0", *arguments).exit_code == 0
    path = tmp_path / "analysis.toml"
    path.write_text(path.read_text().replace(", 1.1, 1.4, 1.7]", "]"))
    result = fit(path)
    assert not result.problems
    assert pulls(result.summary, tmp_path).abs().max() < 4
    assert result.bins[0].draws["im_U11"].quantile(0.01) > 0


def test_every_format_and_pattern_gives_the_same_rows(settings, tmp_path):
    data, expected = settings["run"][0]["data"], read(settings)[0].data
    write_lund(data, tmp_path / "all.lund", PARTICLES, 10.6)
    write_root(data[:700].rename(columns={"plus_px": "pip.x"}), tmp_path / "part1.root", "tree")
    write_root(data[700:], tmp_path / "part2.root", "tree")
    text = data.rename(columns=str.upper).to_csv(sep=";", decimal=",", index=False)
    (tmp_path / "all.csv").write_text(f"Run group A\n\n{text}\n;;\n", "utf-8-sig")
    pattern = f"{tmp_path}/part*.root:tree"
    for source in (tmp_path / "all.lund", tmp_path / "all.csv", pattern, [pattern, pattern]):
        columns = {"pip.x": "plus_px"} if ".root" in str(source) else {}
        found = read(changed(settings, data=source) | {"columns": columns})[0].data
        assert_close(found, expected, atol=2e-4, rtol=0)
    with pytest.raises(InputError, match="Did you mean 'tree'"):
        read(changed(settings, data=f"{tmp_path}/part1.root:tre"))
    with pytest.raises(InputError, match="no file matches"):
        read(changed(settings, data=f"{tmp_path}/none*.root"))
    shutil.copy(tmp_path / "all.csv", tmp_path / "fake.root")
    with pytest.raises(InputError, match="cannot be read"):
        read(changed(settings, data=tmp_path / "fake.root"))


def as_angles(settings):
    run, _ = read(settings)
    frames = [
        pd.DataFrame(rows).drop(columns="source_bin", errors="ignore")
        for rows in (run.data, run.mc)
    ]
    return changed(
        settings, data=frames[0].astype(float), mc=frames[1].astype(float), generated=None
    )


def in_both(settings, change):
    return changed(settings, **{key: change(settings["run"][0][key]) for key in ("data", "mc")})


def scaled(pattern, factor):
    return lambda frame: frame.assign(**frame.filter(regex=pattern) * factor)


@pytest.mark.parametrize(
    ("angles", "change", "remedy"),
    [
        (False, scaled("_p[xyz]", 1000), {"momentum_unit": "MeV"}),
        (True, scaled("^(Q2|t)", 1e6), {"momentum_unit": "MeV"}),
        (True, scaled("^phi", 180 / np.pi), {"angle_unit": "degrees"}),
        (
            False,
            lambda f: f.assign(helicity=(f.get("helicity", 1) + 1) / 2),
            {"helicity_coding": "0/1"},
        ),
        (
            False,
            lambda f: pd.concat([f, f[:1].assign(plus_pz=-10000)]),
            {"missing_values": [-10000]},
        ),
        (True, lambda f: pd.concat([f, f[:1].assign(t=-999)]), {"missing_values": [-999]}),
        (
            True,
            lambda f: pd.concat([f, f[:1].assign(phi_prod=np.nan)]),
            {"missing_values": [np.nan]},
        ),
    ],
)
def test_an_ambiguous_file_names_the_setting_that_resolves_it(settings, angles, change, remedy):
    settings = as_angles(settings) if angles else settings
    with pytest.raises(InputError, match=next(iter(remedy))):
        read(in_both(settings, change))
    found, notes = read(in_both(settings, change) | remedy)
    assert_close(found.data, read(settings)[0].data, atol=1e-4, rtol=0)
    assert ("1 hold a missing value" in notes) == ("missing_values" in remedy)


@pytest.mark.parametrize("angles", [False, True])
@pytest.mark.parametrize("energy", [7.546, 10_600])
def test_the_wrong_beam_energy_is_named(settings, angles, energy):
    with pytest.raises(InputError, match=f"beam_energy = {energy}"):
        read(changed(as_angles(settings) if angles else settings, beam_energy=energy))


def test_a_state_without_a_luminosity_is_named(settings):
    with pytest.raises(InputError, match=r"\(-1, 0\), which 'state_luminosity' does not list"):
        read(changed(settings, state_luminosity={"+": 1}))


def test_the_wrong_meson_is_named(settings):
    with pytest.raises(InputError, match="meson = 'phi'"):
        read(settings | {"meson": "phi"})


def test_rounding_and_either_range_of_azimuths_are_accepted(settings):
    settings = as_angles(settings)
    settings["run"][0]["data"].loc[0, "cos_theta"] = 1.0000000000000002
    wrapped = in_both(settings, lambda f: f.assign(**f.filter(like="phi") % (2 * np.pi), t=-f["t"]))
    found, expected = read(wrapped)[0].data, read(settings)[0].data
    assert found["cos_theta"][0] == 1
    assert_close(found["t"], expected["t"])
    assert_close(found["phi_prod"].sin(), expected["phi_prod"].sin())


def test_cuts_apply_to_both_files_and_every_row_is_counted(settings):
    cuts = {"cuts": ["abs(cos_theta) < 0.8 && !(W > 2.9)"], "mass_window": [0.6, 0.9]}
    run, notes = read(settings | cuts)
    assert max(rows["cos_theta"].abs().max() for rows in (run.data, run.mc)) < 0.8
    report = notes.partition("of 1500 rows, ")[2].partition(". the MC")[0]
    assert sum(int(part.split()[0]) for part in report.split("; ")) + len(run.data["t"]) == 1500
    with pytest.raises(InputError, match="The formula 'chi2 < 3' needs it"):
        read(settings | {"cuts": "chi2 < 3"})


def test_listed_bins_in_derived_columns(settings):
    del settings["bins"]
    ranges = [{"W": [0, 2.7], "t_prime": [0, 9]}, {"W": [2.7, 9], "t_prime": [0.2, 0.8]}]
    data = read(settings | {"bin": ranges}, 1)[0].data
    assert_close(data["W"], (0.93827**2 + data["Q2"] * (1 / data["xB"] - 1)).sqrt())
    assert data["W"].min() >= 2.7
    assert 0.2 <= data["t_prime"].min() < data["t_prime"].max() < 0.8
    with pytest.raises(InputError, match="overlap"):
        read(settings | {"bin": [ranges[0], ranges[0]]})


def test_transverse_momentum_is_that_of_the_meson_about_the_photon(settings):
    data = settings["run"][0]["data"]
    photon = np.array([0, 0, 10.6]) - data[MOMENTA[:3]].to_numpy()
    meson = data[MOMENTA[6:9]].to_numpy() + data[MOMENTA[9:]].to_numpy()
    expected = (np.cross(photon, meson) ** 2).sum(1) / (photon**2).sum(1)
    without_recoil = in_both(settings, lambda f: f.drop(columns=f.filter(like="proton").columns))
    found = read(without_recoil | {"bins": {"pT2": [0, 99]}})[0].data["pT2"]
    assert found.numpy() == pytest.approx(expected, abs=1e-4)
    events = LabGenerator(Run(10.6), "rho0").events(1500)
    frame = to_frame({name: events[name] for name in ("Q2", "xB", "t", "mass")})
    analysis = load_analysis(settings)
    derived = EventColumns(read_table(frame, ()), analysis, analysis.run[0])("pT2")
    assert derived == pytest.approx(to_angles(events, MESONS["rho0"], 10.6, 0)["pT2"], abs=1e-3)


def test_mc_from_a_model_has_the_same_normalization(files):
    settings = in_memory(files)
    run = settings["run"][2]
    recoil = np.sqrt((run["mc"].filter(regex="proton.*true") ** 2).sum(axis=1) + 0.93827**2)
    minus_t = 2 * 0.93827 * (recoil - 0.93827)
    kept = np.random.default_rng(0).random(len(minus_t)) < np.exp(0.5 - minus_t)
    count = run["generated"]["events"] * (1 - np.exp(-1.2)) / 1.2
    generated = run["generated"] | {"events": count, "density": "7 * exp(t)"}
    model = run | {"mc": run["mc"][kept].assign(radiative_weight=0.8), "generated": generated}
    flat, shaped = (read(settings | {"run": [r]})[0].mc["weight"].sum() for r in (run, model))
    assert shaped / flat == pytest.approx(0.8, rel=0.02)


def test_beam_conditions_of_each_event(settings):
    expected = read(settings)[0]
    each = in_both(settings, lambda f: f.assign(beam_energy=10.6))
    each["run"][0]["data"] = each["run"][0]["data"].assign(beam_polarization=[0.8, 0.9] * 750)
    found = read(
        changed(each, beam_energy=9.0, beam_polarization=0, generated=None, luminosity=None)
    )[0]
    assert_close(found.data["epsilon"], expected.data["epsilon"])
    assert found.run.beam_polarization == pytest.approx(0.85, abs=0.01)
    with pytest.raises(InputError, match="beam energy for each event"):
        read(changed(settings, data=each["run"][0]["data"]))


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os').remove('x')",
        "Q2.__class__",
        "open('x', 'w')",
        "[x for x in Q2]",
        "(lambda: 1)()",
        "Q2[0]",
        "'text'",
        "sqrt(Q2, out=Q2)",
        "(Q2 := 1)",
        "(" * 400 + "1",
    ],
)
def test_a_cut_cannot_run_code(settings, text):
    with pytest.raises(InputError, match="key 'cuts'"):
        load_analysis(settings | {"cuts": [text]})

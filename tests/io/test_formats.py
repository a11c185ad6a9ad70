"""The same events, in every layout that experiments keep them in."""

import bz2
import gzip
import lzma
import random
import sys
import tomllib
from pathlib import Path

import awkward as ak
import numpy as np
import oxihipo
import pandas as pd
import pyhepmc
import pytest
import uproot
from helpers import run_cli

from sbi_vm import InputError
from sbi_vm.amplitudes.events.requests import event_request
from sbi_vm.amplitudes.settings import load_analysis
from sbi_vm.io import hepmc, lund, tables
from sbi_vm.io.sources import expand
from sbi_vm.io.tables import Request, read_table, whole_table

PIDS = {"electron": 11, "proton": 2212, "plus": 321, "minus": -321}
AXES = ("px", "py", "pz")
NAMES = [f"{particle}_{axis}" for particle in PIDS for axis in AXES]
EVENTS = 40
MOMENTA = np.random.default_rng(0).normal(size=(EVENTS, 4, 3)).round(4)


def particles():
    """In any order, with photons, and with a second K⁺ in the last event."""
    generator, events = random.Random(0), []
    for number, momenta in enumerate(MOMENTA.tolist()):
        rows = [(pid, *p) for pid, p in zip(PIDS.values(), momenta, strict=True)]
        rows += [(22, 1.0, 1.0, 1.0)] * (number % 3) + [(321, 0.0, 0.0, 1.0)] * (
            number == EVENTS - 1
        )
        generator.shuffle(rows)
        events.append([dict(zip(("pid", *AXES), row, strict=True)) for row in rows])
    return ak.Array(events)


LISTS = particles()
COLUMNS = {name: LISTS[name] for name in LISTS.fields}


@pytest.fixture(autouse=True)
def _small_parts(monkeypatch):
    monkeypatch.setattr(tables, "_CHUNK_ROWS", 16)
    monkeypatch.setattr(lund, "_CHUNK_LINES", 50)
    monkeypatch.setattr(hepmc, "_CHUNK_CHARACTERS", 500)


def read(source, is_mc=False, **settings):
    run = {"data": source, "mc": "", "beam_energy": 10.6}
    analysis = load_analysis({"meson": "phi", "run": [run], **settings})
    request = event_request(analysis, analysis.run[0], is_mc)
    return pd.concat(whole_table(one, request, 1000).frame for one in expand(analysis.run[0].data))


def assert_events(frame, suffix=""):
    found = frame[[name + suffix for name in NAMES]].to_numpy()
    np.testing.assert_allclose(found[:-1], MOMENTA.reshape(EVENTS, -1)[:-1], atol=1e-6)
    if "exclusive" in frame:
        assert frame["exclusive"].tolist() == [True] * (EVENTS - 1) + [False]


def write_tree(path, branches, name="events"):
    with uproot.recreate(path) as file:
        file.mktree(name, branches)
    return path


def lund_text(first_index=1, header="1 1 0 -0.85 11 10.6 2212 0 1"):
    lines = []
    for event in LISTS.to_list():
        rows = [(21, 11, 0, 0, 10.6), *((1, *p.values()) for p in event)]
        lines.append(f"  {len(rows)} {header}")
        for index, (status, pid, *p) in enumerate(rows, first_index):
            lines.append(
                f"{index} 0. {status} {pid} 0 0 {' '.join(map('{:.5E}'.format, p))} 1 1 0 0 0"
            )
    return "\n".join(lines) + "\n"


def test_lists_of_particles_in_root_parquet_and_a_dataframe(tmp_path):
    frame = pd.DataFrame({name: values.to_list() for name, values in COLUMNS.items()})
    frame.to_parquet(tmp_path / "lists.parquet")
    for source in (write_tree(tmp_path / "lists.root", COLUMNS), tmp_path / "lists.parquet", frame):
        assert_events(read(source))
    found = read(frame, cuts="pid[minus_index] < pz[0]")
    assert set(found["pid[minus_index]"]) == {-321}
    assert found["pz[0]"].tolist() == LISTS["pz"][:, 0].to_list()
    with pytest.raises(InputError, match="'pid' and 'px' differ in length"):
        read(frame.assign(px=frame["px"].str[1:]))


def test_nested_fields_in_rntuple_and_parquet(tmp_path):
    vectors = {
        name: ak.zip(dict(zip(AXES, MOMENTA[:, number].T.copy(), strict=True)))
        for number, name in enumerate(PIDS)
    }
    records = ak.zip({"rec": ak.zip({"tracks": LISTS}, depth_limit=1), **vectors}, depth_limit=1)
    with uproot.recreate(tmp_path / "n.root") as file:
        file.mkrntuple("events", records)
    ak.to_parquet(records, tmp_path / "n.parquet", extensionarray=False)
    mapping = {"rec.tracks": "particles_true", "rec.tracks.pid": "pid_true"}
    for name in ("n.root", "n.parquet"):
        found = read(tmp_path / name, is_mc=True, columns=mapping)
        assert_events(found)
        assert_events(found, "_true")


def test_arrays_in_a_fixed_order(tmp_path):
    order = ["electron", "proton", "plus", "minus"]
    kin = {
        f"{axis.title()}_FinalState": ak.from_regular(MOMENTA[..., n].copy())
        for n, axis in enumerate(AXES)
    }
    path = write_tree(tmp_path / "a.root", kin | {"Weight": np.full(EVENTS, 0.5)}, "kin")
    assert_events(found := read(path, final_state=order))
    assert set(found["weight"]) == {0.5}
    with pytest.raises(InputError, match=r"has 4 particles .* names 3"):
        read(path)
    fixed = {f"p_{axis}": MOMENTA[..., n].copy() for n, axis in enumerate(AXES)}
    path = write_tree(tmp_path / "b.root", fixed | {"best": np.full(EVENTS, 3)})
    columns = {"p[0]": "electron", "p[1]": "proton", "p[2]": "plus", "p[best]": "minus"}
    assert_events(found := read(path, columns=columns, cuts="p_px[7] > p[2].Pz()"))
    assert found["p_px[7]"].isna().all()
    assert found["p[2].Pz()"].equals(found["plus_pz"])


OBJECTS = Path(__file__).parents[1] / "data/objects.root"


@pytest.mark.parametrize(
    "name",
    ["whole", "split", "dotted", "three", "math", "dotted_math"]
    + [f"{name}[0]" for name in ("clones", "split_clones", "threes", "maths")],
)
def test_vectors_as_root_writes_them(name):
    found = read(OBJECTS, columns={name: "plus"})
    assert found[NAMES[6:9]].to_numpy().tolist() == [[i, 2, 3] for i in range(20)]


def test_leaf_lists_and_objects_as_particles():
    columns = {"kin.Q2": "Q2", "kin.p[2]": "mass", "clones": "particles"}
    found = read(OBJECTS, columns=columns)[["Q2", "mass", "electron_px", "plus_px"]]
    assert found.to_numpy().tolist() == [[i + 1, 3, i, i + 1] for i in range(20)]
    with pytest.raises(InputError, match="lists of lists"):
        read(OBJECTS, cuts="hits[0] > 0")


def test_cycles_and_friends(tmp_path):
    with uproot.recreate(path := tmp_path / "a.root") as file:
        for value in (1.0, 2.0):
            file.mktree("events", {"Q2": np.full(EVENTS, value), "weight": np.ones(EVENTS)})
    assert [read(f"{path}{tree}")["Q2"].mean() for tree in ("", ":events;1", ":events;2")] == [
        2,
        1,
        2,
    ]
    write_tree(tmp_path / "w.root", {"weight": np.arange(EVENTS * 1.0)}, "w")
    friends = {"file": path, "friends": [f"{tmp_path}/w*.root:w"]}
    assert read(friends)["weight"].tolist() == list(range(EVENTS))
    write_tree(tmp_path / "w.root", {"weight": np.ones(3)}, "w")
    with pytest.raises(InputError, match="has 3 entries, but"):
        read(friends)


@pytest.mark.parametrize("mark", [b"HIPO", b"HREC"])
def test_hipo(tmp_path, mark, monkeypatch):
    helicity = ak.Array([[]] + [[-1], [1], [9]] * 13)
    with oxihipo.create(str(path := tmp_path / "a.hipo")) as file:
        for bank in ("REC::Particle", "MC::Particle"):
            file.new_bank(bank, {"pid": "I", "px": "F", "py": "F", "pz": "F"})
        file.new_bank("REC::Event", {"helicity": "B"})
        banks = {"REC::Particle": COLUMNS, "MC::Particle": COLUMNS}
        file.extend(banks | {"REC::Event": {"helicity": helicity}})
    path.write_bytes(mark + path.read_bytes()[4:])
    assert_events(found := read(path, is_mc=True))
    assert_events(found, "_true")
    assert found["helicity"].tolist() == [0] + [-1, 1, 0] * 13
    monkeypatch.delitem(sys.modules, "sbi_vm.io.hipo")
    monkeypatch.setitem(sys.modules, "oxihipo", None)
    with pytest.raises(InputError, match=r"pip install 'sbi-vm\[hipo\]'"):
        read(path)


def test_hepmc(tmp_path):
    with pyhepmc.open(path := tmp_path / "a.hepmc", "w") as file:
        for number, final in enumerate(LISTS.to_list()):
            event, vertex = pyhepmc.GenEvent(pyhepmc.Units.MEV), pyhepmc.GenVertex()
            event.event_number, event.weights = number, [0.25]
            for pid, pz in ((11, -18e3), (2212, 275e3)):
                vertex.add_particle_in(pyhepmc.GenParticle((0, 0, pz, abs(pz)), pid, 4))
            for p in final:
                momentum = (*(1000 * p[axis] for axis in AXES), 1e4)
                vertex.add_particle_out(pyhepmc.GenParticle(momentum, p["pid"], 1))
            event.add_vertex(vertex)
            file.write(event)
    assert_events(found := read(path))
    assert found[["beam_pz", "target_pz", "weight"]].mean().tolist() == [-18, 275, 0.25]
    text = path.read_text()
    for damaged in (text[: text.index("E 30 ")], text.replace("E 30 1 6", "E 30 1 9")):
        path.write_text(damaged)
        with pytest.raises(InputError, match="cannot be read as HepMC"):
            read(path)


@pytest.mark.parametrize(
    ("name", "pack", "text"),
    [
        ("a.dat", bytes, lund_text()),
        ("a.txt", bytes, lund_text(0).replace("E", "D")),
        ("a.txt.gz", gzip.compress, lund_text(header="1 1 0 -1" + " 0.5" * 40)),
        ("a.lund.bz2", bz2.compress, lund_text(header="1 1 0 -1" + " 0.5" * 9)),
        ("a.dat.xz", lzma.compress, "# a title\n" + lund_text().replace("\n", "\r\n\r\n")),
    ],
    ids=range(5),
)
def test_lund_by_any_name(tmp_path, name, pack, text):
    (tmp_path / name).write_bytes(pack(text.encode()))
    assert_events(found := read(tmp_path / name))
    assert set(found["helicity"]) == {-1}


def test_a_table_of_many_columns_is_not_lund(tmp_path):
    rows = np.column_stack([np.arange(4, 0, -1), *[np.full(4, 11)] * 14])
    np.savetxt(tmp_path / "a.dat", rows, header="Q2 " + " ".join("abcdefghijklmn"))
    assert read(tmp_path / "a.dat")["Q2"].tolist() == [4, 3, 2, 1]


def test_any_damage_to_lund_gives_events_or_a_message(tmp_path):
    generator, path, refused = random.Random(0), tmp_path / "a.lund", 0
    lines = lund_text().splitlines()[:21]
    for number in range(len(lines)):
        path.write_text("\n".join(lines[:number] + lines[number + 1 :]))
        with pytest.raises(InputError, match=r"should be|ends within"):
            read(path)
    junk = ["nan", "inf", "-1", "1e400", "0", "2.5", "x", "#", "\n", "", "\0", "1,5", "9" * 30]
    for _ in range(300):
        words = " \n ".join(lines).split(" ")
        for _ in range(generator.randint(1, 3)):
            words[generator.randrange(len(words))] = generator.choice(junk)
        path.write_text(" ".join(words))
        try:
            assert len(read(path)) == 3
        except InputError:
            refused += 1
    assert 30 < refused < 270


def test_a_parquet_data_set_keeps_its_partition_keys(tmp_path):
    frame = pd.DataFrame({"Q2": [1.0, 2, 3], "weight": [-0.5, 1, 1], "ok": [True, None, False]})
    frame.to_parquet(folder := tmp_path / "events.parquet", partition_cols=["weight"])
    (folder / "_SUCCESS").touch()
    for source in (folder, f"{folder}/*/*.parquet"):
        assert read(source)[["Q2", "weight"]].to_numpy().tolist() == [[1, -0.5], [2, 1], [3, 1]]
    np.testing.assert_array_equal(read_table(folder, ["ok"]).numbers("ok"), [1, np.nan, 0])


def test_case_tells_columns_apart_and_a_mapping_wins():
    frame = pd.DataFrame({"phi": [1.0], "Phi": [2.0], "Q2": [3.0], "q2_fit": [4.0], "psi": [0.25]})
    columns = {"phi": "phi_decay", "Phi": "phi_prod", "Q2_FIT": "Q2", "phi - psi": "phi_spin"}
    expected = {"phi_decay": 1, "phi_prod": 2, "Q2": 4, "phi_spin": 0.75}
    assert read(frame, columns=columns).iloc[0].to_dict() == expected
    with pytest.raises(InputError, match="more than one column stands for 'phi_prod'"):
        read(frame, columns={"PHI": "phi_prod", "phi": "phi_prod", "psi": "phi_prod"})


def test_damaged_files_are_named_as_such(tmp_path):
    whole = write_tree(tmp_path / "a.root", {"Q2": np.arange(1000.0) % 7}).read_bytes()
    with uproot.open(tmp_path / "a.root") as file:
        basket, keys = int(file["events/Q2"].member("fBasketSeek")[0]) + 100, file.fSeekKeys
    with uproot.recreate(tmp_path / "a.root") as file:
        file["histogram"] = np.histogram([1.0])
    pd.DataFrame({"Q2": [1.0]}).to_parquet(tmp_path / "a.parquet")
    unclosed = whole[:400].replace(keys.to_bytes(4), bytes(4)) + whole[400:]
    for name, content, message in [
        ("a.root", None, "has no tree: it holds only histogram"),
        ("a.root", whole[:-500], "is cut short"),
        ("a.root", unclosed, "was never closed"),
        ("a.root", whole[:basket] + bytes(30) + whole[basket + 30 :], "It is corrupt"),
        ("a.root", b"", "it is empty"),
        ("a.root.gz", gzip.compress(whole), "Unpack it first"),
        ("a.parquet", (tmp_path / "a.parquet").read_bytes()[:-9], "cut short or was never closed"),
        ("a.csv.gz", gzip.compress(b"Q2,t\n" + b"1,2\n" * 99_999)[:-30], "cut short"),
        ("a.csv.gz", b"Q2,t\n1,2\n", "cannot be read as a compressed file"),
        ("a.hipo", b"HIPO" + bytes(500), "cannot be read as HIPO"),
    ]:
        if content is not None:
            (tmp_path / name).write_bytes(content)
        with pytest.raises(InputError, match=f"{name}.*{message}"):
            read(tmp_path / name)


def test_limits_hold_for_compressed_files(tmp_path):
    path = tmp_path / "a.csv.gz"
    # What follows the limit is never reached, or it would be reported as cut short.
    path.write_bytes(gzip.compress(b"Q2,t\n" + (b"1," + b"2" * 13 + b"\n") * 2**21, 1)[:-30])
    with pytest.raises(InputError, match="at most 1,000"):
        whole_table(path, Request(["Q2"]), 1000)
    path.write_bytes(gzip.compress(b"Q2,t\n" + b"1" * 2**24, 1))
    with pytest.raises(InputError, match="a line has over"):
        read_table(path, ["Q2"])


def test_inspect_gives_settings_to_start_from(tmp_path):
    with uproot.recreate(path := tmp_path / "a.root") as file:
        file.mktree("runs", {"number": np.arange(3)})
        file.mktree("events", COLUMNS | {"sWeight": np.ones(EVENTS)})
    text = run_cli("inspect", path).stdout
    assert f"# {path}:runs (ROOT)" in text
    assert " ".join(text.split()).count("pid (list) → pid") == 1
    settings = tomllib.loads(text)
    assert settings["columns"] == {"sWeight": "weight"}
    assert_events(read(settings["run"][0]["data"], meson=settings["meson"]))
    assert run_cli("inspect", tmp_path / "absent.root").exit_code == 2

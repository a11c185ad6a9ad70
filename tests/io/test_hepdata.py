"""SDME tables as HEPData and people write them."""

import gzip
import random

import numpy as np
import pandas as pd
import pytest
import yaml

from sbi_vm import InputError
from sbi_vm.amplitudes.events.sdme_table import read_sdmes


def bins(tmp_path, text, name="table.csv", epsilon=0.8):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    table = read_sdmes(tmp_path / name, None, epsilon)
    return [table.load(number) for number in range(len(table.points))], " ".join(table.notes)


@pytest.mark.parametrize(
    ("errors", "expected"),
    [
        ({"stat": 0.03, "sys": 0.04, "total": 0.05}, 0.05),
        ({"stat": 0.03, "Total uncertainty": 0.05}, 0.05),
        ({"stat+sys": 0.05, "sys": 0.04}, 0.05),
        ({"tot": 0.05}, 0.05),
        ({"stat": 0.03, "sys,a": 0.032, "sys,b": 0.024, "sys,total": 0.04}, 0.05),
        ({"stat": 0.03, "model": 0.04}, 0.05),
    ],
)
def test_a_total_error_is_not_added_to_its_parts(tmp_path, errors, expected):
    header = ",".join(f'"{label} +","{label} -"' for label in errors)
    cells = ",".join(f"{size},-{size}" for size in errors.values())
    (only,), _ = bins(tmp_path, f"#: name: T\nQ2,r04_00,{header}\n2,0.4,{cells}\n")
    assert only.measured["error"].item() == pytest.approx(expected)


DESCRIBED = r"""#: name: Table 1
#: description: The "elements; first, $r^{04}_{00}$
then, 2, $r^{1}_{11}$
#: data_file: data1.yaml
#: keyword observables: SDME, r5_00
SDME,Value,stat +,stat -
$r^{1}_{00}$,0.1,0.02,-0.02
$\mathrm{Re}\;r^{5}_{10}$,0.15,0.01,-0.01
"""


@pytest.mark.parametrize("name", ["table.csv", "table.csv.gz"])
def test_descriptions_and_latex_are_only_text(tmp_path, name):
    content = gzip.compress(DESCRIBED.encode()) if "gz" in name else DESCRIBED.encode("utf-16")
    (only,), _ = bins(tmp_path, content, name)
    assert only.measured["value"].to_dict() == {"r1_00": 0.1, "re_r5_10": 0.15}


@pytest.mark.parametrize("t", ["ABS(T) [GEV**2]", "$|t|$ (GeV$^2$)", "-T IN GEV**2"])
@pytest.mark.parametrize("last", ["inf,0.6,inf", "> 0.6,,", "-,0.6,"])
def test_open_ended_bins_in_t(tmp_path, t, last):
    text = f"#: name: T\n{t},{t} LOW,{t} HIGH,r04_00,stat +,stat -\n"
    found, _ = bins(tmp_path, text + f"0.4,0.2,0.6,0.3,0.1,-0.1\n{last},0.5,0.1,-0.1\n")
    assert [one.kinematics["minus_t"] for one in found] == [0.4, 0.6]


def variable(name, values, target=None, error=None):
    errors = {"errors": [{"label": "stat", "symerror": error}]} if error else {}
    return {
        "header": {"name": name},
        "qualifiers": [{"name": "RE", "value": f"E {target} --> E {target} RHO0"}] * bool(target),
        "values": [{"value": value, **errors} for value in values],
    }


TWO_TARGETS = yaml.dump(
    {
        "independent_variables": [
            {
                "header": {"name": "Q**2"},
                "values": [{"low": 1, "high": 2}, {"low": 2, "high": np.inf}],
            }
        ],
        "dependent_variables": [
            variable(r"$\langle Q^2 \rangle$", [1.4, 3.1], "P"),
            variable("⟨Q²⟩", [1.3, 3.1], "DEUT"),
            variable(r"$\epsilon$", [0.8, 0.7]),
            variable("$r^{04}_{00}$", [0.3, 0.4], "P", 0.02),
            variable("$r^{04}_{00}$", [0.35, 0.45], "DEUT", 0.02),
        ],
    }
)


def test_mean_kinematics_and_two_targets(tmp_path):
    found, notes = bins(tmp_path, TWO_TARGETS, "table.yaml", None)
    assert [(*one.kinematics.values(), one.measured["value"].item()) for one in found] == [
        (1.4, 0.8, 0, 0.3),
        (3.1, 0.7, 0, 0.4),
        (1.3, 0.8, 1, 0.35),
        (3.1, 0.7, 1, 0.45),
    ]
    assert "1 = E DEUT --> E DEUT RHO0" in notes


@pytest.mark.parametrize(
    "text",
    [
        "SDME,proton,stat +,stat -,deuteron,stat +,stat -\nr04_00,0.3,.1,-.1,0.4,.2,-.2",
        "W,r04_00 (proton),e +,e -\n5,0.3,.1,-.1\n\nW,r04_00 (deuteron),e +,e -\n5,0.4,.2,-.2",
        "#: TARGET,H,,,D\nW,r04_00,e +,e -,r04_00,e +,e -\n5,0.3,.1,-.1,0.4,.2,-.2",
    ],
)
def test_proton_and_deuteron_columns(tmp_path, text):
    found, _ = bins(tmp_path, "#: name: T\n" + text)
    assert [one.measured.loc["r04_00"].tolist() for one in found] == [[0.3, 0.1], [0.4, 0.2]]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [("sys", "syst"), ("Syst. err", "syst"), ("Q^2 [GeV^2]", "Q2"), ("-t", "minus_t")],
)
def test_a_near_miss_is_refused_and_other_columns_are_named(theirs, ours):
    table = pd.DataFrame({"sdme": ["r04_00"], "value": 0.4, "stat": 0.1, "source": "a paper"})
    assert "not used: source." in read_sdmes(table, None, 0.8).notes[0]
    with pytest.raises(InputError, match=f"looks like '{ours}'"):
        read_sdmes(table.assign(**{theirs: 0.2}), None, 0.8)


@pytest.mark.parametrize(
    ("name", "text"), [("t.csv", DESCRIBED), ("t.yaml", TWO_TARGETS)], ids=["csv", "yaml"]
)
def test_any_damage_gives_a_table_or_a_message(tmp_path, name, text):
    generator, read = random.Random(0), 0
    junk = [
        *"\n,;:-\"'[]{}#%.&*\0\r",
        "",
        "nan",
        ".inf",
        "1e999",
        "null",
        "[]",
        " +",
        "r04_00",
        "Q2",
    ]
    for _ in range(500):
        damaged = text
        for _ in range(generator.randint(1, 3)):
            start = generator.randrange(len(damaged))
            end = start + generator.choice([0, 1, 4, 30])
            damaged = damaged[:start] + generator.choice(junk) + damaged[end:]
        try:
            found, _ = bins(tmp_path, damaged, name, None if "yaml" in name else 0.8)
        except InputError:
            continue
        assert all(np.isfinite(one.measured).all(axis=None) for one in found)
        read += 1
    assert 10 < read < 490

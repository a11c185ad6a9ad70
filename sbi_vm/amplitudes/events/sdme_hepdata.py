"""Finding SDMEs and their kinematics among the names that HEPData tables use."""

import math
import re
from pathlib import Path
from typing import Any

import pandas as pd

from sbi_vm.errors import InputError
from sbi_vm.io.hepdata import Point, is_hepdata, read_hepdata
from sbi_vm.simulators.vector_meson.observables import SDME_NAMES

__all__ = ["is_hepdata", "read_hepdata_sdmes"]

_KINEMATICS = {"q2": "Q2", "w": "W", "xb": "xB", "xbj": "xB", "x": "xB", "t": "t", "-t": "minus_t"}
_KINEMATICS |= dict.fromkeys(("t'", "-t'", "tprime", "-tprime"), "t_prime") | {"pt2": "pT2"}
_KINEMATICS |= dict.fromkeys(("epsilon", "varepsilon", "eps", "ε"), "epsilon") | {
    "minust": "minus_t"
}


def _plain(name: Any) -> str:
    """Without units, LaTeX and letter case, and with a superscript before a subscript."""
    name = re.sub(r"(_\{?[-−{}\d]+)(\^\{?\d+\}?)", r"\2\1", str(name))
    text = re.sub(r"\[.*\]| IN GEV.*|\\(mathrm|rm|text|operatorname|langle|rangle)", "", name)
    return re.sub(r"[^\w'+-]|_", "", text.replace("−", "-")).lower()


# Whether an element is real or imaginary follows from its indices, so the prefix is optional.
_SDMES = {
    _plain(spelling).replace("m1", minus): name
    for name in SDME_NAMES
    for spelling in (name, name.removeprefix("re_").removeprefix("im_"), f"re_{name}")
    for minus in ("-1", "m1")
}


def _sdme(point: Point) -> str | None:
    found = (_SDMES.get(_plain(text)) for text in (point.name, *point.context.values()))
    return next(filter(None, found), None)


def _mean(value: Any) -> Any:
    """Of a range such as '1.0 TO 1.3 GeV^2'; a single number loses only its unit."""
    number = r"(-?[\d.]+(?:e[-+]?\d+)?)"
    found = re.match(rf"\s*{number}(?:\s*(?:to|-|–)\s*{number})?", str(value), re.IGNORECASE)
    return (float(found[1]) + float(found[2] or found[1])) / 2 if found else value


def read_hepdata_sdmes(path: str | Path) -> tuple[pd.DataFrame, list[str]]:
    """The columns of an SDME table, and notes on what was not understood."""
    rows, others = [], []
    for point in read_hepdata(path):
        if (name := _sdme(point)) is None:
            others.append(point.name)
            continue
        known = {_KINEMATICS.get(_plain(key)): _mean(value) for key, value in point.context.items()}
        known.pop(None, None)
        errors = [(label.lower().startswith("sys"), size) for label, size in point.errors.items()]
        stat, syst = (
            math.hypot(*(e for s, e in errors if s == wanted)) for wanted in (False, True)
        )
        rows.append({**known, "sdme": name, "value": point.value, "stat": stat, "syst": syst})
    listed = ", ".join(list(dict.fromkeys(others))[:10])
    if not rows:
        raise InputError(
            f"{path}: no SDME was found among its variables ({listed}). They must be named like "
            "'r^{04}_{00}' or 'Re r^5_{10}', in a header, a qualifier or a column."
        )
    notes = ["Asymmetric errors were averaged, and ranges replaced by their middles."]
    notes += [f"{len(others)} values are not SDMEs, and were not used: {listed}."] * bool(others)
    return pd.DataFrame(rows), notes

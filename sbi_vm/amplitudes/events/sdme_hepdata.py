"""Finding SDMEs and their kinematics among the names that HEPData tables use."""

import math
import re
import unicodedata
from collections import defaultdict
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from sbi_vm.errors import InputError, listed
from sbi_vm.io.hepdata import Point, is_hepdata, read_hepdata
from sbi_vm.simulators.vector_meson.observables import SDME_NAMES

__all__ = ["is_hepdata", "read_hepdata_sdmes"]

_SPELLINGS = {
    "Q2": ("q2",),
    "W": ("w",),
    "xB": ("xb", "xbj", "x"),
    "t": ("t",),
    "minus_t": ("-t", "minust", "abst"),
    "t_prime": tuple(
        sign + t for sign in ("", "-", "abs") for t in ("t'", "tprime", "tp", "t-tmin")
    ),
    "pT2": ("pt2",),
    "epsilon": ("epsilon", "varepsilon", "eps", "ε"),
}
_KINEMATICS = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings}
_MEAN = re.compile(
    r"\\langle|\\rangle|\\overline|\\bar\b|[<>⟨⟩〈〉]|\bmean\b|\baverage\b", re.IGNORECASE
)
_UNIT = re.compile(r"(\[|\(\s*(?=\W*(mathrm|rm|text)?\W*[GM]eV)| IN (?=[GM]EV)).*", re.IGNORECASE)
_TARGET = re.compile(r"[\s,(]+(proton|deuteron|hydrogen|deuterium|p|d|H|D)\)?\s*$", re.IGNORECASE)
_NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|inf(?:inity)?)"
_RANGE = re.compile(rf"[\s<>=≤≥~$]*({_NUMBER})(?:\s*(?:to|-|–)\s*({_NUMBER}))?", re.IGNORECASE)
_OF_THE_TARGET = ("re", "reaction", "target")


@lru_cache(4096)
def _plain(name: str) -> str:
    """Without units, means, LaTeX and letter case, and with a superscript before a subscript."""
    name = _MEAN.sub("", _UNIT.sub("", unicodedata.normalize("NFKC", name.replace("′", "'"))))
    name = re.sub(r"(_\{?[-{}\d]+)(\^\{?\d+\}?)", r"\2\1", name).replace("|", "abs", 1)
    name = re.sub(r"\\(math\w\w|rm|text|operatorname|left|right|quad)", "", name)
    return re.sub(r"[^\w'+-]|_", "", name).lower()


# Whether an element is real or imaginary follows from its indices, so the prefix is optional.
_SDMES = {
    _plain(spelling).replace("m1", minus): name
    for name in SDME_NAMES
    for spelling in (name, name.removeprefix("re_").removeprefix("im_"), f"re_{name}")
    for minus in ("-1", "m1")
}


class _Entry(NamedTuple):
    """A point, with what it measures taken out of its `row` and `context`."""

    subject: str
    row: frozenset[tuple[str, str]]
    context: dict[str, str]
    point: Point


def _entry(point: Point) -> _Entry | None:
    """The name of an SDME or a kinematic variable is a header, a row's or a qualifier's value."""
    target = _TARGET.search(point.name)
    header = point.name[: target.start()] if target else point.name
    context = point.qualifiers | point.row | {"": header}
    context |= {"target": target[1]} if target else {}
    places = [(_SDMES, ["", *point.row, *point.qualifiers]), (_KINEMATICS, [*point.row, ""])]
    if _plain(header) in _KINEMATICS and not point.errors:
        places.insert(0, (_KINEMATICS, [""]))
    for names, keys in places:
        for key in keys:
            if subject := names.get(_plain(context[key])):
                del context[key]
                row = frozenset(item for item in point.row.items() if item[0] != key)
                return _Entry(subject, row, context, point)
    return None


def _middle(text: str) -> Any:
    """Of a range such as '1.0 TO 1.3 GeV^2', or the finite edge of an open one."""
    found = _RANGE.match(text)
    edges = [
        e for e in map(float, filter(None, found.groups() if found else ())) if math.isfinite(e)
    ]
    return sum(edges) / len(edges) if edges else text


def _kinematics(context: dict[str, str]) -> dict[str, Any]:
    """A mean wins over the range of the same variable."""
    keys = sorted(context, key=lambda key: bool(_MEAN.search(key)))
    return {_KINEMATICS[_plain(k)]: _middle(context[k]) for k in keys if _plain(k) in _KINEMATICS}


def _errors(errors: dict[str, float]) -> tuple[float, float]:
    """Statistical and systematic. A total replaces its parts, and is never added to them."""
    kinds = defaultdict(list)
    for label, size in errors.items():
        stat, syst = (word in label.lower() for word in ("stat", "sys"))
        is_total = bool(
            re.search(r"\b(tot|total|combined|overall)\b", label.lower().replace("_", " "))
        )
        if stat == syst and (stat or is_total):
            kinds["total"].append(size)
        else:
            is_stat = stat and not label.lower().startswith("sys")
            kinds[
                "stat" if is_stat else "other" if not syst else "all syst" if is_total else "syst"
            ].append(size)
    sizes = {kind: math.hypot(*found) for kind, found in kinds.items()}
    syst_size = sizes.get("all syst", sizes.get("syst", 0.0))
    if "total" not in sizes:
        if "stat" not in sizes:
            return sizes.get("other", 0.0), syst_size
        return sizes["stat"], math.hypot(syst_size, sizes.get("other", 0.0))
    if "stat" in sizes:
        return sizes["stat"], _rest(sizes["total"], sizes["stat"])
    return _rest(sizes["total"], syst_size), syst_size


def _rest(total: float, part: float) -> float:
    return math.sqrt(max((total - part) * (total + part), 0))


def _sample_keys(entries: list[_Entry]) -> list[str]:
    """What tells measurements at the same kinematics apart, such as their target."""
    alike = defaultdict(list)
    for entry in entries:
        alike[entry.subject, frozenset(_kinematics(entry.context).items())].append(entry.context)
    targets = [{k: v for k, v in e.context.items() if _plain(k) in _OF_THE_TARGET} for e in entries]
    keys = {
        key
        for contexts in (*alike.values(), targets)
        for key in set().union(*contexts)
        if len({context.get(key) for context in contexts}) > 1
    }
    return sorted(keys)


def read_hepdata_sdmes(path: str | Path) -> tuple[pd.DataFrame, list[str]]:
    """The columns of an SDME table, and notes on what was not understood."""
    sdmes, means, others = list[_Entry](), defaultdict[frozenset, list[_Entry]](list), []
    for point in read_hepdata(path):
        if (entry := _entry(point)) is None:
            others.append(point.name)
        else:
            (sdmes if entry.subject in SDME_NAMES else means[entry.row]).append(entry)
    names = listed(dict.fromkeys(others), 10)
    if not sdmes:
        raise InputError(
            f"{path}: no SDME was found among its variables ({names}). They must be named like "
            "'r^{04}_{00}' or 'Re r^5_{10}', in a header, a qualifier or a column."
        )
    rows, keys = [], _sample_keys(sdmes)
    for entry in sdmes:
        row = _kinematics(entry.context) | _own_means(entry, means[entry.row], path)
        row |= {"sample": ", ".join(filter(None, map(entry.context.get, keys)))} if keys else {}
        stat, syst = _errors(entry.point.errors)
        rows.append(
            row | {"sdme": entry.subject, "value": entry.point.value, "stat": stat, "syst": syst}
        )
    notes = [
        "Asymmetric errors were averaged, and ranges replaced by their middles or finite edges."
    ]
    notes += [f"{len(others)} values are not SDMEs, and were not used: {names}."] * bool(others)
    unused = {k: None for e in sdmes for k in e.context if k and _plain(k) not in _KINEMATICS}
    if unused := {key: None for key in unused if key not in keys}:
        notes.append(f"These variables and qualifiers were not used: {listed(unused)}.")
    return pd.DataFrame(rows), notes


def _own_means(entry: _Entry, means: list[_Entry], path: str | Path) -> dict[str, float]:
    """The kinematics that are dependent variables, in its row and with no other qualifiers."""
    found: dict[str, float] = {}
    for mean in means:
        if all(entry.context.get(key, value) == value for key, value in mean.context.items()):
            if found.get(mean.subject, mean.point.value) != mean.point.value:
                raise InputError(
                    f"{path}: no single value of '{mean.point.name}' belongs to {entry.subject}. "
                    "Give each a qualifier, or write the table in our columns."
                )
            found[mean.subject] = mean.point.value
    return found

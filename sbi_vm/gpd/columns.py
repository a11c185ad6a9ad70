"""The columns of users' GPD tables: their names, and checked values from them."""

import re
from collections.abc import Callable, Collection, Mapping
from difflib import get_close_matches

import numpy as np
import pandas as pd

from sbi_vm.errors import InputError, require_within, suggestion
from sbi_vm.gpd.data import GPDS
from sbi_vm.io.tables import Source, Table, read_table
from sbi_vm.simulators.gpd.flavours import CHARGE_WEIGHTED, FLAVOURS

__all__ = [
    "CFFS",
    "KINEMATICS",
    "LABELS",
    "checked",
    "choice",
    "kinematics",
    "labels",
    "read_columns",
    "scale",
    "unused_note",
]

KINEMATICS = ("xi", "xB", "t", "minus_t", "Q2")
LABELS = ("gpd", "flavour")
CFFS = tuple(part + gpd for gpd in GPDS for part in ("Re", "Im"))

_MOST_ROWS = 5_000_000
_ALIASES = {"flavor": "flavour", "x_B": "xB"}
# Of two columns that say the same, the first is read.
_EITHER = (("xi", "xB"), ("t", "minus_t"))
# What else people call a column, as patterns for `_plain` names.
_OTHER_NAMES = {
    "gpd": r".*gpd.*|cff(type|name)?|type|kind|distribution|function",
    "flavour": r".*flav.*|.*quark.*|parton.*|isospin",
    "combination": r"comb.*|c?parity|sign|plusminus",
    "replica": r".*replica.*|i?rep(id|no|num)?|member|sample|draw",
    "dataset": r"data(set)?(name|id|label)|datasets",
    "norm": r"norm(ali[sz]ation|err|unc|sd).*|scale(err|unc).*",
    "err": r"(stat|syst?|total)(err.*|unc.*)?|err.+",
}
_ERROR = "(err(or)?s?|unc(ertainty)?|std|sd|sigma|delta|d|stat|syst?)"
# These may give an error in parts, of which only one would be read.
_PARTIAL_ERROR = re.compile(r"syst?|stat")
_GPD_NAMES = {gpd.lower() + end: gpd + "t" for gpd in "HE" for end in ("t", "tilde", "~", "\u0303")}
_GPD_NAMES = {"h": "H", "e": "E", **_GPD_NAMES, "ẽ": "Et"}


def _plain(name: str) -> str:
    """A header without its case, units, punctuation, TeX and long spellings."""
    name = re.sub(r"\[.*\]|\(.*gev.*\)|\\math\w+|\\cal|\\operatorname", "", name.lower())
    name = re.sub(r"\\(?:wide)?tilde\W*([he])", r"\1t", name).replace("ẽ", "et")
    for long, short in ((r"tilde|~|\u0303", "t"), ("imag(inary)?", "im"), ("real", "re")):
        name = re.sub(long, short, name)
    return re.sub(r"[\W_]", "", name)


def _lookalikes(header: str, known: Collection[str]) -> list[str]:
    """The known columns for which a header may stand."""
    plain, patterns = _plain(header), {name: _plain(name) for name in known}
    patterns |= {name: f"{name}|{_OTHER_NAMES[name]}" for name in known if name in _OTHER_NAMES}
    for name in set(CFFS) & set(known):
        part, gpd = name[:2].lower(), name[2:].lower()
        patterns[name] = f"(cff)?({part}(cff)?{gpd}|{gpd}{part})(cff|mean|value|central)?"
        patterns[f"{name}_err"] = f"{_ERROR}+({patterns[name]})|({patterns[name]}){_ERROR}+"
        both = f"(re{gpd}im{gpd}|im{gpd}re{gpd})"
        patterns[f"Re{gpd.title()}_Im{gpd.title()}_cov"] = f"co[vr].*{both}|{both}co[vr].*"
    found = [name for name in known if re.fullmatch(patterns[name], plain)]
    words = [name for name in known if len(name) > 5 and "_" not in name]
    return found or get_close_matches(plain, words, n=1, cutoff=0.8)


def read_columns(source: Source, label: str, known: Collection[str]) -> Table:
    """A table whose `frame.attrs["unused"]` lists the columns that are not among `known`.

    A column that looks like a known one is refused if that one is missing, since its data or its
    labels would be dropped. So is a further part of an error.
    """
    table = read_table(source, known, _ALIASES, label)
    if not len(table):
        raise InputError(f"{table.label}: the table has no rows. Add some.")
    require_within(f"rows in {table.label}", len(table), 1, _MOST_ROWS)
    filled = table.frame.columns[table.frame.notna().any()]
    unused = [str(header) for header in filled if header not in known]
    for header in unused:
        for name in _lookalikes(header, known):
            if name.endswith("err") and _PARTIAL_ERROR.search(_plain(header)):
                raise InputError(
                    f"{table.label}: column '{header}' looks like a part of an error, and would be "
                    f"ignored. Give the total error as '{name}', and remove '{header}'."
                )
            if not any(other in table for other in next((p for p in _EITHER if name in p), [name])):
                raise InputError(
                    f"{table.label}: column '{header}' looks like '{name}', and would be ignored. "
                    f"Rename it to '{name}' if it holds that, and otherwise remove it."
                )
    spare = [second for first, second in _EITHER if first in table and second in table]
    table.frame.attrs["unused"] = unused + spare
    return table


def unused_note(table: Table) -> list[str]:
    """A sentence that names the columns that were not used, if there are any."""
    names = ", ".join(f"'{name}'" for name in table.frame.attrs["unused"])
    return [f"Columns of {table.label} that were not used: {names}."] if names else []


def checked(
    table: Table, name: str, valid: Callable[[np.ndarray], np.ndarray], rule: str
) -> np.ndarray:
    values = table.finite(name)
    if not valid(values).all():
        raise table.error(name, np.flatnonzero(~valid(values)), rule)
    return values


def choice(table: Table, name: str, choices: Mapping[str, str], default: str) -> list[str]:
    if name not in table:
        return [default] * len(table)
    cells = zip(table.words(name), table.frame[name].isna(), strict=True)
    words = [default if empty else word for word, empty in cells]
    words = [word.lower().replace(" ", "").replace("−", "-") for word in words]
    for row, word in enumerate(words):
        if word not in choices:
            raise table.error(
                name, np.array([row]), suggestion(word, dict.fromkeys(choices.values()))
            )
    return [choices[word] for word in words]


def scale(table: Table) -> np.ndarray:
    return checked(table, "Q2", lambda v: (v > 0) & (v < 1e5), "It must be positive, in GeV².")


def kinematics(table: Table, allow_forward: bool) -> pd.DataFrame:
    """The columns xi, t and Q2."""
    name = "xB" if "xi" not in table and "xB" in table else "xi"
    table.require(name, "Give 'xi' or 'xB'.")
    xi = checked(
        table,
        name,
        lambda v: ((v > 0) | (allow_forward & (v == 0))) & (v < 1),
        "It must lie between 0 and 1.",
    )
    t_name = "minus_t" if "t" not in table and "minus_t" in table else "t"
    t = checked(table, t_name, lambda v: abs(v) < 50, "It must be in GeV².")
    return pd.DataFrame(
        {"xi": xi / (2 - xi) if name == "xB" else xi, "t": 0 - abs(t), "Q2": scale(table)}
    )


def labels(table: Table, flavour: str = CHARGE_WEIGHTED) -> dict[str, list[str]]:
    return {
        "gpd": choice(table, "gpd", _GPD_NAMES, "H"),
        "flavour": choice(table, "flavour", {name: name for name in FLAVOURS}, flavour),
    }

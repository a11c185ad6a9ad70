"""What a file holds, what a fit would take from it, and settings to start from."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from sbi_vm.amplitudes.column_names import ANGLES, KNOWN_COLUMNS, LISTS, PARTICLES, TRUE
from sbi_vm.io.formats import kind_of
from sbi_vm.io.layout import Layout
from sbi_vm.io.near_misses import letters
from sbi_vm.io.selection import Selection
from sbi_vm.io.sources import expand, split_tree
from sbi_vm.io.tables import Request, selected
from sbi_vm.simulators.vector_meson.kinematics import MESONS

__all__ = ["inspect"]

_FIRST_ROWS = 1000
_ORDER = ("proton", "plus", "minus")
_COMMON = {"costheta": "cos_theta", "ctheta": "cos_theta", "mandelstamt": "t", "xbj": "xB"}
_COMMON |= dict.fromkeys(("sweight", "eventweight", "mcweight", "wgt"), "weight")
_GUESSES = {letters(name): name for name in KNOWN_COLUMNS} | _COMMON
_CASED = {"phi": "phi_decay", "Phi": "phi_prod"}


def inspect(file: str | Path) -> str:
    """The trees and columns of an event file, what they map to, and a starting `analysis.toml`.

    Everything but the settings is a TOML comment, so the text can be saved as it is.
    """
    source = next(expand(file))
    path, tree = split_tree(source)
    sources = [source]
    if not tree and kind_of(path) == "ROOT":
        from sbi_vm.io.root import trees_in  # uproot is slow to import

        sources = [Path(f"{path}:{name}") for name in trees_in(path)]
    lines, starts = [], []
    for one in sources:
        with selected(one, Request(KNOWN_COLUMNS, order=_ORDER, known_only=True)) as opened:
            _, layout, selection = opened
            guesses, pids = _guesses(layout, selection), _particle_numbers(layout, selection)
            lines += [f"{one} ({layout.kind})", *_columns(layout, selection, guesses)]
            lines += [f"PDG numbers in its first events: {sorted(pids)}"] * bool(pids) + [""]
            starts.append((len(selection.recipes), _settings(one, selection, guesses, pids)))
    comments = (f"# {' '.join(line.splitlines())}".rstrip() for line in lines)
    return "\n".join([*comments, *max(starts, key=lambda start: start[0])[1]])


def _guesses(layout: Layout, selection: Selection) -> dict[str, str]:
    guesses: dict[str, str] = {}
    for name in (name for name in selection.spare if "::" not in name):
        ours = _CASED.get(name) or _GUESSES.get(letters(name))
        ours = ours or _GUESSES.get(letters(name.rpartition(".")[2]))
        is_free = ours not in (*selection.recipes, *guesses.values())
        if ours and is_free and (name in layout.lists) == (ours.removesuffix(TRUE) in LISTS):
            guesses |= {name: ours}
    return guesses


def _particle_numbers(layout: Layout, selection: Selection) -> set[int]:
    pid = selection.recipes.get("pid")
    if not (pid and pid.is_list):
        return set()
    lists = pid.make(next(layout.read(pid.needs)).columns)
    values = lists.values[: lists.counts[:_FIRST_ROWS].sum()]
    return set(map(int, values[np.isfinite(values)]))


def _columns(layout: Layout, selection: Selection, guesses: dict[str, str]) -> Iterator[str]:
    ours: dict[str, list[str]] = {}
    for name, recipe in selection.recipes.items():
        ours.setdefault(recipe.needs[0], []).append(name)
    banks: dict[str, list[str]] = {}
    for name in layout.names:
        target = ", ".join(ours.get(name, [])) or (name in guesses and f"{guesses[name]}?")
        if "::" in name and not target:
            banks.setdefault(name.partition(".")[0], []).append(name.partition(".")[2])
        else:
            shown = name + " (list)" * (name in layout.lists)
            yield f"  {shown:<36}" + f" → {target}" * bool(target)
    yield from (f"  {bank}: {' '.join(columns)}" for bank, columns in banks.items())


def _settings(
    source: Path, selection: Selection, guesses: dict[str, str], pids: set[int]
) -> list[str]:
    have = {*selection.recipes, *guesses.values()}
    fitting = (name for name, meson in MESONS.items() if set(meson.final_state.values()) <= pids)
    lines = [f'meson = "{next(fitting, "phi")}"  # one of {", ".join(MESONS)}']
    if "px_finalstate" in map(str.lower, selection.names):
        lines += [f'final_state = {json.dumps(_ORDER)}  # in order; add "electron" in its place']
    lines += ["", "[columns]  # yours = ours"]
    lines += [f'{json.dumps(n, ensure_ascii=False)} = "{o}"  # a guess' for n, o in guesses.items()]
    if not (set(LISTS) <= have or "electron_px" in have or set(ANGLES) <= have):
        lines += ["# Map either these angles, with Q2 and xB or epsilon:"]
        lines += [f'# "…" = "{name}"' for name in ANGLES if name not in have]
        lines += ["# or the vectors, or the stems of the columns _px, _py and _pz, of:"]
        lines += [f'# "…" = "{name}"' for name in PARTICLES[2:6] if f"{name}_px" not in have]
    data = json.dumps(str(source), ensure_ascii=False)
    lines += ["", "[[run]]", f"data = {data}", 'mc = "…"  # the accepted Monte Carlo']
    lines += ["# beam_energy = 10.6  # in GeV; it is required"]
    return lines + ["# beam_polarization = 0.85  # without it, helicities are unused"] * (
        "helicity" in have
    )

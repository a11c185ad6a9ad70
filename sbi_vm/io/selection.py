"""Which of a table's columns become which of ours, and the particles that its lists hold."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sbi_vm.errors import InputError
from sbi_vm.io.layout import Layout, Lists, Part
from sbi_vm.io.lookup import Lookup, Recipe, plain_column

__all__ = ["Request", "Selection"]

_AXES = ("px", "py", "pz")
_MOMENTUM = re.compile(r"(.+)_(p[xyz])(_true)?")
_AMPTOOLS_LISTS = [f"{axis}_FinalState" for axis in ("Px", "Py", "Pz")]


@dataclass(frozen=True)
class Request:
    """What a reader looks for.

    Attributes:
        known: our names. Without `known_only`, other columns are read too, under their own.
        named: further columns that the user names, such as `chi2[0]` in a cut.
        aliases: other spellings of those.
        mapping: the user's columns or formulas, for ours. They win over a column of our name.
        particles: the PDG numbers behind each prefix, for the lists `pid`, `px`, `py` and `pz`.
            If `pid_true` is known, those of the generated particles are read too.
        order: the prefixes of the particles in an AmpTools tree.
    """

    known: Collection[str]
    named: Collection[str] = ()
    aliases: Mapping[str, str] = field(default_factory=dict)
    mapping: Mapping[str, str] = field(default_factory=dict)
    ignored: Collection[str] = ()
    particles: Mapping[str, Collection[int]] = field(default_factory=dict)
    order: Sequence[str] = ()
    known_only: bool = False

    @property
    def spellings(self) -> set[str]:
        return {name.strip().lower() for name in (*self.known, *self.aliases, *self.mapping)}


class Selection:
    """A request, resolved against one table.

    Attributes:
        recipes: by our name. The particles join them with the first part.
        mapped: the entries of the mapping that the table has.
        names: the table's columns that are not ignored.
        spare: those that nothing claims.
    """

    def __init__(self, label: str, layout: Layout, request: Request) -> None:
        ignored = {name.lower() for name in request.ignored}
        self.names = [name for name in layout.names if name.strip().lower() not in ignored]
        self._label, self._request, layout = label, request, replace(layout, names=self.names)
        indices = [f"{name}_index" for name in request.particles]
        lookup = Lookup(label, layout, [*request.known, *request.named, *request.mapping], indices)
        self.recipes: dict[str, Recipe] = {}
        self.mapped = {n: recipe for n in request.mapping if (recipe := lookup.formula(n))}
        for theirs, recipe in self.mapped.items():
            self._add(request.mapping[theirs], recipe)
        taken = {recipe.text for recipe in self.mapped.values()}
        open_names = [name for name in dict.fromkeys(request.known) if name not in self.recipes]
        for ours in open_names:
            momentum = _MOMENTUM.fullmatch(ours)
            others = [layout.standard.get(ours), momentum and momentum.expand(r"\1\3.\2")]
            found = next(filter(None, map(lookup.reference, filter(None, [ours, *others]))), None)
            if found and found.text not in taken:
                self._add(ours, found)
        for name in request.named:
            if found := lookup.reference(name):
                self._add(name, found)
        for theirs, ours in request.aliases.items():
            found = lookup.column(theirs)
            if found and not any(found.text == recipe.text for recipe in self.recipes.values()):
                self._add(ours, found)
        self._ordered = self._add_amptools(lookup)
        self._picked: dict[str, list[str]] | None = None
        used = {name for recipe in self.recipes.values() for name in recipe.needs}
        self.spare = [name for name in self.names if name not in used]
        for name in () if request.known_only else self.spare:
            self.recipes.setdefault(name.strip(), plain_column(name, layout))

    def _add(self, ours: str, recipe: Recipe) -> None:
        if (first := self.recipes.setdefault(ours, recipe)).text != recipe.text:
            raise InputError(
                f"{self._label}: more than one column stands for '{ours}' ({first.text}, "
                f"{recipe.text}). Keep only one."
            )

    def _add_amptools(self, lookup: Lookup) -> Recipe | None:
        """The list whose length must fit the order, unless the user has mapped its entries."""
        lists = lookup.column(_AMPTOOLS_LISTS[0])
        if not (lists and lists.is_list and self._request.order):
            return None
        by_hand = any(lists.text in recipe.needs for recipe in self.recipes.values())
        for axis, name in zip(_AXES, _AMPTOOLS_LISTS, strict=True):
            entries = {p: f"{name}[{n}]" for n, p in enumerate(self._request.order) if not by_hand}
            for particle, text in ({"beam": f"{axis}_Beam"} | entries).items():
                if recipe := lookup.reference(text):
                    self.recipes.setdefault(f"{particle}_{axis}", recipe)
        return None if by_hand else lists

    def _lists(self, suffix: str) -> list[Recipe]:
        found = [self.recipes.get(name + suffix) for name in ("pid", *_AXES)]
        lists = [recipe for recipe in found if recipe and recipe.is_list]
        return lists if len(lists) == len(found) and self._request.particles else []

    @property
    def needs(self) -> list[str]:
        """The columns to read."""
        single = [recipe for recipe in self.recipes.values() if not recipe.is_list]
        recipes = [*single, *self._lists(""), *self._lists("_true")]
        return list(dict.fromkeys(name for recipe in recipes for name in recipe.needs))

    def columns(self, part: Part) -> dict[str, Any]:
        """Ours. With lists, `exclusive` is false unless an event has one of each particle."""
        if self._ordered:
            self._check_order(self._ordered.make(part.columns).counts)
        if self._picked is None:
            self._picked = {suffix: self._detected(part, suffix) for suffix in ("", "_true")}
        unknown = np.full(part.rows, -1)
        columns = {f"{name}_index": unknown for name in self._request.particles} | part.columns
        picked: dict[str, Any] = {}
        for suffix, particles in self._picked.items():
            picked |= self._pick(columns, suffix, particles) if particles else {}
        own = {n: r.make(columns) for n, r in self.recipes.items() if not r.is_list}
        if "exclusive" in own and "exclusive" in picked:
            own["exclusive"] = picked["exclusive"] * own["exclusive"]
        return picked | own

    def origins(self) -> dict[str, tuple[str, ...]]:
        """The table's columns behind each of ours, once a part has been read."""
        origins = {name: recipe.needs for name, recipe in self.recipes.items()}
        for suffix, particles in (self._picked or {}).items():
            needs = tuple(name for recipe in self._lists(suffix) for name in recipe.needs)
            origins |= {f"{name}_{axis}{suffix}": needs for name in particles for axis in _AXES}
        return origins

    def _check_order(self, counts: np.ndarray) -> None:
        if len(odd := counts[counts != len(order := self._request.order)]):
            raise InputError(
                f"{self._label}: an event has {odd[0]} particles in '{_AMPTOOLS_LISTS[0]}', but "
                f"final_state = {list(order)} names {len(order)}. Name them all, in the tree's "
                "order, with 'electron' for the scattered lepton."
            )

    def _detected(self, part: Part, suffix: str) -> list[str]:
        """A particle that no event of the first part has is taken as undetected."""
        if not (lists := self._lists(suffix)):
            return []
        pid = lists[0].make(part.columns).values
        return [
            name
            for name, numbers in self._request.particles.items()
            if f"{name}_px{suffix}" not in self.recipes
            and (not part.rows or _is_any(pid, numbers).any())
        ]

    def _pick(self, columns: dict[str, Any], suffix: str, particles: list[str]) -> dict[str, Any]:
        recipes = self._lists(suffix)
        pid, *momenta = (recipe.make(columns) for recipe in recipes)
        for recipe, lists in zip(recipes[1:], momenta, strict=True):
            if not np.array_equal(lists.counts, pid.counts):
                raise InputError(
                    f"{self._label}: the lists '{recipes[0].text}' and '{recipe.text}' differ in "
                    "length. Map those of the same particles under [columns]."
                )
        event = np.repeat(np.arange(len(pid.counts)), pid.counts)
        starts, found = pid.counts.cumsum() - pid.counts, dict[str, Any]()
        exclusive = np.ones(len(pid.counts), bool)
        for name in particles:
            places = _only_one(pid, event, self._request.particles[name])
            exclusive &= places >= 0
            found |= {
                f"{name}_{a}{suffix}": p.take(places) for a, p in zip(_AXES, momenta, strict=True)
            }
            if not suffix:
                columns[f"{name}_index"] = places - starts
        return found if suffix else found | {"exclusive": exclusive}


def _is_any(pid: np.ndarray, numbers: Collection[int]) -> np.ndarray:
    return np.logical_or.reduce([pid == number for number in numbers])


def _only_one(pid: Lists, event: np.ndarray, numbers: Collection[int]) -> np.ndarray:
    """The particle's place among all values, or −1 in an event that has none or several."""
    matches = np.flatnonzero(_is_any(pid.values, numbers))
    places, owners = np.full(len(pid.counts), -1), event.take(matches)
    places[owners] = matches
    places[owners[1:][owners[1:] == owners[:-1]]] = -1
    return places

"""Finding what a name means in a table: a column, a vector's component, an entry or a formula."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sbi_vm.errors import InputError
from sbi_vm.io.expressions import Expression
from sbi_vm.io.layout import Layout

__all__ = ["Lookup", "Recipe", "as_numbers", "plain_column"]

_COMPONENT = re.compile(r"(.+?)\.(?:fP\.)?(?:p|f)?([xyz])(?:\(\))?", re.IGNORECASE)
# Flat columns, records, TLorentzVector, TVector3 and ROOT::Math's Cartesian vectors.
_COMPONENT_NAMES = ("{}_p{}", "{}.p{}", "{}.fP.f{}", "{}.f{}", "{}.fCoordinates.f{}", "{}.{}")
_ENTRY = re.compile(r"([^\[]+)\[(.+)\]([^\]]*)")


class Recipe(NamedTuple):
    """How to make a column from those that it `needs`, which `text` says in the file's terms."""

    text: str
    needs: tuple[str, ...]
    make: Callable[[Mapping[str, Any]], Any]
    is_list: bool = False


def plain_column(name: str, layout: Layout) -> Recipe:
    return Recipe(name, (name,), itemgetter(name), name in layout.lists)


def as_numbers(column: Any) -> np.ndarray:
    """Floats, with NaN for every cell that is neither a number nor a truth value."""
    column = pd.Series(column, copy=False)
    if not pd.api.types.is_numeric_dtype(column):
        text = column.astype(str).str.strip().str.replace(",", ".").str.replace("−", "-")
        column = pd.to_numeric(text.str.lower().replace({"true": "1", "false": "0"}), "coerce")
    return column.to_numpy(dtype=float, na_value=np.nan, copy=True)


def _operand(column: Any) -> np.ndarray:
    values = np.asarray(column)
    return values if values.dtype.kind in "iu" else as_numbers(column)


class Lookup:
    """Letter case and outer spaces do not matter, unless they tell two columns apart.

    Args:
        reserved: names in use. A column with exactly one of them answers to no other spelling.
        made: columns that are not in the file, but are there by the time a recipe is made.
    """

    def __init__(
        self, label: str, layout: Layout, reserved: Collection[str], made: Collection[str] = ()
    ) -> None:
        self._label, self._layout, self._reserved, self._made = label, layout, set(reserved), made
        self._spellings = defaultdict(list)
        for name in layout.names:
            self._spellings[name.strip().lower()].append(name)

    def column(self, name: str) -> Recipe | None:
        similar = self._spellings.get(name.strip().lower(), [])
        found = [other for other in similar if other.strip() == name.strip()]
        found = found or [other for other in similar if other.strip() not in self._reserved]
        if len(found) > 1:
            raise InputError(
                f"{self._label}: more than one column stands for '{name}' ({', '.join(found)}). "
                "Keep only one."
            )
        return plain_column(found[0], self._layout) if found else None

    def reference(self, text: str) -> Recipe | None:
        """Such as `p4.Px()`, `px[2]` or `p4[best].px`."""
        if recipe := self.column(text):
            return recipe
        if entry := _ENTRY.fullmatch(text):
            return self._entry(self.reference(entry[1] + entry[3]), entry[2].strip())
        if component := _COMPONENT.fullmatch(text):
            found = (self.column(name.format(*component.groups())) for name in _COMPONENT_NAMES)
            return next(filter(None, found), None)
        return self.column(text.replace("/", ".")) if "/" in text else None

    def _entry(self, lists: Recipe | None, index: str) -> Recipe | None:
        if not (lists and lists.is_list):
            return None
        place = self.reference(index)
        if index in self._made:
            place = Recipe(index, (), lambda columns: columns[index])
        elif re.fullmatch("[0-9]{1,9}", index):
            place = Recipe(index, (), lambda _: int(index))
        if not place or place.is_list:
            return None
        return Recipe(
            f"{lists.text}[{place.text}]",
            lists.needs + place.needs,
            lambda columns: lists.make(columns).at(np.asarray(place.make(columns))),
        )

    def formula(self, text: str) -> Recipe | None:
        """A reference, or else a formula of references, all of which must be there."""
        if recipe := self.reference(text):
            return recipe
        try:
            formula = Expression(text)
        except ValueError:
            return None
        found = {n: r for n in formula.columns if (r := self.reference(n)) and not r.is_list}
        if not found or len(found) < len(formula.columns):
            return None
        return Recipe(
            text,
            tuple(name for recipe in found.values() for name in recipe.needs),
            lambda columns: formula(lambda name: _operand(found[name].make(columns))),
        )

"""The columns to look for in event files, and the mistakes that would leave one of them unread."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from sbi_vm.amplitudes.column_names import (
    ANGLES,
    KINEMATICS,
    KNOWN_COLUMNS,
    LISTS,
    TRUE,
    entries,
    mapping_of,
)
from sbi_vm.amplitudes.events.columns import EventColumns
from sbi_vm.amplitudes.settings import Analysis, RunSettings
from sbi_vm.errors import InputError, suggestion
from sbi_vm.io.expressions import Expression
from sbi_vm.io.near_misses import letters, near_miss
from sbi_vm.io.sources import expand
from sbi_vm.io.tables import Request, selected
from sbi_vm.simulators.vector_meson.kinematics import LEPTONS, MESONS

__all__ = ["check_mapping", "check_near_misses", "event_request"]

_GENERATED = ("true", "truth", "gen", "generated", "mc", "thrown")
# Nothing derives these, and nothing asks for them.
_NEVER_MISSED = ("weight", "radiative_weight", "beam_polarization")
_SHORT_FORMS = {"weight": ("wgt", "wt", "sw"), "beam_polarization": ("beampol", "polbeam")}


def event_request(analysis: Analysis, run: RunSettings, is_mc: bool) -> Request:
    """`named` holds what any variation's formulas name too, so that it passes for no mistake."""
    formulas = [*analysis.formulas, *run.cuts, run.generated.density if run.generated else "1"]
    named = [*analysis.bin_names, *(name for text in formulas for name in Expression(text).columns)]
    named += [name + TRUE for name in named if is_mc]
    particles = {name: [pdg] for name, pdg in MESONS[analysis.meson].final_state.items()}
    particles["electron"] = [sign * LEPTONS[analysis.lepton] for sign in (1, -1)]
    generated = [] if is_mc else [name + TRUE for name in LISTS]
    return Request(
        known=[name for name in KNOWN_COLUMNS if name not in generated],
        named=[name for name in named if name not in KNOWN_COLUMNS],
        mapping=analysis.mapping,
        ignored=analysis.ignore_columns,
        particles=particles,
        order=analysis.final_state,
        known_only=True,
    )


class _Header(NamedTuple):
    role: str
    label: str
    names: Collection[str]
    mapped: set[str]
    ours: set[str]


def _headers(analysis: Analysis) -> Iterator[_Header]:
    request = event_request(analysis, analysis.run[0], is_mc=True)
    for role, whose, source in analysis.tables:
        for table in expand(source):
            with selected(table, request, f"the {role} of {whose}") as (label, _, found):
                yield _Header(role, label, found.names, set(found.mapped), set(found.recipes))


def check_mapping(analysis: Analysis) -> None:
    """An entry of [columns] must be in some file, and a weight in all files of that role."""
    headers = list(_headers(analysis)) if analysis.columns else []
    for theirs, ours in entries(analysis.columns).items():
        mapping = mapping_of({theirs: ours})
        roles = {header.role for header in headers if mapping.keys() <= header.mapped}
        lacking = [header for header in headers if not set(mapping.values()) <= header.ours]
        if roles:
            lacking = [h for h in lacking if h.role in roles and ours in _NEVER_MISSED]
        else:
            lacking = lacking or headers
        if lacking:
            names = dict.fromkeys(name for header in lacking for name in header.names)
            scope = (
                "this file lacks it, unlike others; add it here too"
                if roles
                else "no file has that column"
            )
            raise InputError(
                f"{lacking[0].label}: [columns] maps '{theirs}' to '{ours}', but {scope}. "
                + suggestion(theirs, names)
            )


def check_near_misses(
    columns: EventColumns, analysis: Analysis, is_mc: bool, weighted: bool
) -> None:
    """Refuse a spare column that looks like an optional one, whose absence changes the result.

    Args:
        weighted: whether a formula takes the weight from columns of the user's.
    """
    table = columns.table
    # HIPO describes every bank of the experiment, whether the file has it or not.
    spare = [name for name in table.spare if "::" not in name]
    optional = [*KINEMATICS, "beam_energy", "radiative_weight" if is_mc else "beam_polarization"]
    measured = (*ANGLES, *KINEMATICS, "phi_spin", "epsilon", "electron_px", "pid")
    optional += [name + TRUE for name in measured if is_mc and name in table.origins]
    for ours in (*optional, *["weight"] * (not weighted)):
        if columns.is_own(ours) or (ours == "pid" + TRUE and columns.has_momenta(TRUE)):
            continue
        spellings = set(_SHORT_FORMS.get(ours, ()))
        if ours.endswith(TRUE):
            base = ours.removesuffix(TRUE)
            stems = map(letters, (base, *table.origins[base]))
            spellings = {s for stem in stems for g in _GENERATED for s in (stem + g, g + stem)}
        alike = (n for n in spare if letters(n) in spellings or ours == "weight" in letters(n))
        if found := next(alike, None) or near_miss(ours, spare):
            raise InputError(
                f"{table.label}: column '{found}' would go unused, but looks like '{ours}'. Put "
                f'"{found}" = "{ours}" under [columns], or else set ignore_columns = ["{found}"].'
            )

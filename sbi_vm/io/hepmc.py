"""HepMC's text format: the beams, the final state and the weight of each event."""

from collections.abc import Iterator, Sequence
from io import BytesIO
from typing import IO, Any

import numpy as np
import pyhepmc

from sbi_vm.io.layout import Layout, Lists, Part
from sbi_vm.io.text import blocks

__all__ = ["hepmc_layout"]

_CHUNK_CHARACTERS, _LONGEST_EVENT = 2**24, 2**26
_EVENT, _END = "\nE ", "END_EVENT_LISTING"
_FINAL, _BEAM, _LIGHTEST_HADRON = 1, 4, 100
_LISTS = ("pid", "px", "py", "pz")


def hepmc_layout(head: list[str], rest: IO[str]) -> Layout:
    """`beam_px` and so on are the incoming lepton's, and `target_px` the incoming hadron's."""
    preamble, mark, begun = "".join(head).partition(_EVENT)
    if not mark:
        raise ValueError("it has no events")
    parts = (_columns(preamble, text) for text in _whole_events(mark + begun, rest))
    first = next(parts)

    def read(wanted: Sequence[str]) -> Iterator[Part]:
        part: Part | None = first
        while part:
            yield Part(part.rows, {name: part.columns[name] for name in wanted})
            part = next(parts, None)

    absent = [n for n, c in first.columns.items() if n not in _LISTS and np.isnan(c).all()]
    return Layout("HepMC", [name for name in first.columns if name not in absent], read, _LISTS)


def _whole_events(text: str, file: IO[str]) -> Iterator[str]:
    for block in blocks(file, _CHUNK_CHARACTERS):
        text += block
        if _END not in text[-200:] and (last := text.rfind(_EVENT)) > 0:
            yield text[:last] + "\n"
            text = text[last:]
        if len(text) > _LONGEST_EVENT:
            raise ValueError(f"an event has over {_LONGEST_EVENT:,} characters")
    if _END not in text:
        raise EOFError(f"its last line, {_END}, is missing")
    yield text


def _columns(preamble: str, text: str) -> Part:
    tables, weights = [], []
    with pyhepmc.open(BytesIO((preamble + text).encode())) as file:
        for event in file:
            event.set_units(pyhepmc.Units.GEV, pyhepmc.Units.MM)
            particles = event.numpy.particles
            tables.append(np.array([getattr(particles, name) for name in ("status", *_LISTS)]))
            weights.append(event.weights[0] if len(event.weights) else np.nan)
    # The library ends quietly at an event that it cannot parse.
    if len(tables) < len(events := text.split(_EVENT)[1:]):
        raise ValueError(f"event {events[len(tables)].split()[:1]} is not valid HepMC")
    status, *values = np.concatenate(tables, 1)
    number = np.repeat(np.arange(len(tables)), [table.shape[1] for table in tables])

    def lists(chosen: np.ndarray) -> dict[str, Lists]:
        counts = np.bincount(number[chosen], minlength=len(tables))
        return {name: Lists(counts, v[chosen]) for name, v in zip(_LISTS, values, strict=True)}

    columns: dict[str, Any] = {**lists(status == _FINAL), "weight": np.array(weights)}
    is_hadron = abs(values[0]) > _LIGHTEST_HADRON
    for beam, chosen in (("beam", ~is_hadron), ("target", is_hadron)):
        incoming = lists((status == _BEAM) & chosen)
        columns |= {f"{beam}_{axis}": incoming[axis].at(0) for axis in _LISTS[1:]}
    return Part(len(tables), columns)

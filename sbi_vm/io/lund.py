"""The LUND text format: for each event a header line, then a line for each particle."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd

from sbi_vm.errors import InputError
from sbi_vm.io.layout import Layout, Lists, Part
from sbi_vm.io.text import blocks

__all__ = ["is_lund", "lund_layout", "write_lund"]

_HEADER_FIELDS, _PARTICLE_FIELDS, _STATUS = 10, 14, 2
_LISTS = {"pid": 3, "px": 6, "py": 7, "pz": 8}
# Generators agree only on the header's first five fields, and on the polarizations' signs.
_SIGNS = {"target_spin": 3, "helicity": 4}
_CHUNK_LINES, _BLOCK_CHARACTERS = 250_000, 2**20
_FORTRAN_EXPONENT = re.compile(r"(?<=[0-9.])[dD](?=[-+0-9])")

_Lines = list[tuple[float, ...]]


def _numbers(line: str) -> tuple[float, ...]:
    return tuple(map(float, line.partition("#")[0].split()))


def _is_header(fields: Sequence[float]) -> bool:
    return len(fields) >= _HEADER_FIELDS and fields[0].is_integer() and 0 <= fields[0] < 10_000


def _is_particle(fields: Sequence[float], header: Sequence[float], index: float) -> bool:
    """Its number tells it from a long header. Some generators number otherwise, or not at all."""
    if len(fields) < _PARTICLE_FIELDS:
        return False
    has_pid = fields[_LISTS["pid"]].is_integer() and abs(fields[_LISTS["pid"]]) > 1
    return fields[0] == index or (len(fields) != len(header) and has_pid)


def is_lund(head: Sequence[str]) -> bool:
    """Whether a header is followed by a particle, which a table's equal rows never look like."""
    lines: _Lines = []
    for line in head:
        try:
            lines += filter(None, [_numbers(_FORTRAN_EXPONENT.sub("e", line))])
        except ValueError:
            continue
    if len(lines) < 2 or len(lines[0]) == len(lines[1]):
        return False
    return _is_header(lines[0]) and _is_particle(lines[1], lines[0], 1)


def lund_layout(label: str, head: list[str], rest: IO[str]) -> Layout:
    """`header_1`, … and the lists `pid`, `px`, `py` and `pz` of the final-state particles."""
    texts = chain(["".join(head)], blocks(rest, _BLOCK_CHARACTERS))
    chunks = _split_events(label, (line for text in texts for line in _lines(text)))
    lines = filter(None, (line.partition("#")[0].split() for line in head))
    header = [f"header_{n + 1}" for n in range(max(len(next(lines, ())), _HEADER_FIELDS))]

    def read(wanted: Sequence[str]) -> Iterator[Part]:
        for headers, lines in chunks:
            fields = pd.DataFrame(headers).reindex(columns=range(len(header))).to_numpy(float).T
            table = np.array(lines, float).reshape(-1, _PARTICLE_FIELDS)
            final = table[:, _STATUS] == 1
            event = np.repeat(np.arange(len(headers)), fields[0].astype(int))[final]
            counts = np.bincount(event, minlength=len(headers))
            columns: dict[str, object] = dict(zip(header, fields, strict=True))
            columns |= {name: np.sign(fields[field]) for name, field in _SIGNS.items()}
            columns |= {name: Lists(counts, table[final, field]) for name, field in _LISTS.items()}
            yield Part(len(headers), {name: columns[name] for name in wanted})

    return Layout("LUND", [*_LISTS, *_SIGNS, *header], read, _LISTS)


def _lines(text: str) -> list[str]:
    text = _FORTRAN_EXPONENT.sub("e", text) if "D" in text or "d" in text else text
    return text.removesuffix("\n").split("\n")


def _split_events(label: str, text: Iterable[str]) -> Iterator[tuple[_Lines, _Lines]]:
    headers: _Lines = []
    lines: _Lines = []
    left = 0
    for number, line in enumerate(text, 1):
        try:
            fields = _numbers(line)
        except ValueError as error:
            raise InputError(
                f"{label}: line {number} is not LUND: {str(error)[:100]}. It must hold numbers, "
                "with decimal points, between spaces; start any comment with #."
            ) from None
        if not fields:
            continue
        if left and _is_particle(fields, headers[-1], headers[-1][0] - left + 1):
            lines.append(fields[:_PARTICLE_FIELDS])
            left -= 1
        elif not left and _is_header(fields):
            if len(headers) + len(lines) >= _CHUNK_LINES:
                yield headers, lines
                headers, lines = [], []
            headers.append(fields)
            left = int(fields[0])
        else:
            expected = (
                f"particle {headers[-1][0] - left + 1:.0f}, with {_PARTICLE_FIELDS} fields"
                if left
                else f"a header: the number of particles, and {_HEADER_FIELDS - 1} more fields"
            )
            raise InputError(f"{label}: line {number} should be {expected}. Repair that event.")
    if left or not headers:
        raise InputError(f"{label}: the file ends within an event, or is empty. Copy it again.")
    yield headers, lines


def write_lund(
    frame: pd.DataFrame, path: Path, particles: Mapping[str, tuple[int, float]], beam_energy: float
) -> None:
    """Write the momenta of `particles`, given by PDG number and mass, with the lepton first."""
    lepton = next(iter(particles.values()))[0]
    layout = f"{len(particles)} 1 1 %d %d {lepton} {beam_energy} 2212 0 1"
    columns = [frame.get(name, np.zeros(len(frame))) for name in ("target_spin", "helicity")]
    for index, (name, (pdg_id, mass)) in enumerate(particles.items(), 1):
        momentum = frame[[f"{name}_p{axis}" for axis in "xyz"]].to_numpy(float).T
        layout += f"\n{index} 0 1 {pdg_id} 0 0 %.7f %.7f %.7f %.7f {mass:.6f} 0 0 0"
        columns += [*momentum, np.sqrt((momentum**2).sum(0) + mass**2)]
    np.savetxt(path, np.column_stack(columns), layout)

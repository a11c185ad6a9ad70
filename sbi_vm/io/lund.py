"""The LUND text format: for each event a header line, then a line for each particle."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from sbi_vm.errors import InputError

__all__ = ["read_lund", "write_lund"]

_HEADER_FIELDS, _PARTICLE_FIELDS = 10, 14
_STATUS, _PDG_ID, _MOMENTUM = 2, 3, slice(6, 9)
_TARGET_POLARIZATION, _BEAM_POLARIZATION = 3, 4
_CHUNK_EVENTS = 50_000

_Lines = list[tuple[float, ...]]


def read_lund(path: Path, particles: Mapping[str, Collection[int]]) -> Iterator[pd.DataFrame]:
    """Parts with a row for each event, and `NAME_px` and so on for the final-state particles.

    `header_1`, … hold the header. Generators agree only on its first five fields, so just the
    signs of the two polarizations are taken from it. `exclusive` is 0 if an event does not have
    exactly one of each particle; one that no event of the first part has is left out.
    """
    for number, (headers, lines) in enumerate(_split_events(path)):
        table = np.array(lines, float).reshape(-1, _PARTICLE_FIELDS)
        if number == 0:
            final = set(table[table[:, _STATUS] == 1, _PDG_ID])
            particles = {name: ids for name, ids in particles.items() if final & set(ids)}
        yield _to_frame(headers, table, particles)


def _to_frame(
    headers: _Lines, table: np.ndarray, particles: Mapping[str, Collection[int]]
) -> pd.DataFrame:
    event = np.repeat(np.arange(len(headers)), [int(header[0]) for header in headers])
    shortest = min(map(len, headers))
    frame = pd.DataFrame([header[:shortest] for header in headers])
    frame = frame.rename(columns=lambda field: f"header_{field + 1}")
    columns: dict[str, np.ndarray] = {}
    exclusive = np.ones(len(headers), bool)
    for name, pdg_ids in particles.items():
        chosen = (table[:, _STATUS] == 1) & np.isin(table[:, _PDG_ID], list(pdg_ids))
        exclusive &= np.bincount(event[chosen], minlength=len(headers)) == 1
        momentum = np.full((len(headers), 3), np.nan)
        momentum[event[chosen]] = table[chosen, _MOMENTUM]
        columns |= {f"{name}_p{axis}": p for axis, p in zip("xyz", momentum.T, strict=True)}
    columns["helicity"] = np.sign([header[_BEAM_POLARIZATION] for header in headers])
    columns["target_spin"] = np.sign([header[_TARGET_POLARIZATION] for header in headers])
    return frame.assign(**columns, exclusive=exclusive)


def _is_count(number: float) -> bool:
    return number.is_integer() and 0 <= number < 10_000


def _split_events(path: Path) -> Iterator[tuple[_Lines, _Lines]]:
    headers: _Lines = []
    lines: _Lines = []
    left = 0
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            words = line.partition("#")[0].split()
            if not words:
                continue
            try:
                fields = tuple(map(float, words))
            except ValueError as error:
                raise InputError(
                    f"{path}: line {number} is not LUND: {error}. It must hold numbers, with "
                    "decimal points, between spaces; start any comment with #."
                ) from None
            if left and len(fields) >= _PARTICLE_FIELDS and fields[0] == headers[-1][0] - left + 1:
                lines.append(fields[:_PARTICLE_FIELDS])
                left -= 1
            elif not left and len(fields) >= _HEADER_FIELDS and _is_count(fields[0]):
                if len(headers) == _CHUNK_EVENTS:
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
                raise InputError(f"{path}: line {number} should be {expected}. Repair that event.")
    if left or not headers:
        raise InputError(f"{path}: the file ends within an event, or is empty. Copy it again.")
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

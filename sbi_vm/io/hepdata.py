"""HEPData's tables, from its CSV export or its YAML."""

import csv
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from sbi_vm.errors import InputError
from sbi_vm.io.formats import kind_of, plain_failure
from sbi_vm.io.sources import split_tree
from sbi_vm.io.text import open_text

__all__ = ["Point", "is_hepdata", "read_hepdata"]

_MOST_CHARACTERS, _MOST_POINTS = 2**25, 200_000
_VALUE = re.compile(r"-|[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_ABOUT_THE_TABLE = re.compile(r'"?#: *(name|description|data_file|table_doi|keyword [^:]*):')


@dataclass(frozen=True)
class Point:
    """One value of a dependent variable.

    Attributes:
        row: the independent variables, by name. A bin without a value is "low TO high".
        value: NaN if it is no number.
        errors: by label, with the two sides averaged.
    """

    name: str
    row: dict[str, str]
    qualifiers: dict[str, str]
    value: float
    errors: dict[str, float]


def _is_yaml(path: Path) -> bool:
    return bool({".yaml", ".yml"} & {suffix.lower() for suffix in path.suffixes[-2:]})


def is_hepdata(path: str | Path) -> bool:
    path = split_tree(Path(path))[0]
    if kind_of(path) != "text":
        return False
    with open_text(path) as file:
        return _is_yaml(path) or re.search(r'^"?#: ', file.read(2000), re.MULTILINE) is not None


def read_hepdata(path: str | Path) -> list[Point]:
    """Every value that is given; HEPData marks the others with a dash."""
    with plain_failure(path), open_text(Path(path)) as file:
        text = file.read(_MOST_CHARACTERS + 1).replace("−", "-")
    points: list[Point] = []
    try:
        if len(text) > _MOST_CHARACTERS:
            raise ValueError(f"it has over {_MOST_CHARACTERS:,} characters")
        for point in _from_yaml(text) if _is_yaml(Path(path)) else _from_csv(text):
            points.append(point)
            if len(points) > _MOST_POINTS:
                raise ValueError(f"it has over {_MOST_POINTS:,} values")
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
        csv.Error,
        yaml.YAMLError,
    ) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise InputError(
            f"{path}: not one table as HEPData exports it ({' '.join(cause.split())[:300]}). "
            "Download it again, and do not save it from a spreadsheet."
        ) from error
    return points


def _text(cell: Any) -> str:
    if isinstance(cell, list | dict):
        raise TypeError("a list or a mapping stands in the place of a value")
    return "" if cell is None else str(cell).strip()


def _size(error: str, value: float) -> float:
    if error in ("", "-"):
        return 0.0
    return abs(float(error[:-1]) / 100 * value if error.endswith("%") else float(error))


def _point(
    name: str,
    row: dict[str, str],
    qualifiers: dict[str, str],
    cell: str,
    errors: list[tuple[str, list[str]]],
) -> Iterator[Point]:
    if cell not in ("-", ""):
        value, sizes = float(cell) if _VALUE.fullmatch(cell) else math.nan, dict[str, float]()
        for label, sides in errors:
            size = sum(_size(side, value) for side in sides) / len(sides)
            sizes[label] = math.hypot(sizes.get(label, 0), size)
        yield Point(name, row, qualifiers, value, sizes)


def _coordinate(value: str, low: str, high: str) -> str:
    is_given = value != "-" and _VALUE.fullmatch(value)
    return value if is_given or not (low or high) else f"{low or '-inf'} TO {high or 'inf'}"


def _named(entry: dict[str, Any]) -> str:
    if not isinstance(entry, dict):
        raise ValueError(f"'{_text(entry)}' is not a header or qualifier, such as 'name: Q2'")
    return _text(entry["name"]) + (f" [{_text(entry['units'])}]" if entry.get("units") else "")


def _from_yaml(text: str) -> Iterator[Point]:
    table = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    if not isinstance(table, dict):
        raise ValueError("it has no 'independent_variables' and 'dependent_variables'")
    independent = {
        _named(variable["header"]): [
            _coordinate(*(_text(cell.get(key)) for key in ("value", "low", "high")))
            for cell in variable["values"]
        ]
        for variable in table["independent_variables"] or ()
    }
    for variable in table["dependent_variables"]:
        name = _named(variable["header"])
        if any(len(values) != len(variable["values"]) for values in independent.values()):
            raise ValueError(f"'{name}' does not have one value for each row")
        qualifiers = {_named(q): _text(q["value"]) for q in variable.get("qualifiers") or ()}
        for number, entry in enumerate(variable["values"]):
            errors = [
                (_text(error.get("label")), list(map(_text, _sides(error))))
                for error in entry.get("errors") or ()
            ]
            row = {key: values[number] for key, values in independent.items()}
            yield from _point(name, row, qualifiers, _text(entry["value"]), errors)


def _sides(error: dict[str, Any]) -> list[Any]:
    if "asymerror" in error:
        return [error["asymerror"][side] for side in ("plus", "minus")]
    return [error["symerror"]]


def _table_lines(text: str) -> list[str]:
    """Without the lines about the table. Its description is free text, of one line or more."""
    lines, described = list[str](), None
    for line in text.split("\n"):
        if about := _ABOUT_THE_TABLE.match(line):
            if described is not None and about[1] == "data_file":
                del lines[described:]
            described = len(lines) if about[1] == "description" else None
        elif line.strip() and not line.startswith("`"):
            lines.append(line)
    return lines


def _cells(line: str, separator: str) -> list[str]:
    cells = (cell.strip() for cell in next(csv.reader([line], delimiter=separator)))
    return [re.sub(r"^([-+]?\d+),(\d+([eE][-+]?\d+)?%?)$", r"\1.\2", cell) for cell in cells]


def _from_csv(text: str) -> Iterator[Point]:
    """Each block has its qualifiers, a header, and the rows."""
    lines = _table_lines(text)

    def numbers_with(separator: str) -> int:
        cells = (cell for line in lines[-200:] for cell in _cells(line, separator))
        return sum(bool(_VALUE.fullmatch(cell)) for cell in cells)

    # LaTeX has semicolons too, but only the true separator sets the numbers free.
    separator = max("\t;,", key=numbers_with)
    qualifiers: list[list[str]] = []
    header, in_rows = list[str](), False
    for cells in filter(any, (_cells(line, separator) for line in lines)):
        is_comment = cells[0].startswith("#")
        if not is_comment and len(header) > 1 and any(map(_VALUE.fullmatch, cells)):
            in_rows = True
            yield from _row(header, qualifiers, cells)
        elif cells[0].startswith("#:"):
            qualifiers, in_rows = [] if in_rows else qualifiers, False
            qualifiers.append(cells if any(cells[1:]) else cells[0].split(","))
        elif not is_comment and sum(map(bool, cells)) > 1:
            qualifiers, in_rows = [] if in_rows else qualifiers, False
            header = cells[: max(n for n, cell in enumerate(cells) if cell) + 1]


def _row(header: list[str], qualifiers: list[list[str]], cells: list[str]) -> Iterator[Point]:
    """A dependent variable is one that errors follow, or else the last."""
    if any(cells[len(header) :]):
        raise ValueError(f"the row '{', '.join(cells)}' has more cells than its header")
    cells = cells + [""] * (len(header) - len(cells))
    named = {name.lower(): cell for name, cell in zip(header, cells, strict=False)}
    errors: dict[int, list[tuple[str, list[str]]]] = {}
    for column, name in enumerate(header):
        if name.endswith(" +"):
            if not errors or header[column + 1 : column + 2] != [f"{name[:-2]} -"]:
                raise ValueError(f"'{name}' must come after a value, and before '{name[:-2]} -'")
            errors[max(errors)].append((name[:-2], cells[column : column + 2]))
        elif name and not name.lower().endswith((" -", " low", " high")):
            errors[column] = []
    dependent = [column for column in errors if errors[column]] or list(errors)[-1:]
    row = {}
    for column in (column for column in errors if column not in dependent):
        edges = (named.get(f"{header[column].lower()} {edge}", "") for edge in ("low", "high"))
        row[header[column]] = _coordinate(cells[column], *edges)
    for column in dependent:
        own: dict[str, str] = {}
        for name, *values in filter(lambda line: any(line[1:]), qualifiers):
            given = list(filter(None, values))
            value = given[-1] if len(dependent) == 1 else "".join(values[column - 1 : column])
            own |= {name.lstrip("#: "): value} if value else {}
        yield from _point(header[column], row, own, cells[column], errors[column])

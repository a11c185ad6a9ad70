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

__all__ = ["Point", "is_hepdata", "read_hepdata"]

_VALUE = re.compile(r"-|[-+]?[\d.]+(e[-+]?\d+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Point:
    """One value of a dependent variable.

    Attributes:
        context: the independent variables and the qualifiers, by name.
        errors: by label, with the two sides averaged.
    """

    name: str
    context: dict[str, Any]
    value: float
    errors: dict[str, float]


def _is_yaml(path: str | Path) -> bool:
    return Path(path).suffix.lower() in (".yaml", ".yml")


def is_hepdata(path: str | Path) -> bool:
    if _is_yaml(path) or not Path(path).is_file():
        return _is_yaml(path)
    with Path(path).open(encoding="utf-8-sig", errors="replace") as file:
        return re.search(r'^"?#: ', file.read(2000), re.MULTILINE) is not None


def read_hepdata(path: str | Path) -> list[Point]:
    """Every value that is given; HEPData marks the others with a dash."""
    try:
        text = Path(path).read_text("utf-8-sig")
        return list(_from_yaml(text) if _is_yaml(path) else _from_csv(text))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from error
    except (ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError) as error:
        raise InputError(
            f"{path}: not one table as HEPData exports it ({error!r}). Download it again, and do "
            "not save it from a spreadsheet."
        ) from error


def _size(error: Any, value: float) -> float:
    text = str(error).strip() or "0"
    return abs(float(text[:-1]) / 100 * value if text.endswith("%") else float(text))


def _point(
    name: str, context: dict[str, Any], value: Any, errors: list[tuple[str, list[Any]]]
) -> Iterator[Point]:
    if str(value).strip() not in ("-", ""):
        sizes: dict[str, float] = {}
        for label, sides in errors:
            size = sum(_size(side, float(value)) for side in sides) / len(sides)
            sizes[label] = math.hypot(sizes.get(label, 0), size)
        yield Point(name, context, float(value), sizes)


def _from_yaml(text: str) -> Iterator[Point]:
    table = yaml.safe_load(text)
    for variable in table["dependent_variables"]:
        qualifiers = {entry["name"]: entry["value"] for entry in variable.get("qualifiers", [])}
        for row, entry in enumerate(variable["values"]):
            context = dict(qualifiers)
            for independent in table["independent_variables"]:
                cell = independent["values"][row]
                middle = cell["value"] if "value" in cell else (cell["low"] + cell["high"]) / 2
                context[independent["header"]["name"]] = middle
            errors = [
                (
                    e.get("label", "error"),
                    list(e["asymerror"].values()) if "asymerror" in e else [e["symerror"]],
                )
                for e in entry.get("errors", [])
            ]
            yield from _point(str(variable["header"]["name"]), context, entry["value"], errors)


def _from_csv(text: str) -> Iterator[Point]:
    """Each dependent variable has a block: its qualifiers, a header, and the rows."""
    lines = [line for line in text.splitlines() if line.strip() and not line.startswith("`")]
    separator = next((mark for mark in "\t;" if mark in lines[-1]), ",")
    qualifiers: dict[str, str] = {}
    header, in_rows = list[str](), False
    for line in csv.reader(lines, delimiter=separator):
        cells = [re.sub(r"^([-+]?\d+),(\d+%?)$", r"\1.\2", cell.strip()) for cell in line]
        if not any(cells):
            continue
        if cells[0].startswith("#") and not any(cells[1:]):
            cells = cells[0].split(",")
        is_row = not cells[0].startswith("#") and any(map(_VALUE.fullmatch, cells))
        if is_row and len(header) > 1:
            plus = [column for column, name in enumerate(header) if name.endswith(" +")]
            dependent = plus[0] - 1 if plus else len(header) - 1
            own = [c for c in range(dependent) if not header[c].endswith((" LOW", " HIGH"))]
            context = qualifiers | {header[column]: cells[column] for column in own}
            errors = [(header[column][:-2], cells[column : column + 2]) for column in plus]
            yield from _point(header[dependent], context, cells[dependent], errors)
        elif not is_row:
            qualifiers = {} if in_rows else qualifiers
            if not cells[0].startswith("#"):
                header = list(filter(None, cells))
            elif any(cells[1:]):
                qualifiers[cells[0].lstrip("#: ")] = list(filter(None, cells))[-1]
        in_rows = is_row and len(header) > 1

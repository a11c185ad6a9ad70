"""Text files, compressed or not, read in blocks of bounded size."""

import json
from collections.abc import Iterator
from io import TextIOWrapper
from pathlib import Path
from typing import IO

from fsspec.implementations.local import LocalFileSystem

__all__ = ["blocks", "first_bytes", "first_lines", "open_text"]

_HEAD_BYTES, _LONGEST_LINE = 2**16, 2**22


def _open_bytes(path: Path) -> IO[bytes]:
    return LocalFileSystem().open(str(path.absolute()), "rb", compression="infer")


def first_bytes(path: Path) -> bytes:
    with _open_bytes(path) as file:
        return file.read(_HEAD_BYTES)


def open_text(path: Path) -> IO[str]:
    return TextIOWrapper(_open_bytes(path), json.detect_encoding(first_bytes(path)), "replace")


def _line(file: IO[str]) -> str:
    if len(line := file.readline(_LONGEST_LINE)) == _LONGEST_LINE:
        raise ValueError(f"a line has over {_LONGEST_LINE:,} characters")
    return line


def first_lines(file: IO[str], count: int) -> list[str]:
    lines, room = list[str](), _LONGEST_LINE
    while len(lines) < count and room > 0 and (line := _line(file)):
        lines.append(line)
        room -= len(line)
    return lines


def blocks(file: IO[str], characters: int) -> Iterator[str]:
    """Whole lines, about this many characters at a time."""
    return iter(lambda: file.read(characters) + _line(file), "")

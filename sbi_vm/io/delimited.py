"""CSV and its kin, as people save them."""

import re
from collections.abc import Collection, Iterator, Sequence
from io import BytesIO
from itertools import chain
from typing import IO

import pandas as pd

from sbi_vm.io.layout import Layout, Part
from sbi_vm.io.text import blocks

__all__ = ["delimited_layout"]

_SEPARATORS = (",", ";", "\t", "|", r"\s+")
_NUMBER = re.compile(r"[-+−]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")
_CHUNK_CHARACTERS = 2**23
# A spreadsheet's error values start with # too, and are data.
_COMMENT_LINE = re.compile(r"\n *#(?!N/A|DIV/0!|VALUE!|REF!|NUM!|NAME\?).*")


def delimited_layout(head: list[str], rest: IO[str], spellings: Collection[str]) -> Layout:
    """`head` holds the first lines. `spellings` are likely column names, in lower case."""
    line, separator, names = _header(head, spellings)

    def read(wanted: Sequence[str]) -> Iterator[Part]:
        texts = blocks(rest, _CHUNK_CHARACTERS)
        for text in chain(["".join(head[line + 1 :]) + next(texts, "")], texts):
            frame = _parse_csv(text, separator, names)
            yield Part(len(frame), {name: frame.iloc[:, names.index(name)] for name in wanted})

    return Layout("text", names, read)


def _header(lines: list[str], spellings: Collection[str]) -> tuple[int, str, list[str]]:
    """Titles and comments may mention columns, but the header names the most, and comes last."""
    candidates = []
    for rank, separator in enumerate(_SEPARATORS):
        rows = [_fields(line, separator) for line in lines]
        numeric = [any(map(_NUMBER.fullmatch, fields)) for fields in rows]
        for number, fields in enumerate(rows):
            known = sum(field.lower() in spellings for field in fields)
            fits = not numeric[number] and any(
                numeric[n] and len(rows[n]) == len(fields) > 1
                for n in range(number + 1, min(number + 3, len(rows)))
            )
            if known or fits:
                # Of lines without a known name, a later one is a comment among the rows.
                place = number if known else -number
                candidates.append(((known, fits, place, -rank), number, separator, fields))
    if not candidates:
        raise ValueError("no header line with the names of its columns was found")
    return max(candidates)[1:]


def _parse_csv(text: str, separator: str, names: list[str]) -> pd.DataFrame:
    # A spare column catches a surplus field, which pandas would drop from the first row.
    frame = pd.read_csv(
        BytesIO(_COMMENT_LINE.sub("", "\n" + text).encode()),
        sep=separator,
        names=range(len(names) + 1),
        skipinitialspace=True,
        low_memory=False,
        # Only blank rows are dropped. One that says "nan" is reported.
        keep_default_na=False,
        na_values=[""],
    )
    if frame.iloc[:, -1].notna().any() or not isinstance(frame.index, pd.RangeIndex):
        raise ValueError(f"a row has more than the header's {len(names)} fields")
    return frame.iloc[:, :-1].set_axis(names, axis=1).dropna(how="all")


def _fields(line: str, separator: str) -> list[str]:
    pattern = separator if len(separator) > 1 else re.escape(separator)
    line = line.lstrip("# ").rstrip("\r\n ")
    return [field.strip().strip('"').strip() for field in re.split(pattern, line)]

"""CSV and its kin, as people save them."""

import re
from collections.abc import Collection, Iterator
from io import BytesIO
from itertools import chain, islice
from pathlib import Path

import pandas as pd

from sbi_vm.errors import InputError

__all__ = ["read_delimited"]

_SEPARATORS = (",", ";", "\t", "|", r"\s+")
_HEADER_SEARCH_LINES = 200
_CHUNK_CHARACTERS = 2**23
# A spreadsheet's error values start with # too, and are data.
_COMMENT_LINE = re.compile(r"\n *#(?!N/A|DIV/0!|VALUE!|REF!|NUM!|NAME\?).*")


def read_delimited(path: Path, spellings: Collection[str]) -> Iterator[pd.DataFrame]:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        splits = [
            (number, separator, _fields(line, separator))
            for number, line in enumerate(islice(file, _HEADER_SEARCH_LINES))
            for separator in _SEPARATORS
        ]
        # Titles and comments may mention columns, but the header names the most, and comes last.
        scores = [(sum(f.lower() in spellings for f in fields), n) for n, _, fields in splits]
        if not scores or max(scores)[0] == 0:
            raise InputError(
                f"{path}: no header line with a known column name was found. The file must be "
                "ROOT, Parquet, LUND (named *.lund) or UTF-8 text with columns such as "
                f"{', '.join(islice(spellings, 4))}."
            )
        header_line, separator, names = splits[scores.index(max(scores))]
        file.seek(0)
        for _ in range(header_line + 1):
            file.readline()
        blocks = iter(lambda: file.read(_CHUNK_CHARACTERS) + file.readline(), "")
        for block in chain([next(blocks, "")], blocks):
            yield _parse_csv(block, separator, names)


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

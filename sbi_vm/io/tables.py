"""One reader for every table that users bring."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from sbi_vm.errors import InputError, listed
from sbi_vm.io.formats import Source, open_layout
from sbi_vm.io.layout import Layout
from sbi_vm.io.lookup import as_numbers
from sbi_vm.io.near_misses import near_miss
from sbi_vm.io.selection import Request, Selection

__all__ = ["Request", "Source", "Table", "read_chunks", "read_table", "selected", "whole_table"]

_CHUNK_ROWS = 2**18
_MOST_ROWS = 5_000_000


@dataclass(frozen=True)
class Table:
    """A frame with the project's column names. Its index counts the data rows from 1.

    Attributes:
        names: all the columns of the file, in its own words.
        origins: those behind each column of the frame.
        lists: those that hold a list in each row, and so are not in the frame.
        spare: those that stand for none of the names that were looked for.
        mapped: the entries of the user's mapping that the file has.
    """

    label: str
    frame: pd.DataFrame
    names: Collection[str] = ()
    origins: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    lists: Collection[str] = ()
    spare: Collection[str] = ()
    mapped: Collection[str] = ()

    def __contains__(self, name: str) -> bool:
        return name in self.frame.columns

    def __len__(self) -> int:
        return len(self.frame)

    def take(self, rows: np.ndarray) -> "Table":
        return replace(self, frame=self.frame.iloc[rows])

    def unused(self, used: Collection[str]) -> list[str]:
        """The file's columns that are behind none of these."""
        needed = {origin for name in used for origin in self.origins.get(name, ())}
        return [name for name in self.names if name.strip() and name not in needed]

    def require(
        self, name: str, remedy: str = "Add it, or rename the column that holds it."
    ) -> None:
        if name in self:
            return
        for other in self.lists:
            if other.lower() == name.lower():
                raise InputError(
                    f"{self.label}: column '{other}' holds a list in each row. Name one of its "
                    f"entries, such as '{other}[0]'."
                )
        similar = near_miss(name, self.spare)
        found = listed(self.names or self.frame.columns)
        hint = f" Is it '{similar}'?" if similar else ""
        raise InputError(
            f"{self.label}: column '{name}' is missing (found: {found}).{hint} {remedy}"
        )

    def numbers(self, name: str) -> np.ndarray:
        """A column as floats, with NaN for every cell that is not a number."""
        self.require(name)
        return as_numbers(self.frame[name])

    def words(self, name: str) -> list[str]:
        self.require(name)
        return [str(cell).strip() for cell in self.frame[name]]

    def error(self, name: str, rows: np.ndarray, problem: str) -> InputError:
        """An error that shows the first of the offending rows, given by their positions."""
        cell = self.frame[name].iloc[rows[0]]
        shown = "NaN or empty" if pd.isna(cell) else f"'{cell}'"
        others = f" (and {len(rows) - 1} more)" if len(rows) > 1 else ""
        row = self.frame.index[rows[0]]
        origins = self.origins.get(name, (name,))
        own = f" ('{origins[0]}')" if len(origins) == 1 and origins[0].strip() != name else ""
        return InputError(
            f"{self.label}: column '{name}'{own} is {shown} in data row {row}{others}. {problem}"
        )

    def finite(self, name: str, rows: np.ndarray | None = None) -> np.ndarray:
        """The numbers of a column, or of some of its rows, which must all be finite."""
        rows = np.arange(len(self)) if rows is None else rows
        values = self.numbers(name)[rows]
        if not np.isfinite(values).all():
            problem = "It must be a finite number: correct or remove such rows."
            raise self.error(name, rows[~np.isfinite(values)], problem)
        return values


def read_table(
    source: Source,
    known: Collection[str],
    renames: Mapping[str, str] | None = None,
    frame_label: str = "the DataFrame",
) -> Table:
    """Every column of a table of up to 5 million rows.

    Args:
        known: column names to recognize, whatever their letter case and surrounding spaces.
        renames: other spellings, mapped to known ones.
    """
    return whole_table(source, Request(known, renames or {}), _MOST_ROWS, frame_label)


def whole_table(
    source: Source, request: Request, most_rows: int, frame_label: str = "the DataFrame"
) -> Table:
    """Reading stops at the limit, since a small compressed file can fill the memory."""
    chunks, rows = [], 0
    for chunk in read_chunks(source, request, frame_label):
        chunks.append(chunk)
        if (rows := rows + len(chunk)) > most_rows:
            raise InputError(
                f"The number of rows in {chunk.label} must be at most {most_rows:,}. Split it."
            )
    return replace(chunks[0], frame=pd.concat(chunk.frame for chunk in chunks))


@contextmanager
def selected(
    source: Source, request: Request, frame_label: str = "the DataFrame"
) -> Iterator[tuple[str, Layout, Selection]]:
    """A table's label and columns, and what the request finds in them. No row is read yet."""
    label = frame_label if isinstance(source, pd.DataFrame) else str(source)
    with open_layout(source, request.spellings, _CHUNK_ROWS) as layout:
        yield label, layout, Selection(label, layout, request)


def read_chunks(
    source: Source, request: Request, frame_label: str = "the DataFrame"
) -> Iterator[Table]:
    """A file of any format, a folder of Parquet parts or a DataFrame, in one or more parts."""
    with selected(source, request, frame_label) as (label, layout, selection):
        first_row, lists = 1, [name for name in selection.names if name in layout.lists]
        for part in layout.read(selection.needs):
            rows = pd.RangeIndex(first_row, first_row := first_row + part.rows)
            columns = {
                name: column.set_axis(rows) if isinstance(column, pd.Series) else column
                for name, column in selection.columns(part).items()
            }
            frame = pd.DataFrame(columns, rows, copy=False)
            yield Table(
                label,
                frame,
                selection.names,
                selection.origins(),
                lists,
                selection.spare,
                list(selection.mapped),
            )

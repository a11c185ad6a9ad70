"""One reader for every table that users bring."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from glob import glob
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow
from pyarrow.parquet import ParquetFile

from sbi_vm.errors import InputError
from sbi_vm.io.delimited import read_delimited
from sbi_vm.io.lund import read_lund
from sbi_vm.io.root import read_root, split_tree

__all__ = ["Source", "Table", "expand", "read_chunks", "read_table"]

Source = str | Path | pd.DataFrame

_CHUNK_ROWS = 2**18


@dataclass(frozen=True)
class Table:
    """A frame with the project's column names. Its index counts the data rows from 1."""

    label: str
    frame: pd.DataFrame

    def __contains__(self, name: str) -> bool:
        return name in self.frame.columns

    def __len__(self) -> int:
        return len(self.frame)

    def require(
        self, name: str, remedy: str = "Add it, or rename the column that holds it."
    ) -> None:
        if name not in self:
            found = ", ".join(
                map(str, [*self.frame.columns, *self.frame.attrs.get("skipped", [])][:30])
            )
            raise InputError(f"{self.label}: column '{name}' is missing (found: {found}). {remedy}")

    def numbers(self, name: str) -> np.ndarray:
        """A column as floats, with NaN for every cell that is not a number."""
        self.require(name)
        column = self.frame[name]
        if not pd.api.types.is_numeric_dtype(column):
            text = column.astype(str).str.strip().str.replace(",", ".").str.replace("−", "-")
            column = pd.to_numeric(text, errors="coerce")
        return column.to_numpy(dtype=float, na_value=np.nan, copy=True)

    def words(self, name: str) -> list[str]:
        self.require(name)
        return [str(cell).strip() for cell in self.frame[name]]

    def error(self, name: str, rows: np.ndarray, problem: str) -> InputError:
        """An error that shows the first of the offending rows, given by their positions."""
        cell = self.frame[name].iloc[rows[0]]
        shown = "NaN or empty" if pd.isna(cell) else f"'{cell}'"
        others = f" (and {len(rows) - 1} more)" if len(rows) > 1 else ""
        row = self.frame.index[rows[0]]
        return InputError(
            f"{self.label}: column '{name}' is {shown} in data row {row}{others}. {problem}"
        )

    def finite(self, name: str, rows: np.ndarray | None = None) -> np.ndarray:
        """The numbers of a column, or of some of its rows, which must all be finite."""
        rows = np.arange(len(self)) if rows is None else rows
        values = self.numbers(name)[rows]
        if not np.isfinite(values).all():
            problem = "It must be a finite number: correct or remove such rows."
            raise self.error(name, rows[~np.isfinite(values)], problem)
        return values


def expand(source: Any) -> Iterator[Source]:
    """Each file that a name, a pattern or a list stands for, once and in order."""
    if hasattr(source, "columns"):
        yield source
        return
    found: dict[tuple[Path, str | None], str] = {}
    for entry in source if isinstance(source, list) else [source]:
        file, tree = split_tree(Path(entry))
        is_pattern = not file.exists() and bool(set(str(file)) & set("*?["))
        names = sorted(glob(str(file), recursive=True)) if is_pattern else [str(file)]
        if not names:
            raise InputError(f"{file}: no file matches this pattern. Check the path.")
        found |= {(Path(n).resolve(), tree): f"{n}:{tree}" if tree else n for n in names}
    yield from found.values()


def read_table(
    source: Source,
    known: Collection[str],
    renames: Mapping[str, str] | None = None,
    frame_label: str = "the DataFrame",
) -> Table:
    """All of `read_chunks` at once."""
    chunks = list(read_chunks(source, known, renames, frame_label))
    return Table(chunks[0].label, pd.concat(chunk.frame for chunk in chunks))


def read_chunks(
    source: Source,
    known: Collection[str],
    renames: Mapping[str, str] | None = None,
    frame_label: str = "the DataFrame",
    particles: Mapping[str, Collection[int]] | None = None,
    known_only: bool = False,
) -> Iterator[Table]:
    """Read CSV, Parquet, ROOT (`file.root:tree`), LUND or a DataFrame, in one or more parts.

    Args:
        known: column names to recognize, whatever their letter case and surrounding spaces.
        renames: the user's own column names, mapped to known ones.
        particles: for LUND, the PDG numbers behind each prefix of the momentum columns.
        known_only: skip other columns where the format allows it.
    """
    spellings = {name.lower(): name for name in known}
    spellings |= {theirs.strip().lower(): ours for theirs, ours in (renames or {}).items()}
    frames: Iterator[pd.DataFrame]
    if isinstance(source, pd.DataFrame):
        starts = range(0, max(len(source), 1), _CHUNK_ROWS)
        label, frames = frame_label, (source.iloc[row : row + _CHUNK_ROWS] for row in starts)
    else:

        def wanted(name: str) -> bool:
            return not known_only or name.strip().lower() in spellings

        label, frames = str(source), _read_file(Path(source), spellings, wanted, particles or {})
    first_row = 1
    for frame in frames:
        names = [str(name).strip() for name in frame.columns]
        # An exact name wins over one that differs in case, so that 'W' and 'w' can both be there.
        ours = [spellings.get(name.lower(), name) for name in names]
        ours = [
            old if (new in names or old in known) and old.lower() == new.lower() else new
            for old, new in zip(names, ours, strict=True)
        ]
        for name in known:
            if ours.count(name) > 1:
                raise InputError(
                    f"{label}: more than one column stands for '{name}'. Keep only one."
                )
        rows = pd.RangeIndex(first_row, first_row + len(frame))
        yield Table(label, frame.set_axis(ours, axis=1).set_axis(rows))
        first_row += len(frame)


def _read_file(
    path: Path,
    spellings: Collection[str],
    wanted: Callable[[str], bool],
    particles: Mapping[str, Collection[int]],
) -> Iterator[pd.DataFrame]:
    file, tree = split_tree(path)
    try:
        if file.suffix.lower() in (".parquet", ".pq"):
            yield from _read_parquet(file, wanted)
        elif file.suffix.lower() == ".root":
            yield from read_root(file, tree, wanted, _CHUNK_ROWS)
        elif file.suffix.lower() == ".lund":
            yield from read_lund(file, particles)
        else:
            yield from read_delimited(file, spellings)
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"{file}: no such file. Check the path.") from error
    except (OSError, ValueError) as error:
        raise InputError(
            f"{file}: cannot be read as a table ({str(error).strip()}). Save it as ROOT or "
            "Parquet, or as CSV with the same number of fields in every row."
        ) from error


def _read_parquet(path: Path, wanted: Callable[[str], bool]) -> Iterator[pd.DataFrame]:
    # Buffering ahead would keep the whole file in memory.
    with ParquetFile(path, pre_buffer=False) as file:
        names = file.schema_arrow.names
        if not file.metadata.num_rows:
            yield pd.DataFrame(columns=names, dtype=float)
        for batch in file.iter_batches(_CHUNK_ROWS, columns=list(filter(wanted, names))):
            frame = batch.to_pandas(ignore_metadata=True)
            frame.attrs["skipped"] = [name for name in names if not wanted(name)]
            yield frame
    pyarrow.default_memory_pool().release_unused()

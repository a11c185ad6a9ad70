"""Parquet files and folders of them, and DataFrames."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow
from pyarrow.parquet import ParquetFile, read_schema

from sbi_vm.io.layout import Layout, Part
from sbi_vm.io.sources import folder_parts

__all__ = ["frame_layout", "parquet_layout"]


class _Columns:
    """The plain columns within an Arrow schema, each with its field and its path in that."""

    def __init__(self, schema: Any) -> None:
        self.places: dict[str, tuple[str, tuple[str, ...]]] = {}
        self.lists: set[str] = set()
        # pandas saves an unnamed index as a column.
        for field in (f for f in schema if not f.name.startswith("__index_level_")):
            for path, is_list in _leaves(field.type):
                self.places[name := ".".join((field.name, *path))] = field.name, path
                self.lists |= {name} if is_list else set()

    def take(self, batch: Any, name: str) -> Any:
        field, path = self.places[name]
        if not pyarrow.types.is_nested(batch[field].type):
            return batch[field].to_pandas()
        from sbi_vm.io.nested import leaf_of_arrow

        return leaf_of_arrow(batch[field], path)


def _leaves(kind: Any) -> Iterator[tuple[tuple[str, ...], bool]]:
    if not pyarrow.types.is_nested(kind):
        return iter([((), False)])
    from sbi_vm.io.nested import leaves_of_arrow  # Awkward Array is slow to import

    return leaves_of_arrow(kind)


def _partition_keys(file: Path) -> dict[str, str]:
    """A data set keeps a column that it is split by in the names of its folders alone."""
    folders = takewhile(lambda folder: "=" in folder.name, file.absolute().parents)
    pairs = (folder.name.partition("=") for folder in folders)
    return {unquote(key): unquote(value) for key, _, value in pairs}


def _constant(text: str, rows: int) -> Any:
    try:
        return np.full(rows, int(text) if text.isdigit() else float(text))
    except ValueError:
        return np.full(rows, text)


def parquet_layout(path: Path, rows: int) -> Layout:
    files = folder_parts(path) if path.is_dir() else [path]
    if not files:
        raise ValueError("the folder is empty")

    def names_in(file: Path, columns: _Columns) -> list[str]:
        return list(columns.places | _partition_keys(file))

    first = _Columns(read_schema(files[0]))
    names = names_in(files[0], first)

    def read(wanted: Sequence[str]) -> Iterator[Part]:
        for file in files:
            # Buffering ahead would keep the whole file in memory.
            with ParquetFile(file, pre_buffer=False) as parquet:
                columns, keys = _Columns(parquet.schema_arrow), _partition_keys(file)
                if odd := set(names) ^ set(names_in(file, columns)):
                    raise ValueError(f"only one of {files[0]} and {file} has '{min(odd)}'")
                stored = [name for name in wanted if name in columns.places]
                fields = list({columns.places[name][0] for name in stored})
                empty = [] if parquet.metadata.num_rows else [parquet.schema_arrow.empty_table()]
                for batch in empty or parquet.iter_batches(rows, columns=fields):
                    found = {n: _constant(keys[n], len(batch)) for n in wanted if n not in stored}
                    yield Part(len(batch), found | {n: columns.take(batch, n) for n in stored})
        pyarrow.default_memory_pool().release_unused()

    return Layout("Parquet", names, read, first.lists)


def frame_layout(frame: pd.DataFrame, rows: int) -> Layout:
    names = list(map(str, frame.columns))
    cells = zip(names, frame[:1].to_numpy(object).ravel(), strict=False)
    lists = {name for name, cell in cells if isinstance(cell, list | np.ndarray)}

    def take(part: pd.DataFrame, name: str) -> Any:
        column = part.iloc[:, names.index(name)]
        if name not in lists:
            return column
        from sbi_vm.io.nested import leaf_of_arrow

        return leaf_of_arrow(pyarrow.array(column), ())

    def read(wanted: Sequence[str]) -> Iterator[Part]:
        for start in range(0, max(len(frame), 1), rows):
            part = frame.iloc[start : start + rows]
            yield Part(len(part), {name: take(part, name) for name in wanted})

    return Layout("DataFrame", names, read, lists)

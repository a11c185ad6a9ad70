"""The formats that results and models are saved in."""

import io
import json
from collections.abc import Buffer, Iterable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from sbi_vm.io.folders import write_whole

if TYPE_CHECKING:
    from xarray import DataTree

__all__ = [
    "FORMAT_VERSION",
    "check_format",
    "load_tensors",
    "provenance",
    "save_tensors",
    "write_csv",
    "write_netcdf",
]

FORMAT_VERSION = 1


def check_format(description: dict[str, Any]) -> None:
    if description["format_version"] > FORMAT_VERSION:
        raise ValueError("it is in a newer format, so upgrade sbi-vm")


def provenance(seed: int) -> dict[str, int | str]:
    """The attributes that every NetCDF result carries."""
    versions = {name: version(name) for name in ("sbi-vm", "sbi", "torch", "numpy")}
    return {"format_version": FORMAT_VERSION, "seed": str(seed), "versions": json.dumps(versions)}


class _QuietFile(io.FileIO):
    """Keeps its errors for later, since HDF5 crashes the process when one of its writes fails."""

    error: OSError | None = None

    def write(self, data: Buffer, /) -> int:
        left = whole = memoryview(data).cast("B")
        try:
            while left:
                left = left[super().write(left) :]
        except OSError as error:
            self.error = error
        return len(whole)

    def truncate(self, size: int | None = None, /) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = error
            return 0


def write_netcdf(
    tree: "DataTree", path: Path, draws: Iterable[Mapping[str, np.ndarray]] = ()
) -> None:
    """`draws` are further variables of the group "posterior", in parts along its axis "bin"."""
    import h5netcdf  # slow to import

    with _QuietFile(path, "w+") as file:
        try:
            tree.to_netcdf(file, engine="h5netcdf")
            with h5netcdf.File(file, "r+") as written:
                start = 0
                for part in draws:
                    group = written["posterior"]
                    for name, values in part.items():
                        if not start:
                            axes = "chain", "draw", "bin"
                            group.create_variable(name, axes, values.dtype, chunks=values.shape)
                        end = start + values.shape[-1]
                        group[name][..., start:end] = values
                    start = end
        finally:
            if file.error:
                raise file.error


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(cell: object) -> object:
        is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if is_formula else cell

    text = table.select_dtypes(exclude=["number", "bool"]).map(inert)
    table = table.assign(**{str(name): text[name] for name in text}).rename(columns=inert)
    table.to_csv(path, index=False, float_format="%.7g")


def save_tensors(path: Path, tensors: dict[str, Tensor], metadata: object = None) -> None:
    """A safetensors file that is either whole or absent, with any JSON as its `metadata`."""
    compact = {name: t.detach().cpu().contiguous().clone() for name, t in tensors.items()}
    # Its own save_file would leave the file readable by its owner alone.
    write_whole(path, save(compact, {"json": json.dumps(metadata)}))


def load_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    """What `save_tensors` wrote."""
    with safe_open(path, "pt") as file:
        metadata = json.loads(file.metadata()["json"])
    return load_file(path), metadata

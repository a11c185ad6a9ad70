"""Writing several files so that a failure leaves the earlier ones whole."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from sbi_vm.errors import InputError

__all__ = [
    "FORMAT_VERSION",
    "check_format",
    "load_tensors",
    "provenance",
    "save_tensors",
    "staged",
    "write_csv",
]

FORMAT_VERSION = 1


def check_format(description: dict[str, Any]) -> None:
    if description["format_version"] > FORMAT_VERSION:
        raise ValueError("it is in a newer format, so upgrade sbi-vm")


def provenance(seed: int) -> dict[str, int | str]:
    """The attributes that every NetCDF result carries."""
    versions = {name: version(name) for name in ("sbi-vm", "sbi", "torch", "numpy")}
    return {"format_version": FORMAT_VERSION, "seed": str(seed), "versions": json.dumps(versions)}


@contextmanager
def staged(folder: str | Path) -> Iterator[Path]:
    """A scratch folder whose files move into `folder` only once all of them are written."""
    folder = Path(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder, prefix=".writing-") as scratch:
            yield Path(scratch)
            for file in Path(scratch).iterdir():
                file.replace(folder / file.name)
    except OSError as error:
        raise InputError(
            f"{folder}: cannot write there ({error.strerror or error}). Choose another folder."
        ) from error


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
    with staged(path.parent) as scratch:
        compact = {
            name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()
        }
        # Its own save_file would leave the file readable by its owner alone.
        (scratch / path.name).write_bytes(save(compact, {"json": json.dumps(metadata)}))


def load_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    """What `save_tensors` wrote."""
    with safe_open(path, "pt") as file:
        metadata = json.loads(file.metadata()["json"])
    return load_file(path), metadata

"""Writing several files so that a failure leaves the earlier ones whole."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from sbi_vm.errors import InputError

__all__ = ["FORMAT_VERSION", "provenance", "staged"]

FORMAT_VERSION = 1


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

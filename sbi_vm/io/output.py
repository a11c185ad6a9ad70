"""Writing several files so that a failure leaves the earlier ones whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from sbi_vm.errors import InputError

__all__ = ["staged"]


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

"""Output folders: a command replaces only what it wrote itself, all at once, and alone.

A hidden record in the folder holds the digest of every file that each command wrote there.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from types import MappingProxyType

from filelock import FileLock, Timeout

from sbi_vm.errors import InputError, listed
from sbi_vm.io.products import Product, product_with

__all__ = ["claimed", "discard", "require_absent", "staged", "write_whole"]

_RECORD, _LOCK, _SCRATCH = ".sbi-vm.json", ".sbi-vm.lock", ".writing-"

# By command and file name. While a file is being replaced, it has two digests.
_Record = dict[str, dict[str, list[str]]]


@dataclass(frozen=True)
class _Claim:
    product: Product
    inputs: tuple[Path, ...] = ()


_CLAIMS: ContextVar[Mapping[Path, _Claim]] = ContextVar("claims", default=MappingProxyType({}))


@contextmanager
def claimed(folder: str | Path, product: Product, inputs: Iterable[Path] = ()) -> Iterator[None]:
    """Keep other writers out of `folder`, once it is known that `product` may be saved there.

    Whatever is saved there meanwhile counts as that product.
    """
    folder, claim = Path(folder), _Claim(product, tuple(inputs))
    with _locked(folder):
        with _plain_failure(folder):
            _require_replaceable(folder, claim, ())
        token = _CLAIMS.set({**_CLAIMS.get(), folder.resolve(): claim})
        try:
            yield
        finally:
            _CLAIMS.reset(token)


@contextmanager
def staged(
    folder: str | Path, product: Product | None = None, inputs: Iterable[Path] = ()
) -> Iterator[Path]:
    """A scratch folder whose files replace the earlier result, once all of them are written.

    Args:
        product: what they are; by default it is known by their names.
        inputs: files that the result was made from, which must stay.
    """
    folder = Path(folder)
    with (
        _locked(folder),
        _plain_failure(folder),
        TemporaryDirectory(dir=folder, prefix=_SCRATCH) as scratch,
    ):
        yield Path(scratch)
        files = sorted(Path(scratch).iterdir())
        own = _Claim(product or product_with([file.name for file in files]), tuple(inputs))
        _replace(folder, _CLAIMS.get().get(folder.resolve(), own), files)


def discard(folder: Path, product: Product) -> None:
    """Remove a superseded result, unless the user has changed it or a command is using it."""
    if (folder / _RECORD).exists():
        inputs = tuple(path for claim in _CLAIMS.get().values() for path in claim.inputs)
        with suppress(InputError, OSError):
            with _locked(folder):
                _replace(folder, _Claim(product, inputs), [])
            folder.rmdir()


def write_whole(path: Path, content: bytes) -> None:
    """A working file that is either whole or absent. Workers may share its folder."""
    with _plain_failure(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent, prefix=".part-") as scratch:
            (Path(scratch) / path.name).write_bytes(content)
            (Path(scratch) / path.name).replace(path)


def require_absent(paths: Iterable[Path], why: str = "could be yours") -> None:
    if taken := sorted(path for path in paths if os.path.lexists(path)):
        others = f" So does {listed(path.name for path in taken[1:])}." if taken[1:] else ""
        raise InputError(
            f"{taken[0]} exists already, and {why}.{others} Choose another output folder, or move "
            f"{'them' if others else 'it'} away."
        )


@contextmanager
def _plain_failure(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{folder}: cannot write there ({error.strerror or error}). Make room, or choose "
            "another folder."
        ) from error


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The system frees the lock of a killed command. A folder made for nothing is removed."""
    with ExitStack() as stack:
        if folder.resolve() not in _CLAIMS.get():
            with _plain_failure(folder):
                for new in reversed([f for f in (folder, *folder.parents) if not f.exists()]):
                    stack.callback(_remove_if_empty, new)
                folder.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(FileLock(folder / _LOCK, blocking=False))
                except Timeout:
                    raise InputError(
                        f"{folder}: another command is writing there. Wait for it to end, or "
                        "choose another output folder."
                    ) from None
                stack.callback(_remove_lock, folder)
                for abandoned in folder.glob(_SCRATCH + "*"):
                    shutil.rmtree(abandoned, ignore_errors=True)
        yield


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _remove_lock(folder: Path) -> None:
    with suppress(OSError):
        (folder / _LOCK).unlink()


def _digest(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_record(folder: Path) -> _Record:
    """A damaged record vouches for nothing, and none for a file outside its folder."""
    try:
        record = json.loads((folder / _RECORD).read_bytes())
        return {
            command: {name: list(files[name]) for name in files if name == Path(name).name}
            for command, files in record.items()
        }
    except (FileNotFoundError, ValueError, TypeError, AttributeError):
        return {}


def _write_record(folder: Path, record: _Record) -> None:
    if record := {command: files for command, files in record.items() if files}:
        write_whole(folder / _RECORD, json.dumps(record, indent=1, sort_keys=True).encode())
    else:
        (folder / _RECORD).unlink(missing_ok=True)


def _require_replaceable(folder: Path, claim: _Claim, written: Collection[str]) -> None:
    record = _read_record(folder)
    own = record.pop(claim.product.command, {})
    names = {*claim.product.names, *written, *(() if claim.product.grows else own)}
    present = [folder / name for name in sorted(names) if os.path.lexists(folder / name)]
    inputs = {path.resolve() for path in claim.inputs}
    require_absent((p for p in present if p.resolve() in inputs), "is an input of this command")
    for command, files in record.items():
        if any(path.name in files and _digest(path) in files[path.name] for path in present):
            raise InputError(
                f"{folder} holds the result of '{command}', which '{claim.product.command}' may "
                "not replace. Choose another output folder, or move that result away."
            )
    require_absent(
        (path for path in present if path.name not in own),
        "could be yours: nothing records it as an earlier result (release 0.1 kept no records)"
        if claim.product.replaceable
        else "could be real input",
    )
    require_absent(
        (path for path in present if _digest(path) not in own[path.name]),
        "was changed after it was written",
    )


def _replace(folder: Path, claim: _Claim, files: list[Path]) -> None:
    new, product = {file.name: [_digest(file)] for file in files}, claim.product
    _require_replaceable(folder, claim, new)
    record = _read_record(folder)
    old = record.get(product.command, {})

    def note(files: dict[str, list[str]]) -> None:
        if product.replaceable:
            _write_record(folder, record | {product.command: files})

    # If a kill comes between two files, the next run still knows them all as its own.
    note({name: old.get(name, []) + new.get(name, []) for name in old | new})
    for name in () if product.grows else old.keys() - new:
        (folder / name).unlink(missing_ok=True)
    for file in files:
        file.replace(folder / file.name)
    note(old | new if product.grows else new)

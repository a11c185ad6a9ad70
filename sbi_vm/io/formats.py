"""Opening a table of any format, which is known by its contents, and naming why that fails."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import pandas as pd

from sbi_vm.errors import InputError
from sbi_vm.io.delimited import delimited_layout
from sbi_vm.io.layout import Layout, Part
from sbi_vm.io.lund import is_lund, lund_layout
from sbi_vm.io.parquet import frame_layout, parquet_layout
from sbi_vm.io.sources import Friends, folder_parts, paths_of, split_tree
from sbi_vm.io.text import first_bytes, first_lines, open_text

__all__ = ["Source", "kind_of", "open_layout", "plain_failure"]

Source = str | Path | Friends | pd.DataFrame

_HEAD_LINES = 200
_MARKS = {rb"root\0": "ROOT", rb"PAR1": "Parquet", rb"(HIPO|HREC).{0,3}\0": "HIPO"}
_SUFFIXES = {".root": "ROOT", ".parquet": "Parquet", ".pq": "Parquet", ".hipo": "HIPO"}
_EXTRAS = {"oxihipo": "hipo", "pyhepmc": "hepmc"}


@contextmanager
def plain_failure(label: object, kind: str = "text") -> Iterator[None]:
    """Each library, and each of its decompressors, has errors of its own for a damaged file."""
    try:
        yield
    except (InputError, MemoryError, Warning):
        raise
    except FileNotFoundError as error:
        raise InputError(f"{label}: no such file. Check the path.") from error
    except (PermissionError, IsADirectoryError, NotADirectoryError) as error:
        raise InputError(f"{label}: {error.strerror}. Check the path.") from error
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS:
            raise
        raise InputError(
            f"{label}: this format needs {error.name}. Run: pip install "
            f"'sbi-vm[{_EXTRAS[error.name]}]'."
        ) from error
    except NotImplementedError as error:
        raise InputError(
            f"{label}: cannot be read: {error}. Write what the fit needs as numbers or plain lists."
        ) from error
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        if kind == "text" and isinstance(error, ValueError):
            raise InputError(
                f"{label}: cannot be read as a table ({cause}). Save it as ROOT or Parquet, or as "
                "CSV with a header and the same number of fields in every row."
            ) from error
        raise InputError(
            f"{label}: cannot be read as {kind} ({cause}). It is corrupt, cut short or was never "
            "closed: copy or write it again."
        ) from error


def kind_of(file: Path) -> str:
    """ROOT, Parquet, HIPO or text."""
    if file.is_dir():
        for part in (part for part in folder_parts(file) if kind_of(part) != "Parquet"):
            raise InputError(
                f"{file} is a folder, so it is read as Parquet parts, but {part} is not one. Give "
                f"a pattern, such as '{file.name}/*.parquet'."
            )
        return "Parquet"
    with plain_failure(file, "a compressed file"):
        head = first_bytes(file)
        with file.open("rb") as stream, open_text(file) as text:
            is_compressed, is_binary = stream.read(len(head)) != head, "\0" in text.read(4096)
    kind = next((k for mark, k in _MARKS.items() if re.match(mark, head, re.DOTALL)), "text")
    if kind != "text" and is_compressed:
        raise InputError(f"{file} is a compressed {kind} file. Unpack it first.")
    if kind == "text" and (promised := _SUFFIXES.get(file.suffix.lower())):
        cause = "it does not begin as one does" if head else "it is empty"
        raise InputError(
            f"{file}: cannot be read as a {promised} file: {cause}. Copy it again, or give it "
            "the name of its real format."
        )
    if kind == "text" and is_binary:
        raise InputError(
            f"{file} holds NUL bytes, so it is a binary file of unknown kind. Give ROOT, Parquet, "
            "HIPO, HepMC, LUND or CSV. The name of compressed text must end in .gz, .bz2, .xz, "
            ".zst or .zip."
        )
    return kind


@contextmanager
def open_layout(source: Source, spellings: Collection[str], rows: int) -> Iterator[Layout]:
    """A table that can be read once.

    Args:
        spellings: likely column names, in lower case, by which a text's header is found.
        rows: the size of a part, where the format lets it be chosen.
    """
    if isinstance(source, pd.DataFrame):
        yield frame_layout(source, rows)
        return
    paths = paths_of(source)
    kinds = [kind_of(split_tree(path)[0]) for path in paths]
    if paths[1:] and set(kinds) != {"ROOT"}:
        raise InputError(f"{source}: only ROOT trees have friends. Join the columns in one file.")
    with ExitStack() as stack:
        with plain_failure(source, kinds[0]):
            layout = _open(paths, kinds[0], spellings, rows, stack)

        def read(names: Sequence[str]) -> Iterator[Part]:
            with plain_failure(source, layout.kind):
                yield from layout.read(names)

        yield replace(layout, read=read)


def _open(
    paths: list[Path], kind: str, spellings: Collection[str], rows: int, stack: ExitStack
) -> Layout:
    # The libraries of these formats are optional, or slow to import.
    if kind == "ROOT":
        from sbi_vm.io.root import root_layout

        return root_layout(paths, rows, stack)
    if kind == "HIPO":
        from sbi_vm.io.hipo import hipo_layout

        return hipo_layout(paths[0], rows, stack)
    if kind == "Parquet":
        return parquet_layout(paths[0], rows)
    file = stack.enter_context(open_text(paths[0]))
    head = first_lines(file, _HEAD_LINES)
    if "".join(head[:5]).lstrip().startswith("HepMC::"):
        from sbi_vm.io.hepmc import hepmc_layout

        with plain_failure(paths[0], "HepMC"):
            return hepmc_layout(head, file)
    if is_lund(head) or re.search(r"\.lund(\.(gz|bz2|xz|zst|zip))?$", paths[0].name.lower()):
        return lund_layout(str(paths[0]), head, file)
    return delimited_layout(head, file, spellings)

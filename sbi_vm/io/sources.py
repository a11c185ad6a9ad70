"""How users name their tables: paths, patterns, trees, folders and lists of them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from glob import glob
from pathlib import Path
from typing import Any

from sbi_vm.errors import InputError

__all__ = ["Friends", "expand", "files_of", "folder_parts", "label_of", "paths_of", "split_tree"]


@dataclass(frozen=True)
class Friends:
    """A ROOT tree, and others with more columns for the same entries."""

    file: Path
    friends: tuple[Path, ...]

    def __str__(self) -> str:
        return " + ".join(map(str, (self.file, *self.friends)))


def split_tree(path: Path) -> tuple[Path, str | None]:
    """`file.root:tree` as its two parts. Any other path has no tree."""
    parts = re.fullmatch(r"(.*\.root):(.+)", str(path), re.IGNORECASE)
    return (Path(parts[1]), parts[2]) if parts else (path, None)


def paths_of(table: str | Path | Friends) -> list[Path]:
    return [table.file, *table.friends] if isinstance(table, Friends) else [Path(table)]


def label_of(source: Any) -> str:
    entries = source if isinstance(source, list) else [source]
    return "a DataFrame" if hasattr(source, "columns") else ", ".join(map(str, entries))


def expand(source: Any) -> Iterator[Any]:
    """Each table that a name, a pattern or a list stands for, once and in order."""
    if hasattr(source, "columns"):
        yield source
        return
    found: dict[tuple[Path, str | None], Path | Friends] = {}
    for entry in source if isinstance(source, list) else [source]:
        matches = list(map(_matches, paths_of(entry)))
        if len(set(map(len, matches))) > 1:
            counts = " and ".join(str(len(names)) for names in matches)
            raise InputError(f"{entry}: these match {counts} files. Give each file its friend.")
        for path, *friends in zip(*matches, strict=True):
            file, tree = split_tree(path)
            found[file.resolve(), tree] = Friends(path, tuple(friends)) if friends else path
    yield from found.values()


def _matches(path: Path) -> list[Path]:
    file, tree = split_tree(path)
    is_pattern = bool(set(str(file)) & set("*?[")) and not file.exists()
    names = sorted(glob(str(file), recursive=True)) if is_pattern else [str(file)]
    if not names:
        raise InputError(f"{file}: no file matches this pattern. Check the path.")
    return [Path(f"{name}:{tree}" if tree else name) for name in names]


def folder_parts(folder: Path) -> list[Path]:
    """The files of a Parquet data set, without its writer's own, such as `_SUCCESS`."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.is_file()
        and not any(p.startswith(("_", ".")) for p in path.relative_to(folder).parts)
    )


def files_of(source: Any) -> Iterator[Path]:
    """Every file on disk that is read for it."""
    for table in () if source is None or hasattr(source, "columns") else expand(source):
        for path in paths_of(table):
            file = split_tree(path)[0]
            yield from folder_parts(file) if file.is_dir() else [file]

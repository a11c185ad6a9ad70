"""Flat ROOT trees."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

import pandas as pd

from sbi_vm.errors import InputError, suggestion

__all__ = ["read_root", "split_tree", "write_root"]


def split_tree(path: Path) -> tuple[Path, str | None]:
    """`file.root:tree` as its two parts. Any other path has no tree."""
    parts = re.fullmatch(r"(.*\.root):(.+)", str(path), re.IGNORECASE)
    return (Path(parts[1]), parts[2]) if parts else (path, None)


def read_root(
    path: Path, tree: str | None, wanted: Callable[[str], bool], rows: int
) -> Iterator[pd.DataFrame]:
    """The wanted branches, in parts. A file with one tree needs no name for it."""
    import uproot  # slow to import

    # An open file, so that a name is never taken for a URL.
    with path.open("rb") as stream, uproot.open(stream) as file:
        trees = file.keys(filter_classname=["TTree", "TNtuple*", "ROOT::RNTuple"], cycle=False)
        tree = tree or (trees[0] if len(trees) == 1 else "")
        if tree not in trees:
            raise InputError(
                f"{path}: name one of its trees, as '{path.name}:tree'. {suggestion(tree, trees)}"
            )
        branches = file[tree]
        names = [name for name in branches.keys() if wanted(name)]  # noqa: SIM118
        for start in range(0, max(branches.num_entries, 1), rows):
            found = branches.arrays(
                filter_name=names.__contains__, entry_start=start, entry_stop=start + rows
            )
            for name in found.fields:
                if found[name].ndim > 1:
                    raise InputError(
                        f"{path}: branch '{name}' holds a list in each event. Write a tree with "
                        "one number per event in each branch."
                    )
            frame = pd.DataFrame({name: found[name].to_numpy() for name in found.fields})
            frame.attrs["skipped"] = [name for name in branches.keys() if name not in names]  # noqa: SIM118
            yield frame


def write_root(frame: pd.DataFrame, path: Path, tree: str = "events") -> None:
    import uproot

    columns = {str(name): frame[name].to_numpy() for name in frame}
    with uproot.recreate(path) as file:
        file.mktree(tree, {name: values.dtype for name, values in columns.items()}).extend(columns)

"""ROOT's trees and RNTuples, with their arrays, objects and friends."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import uproot

from sbi_vm.errors import InputError, listed, suggestion
from sbi_vm.io.layout import Layout, Lists, Part
from sbi_vm.io.nested import leaf, leaves
from sbi_vm.io.sources import split_tree

__all__ = ["root_layout", "trees_in", "write_root"]

_TREES = ["TTree", "TNtuple*", "ROOT::RNTuple"]
_VECTOR_MEMBERS = [("fP", "fX"), ("fP", "fY"), ("fP", "fZ"), ("fE",)]


class _Column(NamedTuple):
    """`load` reads a range of entries, which several columns may share; `take` finds this one."""

    load: Callable[..., Any]
    take: Callable[[Any], Any]
    is_list: bool


def _open(path: Path, stack: ExitStack) -> Any:
    # An open file, so that a name is never taken for a URL.
    directory = stack.enter_context(
        uproot.open(stack.enter_context(path.open("rb")), array_cache=None).file
    )
    if (size := path.stat().st_size) < directory.fEND:
        raise InputError(
            f"{path} is cut short: it has {size:,} of its {directory.fEND:,} bytes. Copy it again."
        )
    top = directory.root_directory
    if not top.fSeekKeys:
        raise InputError(
            f"{path} was never closed, so it lists no trees: the job that wrote it died, or is "
            "still running. Write it again, or let ROOT recover it with hadd."
        )
    if not top.keys(filter_classname=_TREES):
        contents = f"only {listed(top.keys(cycle=False), 10)}" if top.keys() else "nothing at all"
        raise InputError(
            f"{path} has no tree: it holds {contents}. Write it again, or leave it out."
        )
    return top


def trees_in(path: Path) -> list[str]:
    with ExitStack() as stack:
        return _open(path, stack).keys(filter_classname=_TREES, cycle=False)


def _tree(source: Path, stack: ExitStack) -> Any:
    """A file with one tree needs no name for it. Without a cycle, the last one is meant."""
    path, name = split_tree(source)
    top = _open(path, stack)
    trees, cycles = (top.keys(filter_classname=_TREES, cycle=cycle) for cycle in (False, True))
    name = (name or (trees[0] if len(trees) == 1 else "")).lstrip("/")
    if name not in trees + cycles:
        problem = f"has no tree '{name}'" if name else "has several trees"
        choice = suggestion(name, cycles if ";" in name else trees)
        raise InputError(f"{path} {problem}. Name one, as '{path.name}:tree'. {choice}")
    return top[name]


def root_layout(sources: Sequence[Path], rows: int, stack: ExitStack) -> Layout:
    """A tree and its friends. A friend's column replaces one of the same name."""
    trees = [_tree(source, stack) for source in sources]
    columns: dict[str, _Column] = {}
    for source, tree in zip(sources, trees, strict=True):
        if tree.num_entries != trees[0].num_entries:
            raise InputError(
                f"{source} has {tree.num_entries:,} entries, but {sources[0]} has "
                f"{trees[0].num_entries:,}. A friend needs one for each event, in the same order."
            )
        columns.update(_branches(tree) if isinstance(tree, uproot.TTree) else _fields(tree))

    def read(wanted: Sequence[str]) -> Iterator[Part]:
        chosen, entries = {name: columns[name] for name in wanted}, trees[0].num_entries
        for start in range(0, max(entries, 1), rows):
            stop, loads = min(start + rows, entries), {column.load for column in chosen.values()}
            loaded = {load: load(entry_start=start, entry_stop=stop) for load in loads}
            yield Part(stop - start, {n: c.take(loaded[c.load]) for n, c in chosen.items()})

    return Layout("ROOT", list(columns), read, {n for n, c in columns.items() if c.is_list})


def _fields(ntuple: Any) -> Iterator[tuple[str, _Column]]:
    for path, is_list in leaves(ntuple.to_akform()[0]):
        name = ".".join(path)
        load = partial(ntuple.arrays, filter_name=name.__eq__)
        yield name, _Column(load, partial(leaf, path=path), is_list)


def _branches(parent: Any, prefix: str = "", own: str = "") -> Iterator[tuple[str, _Column]]:
    for branch in parent.branches:
        # The parts of a split branch may or may not repeat its name, and arrays add their size.
        full = re.sub(r"(\[\w*\])+$", "", branch.name).rstrip(".")
        name = prefix + full.removeprefix(own + ".")
        if branch.branches:
            yield from _branches(branch, name + ".", full)
        else:
            yield from ((".".join((name, *path)), column) for path, column in _members(branch))


def _members(branch: Any) -> Iterator[tuple[tuple[str, ...], _Column]]:
    # uproot gives a TClonesArray, and a leaf list with arrays, only through NumPy.
    with_numpy = partial(branch.array, library="np")
    if branch.typename == "TClonesArray":
        for path in _VECTOR_MEMBERS:
            yield path, _Column(with_numpy, partial(_cloned, branch.name, path), True)
        return
    interpretation = branch.interpretation
    if type(interpretation) is uproot.AsDtype and (record := interpretation.from_dtype).names:
        for name in record.names:
            is_list = bool(record[name].shape)
            yield (name,), _Column(with_numpy, partial(_listed_leaf, name), is_list)
        return
    try:
        found = list(leaves(interpretation.awkward_form(branch.file)))
    except Exception:
        # A branch that uproot cannot read must not cost the others. It fails if it is asked for.
        found = [((), False)]
    for path, is_list in found:
        yield path, _Column(branch.array, partial(leaf, path=path), is_list)


def _listed_leaf(name: str, records: np.ndarray) -> np.ndarray | Lists:
    values = np.ascontiguousarray(records[name])
    size = int(np.prod(values.shape[1:]))
    return values if values.ndim == 1 else Lists(np.full(len(values), size), values.ravel())


def _cloned(name: str, path: tuple[str, ...], arrays: np.ndarray) -> Lists:
    members = [item for array in arrays for item in array]
    kind = members[0].classname if members else "TLorentzVector"
    if kind == "TVector3" and path[0] == "fP":
        path = path[1:]
    elif kind != "TLorentzVector":
        raise NotImplementedError(f"'{name}' holds objects of class {kind}, without {path[-1]}")
    for key in path:
        members = [item.member(key) for item in members]
    return Lists(np.array([len(array) for array in arrays], int), np.array(members, float))


def write_root(frame: pd.DataFrame, path: Path, tree: str = "events") -> None:
    columns = {str(name): frame[name].to_numpy() for name in frame}
    with uproot.recreate(path) as file:
        file.mktree(tree, {name: values.dtype for name, values in columns.items()}).extend(columns)

"""Records and lists, as Awkward Array holds them, taken apart into plain columns."""

from collections.abc import Iterator, Sequence
from typing import Any

import awkward as ak
import numpy as np
import pyarrow

from sbi_vm.io.layout import Lists

__all__ = ["leaf", "leaf_of_arrow", "leaves", "leaves_of_arrow"]


def leaves(form: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], bool]]:
    """The path to each number or text in a form, and whether it lies in a list."""
    if isinstance(form, ak.forms.RecordForm):
        for name, content in zip(form.fields, form.contents, strict=True):
            # uproot marks the bookkeeping of ROOT's objects so.
            yield from () if name.startswith("@") else leaves(content, (*path, name))
    elif hasattr(form, "content") and form.parameter("__array__") not in ("string", "bytestring"):
        is_list = form.is_list or form.is_regular
        yield from ((inner, is_list or deep) for inner, deep in leaves(form.content, path))
    else:
        yield path, bool(getattr(form, "inner_shape", ()))


def leaf(array: Any, path: Sequence[str]) -> np.ndarray | Lists:
    for name in path:
        array = array[name]
    if array.ndim > 2:
        raise NotImplementedError("a column that is used holds lists of lists")
    if array.ndim == 2:
        counts = ak.fill_none(ak.num(array), 0).to_numpy()
        return Lists(counts, _with_nan(ak.flatten(array)))
    return _with_nan(array)


def leaves_of_arrow(kind: Any) -> Iterator[tuple[tuple[str, ...], bool]]:
    return leaves(ak.from_arrow_schema(pyarrow.schema([("column", kind)])).content("column"))


def leaf_of_arrow(column: Any, path: Sequence[str]) -> np.ndarray | Lists:
    return leaf(ak.from_arrow(column), path)


def _with_nan(array: Any) -> np.ndarray:
    values = array.to_numpy()
    if np.ma.is_masked(values):
        return values.astype(float if values.dtype.kind in "biuf" else object).filled(np.nan)
    return np.asarray(values)

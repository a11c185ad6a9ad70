"""CLAS12's HIPO files. A bank's column is named like `REC::Particle.px`."""

import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import oxihipo

from sbi_vm.io.layout import Layout, Lists, Part
from sbi_vm.io.nested import leaf

__all__ = ["hipo_layout"]

_ONE_ROW_BANKS = ("REC::Event.", "RUN::config.", "MC::Event.", "MC::Header.")
_HELICITY = "REC::Event.helicity"
_STANDARD = {"helicity": _HELICITY} | {
    name + suffix: f"{bank}::Particle.{name}"
    for bank, suffix in (("REC", ""), ("MC", "_true"))
    for name in ("pid", "px", "py", "pz")
}


def hipo_layout(path: Path, rows: int, stack: ExitStack) -> Layout:
    # Not as its own context manager, which hides any error behind one of its own.
    chain = stack.enter_context(closing(oxihipo.open(str(_with_usual_mark(path, stack)))))
    names = [name.replace("/", ".") for name in chain.typenames()]
    if not names:
        raise ValueError("it describes no banks")

    def read(wanted: Sequence[str]) -> Iterator[Part]:
        banks = defaultdict(list)
        for bank, _, key in (name.rpartition(".") for name in wanted):
            banks[bank].append(key)
        for start in range(0, max(len(chain), 1), rows):
            stop, columns = min(start + rows, len(chain)), {}
            for bank, keys in banks.items():
                found = chain.arrays(bank, keys, entry_start=start, entry_stop=stop)
                for key in keys:
                    columns[f"{bank}.{key}"] = _column(f"{bank}.{key}", leaf(found, [key]))
            yield Part(stop - start, columns)

    lists = {name for name in names if not name.startswith(_ONE_ROW_BANKS)}
    return Layout("HIPO", names, read, lists, _STANDARD)


def _column(name: str, lists: Any) -> np.ndarray | Lists:
    if name == _HELICITY:
        # Without a row, or with any other code, it is unknown.
        return np.where(abs(helicity := lists.at(0)) == 1, helicity, 0)
    return lists.at(0) if name.startswith(_ONE_ROW_BANKS) else lists


def _with_usual_mark(path: Path, stack: ExitStack) -> Path:
    """The C++ library begins the same format with HREC, for which oxihipo needs a copy."""
    with path.open("rb") as file:
        if file.read(4) == b"HIPO":
            return path
        copy = Path(stack.enter_context(TemporaryDirectory())) / path.name
        with copy.open("wb") as target:
            target.write(b"HIPO")
            shutil.copyfileobj(file, target)
    return copy

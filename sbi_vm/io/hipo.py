"""CLAS12's HIPO files. A bank's column is named like `REC::Particle.px`."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import oxihipo

from sbi_vm.io.layout import Layout, Lists, Part

__all__ = ["hipo_layout"]

_ONE_ROW_BANKS = ("REC::Event.", "RUN::config.", "MC::Event.", "MC::Header.")
_HELICITY = "REC::Event.helicity"
_STANDARD = {"helicity": _HELICITY} | {
    name + suffix: f"{bank}::Particle.{name}"
    for bank, suffix in (("REC", ""), ("MC", "_true"))
    for name in ("pid", "px", "py", "pz")
}


def hipo_layout(path: Path, rows: int, stack: ExitStack) -> Layout:
    chain = stack.enter_context(oxihipo.open(str(_with_usual_mark(path, stack))))
    names = [name.replace("/", ".") for name in chain.typenames()]
    if not names:
        raise ValueError("it describes no banks")

    def column(name: str, start: int, stop: int) -> np.ndarray | Lists:
        bank, _, key = name.rpartition(".")
        found = chain.numpy(bank, key, entry_start=start, entry_stop=stop)
        lists = Lists(np.diff(found.offsets) * found.inner_len, found.values.ravel())
        if name == _HELICITY:
            # Without a row, or with CLAS12's 9 or −99 for undefined, it is unknown.
            return np.where(abs(helicity := lists.at(0)) == 1, helicity, 0)
        return lists.at(0) if name.startswith(_ONE_ROW_BANKS) else lists

    def read(wanted: Sequence[str]) -> Iterator[Part]:
        for start in range(0, max(len(chain), 1), rows):
            stop = min(start + rows, len(chain))
            yield Part(stop - start, {name: column(name, start, stop) for name in wanted})

    lists = {name for name in names if not name.startswith(_ONE_ROW_BANKS)}
    return Layout("HIPO", names, read, lists, _STANDARD)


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

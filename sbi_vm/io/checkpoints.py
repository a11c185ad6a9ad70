"""Finished parts of a long job, as named arrays, so that a killed job can go on."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import joblib
from safetensors import SafetensorError
from torch import Tensor

from sbi_vm.io.output import load_tensors, save_tensors

__all__ = ["Checkpoints", "Record"]

# Tensors, and anything that JSON holds.
type Record = dict[str, Any]


@dataclass(frozen=True)
class Checkpoints:
    """Numbered records in a folder.

    Attributes:
        key: a hash of all that the records depend on. Those of another key are never read.
    """

    folder: Path
    key: str = ""

    def within(self, *key: object) -> "Checkpoints":
        return replace(self, key=joblib.hash((self.key, *key)))

    def _path(self, number: int) -> Path:
        return self.folder / f"{self.key}-{number}.safetensors"

    def save(self, number: int, record: Record) -> None:
        arrays = {name: value for name, value in record.items() if isinstance(value, Tensor)}
        save_tensors(self._path(number), arrays, {n: record[n] for n in record.keys() - arrays})

    def load(self, number: int) -> Record | None:
        """None if the part has to be done again."""
        try:
            arrays, others = load_tensors(self._path(number))
        except (OSError, SafetensorError):
            return None
        return arrays | others

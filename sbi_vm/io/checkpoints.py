"""Finished parts of a long job, as safetensors and JSON, so that a killed job can go on."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import joblib
import pandas as pd
from safetensors import SafetensorError
from torch import Tensor

from sbi_vm.io.output import load_tensors, save_tensors

__all__ = ["Checkpoints"]


@dataclass(frozen=True)
class Checkpoints:
    """Values made of tensors, tables, plain containers and the attributes of `classes`.

    Attributes:
        key: a hash of all that the values depend on. Those of another key are never read.
    """

    folder: Path
    classes: Collection[type]
    key: str

    def within(self, *key: object) -> "Checkpoints":
        return replace(self, key=joblib.hash((self.key, *key)))

    def _path(self, number: int) -> Path:
        return self.folder / f"{self.key}-{number}.safetensors"

    def save(self, number: int, value: object) -> None:
        tensors: dict[str, Tensor] = {}
        save_tensors(self._path(number), tensors, _encode(value, tensors))

    def load(self, number: int) -> Any:
        """None if the part has to be done again."""
        try:
            tensors, tree = load_tensors(self._path(number))
        except (OSError, SafetensorError):
            return None
        return self._decode(tree, tensors)

    def _decode(self, tree: Any, tensors: dict[str, Tensor]) -> Any:
        match tree:
            case ["Tensor", name]:
                return tensors[name]
            case ["DataFrame", table, dtypes]:
                frame = pd.DataFrame(**table)
                return frame.astype(dict(zip(frame.columns, dtypes, strict=True)))
            case ["Series", values]:
                return pd.Series(values)
            case ["tuple", items]:
                return tuple(self._decode(item, tensors) for item in items)
            case ["dict", items]:
                return {key: self._decode(item, tensors) for key, item in items}
            case [name, attributes]:
                value: object = object.__new__({cls.__name__: cls for cls in self.classes}[name])
                vars(value).update(self._decode(attributes, tensors))
                return value
        return tree


def _encode(value: object, tensors: dict[str, Tensor]) -> Any:
    match value:
        case None | str() | int() | float():
            return value
        case Tensor():
            tensors[name := str(len(tensors))] = value
            return ["Tensor", name]
        case pd.DataFrame():
            return ["DataFrame", value.to_dict("split"), list(map(str, value.dtypes))]
        case pd.Series():
            return ["Series", value.to_dict()]
        case tuple() | list():
            return ["tuple", [_encode(item, tensors) for item in value]]
        case dict():
            return ["dict", [[key, _encode(item, tensors)] for key, item in value.items()]]
    return [type(value).__name__, _encode(vars(value), tensors)]

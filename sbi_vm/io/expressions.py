"""Formulas of a table's columns, such as cuts. They are parsed, and never run as code."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sbi_vm.io.formula_syntax import COMPARISONS, Step, parse

if TYPE_CHECKING:
    import numpy as np

__all__ = ["Expression"]

_LONGEST = 1000
_ON_BITS = ("bitwise_and", "bitwise_or", "left_shift", "right_shift")


class Expression:
    """Arithmetic, comparisons, logic and bits as in ROOT, `and`, `or`, `not` and functions."""

    def __init__(self, text: str) -> None:
        if len(text) > _LONGEST:
            raise ValueError(f"has over {_LONGEST} characters; split it into several")
        try:
            self.text, self._term = text, parse(text)
        except ValueError as error:
            raise ValueError(f"holds '{text}', which is not a formula: {error}") from None
        self.columns = list(dict.fromkeys(s for s in self._term if isinstance(s, str)))

    def __call__(self, column: Callable[[str], "np.ndarray"]) -> "np.ndarray":
        """The value in each row, given a function that returns a column by its name."""
        return _evaluate(self._term, column)

    def limits(self, name: str) -> list[float]:
        """The constants that this column is compared with."""
        operands: list[tuple[Step, ...]] = []
        found = []
        for step in self._term:
            taken = [operands.pop() for _ in range(step[1] if isinstance(step, tuple) else 0)]
            if isinstance(step, tuple) and step[0] in COMPARISONS and (name,) in taken:
                constants = (t for t in taken if not any(isinstance(s, str) for s in t))
                found += [float(_evaluate(term, dict[str, Any]().get)) for term in constants]
            operands.append((*(s for term in reversed(taken) for s in term), step))
        return found


def _evaluate(term: tuple[Step, ...], column: Callable[[str], Any]) -> "np.ndarray":
    import numpy as np  # settings are checked before anything slow is imported

    stack: list[np.ndarray] = []
    with np.errstate(all="ignore"):
        for step in term:
            if isinstance(step, tuple):
                name, count = step
                stack[-count:] = [_apply(name, stack[-count:])]
            else:
                stack.append(np.asarray(column(step) if isinstance(step, str) else step))
        return np.asarray(stack[0], float)


def _apply(name: str, operands: list["np.ndarray"]) -> "np.ndarray":
    import numpy as np

    if name not in _ON_BITS:
        return getattr(np, name)(*(np.asarray(operand, float) for operand in operands))
    # Integers stay integers, since a float would lose the low bits of a 64-bit trigger word.
    left, right = (
        (x.astype(np.int64) if x.dtype.kind == "f" else x).astype(np.uint64) for x in operands
    )
    bits, known = getattr(np, name)(left, right), np.isfinite(operands[0] + 0.0 * operands[1])
    return bits if known.all() else np.where(known, bits, np.nan)

"""Formulas of a table's columns, such as cuts. They are parsed, and never run as code."""

import ast
import operator
import re
from collections.abc import Callable
from functools import partial, reduce
from itertools import pairwise
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np

__all__ = ["Expression"]

_LONGEST = 1000
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Not: lambda value: value == 0,
    ast.And: lambda left, right: (left != 0) & (right != 0),
    ast.Or: lambda left, right: (left != 0) | (right != 0),
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
# NumPy's names, with their numbers of arguments.
_FUNCTIONS = dict.fromkeys(("abs", "sqrt", "exp", "log", "sin", "cos", "tan", "arccos"), 1)
_FUNCTIONS |= dict.fromkeys(("arctan2", "hypot", "minimum", "maximum"), 2)
_STRUCTURE = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.Name, ast.Load)
_ROOT_SPELLINGS = {r"&&?": " and ", r"\|\|?": " or ", r"!(?!=)": " not ", r"\^": "**"}


class Expression:
    """Arithmetic, comparisons, `and`, `or`, `not` (or ROOT's &&, ||, !), `pi` and functions."""

    def __init__(self, text: str) -> None:
        self.text = text
        for theirs, ours in _ROOT_SPELLINGS.items():
            text = re.sub(theirs, ours, text)
        if len(text) > _LONGEST:
            raise ValueError(f"has over {_LONGEST} characters; split it into several")
        try:
            self._tree = ast.parse(" ".join(text.split()), mode="eval").body
        except (SyntaxError, RecursionError, MemoryError):
            raise ValueError(f"holds '{self.text}', which is not a formula") from None
        nodes = list(ast.walk(self._tree))
        if not all(map(_is_allowed, nodes)):
            raise ValueError(
                f"holds '{self.text}', but a formula may only have columns, numbers, arithmetic, "
                f"comparisons, and, or, not, and the functions {', '.join(_FUNCTIONS)}"
            )
        called = [node.func for node in nodes if isinstance(node, ast.Call)]
        names = [node.id for node in nodes if isinstance(node, ast.Name) and node not in called]
        self.columns = [name for name in dict.fromkeys(names) if name != "pi"]

    def __call__(self, column: Callable[[str], "np.ndarray"]) -> "np.ndarray":
        """The value in each row, given a function that returns a column by its name."""
        import numpy as np  # settings are checked before anything slow is imported

        with np.errstate(all="ignore"):
            return np.asarray(_evaluate(self._tree, column), float)


def _evaluate(node: ast.expr, column: Callable[[str], "np.ndarray"]) -> Any:
    import numpy as np

    # Not a recursive closure, whose cycle would keep each part of a file in memory.
    value = partial(_evaluate, column=column)
    match node:
        case ast.Constant(number):
            return np.float64(str(number))
        case ast.Name(name):
            return np.float64(np.pi) if name == "pi" else column(name)
        case ast.Call(ast.Name(name), arguments):
            return getattr(np, name)(*map(value, arguments))
        case ast.UnaryOp(symbol, operand):
            return 1.0 * _OPERATORS[type(symbol)](value(operand))
        case ast.BinOp(left, symbol, right):
            return _OPERATORS[type(symbol)](value(left), value(right))
        case ast.BoolOp(symbol, operands):
            return 1.0 * reduce(_OPERATORS[type(symbol)], map(value, operands))
    assert isinstance(node, ast.Compare)
    pairs = zip(node.ops, pairwise(map(value, [node.left, *node.comparators])), strict=True)
    return 1.0 * reduce(operator.and_, (_OPERATORS[type(s)](*pair) for s, pair in pairs))


def _is_allowed(node: ast.AST) -> bool:
    match node:
        case ast.Constant(number):
            return type(number) in (int, float)
        case ast.Call(ast.Name(name), arguments, []):
            return _FUNCTIONS.get(name) == len(arguments)
    return isinstance(node, _STRUCTURE) or type(node) in _OPERATORS

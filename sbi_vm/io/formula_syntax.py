"""The grammar of formulas: C's precedence, as in ROOT, with Python's words and chains."""

import math
import re
from typing import NamedTuple

__all__ = ["COMPARISONS", "Step", "parse"]

# A number, a column's name, or the name of a NumPy function with its number of arguments.
type Step = int | float | str | tuple[str, int]

# From the loosest to the tightest. Only the operators of `_PREFIXES` fall between these.
_LEVELS: tuple[dict[str, str], ...] = (
    {"or": "logical_or", "||": "logical_or"},
    {"and": "logical_and", "&&": "logical_and"},
    {},
    {"|": "bitwise_or"},
    {"&": "bitwise_and"},
    {"==": "equal", "!=": "not_equal", "<": "less", "<=": "less_equal"}
    | {">": "greater", ">=": "greater_equal"},
    {"<<": "left_shift", ">>": "right_shift"},
    {"+": "add", "-": "subtract"},
    {"*": "multiply", "/": "divide"},
    {},
    {"**": "power", "^": "power"},
)
_INFIXES = {sign: (n, name) for n, level in enumerate(_LEVELS) for sign, name in level.items()}
_PREFIXES = {"not": (2, "logical_not"), "!": (9, "logical_not")}
_PREFIXES |= {"-": (9, "negative"), "+": (9, "positive")}
COMPARISONS = frozenset(_LEVELS[5].values())

_FUNCTIONS = dict.fromkeys(("abs", "sqrt", "exp", "log", "sin", "cos", "tan", "arccos"), 1)
_FUNCTIONS |= dict.fromkeys(("arctan2", "hypot", "minimum", "maximum", "power"), 2)
_ROOT_FUNCTIONS = {"fabs": "abs", "acos": "arccos", "atan2": "arctan2", "pow": "power"}
_ROOT_FUNCTIONS |= {"min": "minimum", "max": "maximum"}

_MEMBER = r"(?:\.|::)[^\W\d_]\w*"
_PATH = rf"[^\W\d]\w*(?:{_MEMBER})*"
_INDEX = rf"\[\s*(?:[0-9]+|{_PATH}(?:\[[0-9]+\])?)\s*\]"
_TOKEN = re.compile(
    r"(?P<number>0[xX][0-9a-fA-F]+|0[bB][01]+|(?:[0-9][0-9_]*\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)"
    r"|(?P<sign>(?:and|or|not)\b|\*\*|&&|\|\||<<|>>|[<>=!]=)"
    rf"|(?P<name>{_PATH}(?:{_INDEX}(?:{_MEMBER})*)?(?:\(\))?)"
    r"|(?P<other>\S)"
)


class _Term(NamedTuple):
    """Steps in postfix order. A comparison is `bare` until it is put in parentheses."""

    steps: tuple[Step, ...]
    is_truth: bool = False
    bare: bool = False


def parse(text: str) -> tuple[Step, ...]:
    """The steps in postfix order, or a ValueError that gives the cause."""
    tokens = [
        (match.lastgroup or "", match[0]) for match in _TOKEN.finditer(text.replace("−", "-"))
    ]
    parser = _Parser([("end", ""), *reversed(tokens)])
    try:
        term = parser.term(0)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    parser.expect("")
    return term.steps


def _applied(name: str, *operands: _Term) -> _Term:
    steps = (*(step for operand in operands for step in operand.steps), (name, len(operands)))
    of_truths = name.startswith("bitwise") and all(operand.is_truth for operand in operands)
    return _Term(steps, of_truths or name in COMPARISONS or name.startswith("logical"))


def _number(text: str) -> int | float:
    value = (
        int(text, 0) if text[:2].lower() in ("0x", "0b") else int(text) if text.isdigit() else None
    )
    if value is None:
        return float(text)
    return value if value < 2**64 else float(str(value))


def _unexpected(word: str) -> ValueError:
    if not word:
        return ValueError("it ends too early")
    return ValueError(f"'{word}' is out of place" + " (to compare, write ==)" * (word == "="))


class _Parser:
    def __init__(self, tokens: list[tuple[str, str]]) -> None:
        self._tokens = tokens

    @property
    def _next(self) -> str:
        return self._tokens[-1][1]

    def expect(self, word: str) -> None:
        if self._next != word:
            raise _unexpected(self._next)
        self._tokens.pop()

    def term(self, loosest: int) -> _Term:
        left = self._operand()
        while self._next in _INFIXES and _INFIXES[self._next][0] >= loosest:
            level, name = _INFIXES[self._next]
            if name in COMPARISONS:
                left = self._chain(left, level)
                continue
            sign = self._tokens.pop()[1]
            right = self.term(level + (name != "power"))
            mixed = (left.bare or right.bare) and not (left.is_truth and right.is_truth)
            if name.startswith("bitwise") and mixed:
                raise ValueError(
                    f"C and Python read '{sign}' beside a comparison differently. Write "
                    f"(status {sign} 2) > 0 for bits, or {sign * 2} for logic"
                )
            left = _applied(name, left, right)
        return left

    def _chain(self, left: _Term, level: int) -> _Term:
        """`a < b < c` is `a < b and b < c`."""
        links, signs = list[_Term](), set()
        while self._next in _LEVELS[level]:
            sign = self._tokens.pop()[1]
            right = self.term(level + 1)
            link = _applied(_LEVELS[level][sign], left, right)
            links, left = [_applied("logical_and", *links, link) if links else link], right
            signs.add(sign in ("==", "!="))
        if len(signs) > 1:
            raise ValueError("a chain of < or > with == or != needs parentheses")
        if len(links[0].steps) > 10_000:
            raise ValueError("it is nested too deeply")
        return links[0]._replace(bare=True)

    def _operand(self) -> _Term:
        kind, word = self._tokens.pop()
        if word in _PREFIXES:
            level, name = _PREFIXES[word]
            return _applied(name, self.term(level))
        if word == "(":
            inner = self.term(0)
            self.expect(")")
            return inner._replace(bare=False)
        if kind == "number":
            return _Term((_number(word),))
        if kind != "name":
            raise _unexpected(word)
        if self._next == "(":
            return self._call(word)
        return _Term((math.pi if word in ("pi", "TMath::Pi()") else "".join(word.split()),))

    def _call(self, word: str) -> _Term:
        name = word.removeprefix("TMath::").removeprefix("std::").lower()
        name = _ROOT_FUNCTIONS.get(name, name)
        if name not in _FUNCTIONS:
            raise ValueError(f"'{word}' is none of the functions {', '.join(_FUNCTIONS)}")
        arguments = []
        for mark in "(,"[: _FUNCTIONS[name]]:
            self.expect(mark)
            arguments.append(self.term(0))
        self.expect(")")
        return _applied(name, *arguments)

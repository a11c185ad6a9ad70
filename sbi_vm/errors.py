"""The error that bad input raises."""

from collections.abc import Iterable
from difflib import get_close_matches

__all__ = [
    "MOST_BINS",
    "MOST_SIMULATIONS",
    "InputError",
    "TooFewEventsError",
    "listed",
    "require_within",
    "suggestion",
]

MOST_BINS, MOST_SIMULATIONS = 2000, 20_000_000


class InputError(ValueError):
    """Something in a user's files or settings. The message names it, and says what to do."""


class TooFewEventsError(InputError):
    """A bin that is too thin to fit, although nothing is wrong with the files."""


def require_within(what: str, count: int, fewest: int, most: int) -> None:
    if not fewest <= count <= most:
        raise InputError(f"The number of {what} must be from {fewest} to {most:,}, not {count:,}.")


def listed(names: Iterable[object], most: int = 30) -> str:
    words = list(map(str, names))
    return ", ".join(words[:most]) + f" and {len(words) - most} more" * (len(words) > most)


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the closest choice, whatever its case, or else lists them all."""
    choices = list(choices)
    spellings = {choice.lower(): choice for choice in choices}
    if closest := get_close_matches(word.lower(), spellings, n=1):
        return f"Did you mean '{spellings[closest[0]]}'?"
    return f"Choose from: {listed(choices, 40)}."

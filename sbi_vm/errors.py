"""The error that bad input raises."""

from collections.abc import Iterable
from difflib import get_close_matches

__all__ = ["MOST_SIMULATIONS", "InputError", "TooFewEventsError", "require_within", "suggestion"]

MOST_SIMULATIONS = 20_000_000


class InputError(ValueError):
    """Something in a user's files or settings. The message names it, and says what to do."""


class TooFewEventsError(InputError):
    """A bin that is too thin to fit, although nothing is wrong with the files."""


def require_within(what: str, count: int, fewest: int, most: int) -> None:
    if not fewest <= count <= most:
        raise InputError(f"The number of {what} must be from {fewest} to {most:,}, not {count:,}.")


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the closest choice, or else lists them all."""
    choices = list(choices)
    closest = get_close_matches(word, choices, n=1)
    return f"Did you mean '{closest[0]}'?" if closest else f"Choose from: {', '.join(choices)}."

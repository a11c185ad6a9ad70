"""Names that were probably meant to be one of ours."""

import re
import unicodedata
from collections.abc import Iterable
from difflib import SequenceMatcher

__all__ = ["letters", "near_miss"]

# Shorter names, such as `xB` and `xF`, differ by one letter on purpose.
_SHORTEST_MISSPELT, _SIMILAR = 6, 0.85


def letters(name: str) -> str:
    """Without a unit in brackets, punctuation and case."""
    name = re.sub(r"(?<=\S)\s*[\[(]\s*[GM]eV.*", "", unicodedata.normalize("NFKC", name))
    return re.sub(r"[\W_]", "", name.replace("'", "prime")).lower()


def near_miss(ours: str, names: Iterable[str]) -> str | None:
    """The first of `names` that differs only in punctuation, or by a slip in a long name."""
    wanted = letters(ours)
    for name in names:
        spelt = letters(name)
        is_long = len(wanted) >= _SHORTEST_MISSPELT and abs(len(spelt) - len(wanted)) < 3
        if spelt == wanted or (
            is_long and SequenceMatcher(None, spelt, wanted).ratio() >= _SIMILAR
        ):
            return name
    return None

"""The error that users are meant to read."""

from collections.abc import Iterable
from difflib import get_close_matches


class BitfoldError(Exception):
    """A problem with the user's input or machine. Stages print it without a traceback."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return ' Did you mean X?' for the nearest choice, or nothing."""
    nearest = get_close_matches(word, list(choices), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def some(names: Iterable[str], most: int = 4) -> str:
    """List a few names and count the rest."""
    listed = list(names)
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__

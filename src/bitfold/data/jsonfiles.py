"""Read JSON Lines and JSON arrays, a row at a time."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bitfold.data import textfiles
from bitfold.data.textfiles import read_lines, read_pieces
from bitfold.errors import BitfoldError

MAX_DEPTH = 100
OPENING = "{", "[", ","  # A first line that ends in one of these does not hold a whole row.
_SPACE = re.compile(r"\s*")


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        raise ValueError("an object holds the same key twice")
    return values


class Number(str):
    """A JSON number kept as it was typed, since 1.50 in a column of text is not 1.5."""


def with_numbers(value: Any) -> Any:
    """Return a structure, such as a tool's arguments, with each `Number` as an int or a float."""
    if isinstance(value, dict):
        return {key: with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(with_numbers, value))
    if isinstance(value, Number):
        return int(value) if re.fullmatch(r"-?\d{1,999}", value) else float(value)
    return value


_DECODER = json.JSONDecoder(parse_int=Number, parse_float=Number, object_pairs_hook=_no_repeats)


@contextmanager
def _explained(path: Path, line: int) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        where = f"{path}, line {line + error.lineno - 1}"
        raise BitfoldError(f"{where}: not valid JSON ({error.msg}, column {error.colno})") from None
    except ValueError as error:
        raise BitfoldError(f"{path}, line {line}: {error}") from None
    except RecursionError:
        raise BitfoldError(f"{path}, line {line}: JSON nested over {MAX_DEPTH} deep") from None


def decoded(text: str, where: str) -> Any:
    """Parse the JSON text that a cell holds."""
    try:
        return _shallow(_DECODER.decode(text))
    except ValueError as error:
        raise BitfoldError(f"{where}: should be JSON, but is not ({error})") from None
    except RecursionError:
        raise BitfoldError(f"{where}: JSON nested over {MAX_DEPTH} deep") from None


def _shallow(value: Any) -> Any:
    """Return the value, or raise RecursionError if it is nested deeper than MAX_DEPTH."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [
            v.values() if isinstance(v, dict) else v for v in level if type(v) in (dict, list)
        ]
        if not nested:
            return value
        level = [inner for values in nested for inner in values]
    raise RecursionError


class _Cursor:
    """A reader of a JSON file that keeps only the current row in memory.

    ijson streams too, but refuses the NaN that Python writes, and rewrites numbers such as 1e5.
    """

    def __init__(self, path: Path, encoding: str | None) -> None:
        self._path = path
        self._pieces = read_pieces(path, encoding)
        self._text = ""
        self._at = 0
        self.line = 1

    def _read_more(self) -> bool:
        """Double the text in memory, and return whether the file had more.

        Doubling means that a long row is decoded only a few times.
        """
        pieces = [self._text[self._at :]]
        wanted = max(len(pieces[0]), 1 << 16)
        size = 0
        while size < wanted and (piece := next(self._pieces, "")):
            pieces.append(piece)
            size += len(piece)
        self._text = "".join(pieces)
        self._at = 0
        return size > 0

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def peek(self) -> str:
        """Skip whitespace and return the next character, or an empty string at the end."""
        while True:
            self._move(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        if self.peek() != character:
            return False
        self._at += 1
        return True

    def value(self) -> Any:
        self.peek()
        with _explained(self._path, self.line):
            while True:
                try:
                    value, end = _DECODER.raw_decode(self._text, self._at)
                except json.JSONDecodeError as error:
                    row = self._text[self._at :]
                    place = error.pos - self._at
                    cut_short = error.msg.startswith("Unterminated") or len(row) - place < 16
                    if cut_short and len(row) > (limit := textfiles.MAX_LINE_CHARACTERS):
                        raise ValueError(f"longer than the limit of {limit} characters") from None
                    if not (cut_short and self._read_more()):
                        raise json.JSONDecodeError(error.msg, row, place) from None
                else:
                    self._move(end)
                    return _shallow(value)

    def refuse(self, expected: str) -> BitfoldError:
        return BitfoldError(f"{self._path}, line {self.line}: not valid JSON (expected {expected})")


def read_json_rows(path: Path, encoding: str | None = None) -> Iterator[tuple[str, Any]]:
    """Yield each row's place and value, from one array or from a sequence of objects."""
    cursor = _Cursor(path, encoding)
    if cursor.take("["):
        number = 0
        while not cursor.take("]"):
            if number and not cursor.take(","):
                raise cursor.refuse("a comma, or the end of the array")
            number += 1
            cursor.peek()
            yield f"{path}, line {cursor.line}, row {number}", cursor.value()
        if cursor.peek():
            raise cursor.refuse("nothing after the array")
    elif (
        next((line for line in read_lines(path, encoding) if line.strip()), "").rstrip()[-1:]
        in OPENING
    ):
        while cursor.peek():  # Objects that are printed over several lines.
            yield f"{path}, line {cursor.line}", cursor.value()
    else:
        for number, line in enumerate(read_lines(path, encoding), 1):
            if line.strip():
                with _explained(path, number):
                    value = _shallow(_DECODER.decode(line.rstrip()))
                yield f"{path}, line {number}", value

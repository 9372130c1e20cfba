"""JSON Lines and JSON arrays, a row at a time."""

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
_SPACE = re.compile(r"\s*")


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        raise ValueError("an object holds the same key twice")
    return values


# Numbers stay as they were typed.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, object_pairs_hook=_no_repeats)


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


def _shallow(value: Any) -> Any:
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
    """A place in a file of which only the row at hand is in memory.

    ijson streams too, but refuses the NaN that Python writes, and rewrites numbers such as 1e5.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._pieces = path, read_pieces(path)
        self._text, self._at, self.line = "", 0, 1

    def _read_more(self) -> bool:
        """Double what is held, so that a long row is decoded only a few times."""
        pieces = [self._text[self._at :]]
        wanted, size = max(len(pieces[0]), 1 << 16), 0
        while size < wanted and (piece := next(self._pieces, "")):
            pieces.append(piece)
            size += len(piece)
        self._text, self._at = "".join(pieces), 0
        return size > 0

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def peek(self) -> str:
        """The next character that is not space, or nothing at the end."""
        while True:
            self._move(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> Any:
        self.peek()
        with _explained(self._path, self.line):
            while True:
                try:
                    value, end = _DECODER.raw_decode(self._text, self._at)
                except json.JSONDecodeError as error:
                    row, place = self._text[self._at :], error.pos - self._at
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


def read_json_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Each row's place and value: of one array, or of one object a line."""
    cursor = _Cursor(path)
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
    elif next((line for line in read_lines(path) if line.strip()), "").strip() == "{":
        while cursor.peek():  # Objects that are printed over several lines.
            yield f"{path}, line {cursor.line}", cursor.value()
    else:
        for number, line in enumerate(read_lines(path), 1):
            if line.strip():
                with _explained(path, number):
                    value = _shallow(_DECODER.decode(line.rstrip()))
                yield f"{path}, line {number}", value

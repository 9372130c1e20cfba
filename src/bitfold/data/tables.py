"""CSV, TSV and Excel files: finding the header, and the rows under it."""

import csv
import io
import zipfile
from collections.abc import Collection, Iterable, Iterator
from datetime import datetime, time
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

from bitfold.console import notice
from bitfold.data.textfiles import (
    MAX_LINE_CHARACTERS,
    excels_encoding,
    file_kind,
    open_bytes,
    read_lines,
)
from bitfold.errors import BitfoldError, first_line, some

HEADER_SEARCH_LINES = 20

Quoting = Literal["auto", "csv", "none"]
Rows = Iterator[tuple[str, dict[str, Any]]]  # each one's place, and its cells by column
Cells = list[str]


def column_name(name: str) -> str:
    return name.strip().lower()


def _width(cells: Cells) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _header(top: list[Cells], known: Collection[str]) -> tuple[int, int]:
    """The header's count of known names, and its index. Any row above it is narrower."""
    widest, found = 0, (0, 0)
    for index, cells in enumerate(top):
        if _width(cells) > widest:
            count = sum(column_name(cell) in known for cell in cells)
            found = (count, index) if count > found[0] else found
        widest = max(widest, _width(cells))
    return found


def _no_header(path: Path, top: list[Cells], known: Collection[str]) -> BitfoldError:
    names = [cell.strip()[:40] for cell in max(top, key=_width, default=[])]
    return BitfoldError(
        f"{path}: no header names a column such as {some(sorted(known), 8)}. Its columns seem to "
        f"be {some(names, 8) or '(none)'}. Say which holds the text under data.columns."
    )


def _under_header(path: Path, rows: Iterable[tuple[str, Cells]], above: list[Cells]) -> Rows:
    """The first of `rows` is the header."""
    if titles := sum(map(bool, map(_width, above))):
        notice(f"{path}: the {titles} lines above its header are left out")
    (where, cells), *_ = islice(remaining := iter(rows), 1)
    header = [column_name(cell) or f"(column {at})" for at, cell in enumerate(cells, 1)]
    if repeated := {name for name in header if header.count(name) > 1}:
        raise BitfoldError(f"{where}: the header repeats {some(repeated)}")
    named = max(at for at, cell in enumerate(cells, 1) if cell.strip())
    for where, cells in remaining:
        if not _width(cells):
            continue
        if any(cells[len(header) :]) or len(cells) < named:
            raise BitfoldError(
                f"{where}: {len(cells)} cells under a header of {len(header)}. Quote text that "
                "holds the delimiter or a line break."
            )
        yield where, dict(zip(header, cells, strict=False))


def read_table(path: Path, known: Collection[str], encoding: str | None, quoting: Quoting) -> Rows:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    lines = read_lines(path, encoding or excels_encoding(path))
    top, quotes = list(islice(lines, HEADER_SEARCH_LINES)), quoting != "none"
    split = {
        own: [next(csv.reader([line], delimiter=own, skipinitialspace=True), []) for line in top]
        for own in ("\t,;|" if file_kind(path) == ".tsv" else ",;\t|")
    }
    # One that the top lines lack would make a single column of them.
    delimiter = max(split, key=lambda own: (_header(split[own], known)[0], own in "".join(top[:1])))
    count, skipped = _header(split[delimiter], known)
    if not count:
        raise _no_header(path, split[delimiter], known)
    reader = csv.reader(
        chain(top[skipped:], lines),
        delimiter=delimiter,
        strict=True,
        skipinitialspace=f"{delimiter} " in top[skipped],
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
    )

    def rows() -> Iterator[tuple[str, Cells]]:
        while True:
            where = f"{path}, line {skipped + reader.line_num + 1}"
            try:
                cells = next(reader, None)
            except csv.Error as error:
                raise BitfoldError(
                    f"{where}: broken quoting ({error}). If quotes are part of the text, set "
                    "data.quoting: none."
                ) from None
            if cells is None:
                return
            if quoting == "auto" and delimiter == "\t" and _may_be_several(cells):
                raise BitfoldError(
                    f'{where}: a quote (") opens a cell that takes in the next rows. If quotes are '
                    "part of the text, set data.quoting: none; if they join lines, csv."
                )
            yield where, cells

    return _under_header(path, rows(), split[delimiter][:skipped])


def _may_be_several(cells: Cells) -> bool:
    """Most TSV has no quoting. Read so, each line of this row would be a whole row."""
    lines = [line for line in "\t".join(cells).split("\n") if line]
    return len(lines) > 1 and all(line.count("\t") == len(cells) - 1 for line in lines)


def _cell(value: Any) -> str:
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def read_workbook(path: Path, known: Collection[str]) -> Rows:
    """A formula gives the value that Excel saved with it."""
    from openpyxl import load_workbook
    from openpyxl.utils.escape import unescape

    try:
        with open_bytes(path) as raw:
            book = load_workbook(io.BytesIO(raw.read()), read_only=True, data_only=True)
        sheets = {}
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some writers state too few rows.
            rows = ([unescape(_cell(value)) for value in row] for row in sheet.values)
            if any(map(_width, top := list(islice(rows, HEADER_SEARCH_LINES)))):
                sheets[sheet.title] = top, rows
        headed = [name for name, (top, _) in sheets.items() if _header(top, known)[0]]
        if not headed:
            raise _no_header(path, next(iter(sheets.values()), [[]])[0], known)
        if len(headed) > 1:
            raise BitfoldError(f"{path}: the sheets {some(headed)} hold rows. Save each as a file.")
        if others := [name for name in sheets if name not in headed]:
            notice(f"{path}: the sheets {some(others)} have no known column, and are left out")
        top, rows = sheets[headed[0]]
        skipped, width = _header(top, known)[1], max(map(len, top))
        numbered = enumerate(chain(top[skipped:], rows), skipped + 1)
        # A row ends at its last cell that has a value.
        padded = ((f"{path}, row {n}", [*own, *[""] * (width - len(own))]) for n, own in numbered)
        yield from _under_header(path, padded, top[:skipped])
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError, OSError, EOFError) as error:
        raise BitfoldError(f"{path}: not readable as an Excel file ({first_line(error)})") from None

"""Read CSV, TSV and Excel files: find the header, and the rows under it."""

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


def _filled_cells(cells: Cells) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _header(top: list[Cells], known: Collection[str]) -> tuple[int, int]:
    """Find the header among the top rows, and return its count of known names and its index.

    A header fills more cells than any row above it.
    """
    most_filled = best_count = best_index = 0
    for index, cells in enumerate(top):
        if (filled := _filled_cells(cells)) > most_filled:
            most_filled = filled
            count = sum(column_name(cell) in known for cell in cells)
            if count > best_count:
                best_count, best_index = count, index
    return best_count, best_index


def _no_header(path: Path, top: list[Cells], known: Collection[str]) -> BitfoldError:
    names = [cell.strip()[:40] for cell in max(top, key=_filled_cells, default=[])]
    return BitfoldError(
        f"{path}: no header names a column such as {some(sorted(known), 8)}. Its columns seem to "
        f"be {some(names, 8) or '(none)'}. Say which holds the text under data.columns."
    )


def _under_header(path: Path, rows: Iterable[tuple[str, Cells]], above: list[Cells]) -> Rows:
    """Yield the rows after the first, which is the header, with their cells by column name."""
    if titles := sum(1 for cells in above if _filled_cells(cells)):
        notice(f"{path}: the {titles} lines above its header are left out")
    remaining = iter(rows)
    (where, cells), *_ = islice(remaining, 1)
    header = [column_name(cell) or f"(column {at})" for at, cell in enumerate(cells, 1)]
    if repeated := {name for name in header if header.count(name) > 1}:
        raise BitfoldError(f"{where}: the header repeats {some(repeated)}")
    last_named = max(at for at, cell in enumerate(cells, 1) if cell.strip())
    for where, cells in remaining:
        if not _filled_cells(cells):
            continue
        if any(cells[len(header) :]) or len(cells) < last_named:
            raise BitfoldError(
                f"{where}: {len(cells)} cells under a header of {len(header)}. Quote text that "
                "holds the delimiter or a line break."
            )
        yield where, dict(zip(header, cells, strict=False))


def read_table(path: Path, known: Collection[str], encoding: str | None, quoting: Quoting) -> Rows:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    lines = read_lines(path, encoding or excels_encoding(path))
    top = list(islice(lines, HEADER_SEARCH_LINES))
    parsed = {
        delimiter: [
            next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) for line in top
        ]
        for delimiter in ("\t,;|" if file_kind(path) == ".tsv" else ",;\t|")
    }
    # On a tie, take a delimiter that the first line has. Any other would give a single column.
    opening = "".join(top[:1])
    delimiter = max(parsed, key=lambda d: (_header(parsed[d], known)[0], d in opening))
    count, skipped = _header(parsed[delimiter], known)
    if not count:
        raise _no_header(path, parsed[delimiter], known)
    reader = csv.reader(
        chain(top[skipped:], lines),
        delimiter=delimiter,
        strict=True,
        skipinitialspace=f"{delimiter} " in top[skipped],
        quoting=csv.QUOTE_NONE if quoting == "none" else csv.QUOTE_MINIMAL,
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

    return _under_header(path, rows(), parsed[delimiter][:skipped])


def _may_be_several(cells: Cells) -> bool:
    """Return whether each line of this row would be a whole row if quotes were plain text.

    Most TSV files have no quoting.
    """
    lines = [line for line in "\t".join(cells).split("\n") if line]
    return len(lines) > 1 and all(line.count("\t") == len(cells) - 1 for line in lines)


def _cell(value: Any) -> str:
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    if value is None:
        return ""
    return str(value).lower() if isinstance(value, bool) else str(value)


def read_workbook(path: Path, known: Collection[str]) -> Rows:
    """Yield the rows of an Excel file. A formula gives the value that Excel saved with it."""
    from openpyxl import load_workbook
    from openpyxl.utils.escape import unescape

    try:
        with open_bytes(path) as raw:
            book = load_workbook(io.BytesIO(raw.read()), read_only=True, data_only=True)
        sheets = {}
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some writers state too few rows.
            rows = ([unescape(_cell(value)) for value in row] for row in sheet.values)
            top = list(islice(rows, HEADER_SEARCH_LINES))
            if any(map(_filled_cells, top)):
                sheets[sheet.title] = top, rows
        headed = [name for name, (top, _) in sheets.items() if _header(top, known)[0]]
        if not headed:
            raise _no_header(path, next(iter(sheets.values()), [[]])[0], known)
        if len(headed) > 1:
            raise BitfoldError(f"{path}: the sheets {some(headed)} hold rows. Save each as a file.")
        if others := [name for name in sheets if name not in headed]:
            notice(f"{path}: the sheets {some(others)} have no known column, and are left out")
        top, rows = sheets[headed[0]]
        _, skipped = _header(top, known)
        width = max(map(len, top))
        numbered = enumerate(chain(top[skipped:], rows), skipped + 1)
        # A row ends at its last cell that has a value.
        padded = (
            (f"{path}, row {number}", cells + [""] * (width - len(cells)))
            for number, cells in numbered
        )
        yield from _under_header(path, padded, top[:skipped])
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError, OSError, EOFError) as error:
        raise BitfoldError(f"{path}: not readable as an Excel file ({first_line(error)})") from None

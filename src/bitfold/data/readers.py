"""Rows from files, hub sets and the built-in sets, each with the place that it came from."""

import csv
import io
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from bitfold.config.jobs import Source
from bitfold.data.builtin import builtin_rows
from bitfold.data.jsonfiles import read_json_rows
from bitfold.data.textfiles import MAX_LINE_CHARACTERS, file_kind, open_bytes, read_lines
from bitfold.errors import BitfoldError, first_line, some

TEXT_KINDS = (".txt", ".raw", ".md")
HEADER_SEARCH_LINES = 20


@dataclass(frozen=True)
class Row:
    where: str
    values: dict[str, Any]  # by column name in lower case
    is_line: bool = False  # of a text file, which is one document
    is_last_line: bool = False


def column_name(name: str) -> str:
    return name.strip().lower()


def read_source(source: Source, known_columns: Collection[str]) -> Iterator[Row]:
    if source.kind == "builtin":
        yield from numbered(source.name, builtin_rows(source.name, source.split or "train"))
    elif source.kind == "hub":
        yield from numbered(source.name, _hub_rows(source))
    else:
        for name in source.files:
            yield from read_file(Path(name), known_columns)


def read_file(path: Path, known_columns: Collection[str] = ()) -> Iterator[Row]:
    kind = file_kind(path)
    if kind in (".csv", ".tsv"):
        return _table(path, known_columns)
    return _READERS[kind](path)


def _row(where: str, values: Any) -> Row:
    if not isinstance(values, dict):
        raise BitfoldError(f'{where}: a row must be an object such as {{"text": "..."}}')
    named = {column_name(key): value for key, value in values.items()}
    if len(named) < len(values):
        raise BitfoldError(f"{where}: two columns differ only in case or spaces")
    return Row(where, named)


def numbered(origin: str, rows: Iterable[Any]) -> Iterator[Row]:
    return (_row(f"{origin}, row {number}", row) for number, row in enumerate(rows, 1))


def _text(path: Path) -> Iterator[Row]:
    lines = read_lines(path)
    line, number = next(lines, None), 1
    while line is not None:
        following = next(lines, None)
        yield Row(f"{path}, line {number}", {"text": line}, True, following is None)
        line, number = following, number + 1


def _json(path: Path) -> Iterator[Row]:
    return (_row(where, values) for where, values in read_json_rows(path))


def _parquet(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with open_bytes(path) as raw:
            table = pyarrow.parquet.ParquetFile(raw if raw.seekable() else io.BytesIO(raw.read()))
            batches = table.iter_batches(batch_size=256)
            yield from numbered(str(path), (row for b in batches for row in b.to_pylist()))
    except (pyarrow.ArrowException, OSError, EOFError) as error:
        raise BitfoldError(f"{path}: not readable as Parquet ({first_line(error)})") from None


def _find_header(path: Path, top: list[str], known: Collection[str]) -> tuple[int, str]:
    """The line and the delimiter that give the most known column names."""

    def score(choice: tuple[int, str]) -> tuple[int, int]:
        cells = next(csv.reader([top[choice[0]]], delimiter=choice[1], skipinitialspace=True), [])
        return sum(column_name(cell) in known for cell in cells), -choice[0]

    delimiters = "\t,;|" if file_kind(path) == ".tsv" else ",;\t|"
    best = max(((i, d) for i in range(len(top)) for d in delimiters), key=score, default=None)
    if best is None or not score(best)[0]:
        raise BitfoldError(
            f"{path}: no header in its first {HEADER_SEARCH_LINES} lines names a column such as "
            f"{some(sorted(known), 8)}. Name yours under data.columns."
        )
    return best


def _table(path: Path, known_columns: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    lines = read_lines(path)
    top = list(islice(lines, HEADER_SEARCH_LINES))
    skipped, delimiter = _find_header(path, top, known_columns)
    padded = f"{delimiter} " in top[skipped]
    reader = csv.reader(
        chain(top[skipped:], lines), delimiter=delimiter, strict=True, skipinitialspace=padded
    )
    where = f"{path}, line {skipped + 1}"
    try:
        header = [column_name(cell) for cell in next(reader)]
        if repeated := {name for name in header if name and header.count(name) > 1}:
            raise BitfoldError(f"{where}: the header repeats {some(repeated)}")
        while True:
            where = f"{path}, line {skipped + reader.line_num + 1}"
            cells = next(reader, None)
            if cells is None:
                return
            if not any(cell.strip() for cell in cells):
                continue
            if any(cells[len(header) :]) or any(header[len(cells) :]):
                raise BitfoldError(
                    f"{where}: {len(cells)} cells under a header of {len(header)}. "
                    f"Quote text that holds {delimiter!r} or a line break."
                )
            yield Row(where, dict(zip(header, cells, strict=False)))
    except csv.Error as error:
        raise BitfoldError(f"{where}: broken quoting ({error})") from None


def cached_commit(name: str, config: str | None) -> str | None:
    """Of the copy that `datasets` falls back on when the hub does not answer."""
    from datasets.packaged_modules.cache.cache import Cache

    with suppress(ValueError):  # how it says that it has none
        return str(Cache(repo_id=name, config_name=config, version="auto", hash="auto").hash)
    return None


def _hub_rows(source: Source) -> Iterator[Any]:
    import datasets
    from datasets.packaged_modules.cache.cache import Cache

    try:
        builder = datasets.load_dataset_builder(
            source.name, source.config, revision=source.fingerprint
        )
        if isinstance(builder, Cache) and builder.hash != source.fingerprint:
            raise ConnectionError(f"the hub is silent, and the cache has commit {builder.hash}")
        yield from builder.as_streaming_dataset(source.split)
    except Exception as error:  # Its loaders and its HTTP library each raise their own.
        raise BitfoldError(
            f"hub:{source.name} (config {source.config}, split {source.split}) could not be "
            f"read: {first_line(error)}"
        ) from None


_READERS: dict[str, Callable[[Path], Iterator[Row]]] = {
    **dict.fromkeys(TEXT_KINDS, _text),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _json),
    ".parquet": _parquet,
}
READABLE_KINDS = (*_READERS, ".csv", ".tsv")

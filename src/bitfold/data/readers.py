"""Read rows from files, hub sets and built-in sets, each with the place that it came from."""

import io
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice, pairwise, starmap
from pathlib import Path
from typing import Any

from bitfold.config.jobs import Source
from bitfold.console import notice
from bitfold.data.builtin import builtin_rows
from bitfold.data.folders import splits_in
from bitfold.data.jsonfiles import read_json_rows
from bitfold.data.tables import Quoting, column_name, read_table, read_workbook
from bitfold.data.textfiles import file_kind, open_bytes, read_pieces
from bitfold.errors import BitfoldError, first_line, some

TEXT_KINDS = (".txt", ".raw", ".md")


@dataclass(frozen=True)
class Row:
    where: str
    values: dict[str, Any]  # by column name in lower case
    is_line: bool = False  # The row is a line of a text file, which is one document.
    is_last_line: bool = False
    part: int = 0  # A long line comes as several parts, numbered from 1. A whole line has 0.


@dataclass(frozen=True)
class Reading:
    """The settings that decide how to read a file whose layout is ambiguous."""

    known_columns: Collection[str] = ()
    encoding: str | None = None
    quoting: Quoting = "auto"
    split: str | None = None


def read_source(source: Source, reading: Reading) -> Iterator[Row]:
    if source.kind == "builtin":
        yield from numbered(source.name, builtin_rows(source.name, source.split or "train"))
    elif source.kind == "hub":
        yield from numbered(source.name, map(_unpadded, _hub_rows(source)))
    else:
        for name in source.files:
            yield from read_file(Path(name), reading)


def read_file(path: Path, reading: Reading) -> Iterator[Row]:
    return _READERS[file_kind(path)](path, reading)


def _row(where: str, values: Any) -> Row:
    if not isinstance(values, dict):
        raise BitfoldError(f'{where}: a row must be an object such as {{"text": "..."}}')
    named = {column_name(key): value for key, value in values.items()}
    if len(named) < len(values):
        raise BitfoldError(f"{where}: two columns differ only in case or spaces")
    return Row(where, named)


def numbered(origin: str, rows: Iterable[Any]) -> Iterator[Row]:
    return (_row(f"{origin}, row {number}", row) for number, row in enumerate(rows, 1))


def _text(path: Path, reading: Reading) -> Iterator[Row]:
    number, part = 1, 0
    for text, following in pairwise(chain(read_pieces(path, reading.encoding), [""])):
        ends_line = text.endswith("\n") or not following
        if part or not ends_line:
            part += 1
        yield Row(
            f"{path}, line {number}",
            {"text": text},
            is_line=True,
            is_last_line=not following,
            part=part,
        )
        if ends_line:
            number += 1
            part = 0


def _json(path: Path, reading: Reading) -> Iterator[Row]:
    rows = read_json_rows(path, reading.encoding)
    first_rows = [_row(where, values) for where, values in islice(rows, 2)]
    if len(first_rows) == 1 and (inner_rows := _wrapped(path, first_rows[0].values, reading)):
        return numbered(str(path), inner_rows)
    return chain(first_rows, (_row(where, values) for where, values in rows))


def _wrapped(path: Path, wrapper: dict[str, Any], reading: Reading) -> list[Any] | None:
    """Return the rows inside a file's only object, if it wraps them as {"data": [...]} does."""
    lists = [
        key
        for key, value in wrapper.items()
        if value and isinstance(value, list) and isinstance(value[0], dict)
    ]
    if not lists or wrapper.keys() & reading.known_columns:
        return None
    chosen = lists
    if len(lists) > 1:
        chosen = [key for key in lists if splits_in(key) == {reading.split}]
    if len(chosen) != 1:
        raise BitfoldError(f"{path}: {some(lists)} each hold rows. Save the right ones as a file.")
    (key,) = chosen
    if others := wrapper.keys() - {key}:
        notice(f"{path}: the rows are those of {key}; not used: {some(sorted(others))}")
    return list(wrapper[key])


def _unpadded(value: Any, depth: int = 0) -> Any:
    """Return the value without the nulls that Arrow adds to nested objects.

    Arrow gives each object every key that any other object in its column has.
    """
    if isinstance(value, list):
        return [_unpadded(item, depth + 1) for item in value]
    if not isinstance(value, dict):
        return value
    kept = (key for key, item in value.items() if item is not None or not depth or key == "content")
    return {key: _unpadded(value[key], depth + 1) for key in kept}


def _arrow(path: Path, _: Reading) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    kind = "Parquet" if file_kind(path) == ".parquet" else "Arrow"
    try:
        with open_bytes(path) as raw:
            file = raw if raw.seekable() else io.BytesIO(raw.read())
            if kind == "Parquet":
                batches = pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=256)
            else:
                batches = pyarrow.ipc.open_stream(file)
            rows = (_unpadded(row) for batch in batches for row in batch.to_pylist())
            yield from numbered(str(path), rows)
    except (pyarrow.ArrowException, OSError, EOFError) as error:
        raise BitfoldError(f"{path}: not readable as {kind} ({first_line(error)})") from None


def _table(path: Path, reading: Reading) -> Iterator[Row]:
    rows = read_table(path, reading.known_columns, reading.encoding, reading.quoting)
    return starmap(Row, rows)


def _workbook(path: Path, reading: Reading) -> Iterator[Row]:
    return starmap(Row, read_workbook(path, reading.known_columns))


def cached_commit(name: str, config: str | None) -> str | None:
    """Return the commit of the copy that `datasets` falls back on when the hub does not answer."""
    from datasets.packaged_modules.cache.cache import Cache

    with suppress(ValueError):  # raised when the cache has no copy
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
    except Exception as error:  # The loaders and the HTTP library each raise their own types.
        raise BitfoldError(
            f"hub:{source.name} (config {source.config}, split {source.split}) could not be "
            f"read: {first_line(error)}"
        ) from None


_READERS: dict[str, Callable[[Path, Reading], Iterator[Row]]] = {
    **dict.fromkeys(TEXT_KINDS, _text),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _json),
    **dict.fromkeys((".parquet", ".arrow"), _arrow),
    **dict.fromkeys((".csv", ".tsv"), _table),
    ".xlsx": _workbook,
}
READABLE_KINDS = tuple(_READERS)

"""Rows from files, hub sets and the built-in sets, each with the place that it came from."""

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
    is_line: bool = False  # of a text file, which is one document
    is_last_line: bool = False
    part: int = 0  # from 1, of a long line, which comes as several rows


@dataclass(frozen=True)
class Reading:
    """What settles the doubts about a file."""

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
        ends = text.endswith("\n") or not following
        part += bool(part or not ends)
        yield Row(f"{path}, line {number}", {"text": text}, True, not following, part)
        if ends:
            number, part = number + 1, 0


def _json(path: Path, reading: Reading) -> Iterator[Row]:
    rows = read_json_rows(path, reading.encoding)
    top = [_row(where, values) for where, values in islice(rows, 2)]
    if len(top) == 1 and (inner := _wrapped(path, top[0].values, reading)):
        return numbered(str(path), inner)
    return chain(top, (_row(where, values) for where, values in rows))


def _wrapped(path: Path, only: dict[str, Any], reading: Reading) -> list[Any] | None:
    """The rows in a file that is one object, such as {"data": [...]}."""
    lists = [
        k for k, own in only.items() if own and isinstance(own, list) and isinstance(own[0], dict)
    ]
    if not lists or only.keys() & reading.known_columns:
        return None
    if len(lists) > 1 and len(own := [k for k in lists if splits_in(k) == {reading.split}]) != 1:
        raise BitfoldError(f"{path}: {some(lists)} each hold rows. Save the right ones as a file.")
    (key,) = own if len(lists) > 1 else lists
    if others := only.keys() - {key}:
        notice(f"{path}: the rows are those of {key}; not used: {some(sorted(others))}")
    return list(only[key])


def _unpadded(value: Any, depth: int = 0) -> Any:
    """Arrow gives each object every key that any other in its column has, as null."""
    if isinstance(value, list):
        return [_unpadded(own, depth + 1) for own in value]
    if not isinstance(value, dict):
        return value
    kept = (k for k, own in value.items() if own is not None or not depth or k == "content")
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
            yield from numbered(str(path), (_unpadded(r) for b in batches for r in b.to_pylist()))
    except (pyarrow.ArrowException, OSError, EOFError) as error:
        raise BitfoldError(f"{path}: not readable as {kind} ({first_line(error)})") from None


def _table(path: Path, reading: Reading) -> Iterator[Row]:
    rows = read_table(path, reading.known_columns, reading.encoding, reading.quoting)
    return starmap(Row, rows)


def _workbook(path: Path, reading: Reading) -> Iterator[Row]:
    return starmap(Row, read_workbook(path, reading.known_columns))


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


_READERS: dict[str, Callable[[Path, Reading], Iterator[Row]]] = {
    **dict.fromkeys(TEXT_KINDS, _text),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _json),
    **dict.fromkeys((".parquet", ".arrow"), _arrow),
    **dict.fromkeys((".csv", ".tsv"), _table),
    ".xlsx": _workbook,
}
READABLE_KINDS = tuple(_READERS)

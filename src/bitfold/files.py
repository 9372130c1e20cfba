"""Hashing, and writing that leaves a whole result or none."""

import errno
import hashlib
import json
import math
import os
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from bitfold.errors import BitfoldError

Metrics = dict[str, Any]


def hash_file(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def hash_values(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def visible_files(folder: Path) -> list[Path]:
    """Every file below a folder, in a stable order, without hidden ones and caches."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.is_file()
        and not any(part.startswith((".", "__")) for part in path.relative_to(folder).parts)
    )


@contextmanager
def atomic_file(path: Path, durable: bool = False) -> Iterator[Path]:
    """Yield a draft that takes the place of `path` if the block succeeds.

    A `durable` one reaches the disk first, so that it is whole after a power cut too.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield draft
        if durable:
            with draft.open("rb+") as stream:
                os.fsync(stream.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def sealed_file(path: Path) -> Iterator[Path]:
    """A durable `atomic_file`, with its checksum beside it."""
    with atomic_file(path, durable=True) as draft:
        yield draft
        write_text(_seal(path), hash_file(draft))


def _seal(path: Path) -> Path:
    return path.with_name(f".{path.name}.sha256")


def is_intact(path: Path) -> bool:
    """Of a `sealed_file`. The first release wrote no checksums."""
    seal = _seal(path)
    return path.is_file() and (not seal.exists() or seal.read_bytes() == hash_file(path).encode())


def is_intact_archive(path: Path) -> bool:
    """Of what `torch.save` wrote. It stores checksums, which `torch.load` does not read."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, OSError, EOFError, ValueError, RuntimeError, zlib.error):
        return False


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty draft folder that takes the place of `path` if the block succeeds."""
    draft = path.with_name(f".{path.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for file in draft.rglob("*.safetensors"):  # Its writer ignores the umask.
            file.chmod(draft.stat().st_mode & 0o666)
        shutil.rmtree(path, ignore_errors=True)
        draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def explaining_full_disk(stage: str, rerun: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # safetensors, Arrow and torch each wrap the system's error in one of their own.
        causes = " ".join(map(str, (error, error.__context__)))
        named = any(os.strerror(code) in causes for code in (errno.ENOSPC, errno.EDQUOT))
        # numpy, through which GGUF is written, says only that it wrote less.
        if not (named or re.search(r"\d+ requested and \d+ written", causes)):
            raise
        raise BitfoldError(
            f"the disk filled up during {stage}. Free space and run {rerun}: finished stages "
            "and the last checkpoint are kept."
        ) from None


def publishable(value: Any, key: str) -> Any:
    """Round away the digits that only dirty a diff, and refuse what JSON cannot say."""
    if isinstance(value, dict):
        return {name: publishable(inner, f"{key}.{name}") for name, inner in value.items()}
    if isinstance(value, float):
        if not math.isfinite(value):
            raise BitfoldError(f"{key} came out as {value}: the model's outputs are not finite")
        return float(f"{value:.6g}")
    return value


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="\n")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def write_json_lines(path: Path, rows: Iterable[Any]) -> None:
    with atomic_file(path) as draft, draft.open("w", encoding="utf-8", newline="\n") as lines:
        lines.writelines(json.dumps(row) + "\n" for row in rows)
        if not lines.tell():  # DVC would warn about an empty file.
            lines.write("\n")


def read_json_lines(path: Path, limit: int | None = None) -> list[Any]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in islice(lines, limit) if line.strip()]

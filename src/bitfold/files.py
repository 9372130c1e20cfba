"""Hashing, and writing that leaves a whole result or none."""

import errno
import hashlib
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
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
        if not any(os.strerror(code) in causes for code in (errno.ENOSPC, errno.EDQUOT)):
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
    # Never empty, which DVC would warn about.
    write_text(path, "\n".join(map(json.dumps, rows)) + "\n")


def read_json_lines(path: Path) -> list[Any]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines if line.strip()]

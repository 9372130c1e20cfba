"""Hashing, and writing that leaves a whole result or none."""

import hashlib
import json
import math
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from pathlib import Path
from typing import Any

from bitfold.errors import BitfoldError, some, suggest

Metrics = dict[str, Any]

_check_inputs: ContextVar[Callable[[], None]] = ContextVar("check_inputs", default=lambda: None)


def hash_file(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def hash_values(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def visible_files(folder: Path) -> list[Path]:
    """Return every file below a folder, in a stable order, without hidden ones and caches."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.is_file()
        and not any(part.startswith((".", "__")) for part in path.relative_to(folder).parts)
    )


def last_part(path: str) -> str:
    """Return a local path as it may be published: without the folders above it."""
    return Path(os.path.abspath(os.path.expanduser(path))).name


def file_stamp(path: Path) -> tuple[int, ...]:
    """Return values that change whenever the file is written, even with its old content."""
    stat = path.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def missing(key: str, entry: str, kind: str) -> BitfoldError:
    """Return the error for a parameter that names no such file, with a hint if there is one."""
    path = Path(entry)
    neighbours = [str(other) for other in path.parent.glob("*")] if path.parent.is_dir() else []
    hint = suggest(entry, [other for other in neighbours if other != str(path)])
    if (Path(os.environ.get("DVC_ROOT", ".")) / entry).exists() and not path.exists():
        hint = " A temporary experiment sees only what git or DVC tracks; or give a full path."
    elif not hint and key.startswith("data.") and re.fullmatch(r"[\w-]+(/[\w-]+)?", entry):
        hint = f" For a hub set, write hub:{entry}:CONFIG:SPLIT."
    return BitfoldError(f"{key}: {entry} is not {kind}.{hint}")


def changed_inputs(paths: Iterable[object]) -> BitfoldError:
    return BitfoldError(
        f"the source changed during the run: {some(sorted(map(str, paths)))}. Nothing that was "
        "made from it since is kept. Run again once nothing writes to it, or give bitfold a copy."
    )


@contextmanager
def watching(inputs: Callable[[], Iterable[Path]]) -> Iterator[None]:
    """Fail if one of the `inputs` is written, added or removed while the block runs.

    No `atomic_file` or `atomic_folder` is completed after that, so a rerun finds none that was
    made from the changed files.
    """

    def stamps() -> set[tuple[Path, tuple[int, ...]]]:
        return {(path, file_stamp(path)) for path in inputs() if path.is_file()}

    def check() -> None:
        if changed := before ^ stamps():
            raise changed_inputs({path for path, _ in changed}) from None

    before = stamps()
    token = _check_inputs.set(check)
    try:
        yield
    except Exception:
        check()  # A changed input is the likelier cause.
        raise
    finally:
        _check_inputs.reset(token)
    check()


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a draft that takes the place of `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield draft
        _check_inputs.get()()
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path, draft: Path | None = None) -> Iterator[Path]:
    """Yield an empty draft folder that takes the place of `path` if the block succeeds.

    Whatever a killed run left at the draft's place is deleted, so it must be bitfold's own.
    """
    draft = draft or path.with_name(f".{path.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        _check_inputs.get()()
        for file in draft.rglob("*.safetensors"):  # Its writer ignores the umask.
            file.chmod(draft.stat().st_mode & 0o666)
        keep_access(path, draft)
        shutil.rmtree(path, ignore_errors=True)
        draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def keep_access(old: Path, new: Path) -> None:
    """Give a folder the group, mode and access lists of the one that it replaces, if any."""
    if not old.is_dir():
        return
    if old.stat().st_gid != new.stat().st_gid:
        os.chown(new, -1, old.stat().st_gid)
    shutil.copystat(old, new)
    os.utime(new)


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


def parts_of(path: Path) -> list[Path]:
    """Return all shards of a GGUF file that has been divided, or else just `path`."""
    if not (match := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", path.name)):
        return [path]
    names = (f"{match[1]}-{n:05}-of-{match[2]}.gguf" for n in range(1, int(match[2]) + 1))
    return list(map(path.with_name, names))

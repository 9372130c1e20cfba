"""Pinning data: files by content, hub sets by commit."""

import glob
import os
import re
from pathlib import Path

from bitfold.config.jobs import Source
from bitfold.config.params import SELF
from bitfold.console import notice
from bitfold.data.builtin import BUILTINS, builtin_rows
from bitfold.data.readers import READABLE_KINDS, cached_commit
from bitfold.data.textfiles import file_kind, read_lines
from bitfold.errors import BitfoldError, first_line, some, suggest
from bitfold.files import ARTIFACTS, hash_large_file, hash_values, visible_files

HUB_SET = re.compile(r"hub:([^:@]+)(?:@([^:]+))?(?::([^:]*))?(?::([^:]+))?")
DVC_POINTER = ".dvc"


def resolve_sources(
    entries: str | list[str], key: str, split: str, self_tokens: int | None = None
) -> list[Source]:
    """`split` is the one that a built-in or hub set gives if the entry names none."""
    listed = [entries] if isinstance(entries, str) else entries
    if listed.count(SELF) > 1:
        raise BitfoldError(f"{key} repeats {SELF}; for more of it, raise data.self_tokens")
    return [_source(entry, key, split, self_tokens) for entry in listed]


def _source(entry: str, key: str, split: str, self_tokens: int | None) -> Source:
    if entry == SELF:
        if not self_tokens:
            raise BitfoldError(f"{key}: {SELF} is for data.train only. For a folder, write ./self")
        return Source(
            kind="self", name=entry, fingerprint=f"{self_tokens} tokens", tokens=self_tokens
        )
    if entry.startswith("builtin:"):
        if entry not in BUILTINS:
            raise BitfoldError(f"{key}: there is no {entry}.{suggest(entry, BUILTINS)}")
        fingerprint = hash_values(builtin_rows(entry, split))
        return Source(kind="builtin", name=entry, split=split, fingerprint=fingerprint)
    if entry.startswith("hub:"):
        return _hub_source(entry, key, split)
    files = _files(entry, key)
    fingerprint = hash_values([hash_large_file(file) for file in files])
    return Source(kind="files", name=entry, fingerprint=fingerprint, files=list(map(str, files)))


def _files(entry: str, key: str) -> list[Path]:
    path = Path(entry).expanduser()
    # A name that exists is taken as it stands, brackets and all.
    matches = [path] if path.exists() else map(Path, sorted(glob.glob(str(path), recursive=True)))
    found = (file for m in matches for file in (visible_files(m) if m.is_dir() else [m]))
    files = [file for file in dict.fromkeys(found) if file.suffix != DVC_POINTER]
    if not files:
        raise missing(key, entry, "a file, a folder with files, or a pattern that matches any")
    if strange := [str(file) for file in files if file_kind(file) not in READABLE_KINDS]:
        raise BitfoldError(
            f"{key}: cannot tell the type of {some(strange)}. Known: {' '.join(READABLE_KINDS)}, "
            "also as .gz or .zst. A pattern such as folder/*.txt leaves other files out."
        )
    return files


def missing(key: str, entry: str, kind: str) -> BitfoldError:
    path = Path(entry)
    neighbours = [str(other) for other in path.parent.glob("*")] if path.parent.is_dir() else []
    hint = suggest(entry, [other for other in neighbours if other != str(path)])
    if (Path(os.environ.get("DVC_ROOT", ".")) / entry).exists() and not path.exists():
        hint = " A temporary experiment sees only what git or DVC tracks; or give a full path."
    elif not hint and key.startswith("data.") and re.fullmatch(r"[\w-]+(/[\w-]+)?", entry):
        hint = f" For a hub set, write hub:{entry}:CONFIG:SPLIT."
    return BitfoldError(f"{key}: {entry} is not {kind}.{hint}")


def check_outside_artifacts(path: Path, key: str) -> None:
    if path.resolve().is_relative_to(ARTIFACTS.resolve()):
        raise BitfoldError(
            f"{key}: {path} is inside artifacts/, which a run replaces. Copy it out."
        )


def _hub_source(entry: str, key: str, usual_split: str) -> Source:
    from huggingface_hub import HfApi

    parsed = HUB_SET.fullmatch(entry)
    if not parsed:
        raise BitfoldError(f"{key}: {entry} should read hub:NAME[@REVISION][:CONFIG[:SPLIT]]")
    name, revision, config, split = parsed.groups()
    if not re.fullmatch(r"[0-9a-f]{40}", revision or ""):
        try:
            revision = HfApi().dataset_info(name, revision=revision, timeout=10).sha
        except Exception as error:  # The hub's client raises its HTTP library's own errors.
            # The cache knows its copy's commit, but not which branch or tag that was.
            if revision or not (revision := cached_commit(name, config or None)):
                raise BitfoldError(
                    f"{key}: the hub did not serve the data set {name} ({first_line(error)}). "
                    "Check the name and the connection, or use local files."
                ) from None
            notice(f"the hub did not answer for {name}; using the copy in the local cache")
    return Source(
        kind="hub",
        name=name,
        config=config or None,
        split=split or usual_split,
        fingerprint=revision,
    )


def resolve_rows(rows: list[int] | str | None) -> list[int] | None:
    """`data.rows`: a list, or a file of indices."""
    if not isinstance(rows, str):
        return rows
    if not Path(rows).is_file():
        raise missing("data.rows", rows, "a file")
    indices = []
    for number, line in enumerate(read_lines(Path(rows)), 1):
        for word in re.findall(r"[^\s,\[\]]+", line):
            if not word.isdecimal():
                raise BitfoldError(f"{rows}, line {number}: {word!r} is not a row index")
            indices.append(int(word))
    if not indices:
        raise BitfoldError(f"data.rows: {rows} holds no index")
    return indices

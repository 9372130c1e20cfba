"""The store, which keeps the results of slow work on disk.

Resuming, reuse between sizes and skipping finished stages all come from it. Each entry is a zip
archive, written whole or not at all. An entry that fails its checksums is computed again.
"""

import dataclasses
import hashlib
import json
import pkgutil
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any, Self, TypeVar

from bitfold.console import notice, progress
from bitfold.files import atomic_file, file_stamp

T = TypeVar("T")
State = TypeVar("State")


class Store:
    """Holds tensors, bitfold's dataclasses, and plain containers of those.

    Values come back mapped from their files, so they take no memory until they are used.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._checked: set[tuple[int, ...]] = set()  # the stamps of files known to be intact

    def within(self, name: str, *inputs: object) -> Self:
        """Return the part of the store for results that depend on `inputs`, by their `repr`."""
        digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:24]
        part = type(self)(self.folder / f"{name}-{digest}")
        part._checked = self._checked
        return part

    def get(self, key: object, compute: Callable[[], T], device: Any = "cpu") -> T:
        """Return the value under `key`, computing and storing it first if it is not there."""
        if not self.has(key):
            self.put(key, compute())
        value: T = self.read(key, device)
        return value

    def scan(
        self,
        label: str,
        blocks: Sequence[int],
        step: Callable[[int, State], tuple[T, State]],
        start: Callable[[], State],
        device: Any = "cpu",
    ) -> Callable[[int], T]:
        """Run `result, state = step(block, state)` over the blocks, from the state `start()`.

        Every result and the latest state are stored, so an interrupted scan goes on where it
        stopped. Returns a function that reads a block's result.
        """
        done = next((i for i, block in enumerate(blocks) if not self.has(block)), len(blocks))
        if done < len(blocks):
            saved = self.read("state", device) if self.has("state") else None
            first, state = saved if saved and saved[0] <= done else (0, start())
            del saved
            for index in progress(range(first, len(blocks)), label, "block", len(blocks), first):
                result, state = step(blocks[index], state)
                self.put(blocks[index], result)
                del result
                self.put("state", (index + 1, state))
        self.discard("state")
        return self.read

    def path(self, key: object) -> Path:
        return self.folder / f"{key}.zip"

    def has(self, key: object) -> bool:
        """Return whether the entry is there and intact. A damaged one is removed."""
        path = self.path(key)
        if not path.exists():
            return False
        if file_stamp(path) not in self._checked and not self._is_intact(path):
            notice(f"{path} is damaged, so that work is done again")
            self.discard(key)
            return False
        self._checked.add(file_stamp(path))
        return True

    def put(self, key: object, value: object) -> None:
        with atomic_file(self.path(key)) as draft, draft.open("wb") as stream:
            self._write(value, stream)
        self._checked.add(file_stamp(self.path(key)))

    def discard(self, key: object) -> None:
        self.path(key).unlink(missing_ok=True)

    def _write(self, value: object, stream: IO[bytes]) -> None:
        import torch

        torch.save(value, stream)

    def read(self, key: object, device: Any = "cpu") -> Any:
        """Return an entry that `has` found. No code runs but that of bitfold's dataclasses."""
        import torch

        with torch.serialization.safe_globals(_classes_in(self.path(key))):
            return torch.load(self.path(key), device, weights_only=True, mmap=True)

    def _is_intact(self, path: Path) -> bool:
        try:
            return _checksums_agree(path) and all(map(dataclasses.is_dataclass, _classes_in(path)))
        except (
            RuntimeError,
            ValueError,
        ):  # torch reads parts of the headers that zipfile does not.
            return False


class JsonStore(Store):
    """Holds JSON values, and needs no torch."""

    def _write(self, value: object, stream: IO[bytes]) -> None:
        with zipfile.ZipFile(stream, "w") as archive:
            archive.writestr("value.json", json.dumps(value))

    def read(self, key: object, device: Any = None) -> Any:
        with zipfile.ZipFile(self.path(key)) as archive:
            return json.loads(archive.read("value.json"))

    def _is_intact(self, path: Path) -> bool:
        return _checksums_agree(path)


def _checksums_agree(path: Path) -> bool:
    """`torch.load` does not compare the checksums that `torch.save` writes."""
    try:
        with zipfile.ZipFile(path) as archive:
            return bool(archive.namelist()) and archive.testzip() is None
    except (zipfile.BadZipFile, OSError, EOFError, ValueError, RuntimeError, zlib.error):
        return False


def _classes_in(path: Path) -> list[Any]:
    """Return the classes that an entry needs besides torch's, with None for any that is foreign."""
    from torch.serialization import get_unsafe_globals_in_checkpoint

    names = get_unsafe_globals_in_checkpoint(path)
    return [pkgutil.resolve_name(name) if name.startswith("bitfold.") else None for name in names]

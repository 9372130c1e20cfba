"""The store, which keeps the results of slow work on disk.

Resuming, reuse between sizes and skipping finished stages all come from it. Each entry is a zip
archive, written whole or not at all. An entry that fails its checksums is computed again.
"""

import dataclasses
import hashlib
import io
import json
import pkgutil
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import IO, Any, Self, TypeVar

from bitfold.console import notice, progress
from bitfold.files import atomic_file, file_stamp

T = TypeVar("T")
Add = Callable[[Any], None]  # appends a value to a series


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

    def series(self, name: str, in_memory: bool = False) -> "SeriesStore":
        """Return the part of the store for values that are made and used one after another."""
        part = (HeldSeries if in_memory else SeriesStore)(self.folder / name)
        part._checked = self._checked
        return part

    def scan(
        self,
        label: str,
        blocks: Sequence[int],
        step: Callable[[int, Sequence[Any], Add], T],
        start: Sequence[Any],
        device: Any = "cpu",
        in_memory: bool = False,
    ) -> Callable[[int], T]:
        """Run `result = step(block, state, add)` over the blocks, from the state `start`.

        A state is a series, with a value for each batch, and a step `add`s those of the next.
        Every result and the latest state are stored, so an interrupted scan goes on where it
        stopped; with its states `in_memory`, it starts again. Returns a reader of the results.
        """
        states = self.series("states", in_memory)
        done = next((i for i, block in enumerate(blocks) if not self.has(block)), len(blocks))
        if done < len(blocks):
            first = next((index for index in range(done, 0, -1) if states.has(index)), 0)
            for index in progress(range(first, len(blocks)), label, "block", len(blocks), first):
                state = states.read(index, device) if index else start
                with states.writing(index + 1) as add:
                    self.put(blocks[index], step(blocks[index], state, add))
                states.discard(index)
        states.clear()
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

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _write(self, value: Any, stream: IO[bytes]) -> None:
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


class SeriesStore(Store):
    """Holds sequences of tensors in plain containers, written and read a value at a time."""

    @contextmanager
    def writing(self, key: object) -> Iterator[Add]:
        import torch

        def add(value: Any) -> None:
            with archive.open(str(len(archive.filelist)), "w", force_zip64=True) as member:
                torch.save(value, member)

        with atomic_file(self.path(key)) as draft, zipfile.ZipFile(draft, "w") as archive:
            yield add
            archive.comment = str(len(archive.filelist)).encode()
        self._checked.add(file_stamp(self.path(key)))

    def put(self, key: object, value: Any) -> None:
        values: Iterable[Any] = value
        with self.writing(key) as add:
            for item in values:
                add(item)

    def read(self, key: object, device: Any = "cpu") -> Sequence[Any]:
        return Series(self.path(key), device)

    def _is_intact(self, path: Path) -> bool:
        if not _checksums_agree(path):
            return False
        with zipfile.ZipFile(path) as archive:  # A damaged directory can hide the last members.
            return archive.comment == str(len(archive.filelist)).encode()


class Series(Sequence[Any]):
    def __init__(self, path: Path, device: Any) -> None:
        self._path, self._device = path, device
        with zipfile.ZipFile(path) as archive:
            self._length = len(archive.filelist)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        import torch

        name = str(range(self._length)[index])
        with zipfile.ZipFile(self._path) as archive:
            return torch.load(io.BytesIO(archive.read(name)), self._device, weights_only=True)


class HeldSeries(SeriesStore):
    """Keeps its series where their tensors are. A GPU would spend most of its time on the files."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._held: dict[object, _Copies] = {}

    @contextmanager
    def writing(self, key: object) -> Iterator[Add]:
        values: list[Any] = []
        yield lambda value: values.append(deepcopy(value))
        self._held[key] = _Copies(values)

    def has(self, key: object) -> bool:
        return key in self._held

    def read(self, key: object, device: Any = "cpu") -> Sequence[Any]:
        return self._held[key]

    def discard(self, key: object) -> None:
        self._held.pop(key, None)

    def clear(self) -> None:
        self._held.clear()
        super().clear()  # An earlier run may have had less memory.


@dataclasses.dataclass(frozen=True)
class _Copies(Sequence[Any]):
    """Gives a new copy at each read, as a file does. Some blocks change their input in place."""

    _values: list[Any]

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, index: Any) -> Any:
        return deepcopy(self._values[index])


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

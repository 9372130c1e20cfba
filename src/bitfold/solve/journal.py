"""Each finished block's result on disk, so that a long calibration loses at most one block."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from bitfold.checkpoint.tensors import by_layer, under
from bitfold.console import notice
from bitfold.files import hash_values, is_intact, sealed_file

Entries = dict[str, dict[str, Tensor]]


class Journal:
    """With no folder, it only collects."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder
        self.entries: Entries = {}
        self.events: Counter[str] = Counter()
        for file in sorted(folder.glob("*.safetensors")) if folder else ():
            with suppress(SafetensorError):
                if is_intact(file):
                    self._read(file)
                    continue
            notice(f"{file} is damaged, so its block is worked out again")
            file.unlink()
        if self.entries:
            notice(f"resuming with {len(self.entries)} entries done")

    def _read(self, file: Path) -> None:
        with safe_open(file, "pt") as stored:
            entries = by_layer({key: stored.get_tensor(key) for key in stored.keys()})  # noqa: SIM118
            self.events.update({key: int(n) for key, n in (stored.metadata() or {}).items()})
        self.entries |= {name: tensors for name, tensors in entries.items() if name}

    def add(self, entries: Entries, **events: int) -> None:
        if self.folder is None or not entries:
            self.entries |= entries
            self.events.update(events)
            return
        file = self.folder / f"{hash_values(list(entries))[:16]}.safetensors"
        flat = {k: t.contiguous() for n, own in entries.items() for k, t in under(n, own).items()}
        with sealed_file(file) as draft:
            save_file(flat, draft, {key: str(count) for key, count in events.items()} or None)
        # Mapped from the file, they take no memory until they are used.
        self._read(file)

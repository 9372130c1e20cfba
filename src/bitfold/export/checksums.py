"""An export's SHA256SUMS, which `sha256sum -c` reads too. No torch import."""

from collections.abc import Iterator
from pathlib import Path

from bitfold.files import hash_file, visible_files, write_text

SUMS = "SHA256SUMS"
WEIGHTS = ".safetensors", ".gguf"
PROJECTOR = "mmproj"  # llama.cpp knows a vision model's second file by this in its name.


def model_files(folder: Path) -> list[Path]:
    """Return the files whose size is the export's: its weights, without a projector."""
    files = (file for file in sorted(folder.iterdir()) if file.suffix in WEIGHTS)
    return [file for file in files if PROJECTOR not in file.name]


def write_sums(folder: Path, hashes: dict[str, str] | None = None) -> str:
    """Write the list, by default of every file, and return its hash.

    The model card comes later, since users edit it.
    """
    if hashes is None:
        hashes = {f.relative_to(folder).as_posix(): hash_file(f) for f in visible_files(folder)}
    write_text(folder / SUMS, "".join(f"{digest}  {name}\n" for name, digest in hashes.items()))
    return hash_file(folder / SUMS)


def listed_files(folder: Path) -> dict[Path, str]:
    lines = (folder / SUMS).read_text(encoding="utf-8", errors="replace").splitlines()
    return {folder / line[66:]: line[:64] for line in lines}


def faults(folder: Path, measured: str | None) -> Iterator[str]:
    """Yield what is wrong with an export. `measured` is the list's hash from the metrics."""
    listed = listed_files(folder)
    if measured not in (None, hash_file(folder / SUMS)):
        yield f"{folder / SUMS} is not that of the model that was measured"
    elif not any(file.suffix in WEIGHTS for file in listed):
        yield f"{folder / SUMS} lists no weights"
    for file, expected in listed.items():
        if not file.is_file():
            yield f"{file} is missing"
        elif hash_file(file) != expected:
            yield f"{file} has changed"
    for file in sorted(folder.iterdir()):
        if file.suffix in WEIGHTS and file not in listed:
            yield f"{file} was not part of the export"

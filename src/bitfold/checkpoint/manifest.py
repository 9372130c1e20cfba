"""The JSON half of a checkpoint. No torch import. docs/formats.md describes it."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from bitfold.config.jobs import Activations, ModelRef
from bitfold.config.params import TrainParams
from bitfold.config.solver import Solver
from bitfold.config.strict import Strict
from bitfold.errors import BitfoldError, first_line
from bitfold.files import hash_file, write_text
from bitfold.formats.scheme import Scheme

FORMAT_VERSION = 3
MANIFEST = "manifest.json"
TENSORS = "tensors.safetensors"
SEPARATOR = "::"  # in a tensor's key, after the name of its layer


class LayerEntry(Strict):
    scheme: Scheme
    shape: tuple[int, int]
    storage: str | None = None  # of a calibration's positions
    digest: str | None = None  # of the codes and scales of training's last forward pass
    error: float | None = None  # ‖Ŵ - W‖ / ‖W‖, from the float matrix that it replaced
    cost: float | None = None  # the KL that a budget expected it to add


class TransformEntry(Strict):
    kind: str
    tensors: str  # the name under which they are stored


class Parent(Strict):
    """The checkpoint, in a sibling folder, that this one adds to."""

    folder: str
    sha256: str  # of its manifest


class Manifest(Strict):
    format: Literal["bitfold"] = "bitfold"
    version: int = FORMAT_VERSION
    kind: Literal["calibration", "training", "model"]
    model: ModelRef
    parent: Parent | None = None
    tensors_sha256: str | None = None  # None: there is no tensor file
    layers: dict[str, LayerEntry] = {}
    floats: dict[str, tuple[int, int]] = {}  # each float tensor's (weights, bytes)
    untied: bool = False
    activations: Activations | None = None
    block_size: int | None = None
    transforms: list[TransformEntry] = []  # the equalization, if there is one
    solver: Solver | None = None
    routes: dict[str, list[int]] = {}  # the calibration tokens of each expert, by their module
    settings: dict[str, Any] = {}  # the parameters that a calibration was made with, by key
    train: TrainParams | None = None
    targets: list[str] = []

    @property
    def changes_nothing(self) -> bool:
        return self.tensors_sha256 is None and self.activations is None


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_text(folder / MANIFEST, manifest.model_dump_json(indent=1) + "\n")


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise BitfoldError(f"{folder} is not a bitfold checkpoint: it has no {MANIFEST}")
    try:
        header = json.loads(path.read_bytes())
        version = header.get("version") if isinstance(header, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise BitfoldError(
                f"{folder} has checkpoint format version {version}, and this bitfold reads up to "
                f"version {FORMAT_VERSION}. Upgrade bitfold."
            )
        return Manifest.model_validate_json(path.read_bytes())
    except (ValueError, RecursionError, ValidationError) as error:
        raise damaged(path, first_line(error)) from None


def link_to(folder: Path) -> Parent:
    return Parent(folder=folder.name, sha256=hash_file(folder / MANIFEST))


def parent_folder(folder: Path, parent: Parent) -> Path:
    sibling = folder.parent / Path(parent.folder).name
    if not (sibling / MANIFEST).is_file() or link_to(sibling) != parent:
        raise BitfoldError(f"{folder} builds on a {sibling} that is missing or has since changed")
    return sibling


def read_chain(folder: Path) -> list[tuple[Path, Manifest]]:
    """Return the checkpoints that this one builds on, oldest first, and then this one."""
    manifest = read_manifest(folder)
    earlier = read_chain(parent_folder(folder, manifest.parent)) if manifest.parent else []
    return [*earlier, (folder, manifest)]


def layer_entries(folder: Path) -> dict[str, LayerEntry]:
    return {name: e for _, manifest in read_chain(folder) for name, e in manifest.layers.items()}


def is_original(folder: Path) -> bool:
    return all(manifest.changes_nothing for _, manifest in read_chain(folder))


def damaged(path: Path, cause: str) -> BitfoldError:
    return BitfoldError(
        f"{path} is damaged ({cause}). In a DVC project, `bitfold verify .` says how to restore "
        "it. Elsewhere, copy it again, or delete its folder and run again."
    )

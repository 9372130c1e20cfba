"""The tensor half of a checkpoint."""

from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from safetensors.torch import load_file
from torch import Tensor

from bitfold.checkpoint.manifest import SEPARATOR, TENSORS, Manifest, damaged, write_manifest
from bitfold.errors import BitfoldError, some
from bitfold.files import hash_file
from bitfold.layers.sharding import own_part
from bitfold.models.graph import Model
from bitfold.tensorfile import AnyTensor, OnDisk, loaded, tensors_in, write_safetensors

T = TypeVar("T", bound=AnyTensor)


def write_checkpoint(folder: Path, manifest: Manifest, tensors: Mapping[str, AnyTensor]) -> None:
    if tensors:
        folder.mkdir(parents=True, exist_ok=True)
        write_safetensors(folder / TENSORS, tensors)
        manifest = manifest.model_copy(update={"tensors_sha256": hash_file(folder / TENSORS)})
    write_manifest(folder, manifest)


def read_tensors(folder: Path, manifest: Manifest) -> dict[str, Tensor]:
    return load_file(_checked(folder, manifest)) if manifest.tensors_sha256 else {}


def unread_tensors(folder: Path, manifest: Manifest) -> dict[str, OnDisk]:
    return tensors_in(_checked(folder, manifest)) if manifest.tensors_sha256 else {}


def _checked(folder: Path, manifest: Manifest) -> Path:
    path = folder / TENSORS
    if not path.is_file() or hash_file(path) != manifest.tensors_sha256:
        raise damaged(path, "it is missing, or not the file that its manifest describes")
    return path


def under(layer: str, tensors: Mapping[str, T]) -> dict[str, T]:
    """Prefix each key with the name of its layer."""
    return {f"{layer}{SEPARATOR}{key}": tensor for key, tensor in tensors.items()}


def by_layer(tensors: Mapping[str, T]) -> dict[str, dict[str, T]]:
    """Undo `under`. Tensors that belong to no layer are listed under ''."""
    layers: dict[str, dict[str, T]] = {"": {}}
    for key, tensor in tensors.items():
        layer, _, name = key.rpartition(SEPARATOR)
        layers.setdefault(layer, {})[name] = tensor
    return layers


def load_named(model: Model, tensors: Mapping[str, AnyTensor]) -> None:
    """Copy tensors into parameters and buffers by name. transformers' loader would skip strays."""
    slots = model.state_dict()
    unfit = [k for k, t in tensors.items() if k not in slots or slots[k].shape != t.shape]
    if unfit:
        raise BitfoldError(f"the checkpoint does not fit this model: see {some(unfit)}")
    for key, tensor in tensors.items():
        slots[key].copy_(own_part(loaded(tensor), slots[key]))

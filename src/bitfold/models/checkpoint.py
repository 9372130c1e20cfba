"""The tensor half of a checkpoint, and what a finished model differs from its source by."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from bitfold.config.jobs import Activations, ModelRef
from bitfold.errors import BitfoldError, some
from bitfold.files import hash_file
from bitfold.layers.sharding import own_part
from bitfold.models.activations import attach_quantizers
from bitfold.models.deferred import Deferred, deferred_layers
from bitfold.models.equalization import Equalization
from bitfold.models.loading import narrow_if_exact, source_dtype
from bitfold.models.manifest import (
    TENSORS,
    LayerEntry,
    Manifest,
    Parent,
    damaged,
    read_chain,
    write_manifest,
)
from bitfold.models.opening import open_model
from bitfold.models.structure import Model, is_tied, matrix_of, shape_of, untie
from bitfold.quant.weight import QuantizedWeight

SEPARATOR = "::"


def write_checkpoint(folder: Path, manifest: Manifest, tensors: dict[str, Tensor]) -> None:
    if tensors:
        folder.mkdir(parents=True, exist_ok=True)
        stored = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
        save_file(stored, folder / TENSORS)
        manifest = manifest.model_copy(update={"tensors_sha256": hash_file(folder / TENSORS)})
    write_manifest(folder, manifest)


def read_tensors(folder: Path, manifest: Manifest) -> dict[str, Tensor]:
    if manifest.tensors_sha256 is None:
        return {}
    path = folder / TENSORS
    if not path.is_file() or hash_file(path) != manifest.tensors_sha256:
        raise damaged(path, "it is missing, or not the file that its manifest describes")
    return load_file(path)


def under(layer: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{layer}{SEPARATOR}{key}": tensor for key, tensor in tensors.items()}


def by_layer(tensors: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Undo `under`. Tensors that belong to no layer are listed under ''."""
    layers: dict[str, dict[str, Tensor]] = {"": {}}
    for key, tensor in tensors.items():
        layer, _, name = key.rpartition(SEPARATOR)
        layers.setdefault(layer, {})[name] = tensor
    return layers


def load_named(model: Model, tensors: dict[str, Tensor]) -> None:
    """Copy into parameters and buffers by name. transformers' own loader would pass over strays."""
    slots = model.state_dict()
    unfit = [k for k, t in tensors.items() if k not in slots or slots[k].shape != t.shape]
    if unfit:
        raise BitfoldError(f"the checkpoint does not fit this model: see {some(unfit)}")
    for key, tensor in tensors.items():
        slots[key].copy_(own_part(tensor, slots[key]))


@dataclass
class Changes:
    layers: dict[str, QuantizedWeight] = field(default_factory=dict)
    floats: dict[str, Tensor] = field(default_factory=dict)  # by name in the state dict
    errors: dict[str, float] = field(default_factory=dict)
    untied: bool = False
    activations: Activations | None = None

    @classmethod
    def read(cls, folder: Path) -> "Changes":
        changes = cls()
        for location, manifest in read_chain(folder):
            tensors = by_layer(read_tensors(location, manifest))
            entries = manifest.layers.items()
            own = cls(
                {
                    n: QuantizedWeight.from_tensors(tensors[n], e.scheme, e.shape)
                    for n, e in entries
                },
                tensors[""],
                {name: entry.error for name, entry in entries if entry.error is not None},
                manifest.untied,
                manifest.activations,
            )
            changes = changes.then(own)
        return changes

    def write(self, folder: Path, ref: ModelRef, parent: Parent | None = None) -> None:
        floats = {k: narrow_if_exact(t, source_dtype(ref)) for k, t in self.floats.items()}
        tensors, entries = dict(floats), {}
        for name, weight in self.layers.items():
            tensors |= under(name, weight.tensors())
            entries[name] = LayerEntry(
                scheme=weight.grid.scheme, shape=weight.shape, error=self.errors.get(name)
            )
        manifest = Manifest(
            kind="model",
            model=ref,
            parent=parent,
            layers=entries,
            floats={key: (tensor.numel(), tensor.nbytes) for key, tensor in floats.items()},
            untied=self.untied,
            activations=self.activations,
        )
        write_checkpoint(folder, manifest, tensors)

    def then(self, later: "Changes") -> "Changes":
        replaced = {f"{name}.weight" for name in later.layers}
        return Changes(
            self.layers | later.layers,
            {key: t for key, t in (self.floats | later.floats).items() if key not in replaced},
            self.errors | later.errors,
            self.untied or later.untied,
            later.activations or self.activations,
        )

    @torch.no_grad()
    def apply(self, model: Model, note_errors: Equalization | None = None) -> Model:
        """Write the changes into the stock layers of the source model.

        With `note_errors`, compare each layer with the matrix that it replaces, so rescaled.
        """
        if self.untied and is_tied(model):
            untie(model)
        if self.activations:
            attach_quantizers(model, self.activations)
        deferred = {f"{name}.weight": layer for name, layer in deferred_layers(model).items()}
        load_named(model, {key: t for key, t in self.floats.items() if key not in deferred})
        for key in deferred.keys() & self.floats.keys():
            deferred[key].source = self.floats[key]
        for name, weight in self.layers.items():
            layer = model.get_submodule(name)
            if weight.shape != shape_of(layer):
                raise BitfoldError(f"the checkpoint does not fit this model: see {name}")
            if note_errors:
                source = note_errors.rescale(name, matrix_of(layer).cpu())
                self.errors[name] = relative_error(weight.dequantize(), source)
            if isinstance(layer, Deferred):
                layer.source = weight
            else:
                matrix_of(layer).copy_(weight.dequantize())
        return model


def relative_error(changed: Tensor, original: Tensor) -> float:
    return float(f"{(changed - original).norm() / original.norm().clamp(min=1e-12):.4g}")


def open_changed(ref: ModelRef, folder: Path) -> Model:
    return Changes.read(folder).apply(open_model(ref))

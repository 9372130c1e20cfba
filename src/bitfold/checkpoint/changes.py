"""The changes that turn a source model into a trained or quantized one."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch

from bitfold.checkpoint.manifest import LayerEntry, Manifest, Parent, read_chain
from bitfold.checkpoint.tensors import by_layer, load_named, under, unread_tensors, write_checkpoint
from bitfold.config.jobs import Activations, ModelRef
from bitfold.core.equalize import Equalization
from bitfold.devices import best_device
from bitfold.errors import BitfoldError
from bitfold.formats.weight import QuantizedWeight
from bitfold.models.activations import attach_quantizers
from bitfold.models.experts import split_tensors
from bitfold.models.graph import Model, is_tied, matrix_of, shape_of, stored_matrix_of, untie
from bitfold.models.lazy import Lazy, lazy_layers
from bitfold.models.load import cast_if_exact, source_dtype
from bitfold.tensorfile import AnyTensor, Computed, Unread, loaded

CARRIED = "<carried>"


@dataclass
class Changes:
    layers: dict[str, QuantizedWeight] = field(default_factory=dict)
    floats: dict[str, AnyTensor] = field(default_factory=dict)  # by name in the state dict
    errors: dict[str, float] = field(default_factory=dict)
    untied: bool = False
    activations: Activations | None = None
    costs: dict[str, float] = field(default_factory=dict)
    routes: dict[str, list[int]] = field(default_factory=dict)
    # The source's tensors that transformers does not load, by their names in its files.
    carried: dict[str, AnyTensor] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> "Changes":
        """Open a checkpoint. Its tensors stay on disk, and are read at each use."""
        changes = cls()
        for location, manifest in read_chain(folder):
            tensors = by_layer(unread_tensors(location, manifest))
            entries = manifest.layers.items()
            later = cls(
                layers={
                    name: QuantizedWeight(entry.scheme, entry.shape, tensors[name])
                    for name, entry in entries
                },
                floats=dict(tensors[""]),
                errors={name: entry.error for name, entry in entries if entry.error is not None},
                untied=manifest.untied,
                activations=manifest.activations,
                costs={name: entry.cost for name, entry in entries if entry.cost is not None},
                routes=manifest.routes,
                carried=dict(tensors.get(CARRIED, {})),
            )
            changes = changes.then(later)
        return changes

    def write(self, folder: Path, ref: ModelRef, parent: Parent | None = None) -> None:
        narrow = partial(cast_if_exact, dtype=source_dtype(ref))
        floats: dict[str, AnyTensor] = {
            key: Computed.by_trial(narrow, t) if isinstance(t, Unread) else narrow(t)
            for key, t in self.floats.items()
        }
        tensors = floats | under(CARRIED, self.carried)
        entries = {}
        for name, weight in self.layers.items():
            tensors |= under(name, weight.stored)
            entries[name] = LayerEntry(
                scheme=weight.scheme,
                shape=weight.shape,
                error=self.errors.get(name),
                cost=self.costs.get(name),
            )
        manifest = Manifest(
            kind="model",
            model=ref,
            parent=parent,
            layers=entries,
            floats={key: (tensor.numel(), tensor.nbytes) for key, tensor in floats.items()},
            untied=self.untied,
            activations=self.activations,
            routes=self.routes,
        )
        write_checkpoint(folder, manifest, tensors)

    def in_memory(self) -> "Changes":
        """Return these changes as they can outlive their files."""
        return replace(
            self,
            layers={name: weight.to("cpu") for name, weight in self.layers.items()},
            floats={key: loaded(tensor) for key, tensor in self.floats.items()},
            carried={key: loaded(tensor) for key, tensor in self.carried.items()},
        )

    def then(self, later: "Changes") -> "Changes":
        """Return these changes with `later` applied on top."""
        replaced = {f"{name}.weight" for name in later.layers}
        return Changes(
            self.layers | later.layers,
            {key: t for key, t in (self.floats | later.floats).items() if key not in replaced},
            self.errors | later.errors,
            self.untied or later.untied,
            later.activations or self.activations,
            self.costs | later.costs,
            self.routes | later.routes,
            self.carried | later.carried,
        )

    @torch.no_grad()
    def measure_errors(self, source: Model, equalization: Equalization) -> None:
        """Record ‖Ŵ - W‖ / ‖W‖ of each quantized layer, where W is the matrix that was rounded."""
        device = best_device()
        for name, weight in self.layers.items():
            matrix = stored_matrix_of(source.get_submodule(name)).to(device).float()
            matrix = equalization.apply(name, matrix)
            error = weight.to(device).dequantize().sub_(matrix).norm()
            error /= matrix.norm().clamp(min=1e-12)
            self.errors[name] = float(f"{error:.4g}")

    @torch.no_grad()
    def apply(self, model: Model) -> Model:
        """Write the changes into the stock layers of the source model."""
        if self.untied and is_tied(model):
            untie(model)
        if self.activations:
            attach_quantizers(model, self.activations)
        lazy = {f"{name}.weight": layer for name, layer in lazy_layers(model).items()}
        floats = split_tensors(model, self.floats)  # Format 1 held experts fused.
        load_named(model, {key: t for key, t in floats.items() if key not in lazy})
        for key in lazy.keys() & floats.keys():
            if floats[key].numel() != lazy[key].count:
                raise BitfoldError(f"the checkpoint does not fit this model: see {key}")
            lazy[key].source = floats[key]
        for name, weight in self.layers.items():
            layer = model.get_submodule(name)
            if weight.shape != shape_of(layer):
                raise BitfoldError(f"the checkpoint does not fit this model: see {name}")
            if isinstance(layer, Lazy):
                layer.source = weight
            else:
                matrix_of(layer).copy_(weight.dequantize())
        return model

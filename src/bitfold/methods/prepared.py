"""Preparing a model for a training method, and fusing what trained back into its weights."""

from dataclasses import dataclass
from importlib import import_module

import torch
from torch import Tensor, nn

from bitfold.checkpoint.changes import Changes
from bitfold.checkpoint.tensors import load_named
from bitfold.errors import BitfoldError, some
from bitfold.formats.weight import QuantizedWeight
from bitfold.layers.linear import Linear
from bitfold.layers.sharding import local
from bitfold.methods import lora
from bitfold.methods.setup import Setup
from bitfold.models.activations import attach_quantizers, range_tensors, static_quantizers
from bitfold.models.graph import (
    Model,
    Weights,
    block_layers,
    is_tied,
    is_transposed,
    part_parameters,
    untie,
)
from bitfold.models.lazy import hold, map_sources, materialize
from bitfold.tensorfile import AnyTensor, Computed


@dataclass(frozen=True)
class Prepared:
    """A model that is ready to train: the method trains the parameters that require a gradient."""

    model: Model
    setup: Setup
    stock_names: frozenset[str]  # the names of the source model's tensors
    transposed: frozenset[str]
    untied: bool

    def parameters(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    def state(self) -> dict[str, Tensor]:
        """Return a CPU copy of this process's part of the trained parameters."""
        return {n: local(p.detach()).to("cpu", copy=True) for n, p in self.parameters().items()}

    def restore(self, state: dict[str, Tensor]) -> None:
        for name, parameter in self.parameters().items():
            local(parameter.detach()).copy_(state[name])

    @torch.no_grad()
    def fuse(self) -> Changes:
        """Return the changes to the source model, with what trained folded into the weights."""
        setup = self.setup
        calibration = setup.calibration
        changes = Changes(
            setup.frozen(),
            dict(calibration.equalization.floats),
            {},
            self.untied,
            setup.activations,
            calibration.costs,
            calibration.routes,
        )
        matrices: dict[str, AnyTensor] = dict(lora.merged_matrices(self.model))
        for name, module in self.model.named_modules():
            if isinstance(module, Linear):
                fused = module.matrix.fuse()
                if isinstance(fused, QuantizedWeight):
                    changes.layers[name] = fused
                else:
                    matrices[name] = fused
        for name, matrix in matrices.items():
            if name in self.transposed:
                matrix = Computed(tuple(matrix.shape[::-1]), matrix.dtype, Tensor.t, (matrix,))
            changes.floats[f"{name}.weight"] = matrix
        for name, parameter in self.parameters().items():
            if (stock := name.replace(".base_layer.", ".")) in self.stock_names:
                changes.floats[stock] = parameter.detach().to("cpu", copy=True)
        changes.floats |= range_tensors(self.model)
        return changes


def widen(module: nn.Module) -> None:
    """Convert every parameter that trains to float32."""
    for parameter in module.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()


def prepare(model: Model, setup: Setup, to_shard: bool = False, to_fuse: bool = False) -> Prepared:
    """Set a model up for its method, in place and on the CPU.

    With `to_shard` it keeps its dtypes, since sharding will `widen` its blocks one at a time.
    With `to_fuse` no step will be taken, so its frozen matrices stay on disk.
    """
    model.requires_grad_(False)
    if to_shard:
        map_sources(model)
    parts = setup.train.parts
    untied = is_tied(model) and ("head" in parts) != ("embeddings" in parts)
    if untied:
        untie(model)
    transposed = frozenset(
        name for name, layer in block_layers(model).items() if is_transposed(layer)
    )
    prepared = Prepared(model, setup, frozenset(Weights(model)), transposed, untied)

    if (frozen := setup.frozen()) and parts & {"head", "embeddings"}:
        raise BitfoldError(
            f"train.also: {some(frozen)} was rounded in calibration, so cannot train"
        )
    Changes(frozen, dict(setup.calibration.equalization.floats)).apply(model)
    if setup.train.method != "none":
        import_module(f"{__package__}.{setup.train.method}").apply(model, setup)
    if not to_fuse:
        hold(model)
    for layer in model.modules() if "embeddings" in parts else ():
        if isinstance(layer, nn.Embedding):
            materialize(layer)
    for part in parts:
        for parameter in part_parameters(model, part):
            parameter.requires_grad_()
    if setup.activations:
        attach_quantizers(model, setup.activations)
        load_named(model, setup.calibration.ranges)
        for quantizer in static_quantizers(model).values():
            quantizer.requires_grad_(setup.activations.range == "learned")
    if not to_shard:
        widen(model)
    model.eval()
    return prepared

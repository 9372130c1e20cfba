"""Readying a model for a method, and folding it back. A new method adds one line to METHODS."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bitfold.config.methods import trained_parts
from bitfold.config.params import MethodName
from bitfold.layers.linear import Linear
from bitfold.layers.sharding import whole
from bitfold.methods import lora, rounded, sparse
from bitfold.methods.setup import Setup
from bitfold.models.activations import attach_quantizers, range_tensors, static_quantizers
from bitfold.models.checkpoint import Changes, load_named
from bitfold.models.deferred import materialize
from bitfold.models.structure import (
    Model,
    Weights,
    block_layers,
    is_tied,
    is_transposed,
    part_parameters,
    untie,
)
from bitfold.quant.weight import QuantizedWeight


def _full(model: Model, setup: Setup) -> None:
    materialize(model)
    for name in setup.targets:
        model.get_submodule(name).requires_grad_()


METHODS: dict[MethodName, Callable[[Model, Setup], None]] = {
    "none": lambda model, setup: None,
    "full": _full,
    "lora": lora.lora,
    "qlora": lora.qlora,
    "sparse": sparse.sparse,
    "qat": rounded.qat,
    "lr_qat": rounded.lr_qat,
    "sparse_qat": sparse.sparse_qat,
    "scales": rounded.scales,
}


@dataclass(frozen=True)
class Prepared:
    """A model whose parameters that need a gradient are the ones that the method trains."""

    model: Model
    setup: Setup
    stock_names: frozenset[str]  # of the source model's own tensors
    transposed: frozenset[str]
    untied: bool
    equalized: bool  # by the guided solver

    def parameters(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    def state(self) -> dict[str, Tensor]:
        return {
            name: whole(p.detach()).to("cpu", copy=True) for name, p in self.parameters().items()
        }

    @torch.no_grad()
    def fuse(self) -> Changes:
        changes = Changes(untied=self.untied, activations=self.setup.activations)
        changes.floats |= self.setup.calibration.equalization.floats
        matrices = dict(lora.merged_matrices(self.model))
        for name, module in self.model.named_modules():
            if isinstance(module, Linear):
                fused = module.matrix.fuse()
                if isinstance(fused, QuantizedWeight):
                    changes.layers[name] = fused
                else:
                    matrices[name] = fused
        for name, matrix in matrices.items():
            changes.floats[f"{name}.weight"] = matrix.T if name in self.transposed else matrix
        for name, parameter in self.parameters().items():
            if (stock := name.replace(".base_layer.", ".")) in self.stock_names:
                changes.floats[stock] = parameter.detach().to("cpu", copy=True)
        changes.floats |= range_tensors(self.model)
        return changes


def prepare(model: Model, setup: Setup) -> Prepared:
    """Change a float32 model on the CPU, in place."""
    model.requires_grad_(False)
    parts = trained_parts(setup.train)
    untied = is_tied(model) and ("head" in parts) != ("embeddings" in parts)
    if untied:
        untie(model)
    transposed = frozenset(
        name for name, layer in block_layers(model).items() if is_transposed(layer)
    )
    equalized = bool(setup.calibration.equalization.tensors)
    prepared = Prepared(model, setup, frozenset(Weights(model)), transposed, untied, equalized)

    load_named(model, setup.calibration.equalization.floats)
    METHODS[setup.train.method](model, setup)
    materialize(model, embeddings="embeddings" in parts)
    for part in parts:
        for parameter in part_parameters(model, part):
            parameter.requires_grad_()
    if setup.activations:
        attach_quantizers(model, setup.activations)
        load_named(model, setup.calibration.ranges)
        for quantizer in static_quantizers(model).values():
            quantizer.requires_grad_(setup.activations.range == "learned")
    model.eval()
    return prepared

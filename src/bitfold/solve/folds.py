"""Finding, by trial, the module that can take up a rescaling of some layers' input columns."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from bitfold.models.deferred import held
from bitfold.models.head import hidden_states
from bitfold.models.structure import LINEAR_TYPES, Model, block_stacks, sample_inputs, shape_of

# Of what the trial changes when nothing takes it up.
TOLERANCE = 1e-3

Layers = tuple[str, ...]  # that share an input


@dataclass(frozen=True)
class Fold:
    """Input column j is proportional to output `channels[j]` of `producer`, which feeds no more."""

    producer: str
    width: int  # of its output
    channels: Tensor
    offset: float | None = None  # A norm multiplies by offset + weight. None: a linear layer.


def divided_norm(norm: Any, gains: Tensor, offset: float) -> dict[str, Tensor]:
    """The parameters that divide its output by `gains`."""
    tensors = {"weight": (norm.weight + offset) / gains - offset}
    if getattr(norm, "bias", None) is not None:
        tensors["bias"] = norm.bias / gains
    return tensors


@torch.no_grad()
def find_folds(
    model: Model, groups: list[Layers], rescalable: Collection[str]
) -> dict[Layers, Fold]:
    """A producer is a norm of the same block, or one of its linear layers in `rescalable`."""
    blocks = {
        f"{prefix}.{index}.": block
        for prefix, stack in block_stacks(model).items()
        for index, block in enumerate(stack)
    }
    calls: dict[nn.Module, tuple[Any, Any]] = {}
    with ExitStack() as hooks:
        for block in blocks.values():
            hooks.enter_context(
                block.register_forward_pre_hook(
                    lambda module, *call: calls.update({module: call}), with_kwargs=True
                )
            )
        hidden_states(model, sample_inputs(model))

    folds = {}
    for prefix, block in blocks.items():
        run = partial(_output, block, *calls[block])
        with held(block):
            for layers in (group for group in groups if group[0].startswith(prefix)):
                columns = shape_of(model.get_submodule(layers[0]))[1]
                candidates = _candidates(model, prefix, columns, {*rescalable} - {*layers})
                holds = partial(_holds, model, prefix, run, run({}), layers)
                if fold := next(filter(holds, candidates), None):
                    folds[layers] = fold
    return folds


def _output(block: nn.Module, args: Any, kwargs: Any, tensors: dict[str, Tensor]) -> Tensor:
    output = functional_call(block, tensors, args, kwargs)
    hidden: Tensor = output if isinstance(output, Tensor) else output[0]
    return hidden


def _candidates(model: Model, prefix: str, columns: int, linear: set[str]) -> Iterator[Fold]:
    config, each = model.config.get_text_config(), torch.arange(columns)
    heads = getattr(config, "num_attention_heads", 1)
    for name, module in model.get_submodule(prefix[:-1]).named_modules(prefix=prefix[:-1]):
        if name in linear:
            rows = shape_of(module)[0]
            if rows >= columns:  # Values, and a gate's partner, come last in a fused layer.
                yield Fold(name, rows, each + rows - columns)
            elif columns % rows == 0 and columns % heads == 0 and rows % (columns // heads) == 0:
                shared = torch.arange(rows).view(-1, columns // heads)  # grouped-query attention
                yield Fold(name, rows, shared.repeat_interleave(columns // rows, 0).flatten())
        elif not isinstance(module, LINEAR_TYPES):
            weight = dict(module.named_parameters(recurse=False)).get("weight")
            if weight is not None and weight.shape == (columns,):
                yield from (Fold(name, columns, each, offset) for offset in (0.0, 1.0))


def _holds(
    model: Model,
    prefix: str,
    run: Callable[[dict[str, Tensor]], Tensor],
    expected: Tensor,
    layers: Layers,
    fold: Fold,
) -> bool:
    drawn = 0.5 + torch.rand(fold.width, generator=torch.Generator().manual_seed(0))
    gains = drawn.where(torch.isin(torch.arange(fold.width), fold.channels), 1.0)
    producer, tensors = model.get_submodule(fold.producer), {}
    with ExitStack() as hooks:
        for layer in map(model.get_submodule, layers):
            hooks.enter_context(
                layer.register_forward_pre_hook(lambda _, args: args[0] * gains[fold.channels])
            )
        uncompensated = (run({}) - expected).norm()
        if fold.offset is None:
            hooks.enter_context(producer.register_forward_hook(lambda *call: call[-1] / gains))
        else:
            own, found = (
                fold.producer.removeprefix(prefix),
                divided_norm(producer, gains, fold.offset),
            )
            tensors = {f"{own}.{key}": tensor for key, tensor in found.items()}
        return bool((run(tensors) - expected).norm() < TOLERANCE * uncompensated)

"""Finding the module that can absorb a gain on a layer's input columns.

Candidates are tried on each block, so no family of models needs code of its own.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from bitfold.models.graph import LINEAR_TYPES, Model, blocks, shape_of, trace_calls
from bitfold.models.lazy import cached_weights
from bitfold.models.stream import states_in

TOLERANCE = 1e-3  # as a share of what the trial's gains change when nothing absorbs them

InputGroup = tuple[str, ...]  # layers that share an input


@dataclass(frozen=True)
class Fold:
    """Input column j is proportional to output `channels[j]` of `producer`, which feeds no more."""

    producer: str
    width: int  # of its output
    channels: Tensor
    offset: float | None = None  # A norm multiplies by offset + weight. None: a linear layer.


def divided_norm(norm: Any, gains: Tensor, offset: float) -> dict[str, Tensor]:
    """Return the parameters with which a norm's output is divided by `gains`."""
    tensors = {"weight": (norm.weight + offset) / gains - offset}
    if getattr(norm, "bias", None) is not None:
        tensors["bias"] = norm.bias / gains
    return tensors


@torch.no_grad()
def find_folds(
    model: Model, groups: list[InputGroup], rescalable: Collection[str]
) -> dict[InputGroup, Fold]:
    """Return a fold for each group that has one.

    A producer is a norm of the same block, or one of the block's linear layers in `rescalable`.
    """
    folds, latest = {}, dict[str, Fold]()  # by the first layer's name within its block
    for name, call in trace_calls(model, blocks(model))[0].items():
        block, prefix = model.get_submodule(name), f"{name}."
        run = partial(_output, block, *call)
        with cached_weights(block):
            expected = run({})
            for layers in (group for group in groups if group[0].startswith(prefix)):
                columns = shape_of(model.get_submodule(layers[0]))[1]
                candidates = _candidates(model, prefix, columns, {*rescalable} - {*layers})
                earlier = latest.get(place := layers[0].removeprefix(prefix))
                likeliest = sorted(candidates, key=partial(_differs, earlier, prefix))
                holds = partial(_holds, model, prefix, run, expected, layers)
                if fold := next(filter(holds, likeliest), None):
                    folds[layers] = latest[place] = fold
    return folds


def _differs(earlier: Fold | None, prefix: str, fold: Fold) -> bool:
    """Blocks are mostly alike, so what held in an earlier one is tried first."""
    ending = "." + fold.producer.removeprefix(prefix)
    return not (earlier and earlier.producer.endswith(ending) and earlier.offset == fold.offset)


def _output(block: nn.Module, args: Any, kwargs: Any, tensors: dict[str, Tensor]) -> Tensor:
    return states_in(functional_call(block, tensors, args, kwargs))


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
    layers: InputGroup,
    fold: Fold,
) -> bool:
    """Return whether the producer absorbs random gains on the layers' inputs."""
    drawn = 0.5 + torch.rand(fold.width, generator=torch.Generator().manual_seed(0))
    gains = drawn.where(torch.isin(torch.arange(fold.width), fold.channels), 1.0)
    gains = gains.to(expected.device)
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
            norm, divided = (
                fold.producer.removeprefix(prefix),
                divided_norm(producer, gains, fold.offset),
            )
            tensors = {f"{norm}.{key}": tensor for key, tensor in divided.items()}
        return bool((run(tensors) - expected).norm() < TOLERANCE * uncompensated)

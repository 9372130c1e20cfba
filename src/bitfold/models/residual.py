"""Which of a block's layers add to the residual stream, found by trial, and watching that."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bitfold.models.graph import is_linear
from bitfold.models.stream import states_in

TRIED_TOKENS = 64
UNEXPLAINED = 0.02  # of what a block adds; bfloat16 leaves less than this over

Gains = dict[nn.Module, float]
# Is given a layer, its input, and the residual stream after it if it adds to that.
Take = Callable[[nn.Module, Tensor, Tensor | None], None]


def _layers(block: nn.Module) -> list[nn.Module]:
    return list(filter(is_linear, block.modules()))


def _entering(block: nn.Module, seen: dict[nn.Module, Tensor]) -> Any:
    def keep(_: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        seen[block] = args[0] if args else kwargs["hidden_states"]

    return block.register_forward_pre_hook(keep, with_kwargs=True)


def residual_gains(block: nn.Module, run: Callable[[], Any]) -> Gains:
    """The block adds gain × output of each of these. If it norms them, as Gemma's does, of none."""
    seen: dict[nn.Module, Tensor] = {}
    with _entering(block, seen), ExitStack() as hooks:
        for layer in _layers(block):
            hooks.enter_context(layer.register_forward_hook(lambda m, _, y: seen.update({m: y})))
        seen[block] = states_in(run()) - seen[block]
    size = seen[block].shape[-1], seen[block].numel()
    rows = {
        module: own.flatten(0, -2)[:TRIED_TOKENS].double().cpu()
        for module, own in seen.items()
        if (own.shape[-1], own.numel()) == size
    }
    added = rows.pop(block)
    if not rows:
        return {}
    # Each token counts the same, or the first would be all that counts.
    norms = added.norm(dim=1, keepdim=True).clamp(min=1e-30)
    terms = torch.stack([(own / norms).flatten() for own in rows.values()], 1)
    added = (added / norms).flatten()
    gains = (terms.T @ terms).pinverse() @ (added @ terms)
    if not (terms @ gains - added).norm() < UNEXPLAINED * added.norm():
        return {}
    found = zip(rows, gains.tolist(), strict=True)
    return {layer: round(gain, 3) for layer, gain in found if gain > UNEXPLAINED * gains.max()}


@contextmanager
def watching(block: nn.Module, gains: Gains, take: Take) -> Iterator[None]:
    """A layer that does not add to the stream is reported before it runs."""
    stream: dict[nn.Module, Tensor] = {}

    def adds(gain: float, layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        stream[block] = stream[block].add(output.view_as(stream[block]), alpha=gain)
        take(layer, args[0], stream[block])

    with _entering(block, stream), ExitStack() as hooks:
        for layer in _layers(block):
            hooks.enter_context(
                layer.register_forward_hook(partial(adds, gains[layer]))
                if layer in gains
                else layer.register_forward_pre_hook(lambda own, args: take(own, args[0], None))
            )
        yield

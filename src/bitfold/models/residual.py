"""Finding by trial which of a block's layers add to the residual stream, and watching them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bitfold.models.graph import is_linear
from bitfold.models.stream import states_in

TRIED_TOKENS = 64
UNEXPLAINED = 0.02  # the share of a block's update that may be left over; bfloat16 leaves less

Gains = dict[nn.Module, float]
# A callback for a layer, its input, and the residual stream after it (None if it adds nothing).
Take = Callable[[nn.Module, Tensor, Tensor | None], None]


def _layers(block: nn.Module) -> list[nn.Module]:
    return list(filter(is_linear, block.modules()))


def _entering(block: nn.Module, seen: dict[nn.Module, Tensor]) -> Any:
    """Register a hook that puts the block's input in `seen[block]`, and return its handle."""

    def keep(_: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        seen[block] = args[0] if args else kwargs["hidden_states"]

    return block.register_forward_pre_hook(keep, with_kwargs=True)


def residual_gains(block: nn.Module, run: Callable[[], Any]) -> Gains:
    """Return the layers whose outputs the block adds to the residual stream, with their gains.

    The block adds gain × output of each. If it norms the outputs, as Gemma's does, there are none.
    """
    seen: dict[nn.Module, Tensor] = {}
    with _entering(block, seen), ExitStack() as hooks:
        for layer in _layers(block):
            hooks.enter_context(layer.register_forward_hook(lambda m, _, y: seen.update({m: y})))
        seen[block] = states_in(run()) - seen[block]
    size = seen[block].shape[-1], seen[block].numel()
    rows = {
        module: output.flatten(0, -2)[:TRIED_TOKENS].cpu().double()
        for module, output in seen.items()
        if (output.shape[-1], output.numel()) == size
    }
    added = rows.pop(block)
    if not rows:
        return {}
    # Each token counts the same, or the first would be all that counts.
    norms = added.norm(dim=1, keepdim=True).clamp(min=1e-30)
    terms = torch.stack([(output / norms).flatten() for output in rows.values()], 1)
    added = (added / norms).flatten()
    gains = (terms.T @ terms).pinverse() @ (added @ terms)
    if not (terms @ gains - added).norm() < UNEXPLAINED * added.norm():
        return {}
    fitted = zip(rows, gains.tolist(), strict=True)
    return {layer: round(gain, 3) for layer, gain in fitted if gain > UNEXPLAINED * gains.max()}


@contextmanager
def watching(block: nn.Module, gains: Gains, take: Take) -> Iterator[None]:
    """Call `take` for each linear layer that runs in the block.

    A layer in `gains` is reported after it runs, with the residual stream. Any other is reported
    before it runs.
    """
    stream: dict[nn.Module, Tensor] = {}

    def adds(gain: float, layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        stream[block] = stream[block].add(output.view_as(stream[block]), alpha=gain)
        take(layer, args[0], stream[block])

    with _entering(block, stream), ExitStack() as hooks:
        for layer in _layers(block):
            if layer in gains:
                hook = layer.register_forward_hook(partial(adds, gains[layer]))
            else:
                hook = layer.register_forward_pre_hook(lambda m, args: take(m, args[0], None))
            hooks.enter_context(hook)
        yield

"""Second moments of every layer's inputs, gathered one block at a time."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bitfold.config.layout import Target, input_groups
from bitfold.console import progress
from bitfold.errors import BitfoldError, some
from bitfold.models.graph import Model, block_stacks, blocks
from bitfold.models.head import StopForward
from bitfold.models.lazy import cached_weights

PANEL = 192

Batches = list[dict[str, Tensor]]
# The layers that share an input, and XᵀX over that input.
Hessians = list[tuple[list[str], Tensor]]


class Gram:
    """A running XᵀX. Only the upper panels are multiplied; `matrix` mirrors them."""

    def __init__(self, width: int, device: torch.device) -> None:
        self._upper = torch.zeros(width, width, device=device)

    def add(self, inputs: Tensor) -> None:
        rows = inputs.reshape(-1, inputs.shape[-1])
        width = PANEL if rows.dtype == torch.float32 else 3 * PANEL
        for start in range(0, rows.shape[1], width):
            panel = slice(start, start + width)
            if rows.dtype == torch.float32:
                self._upper[panel, start:].addmm_(rows[:, panel].T, rows[:, start:])
            else:
                self._upper[panel, start:] += rows[:, panel].T @ rows[:, start:]

    def matrix(self) -> Tensor:
        return self._upper.triu() + self._upper.triu(1).T


class _Replay:
    """Stands in for finished blocks with the output of the last of them.

    The model's own forward pass still runs, so each block gets its true masks and positions.
    """

    def __init__(self) -> None:
        self.batch = 0
        self.outputs: dict[tuple[str, int], Any] = {}

    def keep(self, stack: str, _: nn.Module, __: Any, output: Any) -> None:
        self.outputs[stack, self.batch] = output
        raise StopForward

    def recall(self, stack: str, *_: Any, **__: Any) -> Any:
        return self.outputs[stack, self.batch]


@torch.no_grad()
def hessians_by_block(
    model: Model,
    targets: dict[str, Target],
    idle: list[str],
    batches: Batches,
    device: torch.device,
) -> Iterator[Hessians]:
    """Yield the float model's Hessians for `targets`, with one block on `device` at a time."""
    called = {name: block for name, block in blocks(model).items() if name not in idle}
    replay = _Replay()

    def gather(module: nn.Module, block: str | None, stop: Callable[..., None]) -> Hessians:
        groups = input_groups({name: t for name, t in targets.items() if t.block == block})
        grams: dict[str, Gram] = {}

        def record(name: str, _: nn.Module, args: tuple[Tensor, ...]) -> None:
            if name not in grams:
                grams[name] = Gram(targets[name].columns, device)
            grams[name].add(args[0].float())

        with ExitStack() as hooks:
            for first, *_ in groups:
                # Tied embeddings are seen as the head.
                layer = model.get_submodule(first) if block else module
                hooks.enter_context(layer.register_forward_pre_hook(partial(record, first)))
            hooks.enter_context(module.register_forward_hook(stop))
            for index, inputs in enumerate(batches):
                replay.batch = index
                with suppress(StopForward):
                    model(**inputs, use_cache=False)
        check_reached([group[0] for group in groups], grams)
        return [(group, grams.pop(group[0]).matrix()) for group in groups]

    _move_all_but_blocks(model, device)
    try:
        for name, block in progress(called.items(), "GPTQ", "block"):
            stack = name.rpartition(".")[0]
            with cached_weights(block.to(device)):
                hessians = gather(block, name, partial(replay.keep, stack))
            block.cpu().forward = partial(replay.recall, stack)
            yield hessians
        if not all(target.block for target in targets.values()):
            yield gather(model.get_output_embeddings(), None, _stop)
    finally:
        for block in called.values():
            vars(block).pop("forward", None)
        model.cpu()


def check_reached(names: Collection[str], reached: Collection[str]) -> None:
    if silent := [name for name in names if name not in reached]:
        raise BitfoldError(
            f"no calibration input reached {some(silent)}. Raise calibrate.samples, use rtn, "
            "or leave these layers in float with quant.layers."
        )


def _stop(*_: Any) -> None:
    raise StopForward


def _move_all_but_blocks(model: Model, device: torch.device) -> None:
    stacks = block_stacks(model)
    for name in stacks:
        model.set_submodule(name, nn.ModuleList())
    model.to(device)
    for name, stack in stacks.items():
        model.set_submodule(name, stack)

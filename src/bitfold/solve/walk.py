"""Second moments of every layer's inputs, gathered one block at a time."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bitfold.console import progress
from bitfold.errors import BitfoldError, some
from bitfold.models.deferred import held
from bitfold.models.head import StopForward
from bitfold.models.structure import Model, block_stacks, name_of
from bitfold.quant.gptq import Gram

# The layers that share an input, and XᵀX over that input.
Shared = list[tuple[list[str], Tensor]]


class _Recorder:
    """Forward pre-hooks that keep one Gram matrix for layers called on the same tensor."""

    def __init__(self) -> None:
        self.grams: dict[str, Gram] = {}
        self.leader: dict[str, str] = {}
        self._last: tuple[str, Tensor] | None = None

    def record(self, name: str, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        inputs = args[0]
        if name not in self.leader:
            same = self._last is not None and self._last[1] is inputs
            self.leader[name] = self._last[0] if self._last and same else name
        if self.leader[name] == name:
            if name not in self.grams:
                self.grams[name] = Gram(inputs.shape[-1], inputs.device)
            self.grams[name].add(inputs)
            self._last = name, inputs

    def shared(self) -> Shared:
        return [
            ([name for name, first in self.leader.items() if first == leader], gram.matrix())
            for leader, gram in self.grams.items()
        ]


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
def walk(
    model: Model,
    names: Collection[str],
    batches: list[dict[str, Tensor]],
    device: torch.device,
) -> Iterator[Shared]:
    """Yield the float model's Hessians for `names`, with one block on `device` at a time."""
    blocks = [
        (prefix, f"{prefix}.{index}.", block)
        for prefix, stack in block_stacks(model).items()
        for index, block in enumerate(stack)
    ]
    replay = _Replay()
    head = model.get_output_embeddings()

    def gather(module: nn.Module, layers: list[str], stop: Callable[..., None]) -> Shared:
        recorder = _Recorder()
        with ExitStack() as hooks:
            for name in layers:
                record = partial(recorder.record, name)
                hooks.enter_context(model.get_submodule(name).register_forward_pre_hook(record))
            hooks.enter_context(module.register_forward_hook(stop))
            for index, inputs in enumerate(batches):
                replay.batch = index
                with suppress(StopForward):
                    model(**inputs, use_cache=False)
        check_reached(layers, recorder.leader)
        return recorder.shared()

    _move_all_but_blocks(model, device)
    try:
        for stack, prefix, block in progress(blocks, "GPTQ", "block"):
            layers = [name for name in names if name.startswith(prefix)]
            with held(block.to(device)):
                shared = gather(block, layers, partial(replay.keep, stack))
            block.cpu().forward = partial(replay.recall, stack)
            yield shared
        if name_of(model, head) in names:
            yield gather(head, [name_of(model, head)], _stop)
    finally:
        for _, _, block in blocks:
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

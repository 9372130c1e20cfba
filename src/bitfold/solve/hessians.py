"""Second moments of every layer's inputs, gathered one block at a time."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bitfold.config.layout import Target, input_groups
from bitfold.console import progress
from bitfold.errors import BitfoldError, some
from bitfold.models.graph import Model
from bitfold.models.stream import BlockStream

PANEL = 192

# The layers that share an input, and XᵀX over that input.
Hessians = list[tuple[list[str], Tensor]]


class Gram:
    """A running XᵀX. Only the upper panels are multiplied; `matrix` mirrors them."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.upper = torch.zeros(width, width, device=device)

    def add(self, inputs: Tensor) -> None:
        rows = inputs.reshape(-1, inputs.shape[-1])
        width = PANEL if rows.dtype == torch.float32 else 3 * PANEL
        for start in range(0, rows.shape[1], width):
            panel = slice(start, start + width)
            if rows.dtype == torch.float32:
                self.upper[panel, start:].addmm_(rows[:, panel].T, rows[:, start:])
            else:
                self.upper[panel, start:] += rows[:, panel].T @ rows[:, start:]

    def matrix(self) -> Tensor:
        """In place, since at 7B one of them takes 2 GB."""
        return mirror_(self.upper)


def mirror_(upper: Tensor) -> Tensor:
    for start in range(0, len(upper), PANEL):
        own, later = slice(start, start + PANEL), slice(start + PANEL, None)
        upper[own, own] = upper[own, own].triu() + upper[own, own].triu(1).T
        upper[later, own] = upper[own, later].T
    return upper


@torch.no_grad()
def hessians_by_block(
    model: Model, targets: dict[str, Target], stream: BlockStream
) -> Iterator[Hessians]:
    """Yield the float model's Hessians for `targets`."""
    given = dict[str, Sequence[Any]]()
    for position, span in enumerate(progress(stream.spans, "GPTQ", "block")):
        groups = input_groups({name: t for name, t in targets.items() if t.block in span})
        grams: dict[str, Gram] = {}
        with ExitStack() as hooks:
            for first, *_ in groups:
                record = partial(_record, grams, first)
                hooks.enter_context(model.get_submodule(first).register_forward_pre_hook(record))
            given = stream.advance(position, given)
        check_reached([group[0] for group in groups], grams)
        yield [(group, grams.pop(group[0]).matrix()) for group in groups]
    # Tied embeddings are seen as the head.
    for name in (name for name, target in targets.items() if not target.block):
        gram = Gram(targets[name].columns, stream.device)
        with stream.at(len(stream.spans), given) as run:
            for batch in range(len(stream.batches)):
                gram.add(run(batch).float())
        yield [([name], gram.matrix())]


def _record(grams: dict[str, Gram], name: str, _: nn.Module, args: tuple[Tensor, ...]) -> None:
    if name not in grams:
        grams[name] = Gram(args[0].shape[-1], args[0].device)
    grams[name].add(args[0].float())


def check_reached(names: Collection[str], reached: Collection[str]) -> None:
    if silent := [name for name in names if name not in reached]:
        raise BitfoldError(
            f"no calibration input reached {some(silent)}. Raise calibrate.samples, use rtn, "
            "or leave these layers in float with quant.layers."
        )

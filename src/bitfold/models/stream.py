"""Running a model one block at a time, with only that block's weights in memory.

The model's own forward pass still runs, so each block gets its true masks and positions. The
blocks before it only give back what they gave earlier.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from bitfold.models.graph import Model, block_stacks, sample_inputs
from bitfold.models.head import StopForward, hidden_states
from bitfold.models.lazy import cached_weights

Batches = list[dict[str, Tensor]]
BlockGroup = Sequence[str]  # blocks that run together: one, unless they share a state
Outputs = Mapping[str, Sequence[Any]]  # for each block, its output on each batch


def stack_of(block: str) -> str:
    return block.rpartition(".")[0]


def states_in(output: Any) -> Tensor:
    """Return the hidden states in a block's output. Some families' blocks return more."""
    states: Tensor = output if isinstance(output, Tensor) else output[0]
    return states


class BlockStream:
    """Runs batches through a model one block group at a time.

    A position is a group's index. The position after the last group is all that follows the blocks.
    """

    def __init__(
        self,
        model: Model,
        block_groups: Sequence[BlockGroup],
        batches: Batches,
        device: torch.device,
    ) -> None:
        self._model = model
        self.block_groups = block_groups
        self.batches = batches
        self.device = device

    def __enter__(self) -> "BlockStream":
        """Move all of the model but its blocks to the device."""
        stacks = block_stacks(self._model)
        for name in stacks:
            self._model.set_submodule(name, nn.ModuleList())
        self._model.to(self.device)
        for name, stack in stacks.items():
            self._model.set_submodule(name, stack)
        return self

    def __exit__(self, *_: object) -> None:
        self._model.cpu()

    @property
    def tokens(self) -> int:
        return sum(batch["input_ids"].numel() for batch in self.batches)

    def needs(self, position: int) -> list[str]:
        """Return the blocks whose outputs a position reads: the latest of each stack."""
        latest = {stack_of(group[-1]): group[-1] for group in self.block_groups[:position]}
        return list(latest.values())

    @contextmanager
    def at(
        self, position: int, given: Outputs, dtype: torch.dtype = torch.float32
    ) -> Iterator[Callable[[int], Any]]:
        """Yield a function from a batch's index to the group's output, or to the head's input."""
        model = self._model
        recalled: dict[str, Any] = {}
        seen: list[Any] = []
        names = self.block_groups[position] if position < len(self.block_groups) else ()
        group = [model.get_submodule(name) for name in names]

        def stop(_: nn.Module, __: Any, output: Any) -> None:
            seen.append(output)
            raise StopForward

        def run(batch: int) -> Any:
            recalled.update({stack_of(name): given[name][batch] for name in self.needs(position)})
            if not group:
                return hidden_states(model, self.batches[batch])
            with suppress(StopForward):
                model(**self.batches[batch], use_cache=False)
            return seen.pop()

        with ExitStack() as undo:
            for name in (name for earlier in self.block_groups[:position] for name in earlier):
                block = model.get_submodule(name)
                block.forward = lambda *_, name=name, **__: recalled[stack_of(name)]
                undo.callback(delattr, block, "forward")
            for block in group:
                undo.callback(block.cpu)
                undo.enter_context(cached_weights(block.to(self.device), dtype))
            if group:
                undo.enter_context(group[-1].register_forward_hook(stop))
            yield run

    @torch.no_grad()
    def advance(
        self, position: int, given: Outputs, dtype: torch.dtype = torch.float32
    ) -> dict[str, Sequence[Any]]:
        """Run a group on every batch, and return the outputs that the next position needs."""
        with self.at(position, given, dtype) as run:
            return self.following(position, given, list(map(run, range(len(self.batches)))))

    def following(
        self, position: int, given: Outputs, outputs: Sequence[Any]
    ) -> dict[str, Sequence[Any]]:
        """Return what the next position needs, out of `given` and this position's `outputs`."""
        available = {**given, self.block_groups[position][-1]: outputs}
        return {name: available[name] for name in self.needs(position + 1)}


@torch.no_grad()
def find_block_groups(model: Model, called: list[str], expected: Tensor) -> list[list[str]]:
    """Return a group for each block if the blocks can run alone, or else one for each stack.

    `expected` is the head's input when the whole model runs on the sample inputs.
    """
    block_groups = [[name] for name in called]
    given: Outputs = {}
    stream = BlockStream(model, block_groups, [sample_inputs(model)], expected.device)
    # A block may look for keys and values that an earlier one left for it.
    with (
        suppress(AttributeError, LookupError, RuntimeError, TypeError, ValueError),
        ExitStack() as undo,
    ):
        undo.callback(model.to, expected.device)
        for position in range(len(block_groups)):
            given = stream.advance(position, given)
        with stream.at(len(block_groups), given) as run:
            if not (run(0) - expected).norm() > 1e-3 * expected.norm():
                return block_groups
    stacks = dict.fromkeys(map(stack_of, called))
    return [[name for name in called if stack_of(name) == stack] for stack in stacks]

"""Running a model one block at a time, with only that block's weights in memory.

The model's own forward pass still runs, so each block gets its true masks and positions. The
blocks before it only give back what they gave earlier.
"""

from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from bitfold.devices import free_bytes, traits
from bitfold.models.graph import Model, Weights, block_stacks, sample_inputs
from bitfold.models.head import StopForward, hidden_states
from bitfold.models.lazy import cached_weights

Batches = list[dict[str, Tensor]]
BlockGroup = Sequence[str]  # blocks that run together: one, unless they share a state
# What earlier blocks pass on, for one batch. By a stack's name, the output of its latest block. By
# an argument's name and a key, what a block has put in a mapping, as Gemma 4's keys and values.
Carried = dict[str | tuple[str, Any], Any]

# More than measuring or rounding a block takes, or the head.
LEAST_WORKING_BYTES, WORKING_BYTES_PER_WEIGHT = 16e9, 50


def stack_of(block: str) -> str:
    return block.rpartition(".")[0]


def states_in(output: Any) -> Tensor:
    """Return the hidden states in a block's output. Some families' blocks return more."""
    states: Tensor = output if isinstance(output, Tensor) else output[0]
    return states


def map_states(carried: Carried, change: Callable[[Any, Tensor], Tensor]) -> Carried:
    """Call `change` on each tensor that a gradient passes through, with a name for its place."""

    def changed(key: Any, value: Any) -> Any:
        if isinstance(value, Tensor):
            return change((key, 0), value)
        count = 1 if isinstance(key, str) else len(value)
        return *(change((key, at), value[at]) for at in range(count)), *value[count:]

    return {key: changed(key, value) for key, value in carried.items()}


def states_of(carried: Carried) -> dict[Any, Tensor]:
    states: dict[Any, Tensor] = {}
    map_states(carried, states.setdefault)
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

    @property
    def state_bytes(self) -> int:
        """The size of all batches' hidden states between two blocks, in float32."""
        return 4 * self.tokens * int(self._model.get_output_embeddings().in_features)

    def can_hold(self, states: float) -> bool:
        """Return whether a GPU has room for so many times `state_bytes`, besides a block's work."""
        if traits(self.device).shares_memory:
            return False
        sizes = (
            sum(t.numel() for t in Weights(self._model.get_submodule(name)).unread().values())
            * len(group)
            for group in self.block_groups
            for name in group
        )
        working = max(LEAST_WORKING_BYTES, WORKING_BYTES_PER_WEIGHT * max(sizes))
        return states * self.state_bytes + working <= free_bytes(self.device)

    @property
    def start(self) -> list[Carried]:
        """The inputs of the first position."""
        return [{} for _ in self.batches]

    @contextmanager
    def at(
        self, position: int, dtype: torch.dtype = torch.float32
    ) -> Iterator[Callable[[int, Carried], Any]]:
        """Yield a function from a batch's index and its inputs to those of the next position.

        At the last position it gives the head's input.
        """
        model, carried = self._model, Carried()
        names = self.block_groups[position] if position < len(self.block_groups) else ()
        group = [model.get_submodule(name) for name in names]
        mappings: dict[str, tuple[MutableMapping[Any, Any], set[Any]]] = {}  # and the model's keys

        def recall(_: nn.Module, __: Any, options: dict[str, Any]) -> None:
            for name, mapping in options.items():
                if isinstance(mapping, MutableMapping):
                    mappings[name] = mapping, set(mapping)
                    keys = (key for key in carried if isinstance(key, tuple) and key[0] == name)
                    mapping.update({key[1]: carried[key] for key in keys})

        def stop(_: nn.Module, __: Any, output: Any) -> None:
            carried[stack_of(names[-1])] = output
            for name, (mapping, given) in mappings.items():
                carried.update({(name, key): mapping[key] for key in mapping if key not in given})
            raise StopForward

        def run(batch: int, inputs: Carried) -> Any:
            carried.update(inputs)
            try:
                if not group:
                    return hidden_states(model, self.batches[batch])
                with suppress(StopForward):
                    model(**self.batches[batch], use_cache=False)
                return dict(carried)
            finally:
                carried.clear()
                mappings.clear()

        with ExitStack() as undo:
            for name in (name for earlier in self.block_groups[:position] for name in earlier):
                block = model.get_submodule(name)
                block.forward = lambda *_, name=name, **__: carried[stack_of(name)]
                undo.callback(delattr, block, "forward")
            for block in group:
                undo.callback(block.cpu)
                undo.enter_context(cached_weights(block.to(self.device), dtype))
            if group:
                undo.enter_context(group[0].register_forward_pre_hook(recall, with_kwargs=True))
                undo.enter_context(group[-1].register_forward_hook(stop))
            yield run

    @torch.no_grad()
    def advance(
        self, position: int, inputs: Iterable[Carried], dtype: torch.dtype = torch.float32
    ) -> Iterator[Any]:
        """Run a position on one batch after another, and yield what `at` gives for each."""
        with self.at(position, dtype) as run:
            for batch, carried in enumerate(inputs):
                yield run(batch, carried)


@torch.no_grad()
def find_block_groups(model: Model, called: list[str], expected: Tensor) -> list[list[str]]:
    """Return a group for each block if the blocks can run alone, or else one for each stack.

    `expected` is the head's input when the whole model runs on the sample inputs.
    """
    block_groups = [[name] for name in called]
    stream = BlockStream(model, block_groups, [sample_inputs(model)], expected.device)
    # A block may look for a state that an earlier one left where `Carried` does not see it.
    with (
        suppress(AttributeError, LookupError, RuntimeError, TypeError, ValueError),
        ExitStack() as undo,
    ):
        undo.callback(model.to, expected.device)
        inputs = stream.start
        for position in range(len(block_groups)):
            outputs = stream.advance(position, inputs)
            inputs = [map_states(carried, lambda _, t: t.detach()) for carried in outputs]
        (hidden,) = stream.advance(len(block_groups), inputs)
        if not (hidden - expected).norm() > 1e-3 * expected.norm():
            return block_groups
    stacks = dict.fromkeys(map(stack_of, called))
    return [[name for name in called if stack_of(name) == stack] for stack in stacks]

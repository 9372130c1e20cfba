"""The backward pass that gives the curvatures, a block at a time from the last.

A forward pass first stores the blocks' inputs. Each block then runs again on its inputs, and takes
the gradient one block further back. Inputs and gradients are on disk, or on a GPU that has room.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce
from operator import add as plus
from typing import Any

import torch
from torch import Tensor

from bitfold.config.layout import input_groups
from bitfold.config.solver import Measurement, checkpoint_stride
from bitfold.console import progress
from bitfold.core.curvature import (
    GroupSums,
    PackedCurvature,
    VocabularySums,
    embedding_modules,
    probe_gradient,
)
from bitfold.core.hessians import check_reached
from bitfold.models.graph import Model, is_tied
from bitfold.models.head import Head
from bitfold.models.stream import BlockStream, Carried, map_states, stack_of, states_of
from bitfold.store import Add, SeriesStore, Store

Gradients = dict[Any, Tensor]  # of one batch, by the places that `states_of` names


@dataclass(frozen=True)
class Measured:
    """What the pass finds at one position."""

    curvatures: list[PackedCurvature] = field(default_factory=list)
    vocabulary: list[VocabularySums] = field(default_factory=list)  # which other positions add to


@dataclass(frozen=True)
class BackwardPass:
    model: Model
    stream: BlockStream
    measurement: Measurement
    use_bfloat16: bool
    activations: SeriesStore

    def run(self, store: Store, in_memory: bool) -> Callable[[int], list[PackedCurvature]]:
        """Return a function from a position to its curvatures. `in_memory` is for the gradients."""
        stream, last = self.stream, len(self.stream.block_groups)
        if not store.has(last):
            for position in progress(range(1, last + 1), "Activations", "block"):
                if position % self._stride == 0:
                    self.inputs(position)
        positions = range(last, -1, -1)
        read = store.scan(
            "Curvatures", positions, self.step, stream.start, stream.device, in_memory
        )
        self.activations.clear()

        def vocabulary() -> list[PackedCurvature]:
            by_name: dict[str, list[VocabularySums]] = {}
            for sums in (sums for position in positions for sums in read(position).vocabulary):
                by_name.setdefault(sums.name, []).append(sums)
            return [reduce(plus, parts).finish(stream.tokens) for parts in by_name.values()]

        return lambda position: (
            store.get("vocabulary", vocabulary) if position == last else read(position).curvatures
        )

    @torch.enable_grad()
    def step(self, position: int, gradients: Sequence[Gradients], add: Add) -> Measured:
        """Take the `gradients` at a position's outputs, and `add` those at its inputs."""
        inputs = self.inputs(position)
        if position == len(self.stream.block_groups):
            measured = self._predictions(inputs, add)
        else:
            measured = self._block(position, inputs, gradients, add)
        self.activations.discard(position)
        return measured

    def _predictions(self, inputs: Sequence[Carried], add: Add) -> Measured:
        stream, outside = self.stream, self._outside()
        head_sums = outside.get("head")
        if head_sums is None and is_tied(self.model):
            head_sums = outside.get("embedding")
        generator, head = torch.Generator().manual_seed(self.measurement.seed), Head.of(self.model)
        with stream.at(len(stream.block_groups)) as run:
            for batch, carried in enumerate(progress(inputs, "Predictions", "batch")):
                leaves = _as_leaves(carried)
                with self._precision():
                    hidden = run(batch, leaves)
                    gradient = probe_gradient(hidden, head, generator, head_sums)
                hidden.backward(gradient)
                add(self._gradients_at(leaves))
        return Measured(vocabulary=list(outside.values()))

    def _block(
        self, position: int, inputs: Sequence[Carried], gradients: Sequence[Gradients], add: Add
    ) -> Measured:
        model, blocks = self.model, self.stream.block_groups[position]
        targets = {n: t for n, t in self.measurement.targets.items() if t.block in blocks}
        # An expert's few tokens say little about G, which would be most of the block's memory.
        groups = [
            GroupSums(
                names, self.measurement.output_curvatures and targets[names[0]].expert is None
            )
            for names in input_groups(targets)
        ]
        earlier = {stack_of(group[-1]) for group in self.stream.block_groups[:position]}
        lookups = None if stack_of(blocks[-1]) in earlier else self._outside().get("embedding")
        with self.stream.at(position, self._dtype) as run, ExitStack() as hooks:
            for sums in groups:
                for name in sums.names:
                    watch = partial(sums.watch, name)
                    hooks.enter_context(model.get_submodule(name).register_forward_hook(watch))
            if lookups:
                for module in embedding_modules(model):
                    hooks.enter_context(module.register_forward_hook(lookups.watch))
            for batch, (carried, given) in enumerate(zip(inputs, gradients, strict=True)):
                leaves = _as_leaves(carried)
                with self._precision():
                    states = states_of(run(batch, leaves))
                reached = [place for place in given if states[place].requires_grad]
                torch.autograd.backward(
                    [states[place] for place in reached],
                    [given[place].to(states[place].dtype) for place in reached],
                )
                add(self._gradients_at(leaves))
        check_reached(targets, {name for sums in groups if sums.was_reached for name in sums.names})
        return Measured([sums.finish() for sums in groups], [lookups] if lookups else [])

    def _outside(self) -> dict[str, VocabularySums]:
        """Return new sums for the embeddings and the head, by role."""
        outside = (target for target in self.measurement.targets.values() if not target.block)
        return {t.role: VocabularySums.zeros(t, self.stream.device) for t in outside}

    @property
    def _dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.use_bfloat16 else torch.float32

    def _precision(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.stream.device.type, torch.bfloat16, self.use_bfloat16)

    def _gradients_at(self, leaves: Carried) -> Gradients:
        states = states_of(leaves).items()
        return {place: t.grad.to(self._dtype) for place, t in states if t.grad is not None}

    @cached_property
    def _stride(self) -> int:
        return _stride(self.stream, self.measurement, self.use_bfloat16)

    def inputs(self, position: int) -> Sequence[Carried]:
        """Return a position's inputs, computed from the latest that are stored if need be.

        On the way, those of every stride's first position are kept, and all since the last one.
        """
        store, device = self.activations, self.stream.device
        first = next((at for at in range(position, 0, -1) if store.has(at)), 0)
        kept_from = position - position % self._stride
        for at in range(first, position):
            store.put(
                at + 1, self._outputs(at, store.read(at, device) if at else self.stream.start)
            )
            if at % self._stride and at < kept_from:
                store.discard(at)
        return store.read(position, device) if position else self.stream.start

    def _outputs(self, position: int, inputs: Sequence[Carried]) -> Iterator[Carried]:
        widened = (map_states(carried, lambda _, t: t.float()) for carried in inputs)
        with self._precision():
            for outputs in self.stream.advance(position, widened, self._dtype):
                yield map_states(outputs, lambda _, t: t.to(self._dtype))


def measure_curvatures(
    model: Model, stream: BlockStream, measurement: Measurement, use_bfloat16: bool, store: Store
) -> Callable[[int], list[PackedCurvature]]:
    """If a GPU has room for only some of the states, it holds two blocks' gradients."""
    stride, share = _stride(stream, measurement, use_bfloat16), 0.5 if use_bfloat16 else 1
    inputs = len(stream.block_groups) // stride + stride
    activations = store.series("activations", stream.can_hold((inputs + 2) * share))
    backward = BackwardPass(model, stream, measurement, use_bfloat16, activations)
    return backward.run(store.within("curvatures"), stream.can_hold(2 * share))


def _stride(stream: BlockStream, measurement: Measurement, use_bfloat16: bool) -> int:
    weights = sum(target.size for target in measurement.targets.values() if target.block)
    state_bytes = stream.state_bytes / (2 if use_bfloat16 else 1)
    return checkpoint_stride(len(stream.block_groups), state_bytes, weights)


def _as_leaves(carried: Carried) -> Carried:
    return map_states(carried, lambda _, states: states.detach().float().requires_grad_())

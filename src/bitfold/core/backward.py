"""The backward pass that gives the curvatures, a block at a time from the last.

A forward pass first stores each block's outputs. Each block then runs again on the outputs of the
block before it, and takes the gradient one block further back.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bitfold.config.layout import input_groups
from bitfold.config.solver import Measurement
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
from bitfold.models.stream import BlockStream, Outputs, stack_of, states_in
from bitfold.store import Store


@dataclass
class Backward:
    """What the pass carries from one block to the next."""

    gradients: dict[str, list[Tensor]]  # at each block's output, for each batch
    vocabulary: dict[str, VocabularySums]  # by role: embedding or head

    def add_gradients(self, inputs: Outputs) -> None:
        """Take over the gradients at a block's inputs. Each decoder block adds to the encoder's."""
        for name, outputs in inputs.items():
            gradients = [
                states.grad for states in map(states_in, outputs) if states.grad is not None
            ]
            if gradients and name in self.gradients:
                gradients = list(map(torch.add, gradients, self.gradients[name]))
            if gradients:
                self.gradients[name] = gradients


@dataclass(frozen=True)
class BackwardPass:
    model: Model
    stream: BlockStream
    measurement: Measurement
    use_bfloat16: bool
    activations: Store

    @torch.enable_grad()
    def start(self) -> Backward:
        """Run forwards to the head, and take the gradient back to the last block's output."""
        stream, last = self.stream, len(self.stream.block_groups)
        for group in progress(stream.block_groups, "Activations", "block"):
            self._outputs(group[-1])
        outside = [target for target in self.measurement.targets.values() if not target.block]
        state = Backward({}, {t.role: VocabularySums.zeros(t, stream.device) for t in outside})
        head_sums = state.vocabulary.get("head")
        if head_sums is None and is_tied(self.model):
            head_sums = state.vocabulary.get("embedding")

        generator, head = torch.Generator().manual_seed(self.measurement.seed), Head.of(self.model)
        inputs = self._inputs_with_gradients(last)
        with stream.at(last, inputs) as run:
            for batch in progress(range(len(stream.batches)), "Predictions", "batch"):
                with self._precision():
                    hidden = run(batch)
                    gradient = probe_gradient(hidden, head, generator, head_sums)
                hidden.backward(gradient)
        state.add_gradients(inputs)
        return state

    @torch.enable_grad()
    def step(self, position: int, state: Backward) -> tuple[list[PackedCurvature], Backward]:
        """Return the curvatures at a position. Those outside the blocks are complete last."""
        model, stream = self.model, self.stream
        if position == len(stream.block_groups):
            return [sums.finish(stream.tokens) for sums in state.vocabulary.values()], state

        blocks = stream.block_groups[position]
        targets = {n: t for n, t in self.measurement.targets.items() if t.block in blocks}
        # An expert's few tokens say little about G, which would be most of the block's memory.
        groups = [
            GroupSums(
                names, self.measurement.output_curvatures and targets[names[0]].expert is None
            )
            for names in input_groups(targets)
        ]
        inputs = self._inputs_with_gradients(position)
        reads_embeddings = stack_of(blocks[-1]) not in map(stack_of, inputs)
        with stream.at(position, inputs, self._dtype) as run, ExitStack() as hooks:
            for sums in groups:
                for name in sums.names:
                    watch = partial(sums.watch, name)
                    hooks.enter_context(model.get_submodule(name).register_forward_hook(watch))
            if reads_embeddings and (embeddings := state.vocabulary.get("embedding")):
                for module in embedding_modules(model):
                    hooks.enter_context(module.register_forward_hook(embeddings.watch))
            for batch, gradient in enumerate(state.gradients.pop(blocks[-1])):
                with self._precision():
                    states = states_in(run(batch))
                if states.requires_grad:
                    states.backward(gradient)
        state.add_gradients(inputs)
        self.activations.discard(blocks[-1])
        check_reached(targets, {name for sums in groups if sums.was_reached for name in sums.names})
        return [sums.finish() for sums in groups], state

    @property
    def _dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.use_bfloat16 else torch.float32

    def _precision(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.stream.device.type, torch.bfloat16, self.use_bfloat16)

    def _outputs(self, block: str) -> Sequence[Any]:
        """Return the outputs of the last block of a group, for each batch."""

        def compute() -> Sequence[Any]:
            position = [group[-1] for group in self.stream.block_groups].index(block)
            inputs = {name: self._outputs(name) for name in self.stream.needs(position)}
            with self._precision():
                return self.stream.advance(position, inputs, self._dtype)[block]

        return self.activations.get(block, compute, self.stream.device)

    def _inputs_with_gradients(self, position: int) -> Outputs:
        inputs = {name: self._outputs(name) for name in self.stream.needs(position)}
        for outputs in inputs.values():
            for output in outputs:
                states_in(output).requires_grad_()
        return inputs

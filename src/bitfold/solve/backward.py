"""The backward pass behind the curvatures, a block at a time from the last.

A forward pass leaves each block's outputs on disk. A block then runs again from those of the one
before, and takes the gradient one block further back.
"""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bitfold.config.layout import Target, input_groups
from bitfold.console import notice, progress
from bitfold.files import atomic_file, is_intact_archive
from bitfold.models.graph import Model, is_tied
from bitfold.models.head import Head
from bitfold.models.precision import bears_bfloat16, has_bfloat16
from bitfold.models.stream import BlockStream, Outputs, stack_of, states_in
from bitfold.solve.curvature import Curvature, Vocabulary, Watcher, drawn_gradient, lookups
from bitfold.solve.hessians import check_reached

STATE = "state"


def is_narrow(model: Model, stream: BlockStream) -> bool:
    """Whether products in bfloat16 are fast, and the model bears them."""
    if not has_bfloat16(stream.device):
        return False
    try:
        return bears_bfloat16(model.to(stream.device), stream.batches[0], "is calibrated")
    finally:
        model.cpu()


class BackwardPass:
    """Yields each block's curvatures, and last those of the embeddings and the head.

    `folder` holds its state. A block counts as done when the next one is asked for, so a new pass
    in the same folder starts at the block that was in hand.
    """

    def __init__(
        self,
        model: Model,
        targets: dict[str, Target],
        stream: BlockStream,
        folder: Path,
        seed: int,
        with_outputs: bool,
        may_narrow: bool = False,
    ) -> None:
        self._model, self._targets, self._stream, self._folder = model, targets, stream, folder
        self._seed, self._with_outputs, self._may_narrow = seed, with_outputs, may_narrow
        self._outer = {
            t.role: Vocabulary(t, stream.device) for t in targets.values() if not t.block
        }
        self._gradients: dict[str, list[Tensor]] = {}  # at each block's output, by batch
        self._narrow = False

    def __iter__(self) -> Iterator[list[Curvature]]:
        stream, count = self._stream, len(self._stream.spans)
        self._narrow = self._may_narrow and is_narrow(self._model, stream)
        with stream:
            if (left := self._resume()) is None:
                self._forward()
                self._through_head()
                self._save(left := count)
            for position in progress(
                range(left)[::-1], "Sensitivity", "block", count, count - left
            ):
                yield self._through_block(position)
                self._save(position)
                self._file(stream.spans[position][-1]).unlink(missing_ok=True)
        yield [own.take() for own in self._outer.values()]
        shutil.rmtree(self._folder)

    def _precision(self) -> AbstractContextManager[Any]:
        return torch.autocast(self._stream.device.type, torch.bfloat16, self._narrow)

    def _file(self, name: str) -> Path:
        return self._folder / f"{name}.pt"

    def _write(self, name: str, value: Any) -> None:
        with atomic_file(self._file(name), durable=True) as draft, draft.open("wb") as file:
            torch.save(value, file)

    def _read(self, name: str, device: torch.device) -> Any:
        return torch.load(self._file(name), device, weights_only=True, mmap=True)

    def _save(self, left: int) -> None:
        sums = {role: own.sums for role, own in self._outer.items()}
        self._write(STATE, (left, self._narrow, self._gradients, sums))

    def _resume(self) -> int | None:
        """How many blocks are left."""
        if not self._file(STATE).exists():
            return None
        if is_intact_archive(self._file(STATE)):
            left, narrow, gradients, sums = self._read(STATE, self._stream.device)
            if narrow != self._narrow:  # Another machine began it.
                return None
            needed = [self._file(span[-1]) for span in self._stream.spans[: max(left - 1, 0)]]
            if all(map(is_intact_archive, needed)):
                self._gradients = gradients
                for role, own in self._outer.items():
                    for tensor, saved in zip(own.sums, sums[role], strict=True):
                        tensor.copy_(saved)
                return int(left)
        notice(f"the activations in {self._folder} are damaged, so they are worked out again")
        return None

    def _forward(self) -> None:
        given = dict[str, Sequence[Any]]()
        for position, span in enumerate(progress(self._stream.spans, "Activations", "block")):
            with self._precision():
                given = self._stream.advance(position, given)
            self._write(span[-1], given[span[-1]])

    def _inputs(self, position: int) -> Outputs:
        given = {n: self._read(n, self._stream.device) for n in self._stream.needs(position)}
        for output in (output for own in given.values() for output in own):
            states_in(output).requires_grad_()
        return given

    def _keep_gradients(self, given: Outputs) -> None:
        """Every block of a decoder adds to that of the encoder's output."""
        for name, outputs in given.items():
            found = [own.grad for own in map(states_in, outputs) if own.grad is not None]
            if found and name in self._gradients:
                found = list(map(torch.add, found, self._gradients[name]))
            if found:
                self._gradients[name] = found

    @torch.enable_grad()
    def _through_head(self) -> None:
        model, stream, outer = self._model, self._stream, self._outer
        predicting = outer.get("head") or (outer.get("embedding") if is_tied(model) else None)
        generator, head = torch.Generator().manual_seed(self._seed), Head.of(model)
        given = self._inputs(len(stream.spans))
        with stream.at(len(stream.spans), given) as run:
            for batch in progress(range(len(stream.batches)), "Predictions", "batch"):
                with self._precision():
                    hidden = run(batch)
                    gradient = drawn_gradient(hidden, head, generator, predicting)
                hidden.backward(gradient)
        self._keep_gradients(given)

    @torch.enable_grad()
    def _through_block(self, position: int) -> list[Curvature]:
        model, stream, span = self._model, self._stream, self._stream.spans[position]
        targets = {name: own for name, own in self._targets.items() if own.block in span}
        # An expert's few tokens say little of G, which would be most of the block's memory.
        watchers = [
            Watcher(names, self._with_outputs and targets[names[0]].expert is None)
            for names in input_groups(targets)
        ]
        given, gradients = self._inputs(position), self._gradients.pop(span[-1])
        first = stack_of(span[-1]) not in map(stack_of, given)
        with stream.at(position, given) as run, ExitStack() as hooks:
            for watcher in watchers:
                for name in watcher.names:
                    watch = partial(watcher.watch, name)
                    hooks.enter_context(model.get_submodule(name).register_forward_hook(watch))
            for module in lookups(model) if first and "embedding" in self._outer else ():
                hooks.enter_context(module.register_forward_hook(self._outer["embedding"].watch))
            for batch, gradient in enumerate(gradients):
                with self._precision():
                    states = states_in(run(batch))
                if states.requires_grad:
                    states.backward(gradient)
        self._keep_gradients(given)
        check_reached(targets, {name for own in watchers if own.sums for name in own.names})
        return [own.take() for own in watchers]

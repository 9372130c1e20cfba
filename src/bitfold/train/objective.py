"""The loss on some rows of a split, and the teacher behind distillation."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from bitfold.config.methods import LARGEST_AUTOMATIC_CACHE
from bitfold.console import progress
from bitfold.data.batches import Batch, collate, inference_batches
from bitfold.data.store import TokenRows
from bitfold.machine import LARGE_MODEL
from bitfold.models.graph import Model
from bitfold.models.head import Head, hidden_states
from bitfold.models.lazy import lazy_layers, to_device
from bitfold.train.distributed import World
from bitfold.train.loss import summed_loss
from bitfold.train.recompute import recomputing_elementwise


@dataclass(frozen=True)
class Selection:
    """Some rows of a split."""

    rows: TokenRows
    indices: list[int]

    def share(self, world: World) -> tuple["Selection", bool]:
        """Return this process's rows, and whether their loss counts.

        A process with no rows must still take part, so it gets one that does not count.
        """
        indices = world.share(self.indices)
        return Selection(self.rows, indices or self.indices[:1]), bool(indices)


class Teacher:
    """The original model, as the teacher in distillation.

    It gives last hidden states, cached or live, which its head turns into its distribution.
    """

    def __init__(self, model: Model, needed: Iterable[Selection], mode: str, world: World) -> None:
        device = world.accelerator.device
        self.head = Head.of(to_device(model, device, widen=False))
        wanted: dict[TokenRows, dict[int, None]] = {}
        for selection in needed:
            share = selection.share(world)[0]
            wanted.setdefault(share.rows, {}).update(dict.fromkeys(share.indices))
        tokens = sum(int(rows.lengths()[list(chosen)].sum()) for rows, chosen in wanted.items())
        fits_cache = 4 * tokens * self.head.weight.shape[1] <= LARGEST_AUTOMATIC_CACHE
        self._states: dict[tuple[TokenRows, int], Tensor] = {}
        self._live = None
        if mode == "live" or (mode == "auto" and not fits_cache):
            self._live = model
            return
        # A small model is read once for all batches. A large one is never held in float32.
        weights = sum(layer.count for layer in lazy_layers(model).values())
        to_device(model, device, widen=weights <= LARGE_MODEL)
        for rows, chosen in wanted.items():
            read = (rows[index] for index in progress(chosen, "Teacher", "row"))
            states: list[Tensor] = []
            for batch in inference_batches(read, model.config, device):
                with torch.no_grad(), world.accelerator.autocast():
                    hidden = hidden_states(model, batch.inputs)[batch.scored]
                states += hidden.cpu().split(batch.scored.sum(1).tolist())
            self._states |= {(rows, index): s for index, s in zip(chosen, states, strict=True)}

    def share_head(self, student: Model) -> None:
        """Keep one copy of a head that was not rounded and does not train."""
        head = Head.of(student)
        if not head.weight.requires_grad and head.weight.equal(self.head.weight):
            self.head = replace(self.head, weight=head.weight)

    @torch.no_grad()
    def states(self, selection: Selection, batch: Batch) -> Tensor:
        if self._live is not None:
            return hidden_states(self._live, batch.inputs)[batch.scored]
        cached = [self._states[selection.rows, index] for index in selection.indices]
        return torch.cat(cached).to(batch.targets.device)


@dataclass(frozen=True)
class Objective:
    model: Model
    world: World
    teacher: Teacher | None

    def _batch(self, selection: Selection) -> Batch:
        return collate([selection.rows[index] for index in selection.indices], self.model.config)

    def tokens(self, selections: list[Selection]) -> int:
        return sum(int(self._batch(selection).scored.sum()) for selection in selections)

    def summed(self, selection: Selection) -> Tensor:
        batch = self._batch(selection).to(self.world.accelerator.device)
        with self.world.accelerator.autocast():
            with recomputing_elementwise():
                hidden = hidden_states(self.model, batch.inputs)[batch.scored]
            if self.teacher is None:
                return summed_loss(hidden, Head.of(self.model), batch.targets[batch.scored])
            states = self.teacher.states(selection, batch)
            return summed_loss(hidden, Head.of(self.model), states, self.teacher.head)

    def mean(self, selections: list[Selection], weight: float | None = None) -> float:
        """Return the loss per token over all the selections, however they are split up.

        With a weight, also add that multiple of its gradient to the parameters' gradients.
        """
        world = self.world
        tokens = self.tokens(selections)
        total = 0.0
        for selection in selections:
            share, counts = selection.share(world)
            with world.accumulating(selection is not selections[-1]):
                with torch.set_grad_enabled(weight is not None):
                    # A loss that does not count is zeroed: backward must run in every process.
                    loss = world.run(partial(self.summed, share)) * counts / tokens
                if weight is not None:
                    # The processes' gradients are averaged, and we want their sum.
                    world.accelerator.backward(loss * (weight * world.size))
            total += float(loss.detach())
        return sum(world.gather(total))

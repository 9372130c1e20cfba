"""The loss on some rows of a split, and the teacher behind distillation."""

from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass

import torch
from accelerate import Accelerator
from torch import Tensor

from bitfold.console import progress
from bitfold.data.batches import Batch, collate, inference_batches
from bitfold.data.store import Rows
from bitfold.models.head import Head, hidden_states
from bitfold.models.structure import Model
from bitfold.train.loss import summed_loss

LARGEST_AUTOMATIC_CACHE = 4 << 30


@dataclass(frozen=True)
class Selection:
    """Some rows of a split."""

    rows: Rows
    indices: list[int]


class Teacher:
    """The original model's last hidden states, which its head turns into its distribution."""

    def __init__(
        self, model: Model, needed: Iterable[Selection], mode: str, accelerator: Accelerator
    ) -> None:
        """Must be made before a method changes the model."""
        self.head = Head.of(model).frozen_copy().to(accelerator.device)
        wanted: dict[Rows, dict[int, None]] = {}
        for selection in needed:
            wanted.setdefault(selection.rows, {}).update(dict.fromkeys(selection.indices))
        tokens = sum(int(rows.lengths()[list(chosen)].sum()) for rows, chosen in wanted.items())
        small = 4 * tokens * self.head.weight.shape[1] <= LARGEST_AUTOMATIC_CACHE
        self._states: dict[tuple[Rows, int], Tensor] = {}
        self._live = None
        if mode == "live" or (mode == "auto" and not small):
            self._live = deepcopy(model).to(accelerator.device)
            return
        model.to(accelerator.device)
        for rows, chosen in wanted.items():
            read = (rows[index] for index in progress(chosen, "Teacher", "row"))
            states: list[Tensor] = []
            for batch in inference_batches(read, model.config, accelerator.device):
                with torch.no_grad(), accelerator.autocast():
                    hidden = hidden_states(model, batch.inputs)[batch.scored]
                states += hidden.cpu().split(batch.scored.sum(1).tolist())
            self._states |= {(rows, index): s for index, s in zip(chosen, states, strict=True)}
        model.cpu()

    @torch.no_grad()
    def states(self, selection: Selection, batch: Batch) -> Tensor:
        if self._live is not None:
            return hidden_states(self._live, batch.inputs)[batch.scored]
        cached = [self._states[selection.rows, index] for index in selection.indices]
        return torch.cat(cached).to(batch.targets.device)


@dataclass(frozen=True)
class Objective:
    model: Model
    accelerator: Accelerator
    teacher: Teacher | None

    def _batch(self, selection: Selection) -> Batch:
        return collate([selection.rows[index] for index in selection.indices], self.model.config)

    def tokens(self, selections: list[Selection]) -> int:
        return sum(int(self._batch(selection).scored.sum()) for selection in selections)

    def summed(self, selection: Selection) -> Tensor:
        batch = self._batch(selection).to(self.accelerator.device)
        with self.accelerator.autocast():
            hidden = hidden_states(self.model, batch.inputs)[batch.scored]
            if self.teacher is None:
                return summed_loss(hidden, Head.of(self.model), batch.targets[batch.scored])
            states = self.teacher.states(selection, batch)
            return summed_loss(hidden, Head.of(self.model), states, self.teacher.head)

    def mean(self, selections: list[Selection], weight: float | None = None) -> float:
        """The loss per token over all the selections, however they are split up.

        With a weight, also add that multiple of its gradient to the parameters.
        """
        tokens, total = self.tokens(selections), 0.0
        for selection in selections:
            with torch.set_grad_enabled(weight is not None):
                loss = self.summed(selection) / tokens
            if weight is not None:
                self.accelerator.backward(loss * weight)
            total += float(loss.detach())
        return total

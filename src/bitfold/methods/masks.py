"""Choosing the blocks that train: by Sylva's importance (Mu et al. 2024), or by a control."""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from bitfold.config.jobs import Masking
from bitfold.console import progress
from bitfold.data.batches import collate
from bitfold.data.store import TokenRow
from bitfold.devices import for_float64
from bitfold.errors import BitfoldError
from bitfold.methods.hierarchical import Hierarchical
from bitfold.models.graph import Model, matrix_of
from bitfold.models.head import Head, hidden_states


def choose_masks(
    model: Model, masking: Masking, rows: list[TokenRow], seed: int, device: torch.device
) -> dict[str, Tensor]:
    """Return, by layer, a boolean mask of the blocks that train."""
    size = masking.block_size
    weights = ((name, matrix_of(model.get_submodule(name))) for name in masking.layers)
    if masking.importance == "sylva":
        scores = _sylva_scores(model, masking, rows, device)
    elif masking.importance == "magnitude":
        scores = {
            name: weight.abs().unflatten(1, (-1, size)).unflatten(0, (-1, size)).sum((1, 3))
            for name, weight in weights
        }
    else:
        generator = torch.Generator().manual_seed(seed)
        scores = {
            name: torch.rand(len(weight) // size, weight.shape[1] // size, generator=generator)
            for name, weight in weights
        }
    return {name: top_blocks(score, masking.sparsity) for name, score in scores.items()}


def top_blocks(scores: Tensor, sparsity: float) -> Tensor:
    count = max(1, round((1 - sparsity) * scores.numel()))
    mask = torch.zeros(scores.numel(), dtype=torch.bool)
    mask[scores.flatten().argsort(descending=True, stable=True)[:count].cpu()] = True
    return mask.view(scores.shape)


def block_scores(
    inputs: Tensor, grad_outputs: Tensor, gradient: Tensor, size: int, partitions: int
) -> Tensor:
    """Return each block's importance, Σ uₒ·pᵢ over its outputs o and inputs i.

    `inputs` and `grad_outputs` have one row for each sample.
    """
    inputs, grad_outputs, gradient = map(for_float64, (inputs, grad_outputs, gradient))
    a, g = Hierarchical(inputs, partitions), Hierarchical(grad_outputs, partitions)
    # The approximation's quadratic forms can be negative, and two would multiply to a high score.
    by_input = g.quadratic(gradient.T).clamp(min=0) / a.inverse_diagonal()[0]
    by_output = a.quadratic(gradient).clamp(min=0) / g.inverse_diagonal()[0]
    return torch.outer(by_output.view(-1, size).sum(1), by_input.view(-1, size).sum(1))


class _Statistics:
    """Each layer's summed weight gradient, and its mean input and output gradient per sample."""

    def __init__(self) -> None:
        self.inputs: dict[str, list[Tensor]] = defaultdict(list)
        self.grad_outputs: dict[str, list[Tensor]] = defaultdict(list)
        self.gradient: dict[str, Tensor] = {}

    def watch(self, name: str, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        inputs = args[0].detach().flatten(0, -2)
        output.requires_grad_().register_hook(partial(self._add, name, inputs))

    def _add(self, name: str, inputs: Tensor, grad_outputs: Tensor) -> None:
        grad_outputs = grad_outputs.flatten(0, -2)
        self.inputs[name].append(inputs.mean(0))
        self.grad_outputs[name].append(grad_outputs.mean(0))
        if name in self.gradient:
            self.gradient[name].addmm_(grad_outputs.T, inputs)
        else:
            self.gradient[name] = grad_outputs.T @ inputs


def _sylva_scores(
    model: Model, masking: Masking, rows: list[TokenRow], device: torch.device
) -> dict[str, Tensor]:
    statistics = _Statistics()
    head = Head.of(model.to(device))
    with ExitStack() as hooks:
        for name in masking.layers:
            watch = partial(statistics.watch, name)
            hooks.enter_context(model.get_submodule(name).register_forward_hook(watch))
        for row in progress(rows, "Importance", "sample"):
            batch = collate([row], model.config).to(device)
            logits = head(hidden_states(model, batch.inputs)[batch.scored])
            cross_entropy(logits, batch.targets[batch.scored]).backward()
    model.cpu()

    scores = {}
    for name in progress(masking.layers, "Masks", "layer"):
        if name not in statistics.gradient or not statistics.gradient[name].sum().isfinite():
            raise BitfoldError(f"{name} got no finite gradient from the calibration samples")
        scores[name] = block_scores(
            torch.stack(statistics.inputs[name]),
            torch.stack(statistics.grad_outputs[name]),
            statistics.gradient.pop(name) / len(rows),
            masking.block_size,
            masking.partitions,
        )
    return scores

"""What an error in each layer costs the model's predictions, from one backward pass.

With x a layer's input and g the gradient at its output for a token that the model draws itself,
the KL from an error E is about ½ Σ (gᵀEx)². Its nearest simple form is ½ tr(G E H Eᵀ).
"""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from bitfold.console import progress
from bitfold.errors import BitfoldError
from bitfold.models.head import Head, draw_tokens, hidden_states, log_softmax_
from bitfold.models.structure import Model
from bitfold.quant.gptq import Gram
from bitfold.solve.walk import check_reached

# G is the dearer factor, and a few tokens hold most of it: one in this many is multiplied out.
TOKENS_PER_KEPT = 3


@dataclass
class Curvature:
    """Of the layers that share an input, with their rows stacked in this order."""

    heights: dict[str, int]
    inputs: Tensor  # H ∝ Σ ‖g‖² xxᵀ
    costs: Tensor  # the diagonal of Σ ‖x‖² ggᵀ, for H of trace 1
    outputs: Tensor | None  # G: that whole matrix, over the weightiest tokens

    def rows(self, name: str) -> slice:
        names = list(self.heights)
        start = sum(self.heights[other] for other in names[: names.index(name)])
        return slice(start, start + self.heights[name])


class _Sums:
    def __init__(self, inputs: Tensor, grads: dict[str, Tensor], whole: bool) -> None:
        self._heights = {name: grad.shape[-1] for name, grad in grads.items()}
        height = sum(self._heights.values())
        self._inputs, self._costs = Gram(inputs.shape[-1], inputs.device), inputs.new_zeros(height)
        self._outputs = Gram(height, inputs.device) if whole else None

    def add(self, inputs: Tensor, grads: dict[str, Tensor]) -> None:
        stacked = torch.cat([grad.flatten(0, -2) for grad in grads.values()], 1)
        input_norms, grad_norms = (t.norm(dim=1, keepdim=True) for t in (inputs, stacked))
        self._inputs.add(inputs * grad_norms)
        stacked *= input_norms
        if self._outputs:
            kept = (input_norms * grad_norms)[:, 0].topk(-(-len(inputs) // TOKENS_PER_KEPT))
            self._outputs.add(stacked[kept.indices])
        self._costs += stacked.square_().sum(0)

    def curvature(self) -> Curvature:
        inputs, total = self._inputs.matrix(), self._costs.sum()
        if not total.isfinite():
            raise BitfoldError(f"{next(iter(self._heights))} got no finite gradient")
        outputs = self._outputs.matrix() if self._outputs else None
        return Curvature(self._heights, inputs / (float(total) or 1.0), self._costs, outputs)


@dataclass
class _Use:
    """One input, and the layers that were called on it in a row."""

    inputs: Tensor | None
    names: list[str] = field(default_factory=list)
    grads: dict[str, Tensor] = field(default_factory=dict)


class _Watcher:
    def __init__(self, whole: bool) -> None:
        self.sums: dict[tuple[str, ...], _Sums] = {}
        self._whole, self._use = whole, _Use(None)

    def watch(self, name: str, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        if self._use.inputs is not args[0]:
            self._use = _Use(args[0])
        self._use.names.append(name)
        output.requires_grad_().register_hook(partial(self._arrive, self._use, name))

    def _arrive(self, use: _Use, name: str, grad: Tensor) -> None:
        use.grads[name] = grad
        if len(use.grads) < len(use.names) or use.inputs is None:
            return
        inputs, key = use.inputs.detach().flatten(0, -2), tuple(use.names)
        grads = {name: use.grads.pop(name) for name in key}
        if key not in self.sums:
            self.sums[key] = _Sums(inputs, grads, self._whole)
        self.sums[key].add(inputs, grads)
        use.inputs = None


def _drawn_gradient(hidden: Tensor, head: Head, generator: torch.Generator) -> Tensor:
    """Of the cross-entropy with a token that the model draws, at each hidden state."""
    gradients = []
    for chunk in hidden.detach().flatten(0, -2).split(head.tokens_per_chunk):
        logits = head(chunk.requires_grad_())
        probabilities = log_softmax_(logits.detach()).exp_()
        drawn = draw_tokens(probabilities, torch.rand(len(chunk), generator=generator))
        probabilities[torch.arange(len(chunk), device=chunk.device), drawn] -= 1
        gradients += torch.autograd.grad(logits, chunk, probabilities)
    return torch.cat(gradients).view_as(hidden)


@torch.enable_grad()
def measure_curvature(
    model: Model,
    names: Collection[str],
    batches: list[dict[str, Tensor]],
    device: torch.device,
    whole_outputs: bool,
) -> list[Curvature]:
    """In the order in which the model calls them. The model is left as it was."""
    watcher, generator = _Watcher(whole_outputs), torch.Generator().manual_seed(0)
    with ExitStack() as hooks:
        hooks.callback(model.cpu)
        head = Head.of(model.to(device))
        for name in names:
            watch = partial(watcher.watch, name)
            hooks.enter_context(model.get_submodule(name).register_forward_hook(watch))
        for inputs in progress(batches, "Sensitivity", "batch"):
            hidden = hidden_states(model, inputs)
            hidden.backward(_drawn_gradient(hidden, head, generator))
    check_reached(names, {name for key in watcher.sums for name in key})
    return [watcher.sums.pop(key).curvature() for key in reversed(list(watcher.sums))]

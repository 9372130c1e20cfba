"""What an error in each layer costs the model's predictions, from one backward pass.

With x a layer's input and g the gradient at its output for a token that the model draws itself,
the KL from an error E is about ½ Σ (gᵀEx)². Its nearest simple form is ½ tr(G E H Eᵀ).
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bitfold.config.layout import Target
from bitfold.errors import BitfoldError
from bitfold.models.graph import Model
from bitfold.models.head import Head, draw_tokens, log_softmax_
from bitfold.solve.hessians import Gram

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
    def __init__(self, inputs: Tensor, grads: dict[str, Tensor], with_outputs: bool) -> None:
        self._heights = {name: grad.shape[-1] for name, grad in grads.items()}
        height = sum(self._heights.values())
        self._inputs = Gram(inputs.shape[-1], inputs.device)
        self._costs = torch.zeros(height, device=inputs.device)
        self._outputs = Gram(height, inputs.device) if with_outputs else None

    def add(self, inputs: Tensor, grads: dict[str, Tensor]) -> None:
        """The products are in the gradients' type, and the sums in float32."""
        stacked = torch.cat([grad.flatten(0, -2) for grad in grads.values()], 1)
        inputs = inputs.to(stacked.dtype)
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
        return Curvature(self._heights, inputs.div_(float(total) or 1.0), self._costs, outputs)


class Watcher:
    """Adds to the sums of layers that share an input, once all their gradients are in."""

    def __init__(self, names: list[str], with_outputs: bool) -> None:
        self.names, self._with_outputs = names, with_outputs
        self.sums: _Sums | None = None
        self._grads: dict[str, Tensor] = {}

    def watch(self, name: str, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        if name == self.names[0]:
            self._grads = {}
        inputs = args[0].detach().flatten(0, -2)
        output.requires_grad_().register_hook(partial(self._arrive, name, [inputs], self._grads))

    def _arrive(
        self, name: str, saved: list[Tensor], grads: dict[str, Tensor], grad: Tensor
    ) -> None:
        inputs, grads[name] = saved.pop(), grad  # The hook outlives this, and the input must not.
        if len(grads) == len(self.names):
            ordered = {name: grads.pop(name) for name in self.names}
            self.sums = self.sums or _Sums(inputs, ordered, self._with_outputs)
            self.sums.add(inputs, ordered)

    def take(self) -> Curvature:
        """Frees the sums, which are as large as the result."""
        sums, self.sums = self.sums, None
        assert sums
        return sums.curvature()


class Vocabulary:
    """The sums of the embeddings, of the head, or of a matrix that is both.

    Its rows are tokens, and errors in different rows add up, so it has no G beyond `costs`.
    """

    def __init__(self, target: Target, device: torch.device) -> None:
        self._target = target
        self._inputs = Gram(target.columns, device)
        self._costs = torch.zeros(target.rows, device=device)

    @property
    def sums(self) -> list[Tensor]:
        return [self._inputs.upper, self._costs]

    def predicted(self, hidden: Tensor, probabilities: Tensor) -> None:
        """An error e in a logit costs ½·p·(1 - p)·e²."""
        spread = probabilities.addcmul(probabilities, probabilities, value=-1)
        with torch.autocast(hidden.device.type, enabled=False):  # This H is ill-conditioned.
            self._inputs.add(hidden * spread.sum(1, keepdim=True).sqrt())
            self._costs.addmv_(spread.T, hidden.square().sum(1))

    def watch(self, layer: Any, args: tuple[Tensor, ...], output: Tensor) -> None:
        tokens = args[0].flatten()
        # Some families multiply what they look up.
        gain = output.detach().norm() / layer.weight[tokens].norm().clamp(min=1e-30)
        output.requires_grad_().register_hook(lambda grad: self._looked_up(tokens, gain * grad))

    def _looked_up(self, tokens: Tensor, grad: Tensor) -> None:
        self._inputs.add(grad)
        # On the CPU, where the order of the additions is fixed.
        costs = tokens.cpu().bincount(grad.square().sum(-1).flatten().cpu(), len(self._costs))
        self._costs += costs.to(self._costs)

    def take(self) -> Curvature:
        inputs = self._inputs.matrix() / (float(self._costs.sum()) or 1.0)
        return Curvature({self._target.name: self._target.rows}, inputs, self._costs, None)


def lookups(model: Model) -> list[nn.Module]:
    """T5's encoder and decoder each have a module of their own around the one matrix."""
    usual = model.get_input_embeddings()
    own = set(map(id, usual.parameters()))
    others = (m for m in model.modules() if isinstance(m, nn.Embedding) and m is not usual)
    return [usual, *(module for module in others if own & set(map(id, module.parameters())))]


def drawn_gradient(
    hidden: Tensor, head: Head, generator: torch.Generator, sums: Vocabulary | None
) -> Tensor:
    """Of the cross-entropy with a token that the model draws, at each hidden state."""
    gradients = []
    for chunk in hidden.detach().flatten(0, -2).split(head.tokens_per_chunk):
        logits = head(chunk.requires_grad_())
        probabilities = log_softmax_(logits.detach()).exp_()
        if sums:
            sums.predicted(chunk.detach().float() * head.gain, probabilities)
        drawn = draw_tokens(probabilities, torch.rand(len(chunk), generator=generator))
        probabilities[torch.arange(len(chunk), device=chunk.device), drawn] -= 1
        gradients += torch.autograd.grad(logits, chunk, probabilities)
    return torch.cat(gradients).view_as(hidden)

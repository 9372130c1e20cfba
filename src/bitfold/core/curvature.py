"""What an error in each layer costs the model's predictions, as in YAQA (Tseng et al. 2025).

Let x be a layer's input, and g the gradient at its output for a token that the model samples
itself. An error E in the layer's weights then adds a KL of about ½ Σ (gᵀEx)². The nearest
Kronecker form of that is ½ tr(G E H Eᵀ), with H ∝ Σ ‖g‖² xxᵀ and G ∝ Σ ‖x‖² ggᵀ.
"""

from collections.abc import Container
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bitfold.config.layout import Target
from bitfold.core.hessians import Gram, Triangle
from bitfold.errors import BitfoldError
from bitfold.models.graph import Model, stored_matrix_of
from bitfold.models.head import Head, draw_tokens, log_softmax_

# G costs more to compute than H, and a few tokens make up most of it. It uses one in this many.
TOKENS_PER_KEPT = 3


@dataclass
class Curvature:
    """The curvature of the layers that share an input, with their rows stacked in this order."""

    heights: dict[str, int]  # each layer's rows
    inputs: Tensor  # H, scaled to a trace of 1
    costs: Tensor  # the diagonal of G, over all tokens
    outputs: Tensor | None  # G, over the tokens that weigh most

    def rows(self, name: str) -> slice:
        names = list(self.heights)
        start = sum(self.heights[other] for other in names[: names.index(name)])
        return slice(start, start + self.heights[name])

    def only(self, names: Container[str]) -> "Curvature":
        """Return the curvature without the rows of layers that are not in `names`."""
        heights = {name: height for name, height in self.heights.items() if name in names}
        if heights == self.heights:
            return self
        every = torch.arange(len(self.costs), device=self.costs.device)
        kept = torch.cat([every[self.rows(name)] for name in heights])
        outputs = None if self.outputs is None else self.outputs[kept][:, kept]
        return Curvature(heights, self.inputs, self.costs[kept], outputs)


@dataclass(frozen=True)
class PackedCurvature:
    """A curvature on the host, in half the space."""

    heights: dict[str, int]
    inputs: Triangle
    costs: Tensor
    outputs: Triangle | None

    def unpack(self, device: torch.device, with_outputs: bool = True) -> Curvature:
        outputs = self.outputs.matrix(device) if self.outputs and with_outputs else None
        costs = self.costs.to(device, copy=True)
        return Curvature(self.heights, self.inputs.matrix(device), costs, outputs)


class GroupSums:
    """Sums H and G for the layers that share an input, from hooks on those layers."""

    def __init__(self, names: list[str], with_outputs: bool) -> None:
        self.names, self._with_outputs = names, with_outputs
        self.was_reached = False
        self._grads: dict[str, Tensor] = {}  # of the current call

    def watch(self, name: str, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        if name == self.names[0]:
            self._grads = {}
        inputs = args[0].detach().flatten(0, -2)
        output.requires_grad_().register_hook(partial(self._arrive, name, [inputs], self._grads))

    def _arrive(
        self, name: str, saved: list[Tensor], grads: dict[str, Tensor], grad: Tensor
    ) -> None:
        inputs = saved.pop()  # The hook outlives this call, and the input must not.
        grads[name] = grad
        if len(grads) == len(self.names):
            self._add(inputs, {name: grads.pop(name) for name in self.names})

    def _add(self, inputs: Tensor, grads: dict[str, Tensor]) -> None:
        """Add a batch. The products are in the gradients' type, and the sums in float32."""
        stacked = torch.cat([grad.flatten(0, -2) for grad in grads.values()], 1)
        if not self.was_reached:
            self.was_reached, height, device = True, stacked.shape[1], inputs.device
            self._heights = {name: grad.shape[-1] for name, grad in grads.items()}
            self._inputs = Gram.zeros(inputs.shape[1], device)
            self._costs = torch.zeros(height, device=device)
            self._outputs = Gram.zeros(height, device) if self._with_outputs else None
        inputs = inputs.to(stacked.dtype)
        input_norms, grad_norms = (t.norm(dim=1, keepdim=True) for t in (inputs, stacked))
        self._inputs.add(inputs * grad_norms)
        stacked *= input_norms
        if self._outputs:
            kept = (input_norms * grad_norms)[:, 0].topk(-(-len(inputs) // TOKENS_PER_KEPT))
            self._outputs.add(stacked[kept.indices])
        self._costs += stacked.square_().sum(0)

    def finish(self) -> PackedCurvature:
        """Return the curvature, and free the sums."""
        if not (total := self._costs.sum()).isfinite():
            raise BitfoldError(f"{self.names[0]} got no finite gradient")
        self._inputs.upper.div_(float(total) or 1.0)
        inputs, outputs = self._inputs.packed(), self._outputs.packed() if self._outputs else None
        del self._inputs, self._outputs
        return PackedCurvature(self._heights, inputs, self._costs.cpu(), outputs)


@dataclass(frozen=True)
class VocabularySums:
    """Sums the curvature of the embeddings, of the head, or of a matrix that is both.

    Its rows are tokens, and errors in different rows add up, so G is diagonal.
    """

    name: str
    inputs: Gram
    costs: Tensor

    @classmethod
    def zeros(cls, target: Target, device: torch.device) -> "VocabularySums":
        costs = torch.zeros(target.rows, device=device)
        return cls(target.name, Gram.zeros(target.columns, device), costs)

    def add_predictions(self, hidden: Tensor, probabilities: Tensor) -> None:
        """Add the matrix's use as the head, where an error e in a logit costs ½·p·(1 - p)·e²."""
        variances = probabilities.addcmul(probabilities, probabilities, value=-1)
        with torch.autocast(hidden.device.type, enabled=False):  # This H is ill-conditioned.
            self.inputs.add(hidden * variances.sum(1, keepdim=True).sqrt())
            self.costs.addmv_(variances.T, hidden.square().sum(1))

    def watch(self, layer: Any, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        """Add the matrix's use as the embeddings, as a forward hook."""
        tokens = args[0].flatten()
        # Some families multiply what they look up, and some go on to change it in place.
        rows = stored_matrix_of(layer)[tokens].float()
        gain = output.detach().norm() / rows.norm().clamp(min=1e-30)
        output.requires_grad_().register_hook(lambda grad: self._add_lookups(tokens, gain * grad))
        return output.clone()

    def _add_lookups(self, tokens: Tensor, grad: Tensor) -> None:
        self.inputs.add(grad)
        # On the CPU, where the order of the additions is fixed.
        costs = tokens.cpu().bincount(grad.square().sum(-1).flatten().cpu(), len(self.costs))
        self.costs.add_(costs.to(self.costs))

    def finish(self) -> PackedCurvature:
        inputs = Gram(self.inputs.upper / (float(self.costs.sum()) or 1.0)).packed()
        return PackedCurvature({self.name: len(self.costs)}, inputs, self.costs.cpu(), None)


def embedding_modules(model: Model) -> list[nn.Module]:
    """Return the modules that look up the input embeddings. T5 has three around one matrix."""
    main = model.get_input_embeddings()
    matrix = set(map(id, main.parameters()))
    others = (m for m in model.modules() if isinstance(m, nn.Embedding) and m is not main)
    return [main, *(module for module in others if matrix & set(map(id, module.parameters())))]


def sampled_gradient(
    hidden: Tensor, head: Head, generator: torch.Generator, head_sums: VocabularySums | None
) -> Tensor:
    """Return the gradient at each hidden state of the cross-entropy with a sampled token."""
    gradients = []
    for chunk in hidden.detach().flatten(0, -2).split(head.tokens_per_chunk):
        logits = head(chunk.requires_grad_())
        probabilities = log_softmax_(logits.detach()).exp_()
        if head_sums:
            head_sums.add_predictions(chunk.detach().float() * head.gain, probabilities)
        drawn = draw_tokens(probabilities, torch.rand(len(chunk), generator=generator))
        probabilities[torch.arange(len(chunk), device=chunk.device), drawn] -= 1
        gradients += torch.autograd.grad(logits, chunk, probabilities)
    return torch.cat(gradients).view_as(hidden)

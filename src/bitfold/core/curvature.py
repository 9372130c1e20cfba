"""What an error in each layer costs the model's predictions, as in YAQA (Tseng et al. 2025).

Let x be a layer's input, and g the gradient at its output for a token that the model samples
itself. An error E in the layer's weights then adds a KL of about ½ Σ (gᵀEx)². We use the Kronecker
form ½ tr(G E H Eᵀ), with H ∝ Σ ‖g‖² xxᵀ and G ∝ Σ u ggᵀ. Here u is ‖x‖² with each column in units
of its own size, since the solver leaves little error along the large columns.
"""

import math
from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bitfold.config.layout import Target
from bitfold.config.solver import WIDEST_IN_FLOAT32, output_parts
from bitfold.core.batched import submatrix
from bitfold.core.hessians import Gram, Triangle
from bitfold.errors import BitfoldError
from bitfold.models.graph import Model
from bitfold.models.head import Head, log_softmax_
from bitfold.models.lazy import LazyEmbedding

# G of a tall matrix would cost more than the passes themselves. So it uses only the tokens that
# weigh most: this many times the share that the columns are of the rows.
KEPT_TOKENS = 3


def in_parts(values: Tensor, heights: Iterable[int], count: int) -> list[Tensor]:
    """Divide the last axis, of stacked layers' rows, into parts with a share of each layer's."""
    if count == 1:
        return [values]
    shares = (layer.tensor_split(count, -1) for layer in values.split(list(heights), -1))
    return [torch.cat(part, -1) for part in zip(*shares, strict=True)]


@dataclass
class Curvature:
    """The curvature of the layers that share an input, with their rows stacked in this order."""

    heights: dict[str, int]  # each layer's rows
    inputs: Tensor  # H, scaled to a trace of 1
    costs: Tensor  # the diagonal of G, over all tokens
    outputs: list[Tensor]  # G of each of `in_parts`, over the tokens that weigh most; or none
    tokens: int  # that it was measured on
    damping: Tensor | float = 0.0  # the part of H's diagonal that was added to it

    def rows(self, name: str) -> slice:
        names = list(self.heights)
        start = sum(self.heights[other] for other in names[: names.index(name)])
        return slice(start, start + self.heights[name])

    def only(self, names: Container[str]) -> "Curvature":
        """Return the curvature without the rows of layers that are not in `names`."""
        heights = {name: height for name, height in self.heights.items() if name in names}
        if heights == self.heights:
            return self
        kept = torch.cat([torch.full([n], name in heights) for name, n in self.heights.items()])
        device, costs = self.costs.device, torch.cat([self.costs[self.rows(n)] for n in heights])
        outputs = [
            submatrix(part, rows.nonzero()[:, 0].to(device))
            for part, rows in zip(self.outputs, self.by_part(kept), strict=True)
        ]
        return Curvature(heights, self.inputs, costs, outputs, self.tokens)

    def by_part(self, values: Tensor) -> list[Tensor]:
        """Divide a value for each row as `outputs` is divided."""
        return in_parts(values, self.heights.values(), len(self.outputs)) if self.outputs else []


@dataclass(frozen=True)
class PackedCurvature:
    """A curvature on the host, in a half or a quarter of the space."""

    heights: dict[str, int]
    inputs: Triangle
    costs: Tensor
    outputs: list[Triangle]
    tokens: int

    def unpack(self, device: torch.device, with_outputs: bool = True) -> Curvature:
        outputs = [part.matrix(device) for part in self.outputs if with_outputs]
        costs = self.costs.to(device, copy=True)
        return Curvature(self.heights, self.inputs.matrix(device), costs, outputs, self.tokens)


class GroupSums:
    """Sums H and G for the layers that share an input, from hooks on those layers."""

    def __init__(self, names: list[str], with_outputs: bool) -> None:
        self.names, self._with_outputs = names, with_outputs
        self.was_reached, self._tokens = False, 0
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
            parts = in_parts(self._costs, self._heights.values(), output_parts(height))
            self._outputs = [Gram.zeros(len(part), device) for part in parts if self._with_outputs]
        inputs = inputs.to(stacked.dtype)
        grad_norms = stacked.norm(dim=1, keepdim=True)
        self._inputs.add(inputs * grad_norms)
        self._tokens += len(inputs)
        sizes = self._inputs.upper.diagonal() / self._tokens  # of the columns, so far
        sizes = (sizes + sizes.median()).clamp(min=1e-30)
        input_norms = (inputs.square() / sizes).sum(1, keepdim=True).sqrt_().to(stacked.dtype)
        stacked *= input_norms
        if self._outputs:
            count = math.ceil(len(inputs) * KEPT_TOKENS * inputs.shape[1] / stacked.shape[1])
            kept = (input_norms * grad_norms)[:, 0].topk(min(count, len(inputs))).indices
            parts = in_parts(stacked[kept], self._heights.values(), len(self._outputs))
            for sums, part in zip(self._outputs, parts, strict=True):
                sums.add(part)
        self._costs += stacked.square_().sum(0)

    def finish(self) -> PackedCurvature:
        """Return the curvature, and free the sums. The costs add up to Σ ‖x‖²‖g‖²."""
        total, costs = self._inputs.upper.diagonal().sum(), self._costs.sum()
        scale = total / costs.where(costs != 0, 1.0)
        if not (costs := (scale * self._costs).cpu()).sum().isfinite():
            raise BitfoldError(f"{self.names[0]} got no finite gradient")
        self._inputs.upper.div_(total.where(total != 0, 1.0))
        for part in self._outputs:
            part.upper.mul_(scale)
        inputs, *outputs = (
            sums.packed(in_16_bits=len(sums.upper) > WIDEST_IN_FLOAT32)
            for sums in (self._inputs, *self._outputs)
        )
        del self._inputs, self._outputs
        return PackedCurvature(self._heights, inputs, costs, outputs, self._tokens)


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
        lookup = LazyEmbedding if isinstance(layer, LazyEmbedding) else nn.Embedding
        rows = lookup.forward(layer, tokens).float()
        gain = output.detach().norm() / rows.norm().clamp(min=1e-30)
        output.requires_grad_().register_hook(lambda grad: self._add_lookups(tokens, gain * grad))
        return output.clone()

    def _add_lookups(self, tokens: Tensor, grad: Tensor) -> None:
        self.inputs.add(grad)
        # On the CPU, where the order of the additions is fixed.
        costs = tokens.cpu().bincount(grad.square().sum(-1).flatten().cpu(), len(self.costs))
        self.costs.add_(costs.to(self.costs))

    def __add__(self, other: "VocabularySums") -> "VocabularySums":
        inputs = Gram(self.inputs.upper + other.inputs.upper)
        return VocabularySums(self.name, inputs, self.costs + other.costs)

    def finish(self, tokens: int) -> PackedCurvature:
        inputs = Gram(self.inputs.upper / (float(self.costs.sum()) or 1.0)).packed()
        return PackedCurvature({self.name: len(self.costs)}, inputs, self.costs.cpu(), [], tokens)


def embedding_modules(model: Model) -> list[nn.Module]:
    """Return the modules that look up the input embeddings. T5 has three around one matrix."""
    main = model.get_input_embeddings()
    matrix = set(map(id, main.parameters()))
    others = (m for m in model.modules() if isinstance(m, nn.Embedding) and m is not main)
    return [main, *(module for module in others if matrix & set(map(id, module.parameters())))]


def probe_gradient(
    hidden: Tensor, head: Head, generator: torch.Generator, head_sums: VocabularySums | None
) -> Tensor:
    """Return a random gradient at each hidden state, whose covariance is the Fisher matrix.

    At the logits it is s - p·Σs, where s is √p with random signs. The cross-entropy with a drawn
    token has the same covariance, but is near 0 for most tokens and large for a few.
    """
    gradients, vocabulary = [], len(head.weight)
    # Each token's signs are a run of one table, since drawing them all would take longer.
    table = torch.randint(2, (2 * vocabulary,), generator=generator).to(hidden.device) * 2.0 - 1
    for chunk in hidden.detach().flatten(0, -2).split(head.tokens_per_chunk):
        logits = head(chunk.requires_grad_())
        probabilities = log_softmax_(logits.detach()).exp_()
        if head_sums:
            head_sums.add_predictions(chunk.detach().float() * head.gain, probabilities)
        starts = torch.randint(vocabulary, (len(chunk),), generator=generator).to(hidden.device)
        probe = table.unfold(0, vocabulary, 1)[starts].mul_(probabilities.sqrt())
        probe.addcmul_(probabilities, probe.sum(1, keepdim=True), value=-1)
        gradients += torch.autograd.grad(logits, chunk, probe)
    return torch.cat(gradients).view_as(hidden)

"""What an error in each layer costs the model's predictions, from one backward pass.

With x a layer's input and g the gradient at its output for a token that the model draws itself,
the KL from an error E is about ½ Σ (gᵀEx)². Its nearest simple form is ½ tr(G E H Eᵀ).
"""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bitfold.config.layout import Target, input_groups
from bitfold.console import progress
from bitfold.errors import BitfoldError
from bitfold.models.graph import Model, is_tied
from bitfold.models.head import Head, draw_tokens, hidden_states, log_softmax_
from bitfold.models.precision import bears_bfloat16, has_bfloat16
from bitfold.solve.hessians import Batches, Gram, check_reached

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

    def tensors(self) -> dict[str, Tensor]:
        own = {"heights": torch.tensor(list(self.heights.values())), "outputs": self.outputs}
        every = vars(self) | own
        return {key: tensor.cpu() for key, tensor in every.items() if tensor is not None}

    @classmethod
    def from_tensors(
        cls, names: list[str], tensors: dict[str, Tensor], device: torch.device
    ) -> "Curvature":
        heights = dict(zip(names, tensors["heights"].tolist(), strict=True))
        own = {key: tensor.to(device) for key, tensor in tensors.items()}
        return cls(heights, own["inputs"], own["costs"], own.get("outputs"))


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
        return Curvature(self._heights, inputs / (float(total) or 1.0), self._costs, outputs)


class _Watcher:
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


class _Vocabulary:
    """The sums of the embeddings, of the head, or of a matrix that is both.

    Its rows are tokens, and errors in different rows add up, so it has no G beyond `costs`.
    """

    def __init__(self, target: Target, device: torch.device) -> None:
        self._target = target
        self._inputs = Gram(target.columns, device)
        self._costs = torch.zeros(target.rows, device=device)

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


def _lookups(model: Model) -> list[nn.Module]:
    """T5's encoder and decoder each have a module of their own around the one matrix."""
    usual = model.get_input_embeddings()
    own = set(map(id, usual.parameters()))
    others = (m for m in model.modules() if isinstance(m, nn.Embedding) and m is not usual)
    return [usual, *(module for module in others if own & set(map(id, module.parameters())))]


def _drawn_gradient(
    hidden: Tensor, head: Head, generator: torch.Generator, sums: _Vocabulary | None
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


@torch.enable_grad()
def measure_curvature(
    model: Model,
    targets: dict[str, Target],
    batches: Batches,
    device: torch.device,
    seed: int,
    with_outputs: bool,
    may_narrow: bool = False,
) -> list[Curvature]:
    """One for each group of targets that share an input. The model is left as it was.

    With `may_narrow` the products are in bfloat16, where that is fast and the model bears it.
    """
    in_blocks = {name: target for name, target in targets.items() if target.block}
    watchers = [_Watcher(names, with_outputs) for names in input_groups(in_blocks)]
    outer = {t.role: _Vocabulary(t, device) for t in targets.values() if not t.block}
    predicting = outer.get("head") or (outer.get("embedding") if is_tied(model) else None)
    generator = torch.Generator().manual_seed(seed)
    with ExitStack() as hooks:
        hooks.callback(model.cpu)
        head = Head.of(model.to(device))
        narrow = may_narrow and has_bfloat16(device)
        narrow = narrow and bears_bfloat16(model, batches[0], "is calibrated")
        precision = partial(torch.autocast, device.type, torch.bfloat16, narrow)
        for watcher in watchers:
            for name in watcher.names:
                watch = partial(watcher.watch, name)
                hooks.enter_context(model.get_submodule(name).register_forward_hook(watch))
        for module in _lookups(model) if "embedding" in outer else ():
            hooks.enter_context(module.register_forward_hook(outer["embedding"].watch))
        for inputs in progress(batches, "Sensitivity", "batch"):
            with precision():
                hidden = hidden_states(model, inputs)
                gradient = _drawn_gradient(hidden, head, generator, predicting)
            if hidden.requires_grad:
                hidden.backward(gradient)
    check_reached(in_blocks, {name for own in watchers if own.sums for name in own.names})
    return [own.take() for own in watchers] + [own.take() for own in outer.values()]

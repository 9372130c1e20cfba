"""Cross-entropy and distillation, summed over tokens, with only a chunk of logits alive."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import nll_loss

from bitfold.models.head import Head, log_softmax_


class _KnownGradients(torch.autograd.Function):
    """Attaches a loss to the autograd graph, with gradients that are already computed."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *sources: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * grads[0] for gradient in ctx.saved_tensors)


def summed_loss(hidden: Tensor, head: Head, targets: Tensor, teacher: Head | None = None) -> Tensor:
    """Return the loss summed over tokens: cross-entropy, or with a teacher the KL from it.

    `hidden` is [tokens, width]. `targets` are token ids, or the teacher's hidden states.
    """
    parts = {"hidden": hidden, "weight": head.weight, "bias": head.bias}
    trained = {
        name: part
        for name, part in parts.items()
        if part is not None and part.requires_grad and torch.is_grad_enabled()
    }
    gradients = {
        name: torch.zeros_like(part, dtype=torch.float32) for name, part in trained.items()
    }
    head_leaves: dict[str, Any] = {
        name: part.detach().requires_grad_() for name, part in trained.items() if name != "hidden"
    }
    head = replace(head, **head_leaves)
    total = hidden.new_zeros((), dtype=torch.float32)

    # Half the usual size, since the activations are alive too.
    chunks = max(1, math.ceil(2 * len(hidden) / head.tokens_per_chunk))
    size = max(1, math.ceil(len(hidden) / chunks))
    for start in range(0, len(hidden), size):
        chunk = slice(start, start + size)
        states = hidden[chunk].detach().requires_grad_("hidden" in trained)
        logits = head(states)
        with torch.no_grad():
            loss, grad_logits = _chunk_loss(logits.detach(), targets[chunk], teacher, bool(trained))
        total += loss
        if trained:
            leaves = [head_leaves.get(name, states) for name in trained]
            chunk_gradients = torch.autograd.grad(logits, leaves, grad_logits)
            for name, gradient in zip(trained, chunk_gradients, strict=True):
                gradients[name][chunk if name == "hidden" else slice(None)] += gradient
        del logits, grad_logits
    if not trained:
        return total
    joined: Tensor = _KnownGradients.apply(total, list(gradients.values()), *trained.values())
    return joined


def _chunk_loss(
    logits: Tensor, targets: Tensor, teacher: Head | None, with_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """Return the loss and its gradient at the logits: softmax minus the target distribution."""
    log_probs = log_softmax_(logits)
    if teacher is None:
        loss = nll_loss(log_probs, targets, reduction="sum")
        if not with_gradient:
            return loss, None
        gradient = log_probs.exp_()
        gradient[torch.arange(len(targets), device=targets.device), targets] -= 1
        return loss, gradient
    teacher_log_probs = log_softmax_(teacher(targets))
    teacher_probs = teacher_log_probs.exp()
    loss = teacher_log_probs.sub_(log_probs).mul_(teacher_probs).sum()
    return loss, log_probs.exp_().sub_(teacher_probs) if with_gradient else None

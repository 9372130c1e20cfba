"""A model in two parts: its hidden states, and the head that turns a few at a time into logits."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from bitfold.devices import traits
from bitfold.errors import BitfoldError
from bitfold.layers.product import affine
from bitfold.models.graph import Model


class StopForward(Exception):  # noqa: N818
    """Raised from a hook, to leave a forward pass whose remainder is not needed."""


def hidden_states(model: Model, inputs: dict[str, Tensor]) -> Tensor:
    """Run the model up to its head, and return the head's input: [batch, length, width]."""
    seen: list[Tensor] = []

    def capture(_: Any, args: tuple[Tensor, ...]) -> None:
        seen.append(args[0])
        raise StopForward

    with model.get_output_embeddings().register_forward_pre_hook(capture):
        try:
            model(**inputs, use_cache=False)
        except StopForward:
            return seen.pop()
    raise BitfoldError(f"{type(model).__name__} never calls its output embeddings")


@dataclass(frozen=True)
class Head:
    """The output layer, with the gain and the soft cap that the model applies to its logits."""

    weight: Tensor
    bias: Tensor | None
    gain: float
    softcap: float | None

    @classmethod
    def of(cls, model: Model) -> "Head":
        layer = model.get_output_embeddings()
        config = model.config.get_text_config()
        gain = getattr(config, "logit_scale", None) or 1.0
        gain /= getattr(config, "logits_scaling", None) or 1.0
        softcap = getattr(config, "final_logit_softcapping", None)
        bias = getattr(model, "final_logits_bias", layer.bias)
        return cls(layer.weight, bias, gain, softcap)

    def frozen_copy(self) -> "Head":
        bias = None if self.bias is None else self.bias.detach().clone()
        return replace(self, weight=self.weight.detach().clone(), bias=bias)

    def to(self, device: torch.device) -> "Head":
        bias = None if self.bias is None else self.bias.to(device)
        return replace(self, weight=self.weight.to(device), bias=bias)

    @property
    def tokens_per_chunk(self) -> int:
        return max(1, traits(self.weight.device).logits_per_chunk // len(self.weight))

    def __call__(self, hidden: Tensor) -> Tensor:
        logits = affine(hidden, self.weight, self.bias).float()
        if self.gain != 1:
            logits = logits * self.gain
        return self.softcap * torch.tanh(logits / self.softcap) if self.softcap else logits


def log_softmax_(logits: Tensor) -> Tensor:
    """Take the log-softmax in place, so that a chunk of logits takes its memory only once."""
    return torch.log_softmax(logits, -1, out=logits)


def draw_tokens(probabilities: Tensor, uniform: Tensor) -> Tensor:
    """Draw a token for each row, from one uniform number a row.

    `multinomial` would draw a number for every token of the vocabulary.
    """
    cumulative = probabilities.cumsum(-1)
    chosen = torch.searchsorted(
        cumulative, uniform.to(cumulative.device)[:, None] * cumulative[:, -1:], right=True
    )
    return chosen[:, 0].clamp_(max=cumulative.shape[1] - 1)

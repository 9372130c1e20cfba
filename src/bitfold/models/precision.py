"""Whether bfloat16 is harmless to a model."""

import torch
from torch import Tensor

from bitfold.console import notice
from bitfold.models.graph import Model, device_of
from bitfold.models.head import Head, hidden_states

# What bfloat16 may add on its own. Rounding to 4 bits adds about ten times as much.
LARGEST_KL = 0.005
TRIED_TOKENS = 64


@torch.no_grad()
def bears_bfloat16(model: Model, inputs: dict[str, Tensor], work: str) -> bool:
    """By its KL from the model in float32, on the start of a batch's first row."""
    inputs, found = (
        {key: t[:1, :TRIED_TOKENS].to(device_of(model)) for key, t in inputs.items()},
        [],
    )
    for narrow in (False, True):
        with torch.autocast(device_of(model).type, torch.bfloat16, enabled=narrow):
            found.append(Head.of(model)(hidden_states(model, inputs)).log_softmax(-1))
    kl = float((found[0].exp() * (found[0] - found[1])).sum(-1).mean())
    if not kl <= LARGEST_KL:
        notice(f"bfloat16 alone gives this model a KL of {kl:.3f}, so it {work} in float32")
    return kl <= LARGEST_KL

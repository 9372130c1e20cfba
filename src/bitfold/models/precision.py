"""Whether bfloat16 is harmless to a model."""

import torch
from torch import Tensor

from bitfold.console import notice
from bitfold.models.graph import Model, device_of
from bitfold.models.head import Head, hidden_states

# The KL that bfloat16 alone may add. Rounding to 4 bits adds about ten times as much.
LARGEST_KL = 0.005
TRIED_TOKENS = 64


@torch.no_grad()
def bears_bfloat16(model: Model, inputs: dict[str, Tensor], work: str) -> bool:
    """Return whether the model in bfloat16 stays within `LARGEST_KL` of itself in float32.

    The KL is measured on the start of the batch's first row. `work` is the verb for the notice.
    """
    inputs = {key: t[:1, :TRIED_TOKENS].to(device_of(model)) for key, t in inputs.items()}
    log_probs = []
    for use_bfloat16 in (False, True):
        with torch.autocast(device_of(model).type, torch.bfloat16, enabled=use_bfloat16):
            log_probs.append(Head.of(model)(hidden_states(model, inputs)).log_softmax(-1))
    in_float32, in_bfloat16 = log_probs
    kl = float((in_float32.exp() * (in_float32 - in_bfloat16)).sum(-1).mean())
    if not kl <= LARGEST_KL:
        notice(f"bfloat16 alone gives this model a KL of {kl:.3f}, so it {work} in float32")
    return kl <= LARGEST_KL

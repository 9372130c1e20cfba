"""Perplexity and KL of an exported folder, by stock transformers and none of our scoring."""

from pathlib import Path

import torch
from torch.nn.functional import kl_div, nll_loss
from transformers import AutoModelForCausalLM


@torch.no_grad()
def score_folder(folder: Path, original: str, windows: torch.Tensor) -> dict[str, float]:
    final = AutoModelForCausalLM.from_pretrained(folder)
    source = AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    loss = divergence = 0.0
    for window in windows:
        ours, theirs = (m(window[None]).logits[0, :-1].log_softmax(-1) for m in (final, source))
        loss += float(nll_loss(ours, window[1:])) / len(windows)
        divergence += float(kl_div(ours, theirs, log_target=True, reduction="batchmean")) / len(
            windows
        )
    return {"perplexity": float(torch.tensor(loss).exp()), "kl": divergence}

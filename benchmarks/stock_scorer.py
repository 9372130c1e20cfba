"""Perplexity and KL by stock transformers, and none of our scoring."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import kl_div, nll_loss
from transformers import AutoModelForCausalLM


class StockScorer:
    """Keeps the original's log-probabilities: 1.6 GB on the standard protocol."""

    def __init__(self, original: str, windows: Tensor) -> None:
        self._name, self._windows = original, windows
        self._original = list(self._log_probs(self._load_original()))

    def _load_original(self) -> Any:
        return AutoModelForCausalLM.from_pretrained(self._name, dtype=torch.float32)

    @torch.no_grad()
    def _log_probs(self, model: Any) -> Iterator[Tensor]:
        for window in self._windows:
            yield model(window[None]).logits[0, :-1].log_softmax(-1)

    def score_folder(self, folder: Path) -> dict[str, float]:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        if hasattr(model, "ct_decompress_hook"):  # It unpacks FP4 to bfloat16, whatever is asked.
            model.hf_quantizer.compressor.decompress_model(model)
        return self._score(torch.nn.Module.float(model))

    def score_weights(self, weights: Mapping[str, Tensor]) -> dict[str, float]:
        model = self._load_original()
        model.load_state_dict(weights)
        return self._score(model)

    def _score(self, model: Any) -> dict[str, float]:
        losses, divergences = [], []
        rows = zip(self._windows, self._log_probs(model), self._original, strict=True)
        for window, ours, theirs in rows:
            losses.append(nll_loss(ours, window[1:]))
            divergences.append(kl_div(ours, theirs, log_target=True, reduction="batchmean"))
        perplexity, kl = torch.stack(losses).mean().exp(), torch.stack(divergences).mean()
        return {"perplexity": float(perplexity), "kl": float(kl)}

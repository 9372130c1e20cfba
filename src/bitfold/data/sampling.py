"""Training text that the original model writes itself, as in LLM-QAT (Liu et al. 2023)."""

import math
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from bitfold.config.jobs import TokenizeJob
from bitfold.console import progress
from bitfold.models.graph import Model, device_of
from bitfold.models.head import draw_tokens
from bitfold.models.lazy import to_device
from bitfold.models.load import best_device

TOKENS_AT_ONCE = 1 << 14  # which bounds the KV cache


def sampled_documents(model: Model, tokenizer: Any, job: TokenizeJob) -> Iterator[str]:
    """Samples of seq_len tokens from the start of a document, cut wherever the model ends one."""
    start = tokenizer.bos_token_id if job.model.add_bos else tokenizer.eos_token_id
    model = to_device(model, best_device())
    generator = torch.Generator().manual_seed(job.seed)
    draws = torch.rand(math.ceil(job.self_tokens / job.seq_len), job.seq_len, generator=generator)
    special = set(tokenizer.all_special_ids)
    for batch in draws.split(max(1, TOKENS_AT_ONCE // job.seq_len)):
        for row in sample(model, start, batch, len(tokenizer)).tolist():
            for is_special, run in groupby(row, special.__contains__):
                if not is_special:
                    yield tokenizer.decode(list(run), clean_up_tokenization_spaces=False)


def sample(model: Model, start: int, draws: Tensor, vocabulary: int) -> Tensor:
    """A token for each uniform draw, at temperature 1."""
    remaining = iter(progress(draws.T, "Sampling", "token"))

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        drawn = draw_tokens(logits[:, :vocabulary].softmax(-1), next(remaining))
        return torch.zeros_like(logits).scatter_(1, drawn[:, None], 1.0)

    # The model's own settings would add penalties, and stop at its end token.
    model.generation_config = GenerationConfig(max_new_tokens=draws.shape[1], use_cache=True)
    first = torch.full((len(draws), 1), start, device=device_of(model))
    tokens: Tensor = model.generate(
        first, attention_mask=torch.ones_like(first), logits_processor=[choose]
    )
    return tokens[:, 1:].cpu()

"""Sample training text from the original model, as in LLM-QAT (Liu et al. 2023)."""

import math
from collections.abc import Iterator
from itertools import cycle, groupby, islice
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from bitfold.config.jobs import TokenizeJob
from bitfold.console import progress
from bitfold.data.builtin import mixed_documents
from bitfold.devices import best_device
from bitfold.models.graph import Model, device_of
from bitfold.models.head import draw_tokens
from bitfold.models.lazy import to_device

TOKENS_AT_ONCE = 1 << 14  # which bounds the KV cache
OPENING_TOKENS = 12
# Left to itself, a model writes little but the commonest kind of its training text.
TURNS = ("prose", "code", "prose", "sums", "prose", "chat", "prose", "languages")


def openings(tokenizer: Any, count: int, length: int) -> list[list[int]]:
    """Return the first tokens of `count` documents of builtin:mix, taking the kinds in turn."""
    documents = {kind: cycle(mixed_documents(kind)) for kind in TURNS}
    texts = [next(documents[kind]) for kind in islice(cycle(TURNS), count)]
    return [ids[:length] for ids in tokenizer(texts, add_special_tokens=False)["input_ids"]]


def sampled_documents(model: Model, tokenizer: Any, job: TokenizeJob) -> Iterator[str]:
    """Yield documents that the model writes.

    Each sample has seq_len tokens, starts a document, and is cut wherever the model ends one.
    """
    start = tokenizer.bos_token_id if job.model.add_bos else tokenizer.eos_token_id
    model = to_device(model, best_device())
    generator = torch.Generator().manual_seed(job.seed)
    count = math.ceil(job.self_tokens / job.seq_len)
    opening_length = min(OPENING_TOKENS, job.seq_len // 2)
    prompts = torch.tensor([[start, *ids] for ids in openings(tokenizer, count, opening_length)])
    draws = torch.rand(count, job.seq_len - opening_length, generator=generator)
    special = set(tokenizer.all_special_ids)
    batch_size = max(1, TOKENS_AT_ONCE // job.seq_len)
    for batch in zip(prompts.split(batch_size), draws.split(batch_size), strict=True):
        for row in sample(model, *batch, len(tokenizer)).tolist():
            for is_special, run in groupby(row, special.__contains__):
                if not is_special:
                    yield tokenizer.decode(list(run), clean_up_tokenization_spaces=False)


def sample(model: Model, prompts: Tensor, draws: Tensor, vocabulary: int) -> Tensor:
    """Continue the prompts at temperature 1, by one token for each uniform draw.

    Return the prompts, without their first token, followed by the new tokens.
    """
    remaining = iter(progress(draws.T, "Sampling", "token"))

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        drawn = draw_tokens(logits[:, :vocabulary].softmax(-1), next(remaining))
        return torch.zeros_like(logits).scatter_(1, drawn[:, None], 1.0)

    # The model's own settings would add penalties, and stop at its end token.
    model.generation_config = GenerationConfig(max_new_tokens=draws.shape[1], use_cache=True)
    input_ids = prompts.to(device_of(model))
    tokens: Tensor = model.generate(
        input_ids, attention_mask=torch.ones_like(input_ids), logits_processor=[choose]
    )
    return tokens[:, 1:].cpu()

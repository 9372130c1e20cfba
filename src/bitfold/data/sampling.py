"""Training text that the original model writes itself, as in LLM-QAT (Liu et al. 2023)."""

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
    """The first tokens of the built-in mix's documents, of one kind after another."""
    documents = {kind: cycle(mixed_documents(kind)) for kind in TURNS}
    texts = [next(documents[kind]) for kind in islice(cycle(TURNS), count)]
    return [ids[:length] for ids in tokenizer(texts, add_special_tokens=False)["input_ids"]]


def sampled_documents(model: Model, tokenizer: Any, job: TokenizeJob) -> Iterator[str]:
    """Samples of seq_len tokens that each open a document, cut wherever the model ends one."""
    start = tokenizer.bos_token_id if job.model.add_bos else tokenizer.eos_token_id
    model = to_device(model, best_device())
    generator = torch.Generator().manual_seed(job.seed)
    count, given = math.ceil(job.self_tokens / job.seq_len), min(OPENING_TOKENS, job.seq_len // 2)
    prompts = torch.tensor([[start, *ids] for ids in openings(tokenizer, count, given)])
    draws = torch.rand(count, job.seq_len - given, generator=generator)
    special, size = set(tokenizer.all_special_ids), max(1, TOKENS_AT_ONCE // job.seq_len)
    for batch in zip(prompts.split(size), draws.split(size), strict=True):
        for row in sample(model, *batch, len(tokenizer)).tolist():
            for is_special, run in groupby(row, special.__contains__):
                if not is_special:
                    yield tokenizer.decode(list(run), clean_up_tokenization_spaces=False)


def sample(model: Model, prompts: Tensor, draws: Tensor, vocabulary: int) -> Tensor:
    """Each prompt after its first token, and a token for each uniform draw, at temperature 1."""
    remaining = iter(progress(draws.T, "Sampling", "token"))

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        drawn = draw_tokens(logits[:, :vocabulary].softmax(-1), next(remaining))
        return torch.zeros_like(logits).scatter_(1, drawn[:, None], 1.0)

    # The model's own settings would add penalties, and stop at its end token.
    model.generation_config = GenerationConfig(max_new_tokens=draws.shape[1], use_cache=True)
    first = prompts.to(device_of(model))
    tokens: Tensor = model.generate(
        first, attention_mask=torch.ones_like(first), logits_processor=[choose]
    )
    return tokens[:, 1:].cpu()

"""The original model as a source of text. What it writes is kept for later runs."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import count, cycle, groupby, islice
from typing import Any

import torch

from bitfold.data.builtin import mixed_documents
from bitfold.devices import (
    KV_CACHE_BYTES,
    SPARE_FOR_WRITING,
    best_device,
    cache_bytes,
    has_bfloat16,
    traits,
)
from bitfold.files import hash_values
from bitfold.machine import collect_garbage
from bitfold.models.chat import stop_tokens
from bitfold.models.graph import Model
from bitfold.models.lazy import to_device, with_bfloat16_products
from bitfold.models.precision import bears_bfloat16
from bitfold.models.sampling import Sample, Script, sample, tokens_at_once
from bitfold.store import JsonStore

OPENING_TOKENS = 12
DOCUMENTS_PER_ROW = 8
LONGEST_DOCUMENT = 256
# Left to itself, a model writes little but the commonest kind of its training text.
KINDS = ("prose", "code", "prose", "languages", "sums", "prose", "code", "chat", "languages")


class Sampler:
    """Samples from a model that is opened only if the store lacks the rows."""

    def __init__(
        self,
        open_model: Callable[[], Model],
        tokenizer: Any,
        config: Any,
        weights: int,
        store: JsonStore,
        memory_gb: float | None = None,
    ) -> None:
        self.tokenizer, self._open, self._config, self._store = tokenizer, open_model, config, store
        self._memory_gb, self._device = memory_gb, best_device()
        self._cache_bytes = cache_bytes(self._device, weights)
        # A CPU is slower at attention in bfloat16, and a GPU many times faster.
        self._autocasts = self._device.type == "cuda" and has_bfloat16(self._device)
        self._model: Model = None
        self._use_bfloat16: bool | None = None  # for which that model was prepared
        self._in_bfloat16 = False  # whether it bore that

    def rows(self, scripts: Sequence[Script], length: int, use_bfloat16: bool) -> list[Sample]:
        """`use_bfloat16` allows it, where it is fast and harmless."""
        rows = []
        for batch in self._batches(scripts, length, use_bfloat16):
            key = hash_values(list(map(asdict, batch)), length, use_bfloat16)[:32]
            stored = self._store.get(key, partial(self._sample, batch, length, use_bfloat16))
            rows += [Sample(**row) for row in stored]
        return rows

    def _batches(
        self, scripts: Sequence[Script], length: int, in_bfloat16: bool
    ) -> Iterator[Sequence[Script]]:
        in_16_bits = in_bfloat16 and self._autocasts
        return batches(scripts, length, self._config, self._cache_bytes, in_16_bits)

    def _sample(self, scripts: Sequence[Script], length: int, use_bfloat16: bool) -> list[Any]:
        if use_bfloat16 != self._use_bfloat16:
            self._prepare(scripts[0], use_bfloat16)
        with torch.autocast(
            self._device.type, torch.bfloat16, self._in_bfloat16 and self._autocasts
        ):
            # A model that needs float32 after all has room for fewer rows.
            parts = self._batches(scripts, length, self._in_bfloat16)
            rows = [row for p in parts for row in answer(self._model, self.tokenizer, p, length)]
        return list(map(asdict, rows))

    def _prepare(self, trial: Script, use_bfloat16: bool) -> None:
        self._model, self._use_bfloat16 = None, None
        collect_garbage()
        device, inputs = self._device, {"input_ids": torch.tensor(trial.prompts[:1])}
        model = self._open().to(device)
        self._in_bfloat16 = (
            use_bfloat16 and has_bfloat16(device) and bears_bfloat16(model, inputs, "writes text")
        )
        place = with_bfloat16_products if self._in_bfloat16 else to_device
        # A weight that a GPU does not hold is read again for every token, so it holds all it can.
        spare = None if traits(device).shares_memory else self._cache_bytes + SPARE_FOR_WRITING
        self._model = place(model, device, self._memory_gb, spare=spare)
        self._use_bfloat16 = use_bfloat16


def answer(model: Model, tokenizer: Any, scripts: Sequence[Script], length: int) -> list[Sample]:
    stops = stop_tokens(model.generation_config, tokenizer)
    return sample(model, scripts, length, stops, len(tokenizer))


def batches(
    scripts: Sequence[Script],
    length: int,
    config: Any,
    cache_bytes: float = KV_CACHE_BYTES,
    in_16_bits: bool = False,
) -> Iterator[Sequence[Script]]:
    """Split the scripts evenly, into as few batches as the KV cache allows."""
    if not scripts:
        return
    most = max(1, tokens_at_once(config, cache_bytes, in_16_bits) // length)
    parts = math.ceil(len(scripts) / most)
    for part in range(parts):
        yield scripts[part * len(scripts) // parts : (part + 1) * len(scripts) // parts]


def continuations(tokenizer: Any, start: int, seed: int) -> Iterator[Script]:
    """Yield rows in which the model continues the openings of built-in documents, without end.

    This is how LLM-QAT (Liu et al. 2023) gets its text. `start` is the token before a document.
    """
    encode = partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    by_kind = {kind: [encode(text) for text in mixed_documents(kind)] for kind in KINDS}
    for row in count():
        # Few documents fit in a row, so each row starts at another kind.
        kinds = islice(cycle(KINDS), row, row + DOCUMENTS_PER_ROW)
        chosen = [by_kind[k][(row + 7 * at) % len(by_kind[k])] for at, k in enumerate(kinds)]
        first, *later = (document[:OPENING_TOKENS] for document in chosen)
        script = Script([[start, *first], *later], (seed << 20) - (1 << 19) + row)
        yield replace(script, longest_answer=LONGEST_DOCUMENT, closing=[tokenizer.eos_token_id])


def documents_in(rows: Sequence[Sample], tokenizer: Any) -> Iterator[str]:
    """Yield the text of the rows, cut wherever the model ends a document."""
    special = set(tokenizer.all_special_ids)
    for row in rows:
        for is_special, run in groupby(row.tokens, special.__contains__):
            if not is_special:
                yield tokenizer.decode(list(run), clean_up_tokenization_spaces=False)

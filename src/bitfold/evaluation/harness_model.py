"""The model that lm-eval calls."""

from typing import Any

import torch
from lm_eval.models.huggingface import HFLM

from bitfold.console import progress
from bitfold.data.batches import collate
from bitfold.models.head import Head, hidden_states, log_softmax_

# The two texts, the context's tokens, and the continuation's.
Request = tuple[Any, list[int], list[int]]


class HarnessModel(HFLM):
    """lm-eval's HFLM, with the head run only on the tokens that are scored.

    HFLM holds a whole batch's logits, though most tasks score only a word or two.
    """

    @torch.no_grad()
    def _loglikelihood_tokens(
        self, requests: list[Request], disable_tqdm: bool = False, override_bs: int | None = None
    ) -> list[tuple[float, bool]]:
        if self.backend != "causal":
            return list(super()._loglikelihood_tokens(requests, disable_tqdm, override_bs))
        # Choices that differ only in their last token share a forward pass.
        requests_by_row: dict[tuple[int, ...], list[int]] = {}
        for index, (_, context, continuation) in enumerate(requests):
            if not context or not 0 < len(continuation) <= self.max_length:
                raise ValueError(
                    f"a request needs a context, and 1 to {self.max_length} tokens to score"
                )
            row = (context + continuation)[-self.max_length - 1 : -1]
            requests_by_row.setdefault(tuple(row), []).append(index)
        rows = sorted(requests_by_row, key=len, reverse=True)
        head = Head.of(self.model)
        results = {}
        starts = range(0, len(rows), self.batch_size)
        for start in starts if disable_tqdm else progress(starts, "Tasks", "batch"):
            batch_rows = rows[start : start + self.batch_size]
            batch = collate([(list(row), None) for row in batch_rows], self.model.config)
            states = hidden_states(self.model, batch.to(self.device).inputs)
            asked = [
                (index, row_states[: len(row)])
                for row, row_states in zip(batch_rows, states, strict=True)
                for index in requests_by_row[row]
            ]
            counts = [len(requests[index][2]) for index, _ in asked]
            hidden = torch.cat(
                [row_states[-count:] for (_, row_states), count in zip(asked, counts, strict=True)]
            )
            tokens = [token for index, _ in asked for token in requests[index][2]]
            figures = _score(head, hidden, torch.tensor(tokens, device=hidden.device))
            for (index, _), scores in zip(asked, figures.cpu().split(counts), strict=True):
                results[index] = float(scores[:, 0].sum()), bool(scores[:, 1].all())
        return [results[index] for index in range(len(requests))]


def _score(head: Head, hidden: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """Return [tokens, 2]: each token's log-probability, and whether it is the likeliest."""
    figures = []
    size = head.tokens_per_chunk
    for states, targets in zip(hidden.split(size), tokens.split(size), strict=True):
        log_probs = log_softmax_(head(states))
        target_log_probs = log_probs.gather(1, targets[:, None])[:, 0]
        is_likeliest = log_probs.argmax(-1) == targets
        figures.append(torch.stack([target_log_probs, is_likeliest.float()], 1))
    return torch.cat(figures)

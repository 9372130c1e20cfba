"""Collate token rows into batches, and order the batches for training."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitfold.data.store import IGNORED, TokenRow, TokenRows
from bitfold.devices import traits
from bitfold.errors import BitfoldError

BATCHES_SORTED_TOGETHER = 50
LENGTH_BAND = 1.4  # rows within this factor of each other count as equally long


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Tensor]
    targets: Tensor  # [rows, length]: the token that each output should predict, or IGNORED

    @property
    def scored(self) -> Tensor:
        return self.targets != IGNORED

    def to(self, device: torch.device) -> "Batch":
        inputs = {name: tensor.to(device) for name, tensor in self.inputs.items()}
        return Batch(inputs, self.targets.to(device))


def _padded(rows: list[list[int]], filler: int) -> Tensor:
    longest = max(map(len, rows))
    return torch.tensor([row + [filler] * (longest - len(row)) for row in rows])


def check_tokens(rows: Iterable[list[int]], config: Any) -> None:
    """Raise if a token has no embedding, as when the tokenizer has added tokens of its own."""
    if (token := max(map(max, rows))) >= config.get_text_config().vocab_size:
        raise BitfoldError(f"the text holds token {token}, which the model has no embedding for")


def collate(rows: list[TokenRow], config: Any) -> Batch:
    """Return the rows as one batch, padded on the right.

    Labels follow position, not token, so the pad token and the end token may be the same.
    """
    check_tokens((part for row in rows for part in row if part), config)
    if not config.is_encoder_decoder:
        # No attention mask: under causal attention no real token sees the padding.
        targets = [[*(labels or ids)[1:], IGNORED] for ids, labels in rows]
        return Batch({"input_ids": _padded([ids for ids, _ in rows], 0)}, _padded(targets, IGNORED))
    # Plain text: the encoder reads the first half, and the decoder continues.
    pairs = [
        (ids, labels) if labels else (ids[: len(ids) // 2], ids[len(ids) // 2 :])
        for ids, labels in rows
    ]
    start = config.decoder_start_token_id
    inputs = {
        "input_ids": _padded([source for source, _ in pairs], 0),
        "attention_mask": _padded([[1] * len(source) for source, _ in pairs], 0),
        "decoder_input_ids": _padded([[start, *target[:-1]] for _, target in pairs], 0),
    }
    return Batch(inputs, _padded([target for _, target in pairs], IGNORED))


def inference_batches(
    rows: Iterable[TokenRow], config: Any, device: torch.device, padding: bool = True
) -> Iterator[Batch]:
    """Yield batches of consecutive rows, each large enough to keep the device busy.

    Without `padding`, the rows of a batch have one length: calibration must see no padding.
    """
    budget = traits(device).tokens_per_batch
    pending: list[TokenRow] = []
    for row in rows:
        shapes = {(len(ids), len(labels or ())) for ids, labels in [*pending, row]}
        too_many = (len(pending) + 1) * max(shapes)[0] > budget
        if pending and (too_many or (not padding and len(shapes) > 1)):
            yield collate(pending, config).to(device)
            pending = []
        pending.append(row)
    if pending:
        yield collate(pending, config).to(device)


def epoch_batches(rows: TokenRows, batch_size: int, seed: int, epoch: int) -> list[list[int]]:
    """Return the row indices of each batch of an epoch, with rows of similar length together.

    The seed and the epoch alone decide the random order, so that a run can resume.
    """
    rng = np.random.default_rng([seed, epoch])
    order = rng.permutation(len(rows))
    lengths = rows.lengths()
    pool_size = batch_size * BATCHES_SORTED_TOGETHER
    for start in range(0, len(order), pool_size):
        pool = order[start : start + pool_size]
        # Sort only roughly: where length gives the answer away, a batch would hold one answer.
        bands = np.log(lengths[pool] / lengths[pool].min()) // np.log(LENGTH_BAND)
        pool[:] = pool[np.argsort(bands, kind="stable")]
    batches = [order[at : at + batch_size].tolist() for at in range(0, len(order), batch_size)]
    return [batches[index] for index in rng.permutation(len(batches))]

"""Token rows to tensors, and the order in which training meets them."""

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
    """A tokenizer may have added tokens past the model's embeddings."""
    if (token := max(map(max, rows))) >= config.get_text_config().vocab_size:
        raise BitfoldError(f"the text holds token {token}, which the model has no embedding for")


def collate(rows: list[TokenRow], config: Any) -> Batch:
    """Pad on the right. Labels follow position, not token, so pad and end may be one token."""
    check_tokens((part for row in rows for part in row if part), config)
    if not config.is_encoder_decoder:
        # No attention mask: under causal attention no real token sees the padding.
        targets = [[*(labels or ids)[1:], IGNORED] for ids, labels in rows]
        return Batch({"input_ids": _padded([ids for ids, _ in rows], 0)}, _padded(targets, IGNORED))
    # Plain text: the encoder reads the first half, and the decoder continues.
    pairs = [(i, t) if t else (i[: len(i) // 2], i[len(i) // 2 :]) for i, t in rows]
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
    """Consecutive rows, as many as keep the device busy. Calibration must see no padding."""
    budget = traits(device).tokens_per_batch
    held: list[TokenRow] = []
    for row in rows:
        shapes = {(len(ids), len(labels or ())) for ids, labels in [*held, row]}
        too_many = (len(held) + 1) * max(shapes)[0] > budget
        if held and (too_many or (not padding and len(shapes) > 1)):
            yield collate(held, config).to(device)
            held = []
        held.append(row)
    if held:
        yield collate(held, config).to(device)


def epoch_batches(rows: TokenRows, batch_size: int, seed: int, epoch: int) -> list[list[int]]:
    """One epoch's row indices: a function of the seed alone, so that a run can resume."""
    rng = np.random.default_rng([seed, epoch])
    order, lengths = rng.permutation(len(rows)), rows.lengths()
    span = batch_size * BATCHES_SORTED_TOGETHER
    for start in range(0, len(order), span):
        pool = order[start : start + span]
        # Only roughly: where length gives the answer away, a batch would hold one answer.
        bands = np.log(lengths[pool] / lengths[pool].min()) // np.log(LENGTH_BAND)
        pool[:] = pool[np.argsort(bands, kind="stable")]
    batches = [order[at : at + batch_size].tolist() for at in range(0, len(order), batch_size)]
    return [batches[index] for index in rng.permutation(len(batches))]

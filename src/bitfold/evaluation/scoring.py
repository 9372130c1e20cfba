"""Measure perplexity, KL and top-1 agreement, in memory that does not grow with the split."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from bitfold.config.jobs import ModelRef, Windows
from bitfold.console import progress
from bitfold.data.batches import inference_batches
from bitfold.data.store import CHAT_TESTS, IGNORED, MAIN_TEST, TokenFiles, TokenRow, TokenRows
from bitfold.errors import BitfoldError
from bitfold.files import Metrics, hash_file, hash_values, read_json
from bitfold.models.graph import Model, device_of
from bitfold.models.head import Head, hidden_states, log_softmax_


class TestSet:
    """Windows of test text, or supervised rows of which only the targets are scored."""

    __test__ = False

    def __init__(self, files: TokenFiles, name: str, windows: Windows) -> None:
        self._path = files.test(name) if files.test(name).exists() else files.test()
        self._rows = TokenRows(self._path)
        self._windows, self._files = windows, files
        self.name = name
        self._stride = windows.stride or windows.seq_len
        available = len(self._rows)
        if self._rows.is_text:
            tokens = int(self._rows.lengths().sum())
            if tokens < windows.seq_len:
                raise BitfoldError(
                    f"the {name} text has {tokens} tokens, fewer than one window of "
                    f"{windows.seq_len}. Add text, or lower perplexity.seq_len."
                )
            available = (tokens - windows.seq_len) // self._stride + 1
        self._count = min(windows.max_windows or available, available)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[TokenRow]:
        if not self._rows.is_text:
            yield from (self._rows[index] for index in range(self._count))
            return
        length = self._windows.seq_len
        stream: list[int] = []
        chunks = (self._rows[index][0] for index in range(len(self._rows)))
        bos = self._rows[0][0][:1] if self._windows.add_bos else []  # The text starts with it.
        for window in range(self._count):
            while len(stream) < length:
                stream += next(chunks)
            # Tokens that an earlier window has scored are only context.
            context = length - self._stride if window else 0
            labels = [IGNORED] * context + stream[context:length] if context else None
            # As in llama-perplexity, BOS takes the place of the first token, which is not scored.
            yield bos + stream[len(bos) : length], labels
            del stream[: self._stride]

    def protocol(self, ref: ModelRef) -> Metrics:
        """Return how the figures were measured. Two figures compare only if all of it is equal."""
        windowing = {"seq_len": self._windows.seq_len, "stride": self._stride}
        if self._windows.add_bos:
            windowing["bos_in_each_window"] = True
        text = {"tokens_sha256": hash_file(self._path)[:16]}
        if self.name == CHAT_TESTS[0]:  # Another CPU may draw a few other tokens.
            text = {"prompts_sha256": hash_values(read_json(self._files.chat)["scripts"])[:16]}
        return {
            "model": ref.name,
            **text,
            "scored": "windows" if self._rows.is_text else "targets",
            **(windowing if self._rows.is_text else {}),
            "windows": self._count,
            "add_bos": ref.add_bos,
            "dtype": "float32",
        }

    @property
    def seq_len(self) -> int:
        return self._windows.seq_len if self._rows.is_text else int(self._rows.lengths().max())


@dataclass
class Mean:
    """A running mean per token, with its standard error.

    The error is taken over windows, since the tokens of one window are correlated.
    """

    windows: int = 0
    tokens: float = 0.0
    total: float = 0.0
    _tokens_squared: float = 0.0
    _total_squared: float = 0.0
    _cross: float = 0.0

    def add(self, window: Tensor) -> None:
        total, tokens = float(window.double().sum()), len(window)
        self.windows += 1
        self.tokens += tokens
        self.total += total
        self._tokens_squared += tokens**2
        self._total_squared += total**2
        self._cross += total * tokens

    @property
    def value(self) -> float:
        return self.total / self.tokens

    @property
    def stderr(self) -> float:
        mean = self.value
        spread = self._total_squared - 2 * mean * self._cross + mean**2 * self._tokens_squared
        return math.sqrt(max(spread, 0.0) * self.windows / (self.windows - 1)) / self.tokens


@dataclass(frozen=True)
class Reference:
    """The original model, as its head and a file of its hidden states at the scored tokens."""

    head: Head
    states: BinaryIO

    def log_probs(self, tokens: int) -> Tensor:
        hidden_size = self.head.weight.shape[1]
        values = np.fromfile(self.states, "<f4", tokens * hidden_size)
        if len(values) < tokens * hidden_size:
            raise BitfoldError("the baseline does not match the test set. Run its stage again.")
        hidden = torch.from_numpy(values).view(tokens, hidden_size).to(self.head.weight.device)
        return log_softmax_(self.head(hidden))


@torch.no_grad()
def score(
    model: Model, test: TestSet, record: BinaryIO | None = None, reference: Reference | None = None
) -> Metrics:
    """Score a model, and either record its hidden states or compare it with recorded ones."""
    head = Head.of(model)
    means = [Mean() for _ in range(4 if reference else 1)]
    rows = progress(test, "Perplexity", "window", len(test))
    for batch in inference_batches(rows, model.config, device_of(model)):
        hidden = hidden_states(model, batch.inputs)[batch.scored]
        targets = batch.targets[batch.scored]
        if record:
            record.write(hidden.cpu().numpy().astype("<f4").tobytes())
        size = head.tokens_per_chunk
        chunks = zip(hidden.split(size), targets.split(size), strict=True)
        figures = torch.cat([_per_token(head(h), t, reference) for h, t in chunks], 1).cpu()
        for mean, values in zip(means, figures, strict=True):
            for window in values.split(batch.scored.sum(1).tolist()):
                mean.add(window)

    perplexity = float(torch.tensor(means[0].value, dtype=torch.float64).exp())
    metrics: Metrics = {"perplexity": perplexity}
    if len(test) > 1:
        metrics["perplexity_stderr"] = perplexity * means[0].stderr
    for name, mean in zip(("kl", "top1_agreement"), means[1:], strict=False):
        metrics[name] = mean.value
        if len(test) > 1:
            metrics[f"{name}_stderr"] = mean.stderr
    if reference:
        # The losses are compared token by token, so the error leaves out how hard each window is.
        ratio = float(torch.tensor(means[3].value, dtype=torch.float64).exp())
        metrics["perplexity_change"] = ratio - 1
        if len(test) > 1:
            metrics["perplexity_change_stderr"] = ratio * means[3].stderr
    return metrics | {"tokens": int(means[0].tokens), "seq_len": test.seq_len}


def _per_token(logits: Tensor, targets: Tensor, reference: Reference | None) -> Tensor:
    """Return [figures, tokens]: the loss and, with a reference, KL, agreement and added loss."""
    log_probs = log_softmax_(logits)
    figures = [-log_probs.gather(1, targets[:, None])[:, 0]]
    if reference:
        original = reference.log_probs(len(targets))
        agrees = original.max(-1).indices == log_probs.max(-1).indices
        added_loss = figures[0] + original.gather(1, targets[:, None])[:, 0]
        divergence = log_probs.neg_().add_(original).mul_(original.exp_()).sum(-1)
        figures += [divergence, agrees.float(), added_loss]
    return torch.stack(figures)


def score_recording(model: Model, tests: list[TestSet], states: Path) -> dict[str, Metrics]:
    """Return the metrics by test set, and write the model's hidden states into `states`."""
    states.mkdir(exist_ok=True)
    figures = {}
    for test in tests:
        with (states / f"{test.name}.f32").open("wb") as record:
            figures[test.name] = score(model, test, record)
    return figures


def score_against(
    model: Model, tests: list[TestSet], head: Head, states: Path
) -> dict[str, Metrics]:
    """Return the metrics by test set, compared with the model that gave `head` and `states`."""
    figures = {}
    for test in tests:
        with (states / f"{test.name}.f32").open("rb") as recorded:
            figures[test.name] = score(model, test, reference=Reference(head, recorded))
    return figures


def nest(by_name: dict[str, Metrics]) -> Metrics:
    """Return the main test set's figures, with those of the others under `chat` and `extra`."""
    others = {name: figures for name, figures in by_name.items() if name != MAIN_TEST}
    chat = others.pop(CHAT_TESTS[0], {})
    chat = chat | {n.removeprefix("chat-"): others.pop(n) for n in CHAT_TESTS if n in others}
    sections = {"chat": chat, "extra": others}
    return by_name[MAIN_TEST] | {name: figures for name, figures in sections.items() if figures}

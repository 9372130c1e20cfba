"""The tokenize stage."""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any

from bitfold.config.jobs import OwnText, TokenizeJob
from bitfold.data.encoding import Encoder
from bitfold.data.store import TokenFiles, TokenRow, first_tokens, tokens_in, write_rows
from bitfold.data.tokenizing import write_splits
from bitfold.files import Metrics
from bitfold.models.hub import load_tokenizer
from bitfold.run.workspace import Workspace


def run(job: TokenizeJob, workspace: Workspace) -> Metrics:
    limits, files = workspace.read_limits(), TokenFiles(workspace.output)
    job = job.model_copy(update={"row_len": limits.row_len or job.row_len})
    encoder = Encoder(load_tokenizer(job.model), job.model.add_bos, job.seq2seq)
    writer = _Writer(job, encoder, workspace)
    calibration: list[TokenRow] = []
    counts: Metrics = {}

    def calibrate(train: Iterator[TokenRow]) -> list[TokenRow]:
        """Choose the calibration rows. Return the starts of the model's chats, to distil on."""
        if not (text := job.calibration):
            return []
        tokens = text.tokens or limits.calibration_tokens or 0
        if text.from_train:
            calibration.extend(first_tokens(train, tokens // 2 if text.own else tokens))
        counts["tokens_from_train"] = tokens_in(calibration)
        if not text.own:
            return []
        chats, others = writer.windows(text.own, max(tokens - tokens_in(calibration), tokens // 2))
        calibration.extend((window, None) for window in chats + others)
        counts["tokens_of_chats"] = sum(map(len, chats))
        return [(window[: job.seq_len], None) for window in chats if text.trains_on_chats]

    metrics = write_splits(job, encoder.tokenizer, writer.documents(), files, calibrate)
    write_rows(files.calibration, calibration)
    if job.chat:
        from bitfold.data.chat_tests import write_chat_tests

        write_chat_tests(job.chat, encoder, writer.sampler, files)
    if job.calibration:
        metrics["calibration"] = {
            "rows": len(calibration),
            "tokens": tokens_in(calibration),
        } | counts
    return metrics


class _Writer:
    """The model's own text. Nothing imports torch until some is asked for."""

    def __init__(self, job: TokenizeJob, encoder: Encoder, workspace: Workspace) -> None:
        self._job, self._encoder, self._workspace = job, encoder, workspace

    @cached_property
    def sampler(self) -> Any:
        from bitfold.run.writing import open_sampler

        memory_gb = self._workspace.read_limits().memory_gb
        return open_sampler(self._job.model, self._encoder.tokenizer, self._workspace, memory_gb)

    def windows(self, own: OwnText, tokens: int) -> tuple[list[list[int]], list[list[int]]]:
        from bitfold.data.own_text import own_windows

        return own_windows(own, tokens, self._encoder, self.sampler, self._job.seed)

    def documents(self) -> Iterator[str]:
        """Yield the documents of the source `self`."""
        from bitfold.data.sampler import continuations, documents_in

        job, encoder = self._job, self._encoder
        scripts = continuations(encoder.tokenizer, (encoder.bos or encoder.eos)[0], job.seed + 1)
        wanted = list(islice(scripts, math.ceil(job.self_tokens / job.seq_len)))
        yield from documents_in(self.sampler.rows(wanted, job.seq_len, False), encoder.tokenizer)

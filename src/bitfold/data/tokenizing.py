"""From every split's sources to its token files."""

from collections.abc import Iterable
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np

from bitfold.config.jobs import TokenizeJob
from bitfold.console import notice
from bitfold.data.encoding import Encoder
from bitfold.data.last_word import last_word_items
from bitfold.data.splits import Split
from bitfold.data.store import MAIN_TEST, Spool, TokenFiles, write_rows
from bitfold.errors import BitfoldError
from bitfold.files import Metrics, write_json_lines

TEST_CHUNK = 4096
MOST_CLOZE_ITEMS = 5000

Questions = dict[str, dict[str, Any]]  # by the example's identity


def write_splits(
    job: TokenizeJob, tokenizer: Any, sampled: Iterable[str], files: TokenFiles
) -> Metrics:
    """`sampled` is the text of the source `self`."""
    encoder = Encoder(tokenizer, job.model.add_bos, job.seq2seq)
    train = Split(job, encoder, "data.train", job.train, job.rows, sampled)
    metrics, trained_on = _write_training(job, train, files)
    return metrics | write_tests(job, encoder, files, trained_on)


def write_tests(
    job: TokenizeJob, encoder: Encoder, files: TokenFiles, trained_on: set[str]
) -> Metrics:
    metrics: Metrics = {}
    for name, sources in job.tests.items():
        key = "data.test" if name == MAIN_TEST else f"perplexity.extra {name}"
        split = Split(job, encoder, key, sources)
        asked = _write_test(split, files, name)
        counts = _report(split)
        if split.format != "text":
            counts["also_in_train"] = leaked = len(asked & trained_on)
            if leaked:
                notice(f"{leaked} questions of {key} also occur in data.train")
        metrics[name if name == MAIN_TEST else f"test_{name}"] = counts
    return metrics


def _report(split: Split) -> Metrics:
    counts = split.counts
    if counts["rows_dropped"] or counts["rows_truncated"]:
        notice(
            f"{split.key}: of {counts['rows_read']} rows, {counts['rows_dropped']} were dropped "
            f"and {counts['rows_truncated']} truncated; the metrics of tokenize say why"
        )
    return {"format": split.format, **counts}


def _spool(split: Split, spool: Spool) -> tuple[list[str], Questions]:
    """Fill the spool. For supervised data, also return each row's identity and the questions."""
    identities: list[str] = []
    questions: Questions = {}
    if split.format == "text":
        for window in split.windows():
            spool.append(*window)
    else:
        for example, row in split.supervised(for_training=True):
            if row:
                spool.append(*row)
                identities.append(example.identity)
                if example.format == "cot":
                    questions[example.identity] = split.question(example)
    if not len(spool):
        raise BitfoldError(f"{split.key} does not fill one row of data.seq_len tokens")
    return identities, questions


def _write_training(job: TokenizeJob, train: Split, files: TokenFiles) -> tuple[Metrics, set[str]]:
    rng = np.random.default_rng(job.seed)
    metrics: Metrics = {}
    with closing(Spool(files.folder)) as spool, closing(Spool(files.folder)) as other:
        identities, questions = _spool(train, spool)
        order = rng.permutation(len(spool))
        if job.validation is None:
            # Rows that share a question stay together.
            groups = np.unique(identities, return_inverse=True)[1] if identities else None
            is_held = _hold_out(groups, order, job.validation_fraction)
            held, order, held_spool, held_identities = (
                order[is_held],
                order[~is_held],
                spool,
                identities,
            )
            counts: Metrics = {}
        else:
            validation = Split(job, train.encoder, "data.validation", job.validation)
            held_identities, questions = _spool(validation, other)
            held, held_spool, counts = rng.permutation(len(other)), other, _report(validation)
        write_rows(files.train, spool.read(order))
        write_rows(files.validation, held_spool.read(held))
    asked = dict.fromkeys(held_identities[index] for index in held) if questions else {}
    write_json_lines(files.validation_questions, (questions[key] for key in asked))
    metrics["train"] = {**_report(train), "rows": len(order)}
    metrics["validation"] = {**counts, "rows": len(held)}
    return metrics, set(identities)


def _hold_out(groups: np.ndarray | None, order: np.ndarray, fraction: float) -> np.ndarray:
    """Which places of `order` go to validation: the groups that come up first."""
    shuffled = order if groups is None else groups[order]
    first_seen = np.sort(np.unique(shuffled, return_index=True)[1])
    if len(first_seen) < 2:
        raise BitfoldError(
            "data.train gives a single row or question, so none can be held out. "
            "Add data, lower data.seq_len, or set data.validation."
        )
    count = min(max(1, round(fraction * len(first_seen))), len(first_seen) - 1)
    return np.isin(shuffled, shuffled[first_seen[:count]])


def _write_test(split: Split, files: TokenFiles, name: str) -> set[str]:
    questions: Questions = {}
    identities: set[str] = set()
    if split.format == "text":
        text, ids = split.joined_text()
        chunks = ((ids[at : at + TEST_CHUNK], None) for at in range(0, len(ids), TEST_CHUNK))
        write_rows(files.test(name), chunks)
    else:
        read = list(split.supervised(for_training=False))
        write_rows(files.test(name), (row for _, row in read if row))
        examples = [example for example, _ in read]
        identities = {example.identity for example in examples}
        questions = {e.identity: split.question(e) for e in examples if e.format == "cot"}
        text = " ".join(
            part
            for e in examples
            for part in (e.prompt, e.target, *(turn["content"] for turn in e.messages))
        )
    if name == MAIN_TEST:
        write_json_lines(files.questions, questions.values())
        write_json_lines(files.last_word, islice(last_word_items(text), MOST_CLOZE_ITEMS))
    return identities

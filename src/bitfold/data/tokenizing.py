"""Tokenize the sources of every split, and write the token files."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, groupby, islice
from typing import Any

import numpy as np

from bitfold.config.jobs import TokenizeJob
from bitfold.config.params import GENERAL
from bitfold.console import notice
from bitfold.data.encoding import Encoder
from bitfold.data.held_out import rows_to_test
from bitfold.data.last_word import last_word_items
from bitfold.data.overlap import Passages
from bitfold.data.splits import Split
from bitfold.data.store import (
    IGNORED,
    MAIN_TEST,
    Spool,
    TokenFiles,
    TokenRow,
    TokenRows,
    tokens_in,
    write_rows,
)
from bitfold.errors import BitfoldError, some
from bitfold.files import Metrics, write_json, write_json_lines

TEST_CHUNK = 4096
MOST_CLOZE_ITEMS = 5000
CLOZE_CHARACTERS = 1 << 22  # of the test text, from which the cloze items are taken
CHANCE = 0.01  # the share of a text's passages that any other of its kind may have too
PREVIEWED = 3

Questions = dict[str, dict[str, Any]]  # by the example's identity
Marked = list[tuple[str, bool]]  # a row's text in parts, each with whether it is learnt
# Is shown the shuffled training rows, once they have passed all checks. Returns more to train on.
Calibrate = Callable[[Iterator[TokenRow]], Sequence[TokenRow]]


@dataclass
class _Test:
    """The parts of a test split that are kept in order to look for it in the training data."""

    passages: Passages = field(default_factory=Passages)
    identities: set[str] = field(default_factory=set)
    start: list[str] = field(default_factory=list)
    characters: int = 0

    def watch(self, text: str) -> None:
        self.passages.add(text)
        if self.characters < CLOZE_CHARACTERS:
            self.start.append(text)
            self.characters += len(text)


def write_splits(
    job: TokenizeJob,
    tokenizer: Any,
    sampled: Iterable[str],
    files: TokenFiles,
    calibrate: Calibrate | None = None,
) -> Metrics:
    """Write the token files of every split, and return their metrics.

    `sampled` is the text of the source `self`. A job with no `train` writes only its tests.
    """
    encoder = Encoder(tokenizer, job.model.add_bos, job.seq2seq)
    tests: dict[str, _Test] = {}
    splits: dict[str, Split] = {}
    cloze_from = MAIN_TEST if MAIN_TEST in job.tests else GENERAL
    for name, sources in job.tests.items():
        if name == MAIN_TEST:
            key, label = "data.test", name
        else:
            key, label = f"perplexity.extra {name}", f"test_{name}"
        test = tests[label] = _Test()
        splits[label] = Split(job, encoder, key, sources, test.watch, enough=job.enough.get("test"))
        _write_test(splits[label], test, files, name, with_cloze=name == cloze_from)
    texts = [test.passages for label, test in tests.items() if splits[label].format == "text"]

    def look_for_tests(text: str) -> None:
        for passages in texts:
            passages.look_in(text)

    metrics: Metrics = {}
    if job.train:
        train = Split(
            job,
            encoder,
            "data.train",
            job.train,
            look_for_tests,
            job.rows,
            sampled,
            job.enough.get("train"),
        )
        metrics, trained_on = _write_training(job, train, list(splits.values()), files, calibrate)
        write_json(files.preview, marked_rows(files, encoder, PREVIEWED))
    else:
        _check_columns(list(splits.values()))
    for label, test in tests.items():
        metrics[label] = splits[label].report()
        if job.train:
            metrics[label] |= _leaked(splits[label].key, splits[label].format, test, trained_on)
    if job.train:
        sources = job.tests.get(MAIN_TEST, job.train)
        metrics[MAIN_TEST]["source"] = some(source.public().name for source in sources)
    return metrics


def _leaked(key: str, format: str, test: _Test, trained_on: set[str]) -> Metrics:
    if format != "text":
        count, total = len(test.identities & trained_on), len(test.identities)
        if count:
            notice(f"{count} questions of {key} also occur in data.train")
    else:
        count, total = len(test.passages.leaked), len(test.passages.all)
        if count > CHANCE * total:
            notice(
                f"{count} of {total} passages of {key} also occur in data.train, so its "
                "figures will look better than they are"
            )
    return {"also_in_train": count} | ({"overlap": count / total} if count > CHANCE * total else {})


def _check_columns(splits: list[Split]) -> None:
    """Raise if no split read a column that data.columns names.

    The splits may be in several formats, so a setting need serve only one of them.
    """
    obeyed = set[str]().union(*(split.reader.obeyed for split in splits))
    for role, name in splits[0].reader.named.items():
        if role not in obeyed:
            formats = " or ".join(dict.fromkeys(split.format for split in splits))
            has_column = any(name in split.reader.unused for split in splits)
            why = f"rows in the {formats} format have no {role}" if has_column else "no row has it"
            raise BitfoldError(f"data.columns.{role} is {name}, which was never read: {why}")


def marked_rows(files: TokenFiles, encoder: Encoder, count: int) -> list[Marked]:
    """Return the first training rows as text, in parts that are marked as learnt or not.

    An encoder-decoder's target follows its input.
    """

    def marked(ids: list[int], labels: list[int] | None) -> Marked:
        if encoder.seq2seq:
            cut = len(ids) // 2 if labels is None else len(ids)
            learnt = [False] * cut + [True] * len(labels or ids[cut:])
            ids = ids + (labels or [])
        else:  # No token predicts the first.
            learnt = [False, *(label != IGNORED for label in (labels or ids)[1:])]
        runs = groupby(zip(ids, learnt, strict=True), key=lambda pair: pair[1])
        decode = encoder.tokenizer.decode
        return [(decode([token for token, _ in run]), is_learnt) for is_learnt, run in runs]

    return [marked(*row) for row in TokenRows(files.train).first(count)]


def _spool(split: Split, spool: Spool, keeps_tail: bool = False) -> tuple[list[str], Questions]:
    """Fill the spool. For supervised data, also return each row's identity and the questions."""
    identities: list[str] = []
    questions: Questions = {}
    if split.format == "text":
        for window in split.windows(keeps_tail):
            spool.append(*window)
    else:
        for example, rows in split.supervised(for_training=True):
            for row in rows:
                spool.append(*row)
            identities += [example.identity] * len(rows)
            if rows and example.format == "cot":
                questions[example.identity] = split.question(example)
    if not len(spool):
        raise BitfoldError(f"{split.key} does not fill one row of data.seq_len tokens")
    return identities, questions


def _write_training(
    job: TokenizeJob,
    train: Split,
    tests: list[Split],
    files: TokenFiles,
    calibrate: Calibrate | None,
) -> tuple[Metrics, set[str]]:
    """Write the training and validation files. Return metrics, and data.train's identities."""
    rng = np.random.default_rng(job.seed)
    with closing(Spool(files.folder)) as spool, closing(Spool(files.folder)) as validation_spool:
        identities, questions = _spool(train, spool, job.keeps_tail)
        # The tail of a text stays last, so that it is not held out in place of a whole row.
        tails = int(train.format == "text" and train.counts["tokens"] % job.seq_len > 0)
        order = np.append(rng.permutation(len(spool) - tails), np.full(tails, len(spool) - 1))
        tested: Metrics = {}
        if MAIN_TEST not in job.tests:
            rows = rows_to_test(identities, len(spool) - tails)
            order = order[~np.isin(order, rows)]
            tested[MAIN_TEST] = _write_held_out(train, spool, rows, order, files)
            asked = dict.fromkeys(identities[index] for index in rows) if questions else {}
            write_json_lines(files.questions, (questions[key] for key in asked))
        validation = None
        if job.validation:
            validation = Split(
                job,
                train.encoder,
                "data.validation",
                job.validation,
                lambda _: None,
                enough=job.enough.get("validation"),
            )
            held_identities, questions = _spool(validation, validation_spool)
        _check_columns([train, *tests, *filter(None, [validation])])
        if validation is None:
            # Rows that share a question stay together.
            groups = np.unique(identities, return_inverse=True)[1] if identities else None
            is_held = _hold_out(groups, order, job.validation_fraction)
            held, order = order[is_held], order[~is_held]
            held_spool = spool
            held_identities = identities
        else:
            held = rng.permutation(len(validation_spool))
            held_spool = validation_spool
        more = calibrate(spool.read(order)) if calibrate else ()
        write_rows(files.train, chain(spool.read(order), more))
        write_rows(files.validation, held_spool.read(held))
    asked = dict.fromkeys(held_identities[index] for index in held) if questions else {}
    write_json_lines(files.validation_questions, (questions[key] for key in asked))
    metrics = {
        "train": {**train.report(), "rows": len(order)},
        "validation": {**(validation.report() if validation else {}), "rows": len(held)},
    }
    return metrics | tested, set(identities)


def _write_held_out(
    train: Split, spool: Spool, rows: np.ndarray, rest: np.ndarray, files: TokenFiles
) -> Metrics:
    """Write some rows of data.train as the test. Each is scored as it would have been learnt."""

    def labelled(ids: list[int], labels: list[int] | None) -> TokenRow:
        cut = len(ids) // 2
        return (ids[:cut], ids[cut:]) if train.job.seq2seq and not labels else (ids, labels or ids)

    held, test = list(spool.read(rows)), _Test()
    write_rows(files.test(), (labelled(*row) for row in held))
    if train.format == "text":  # Other rows that are alike were held out together.
        decode = train.encoder.tokenizer.decode
        for ids, _ in held:
            test.passages.add(decode(ids))
        for ids, _ in spool.read(rest):
            test.passages.look_in(decode(ids))
    metrics = {"format": train.format, "held_out": len(held), "tokens": tokens_in(held)}
    return metrics | _leaked("the held-out rows", train.format, test, set())


def _hold_out(groups: np.ndarray | None, order: np.ndarray, fraction: float) -> np.ndarray:
    """Return a mask of the places in `order` that go to validation: the first groups to appear."""
    shuffled = order if groups is None else groups[order]
    first_seen = np.sort(np.unique(shuffled, return_index=True)[1])
    if len(first_seen) < 2:
        raise BitfoldError(
            "data.train gives a single row or question, so none can be held out. "
            "Add data, lower data.seq_len, or set data.validation."
        )
    count = min(max(1, round(fraction * len(first_seen))), len(first_seen) - 1)
    return np.isin(shuffled, shuffled[first_seen[:count]])


def _write_test(split: Split, test: _Test, files: TokenFiles, name: str, with_cloze: bool) -> None:
    questions: Questions = {}

    def chunks() -> Iterator[TokenRow]:
        tokens = split.joined()
        while chunk := list(islice(tokens, TEST_CHUNK)):
            yield chunk, None

    def rows() -> Iterator[TokenRow]:
        for example, example_rows in split.supervised(for_training=False):
            test.identities.add(example.identity)
            if example.format == "cot":
                questions[example.identity] = split.question(example)
            yield from example_rows

    write_rows(files.test(name), chunks() if split.format == "text" else rows())
    if name == MAIN_TEST:
        write_json_lines(files.questions, questions.values())
    if with_cloze:
        text = ("" if split.format == "text" else " ").join(test.start)
        write_json_lines(files.last_word, islice(last_word_items(text), MOST_CLOZE_ITEMS))
    test.start.clear()

"""Read one split, as training rows or as test text."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from bitfold.config.jobs import Enough, Source, TokenizeJob
from bitfold.config.params import Columns
from bitfold.console import notice, progress
from bitfold.data.chats import ChatEncoder
from bitfold.data.conversations import ROLES
from bitfold.data.encoding import Encoded, Encoder, Piece
from bitfold.data.formats import Example, RowReader, reasoning_prompt
from bitfold.data.readers import Reading, Row, numbered, read_source
from bitfold.data.store import IGNORED, TokenRow
from bitfold.errors import BitfoldError, some
from bitfold.files import Metrics

BATCH_CHARACTERS = 1 << 17
LONGEST_QUESTION = 1 << 18  # characters
MOST_NAMED = 50  # of the unused fields
COUNTS = ("rows_read", "rows_dropped", "rows_truncated", "tokens")


@dataclass
class Split:
    job: TokenizeJob
    encoder: Encoder
    key: str  # the parameter, for messages
    sources: list[Source]
    watch: Callable[[str], None]  # called with all the text that is read
    chosen_rows: list[int] | None = None
    sampled: Iterable[str] = ()  # the documents of the source `self`
    enough: Enough | None = None  # of each hub set
    counts: Counter[str] = field(default_factory=lambda: Counter(dict.fromkeys(COUNTS, 0)))

    def __post_init__(self) -> None:
        self.reader = RowReader(self.job.format, self.job.columns)
        self._chats = ChatEncoder(self.encoder, self.job.row_len)
        self._digests = array("q")
        self._roles = set[str]()
        self._longest = 0
        vocabulary = self.job.vocabulary
        self._unknown = [
            token.content
            for token_id, token in self.encoder.tokenizer.added_tokens_decoder.items()
            if vocabulary and token_id >= vocabulary
        ]
        examples = self._read()
        first = next(examples, None)
        if first is None:
            raise BitfoldError(f"{self.key} has no rows")
        self.format = first[1].format
        self._examples = chain([first], examples)

    def _read(self) -> Iterator[tuple[Row, Example]]:
        # The built-in and sampled sets have columns of their own.
        builtin_reader = RowReader("auto", Columns())
        rows = (
            (row, builtin_reader if source.kind in ("builtin", "self") else self.reader)
            for source in self.sources
            for row in self._rows(source)
        )
        wanted = set(self.chosen_rows or ())
        last_wanted = max(wanted, default=0)
        index = -1
        first = None
        for row, row_reader in progress(rows, self.key, "row"):
            is_new = row.part <= 1
            if is_new:
                index += 1
            if wanted and index > last_wanted:
                break
            if wanted and index not in wanted:
                continue
            example = row_reader.read(row)
            if unknown := [token for token in self._unknown if token in example.text]:
                raise BitfoldError(
                    f"{row.where} holds {unknown[0]}, a token that the model has no embedding for"
                )
            first = first or example
            if example.format != first.format:
                raise BitfoldError(
                    f"{row.where} is in the {example.format} format, but {first.where} is "
                    f"{first.format}. {self.key} must keep to one."
                )
            if is_new:
                self.counts["rows_read"] += 1
            if not row.is_line and not example.dropped:
                self._digests.append(example.digest)
            yield row, example
        if wanted and max(wanted) > index:
            raise BitfoldError(f"data.rows holds {max(wanted)}, but the last row is {index}")

    def _rows(self, source: Source) -> Iterator[Row]:
        if source.kind == "self":
            return numbered(source.name, ({"text": text} for text in self.sampled))
        reading = Reading(
            self.reader.known_columns, self.job.encoding, self.job.quoting, source.split
        )
        rows = read_source(source, reading)
        if source.kind == "hub" and self.enough:
            return self._until_enough(rows, self.enough)
        return rows

    def _until_enough(self, rows: Iterator[Row], enough: Enough) -> Iterator[Row]:
        before = self.counts.copy()
        for row in rows:
            yield row
            read = self.counts - before
            if self.format == "text":
                if read["tokens"] >= enough.tokens:
                    return
            elif read["rows_read"] - read["rows_dropped"] >= enough.rows:
                return

    def _drop(self, reason: str) -> None:
        self.counts.update(["rows_dropped", f"rows_{reason}"])

    def _budget_spent(self, tokens: int) -> bool:
        return self.job.max_tokens is not None and tokens >= self.job.max_tokens

    def report(self) -> Metrics:
        """Return the metrics of a split that has been read, and report what was cut or not used."""
        counts, key = self.counts, self.key
        counts["rows_repeated"] = len(self._digests) - len(np.unique(self._digests))
        if counts["rows_dropped"] or counts["rows_truncated"]:
            notice(
                f"{key}: of {counts['rows_read']} rows, {counts['rows_dropped']} were dropped "
                f"and {counts['rows_truncated']} cut at {self.job.row_len} tokens; the metrics of "
                "tokenize say why"
            )
        if counts["rows_added"]:
            notice(
                f"{key}: the chat template rewrites earlier turns, so {counts['rows_added']} "
                "answers have a row of their own"
            )
        if ending := self._chats.ending_of_prompt:
            notice(
                f"{key}: at inference the prompt ends with {ending[-40:]!r}, which some answers "
                "lack. They are learnt as the chat template writes them."
            )
        columns = sorted(self.reader.unused)[:MOST_NAMED]
        fields = sorted(self._chats.unread)
        if columns:
            notice(f"{key}: not used: the columns {some(columns, 12)}. See data.columns.")
        if fields:
            notice(f"{key}: not used: {some(fields, 12)}, which the chat template does not read")
        unused = {"unused": columns + fields[:MOST_NAMED]} if columns or fields else {}
        if roles := sorted(self._roles.difference(ROLES))[:MOST_NAMED]:
            notice(f"{key}: turns of {some(map(repr, roles))} are not learnt; the assistant's are")
            unused["unknown_roles"] = roles
        longest = {"longest_row": self._longest} if self._longest else {}
        return {"format": self.format, **counts, **longest, **unused}

    # Text.

    def _documents(self) -> Iterator[Iterator[str]]:
        """Yield each document in parts: a text file line by line, and any other row whole."""

        def lines(row: Row, example: Example) -> Iterator[str]:
            for line_row, line in chain([(row, example)], self._examples):
                yield line.target
                if line_row.is_last_line or not line_row.is_line:
                    return

        for row, example in self._examples:
            if example.dropped:
                self._drop(example.dropped)
            else:
                yield lines(row, example)

    def _tokens(self, pieces: Iterable[Piece], closes: bool) -> Iterator[list[int]]:
        batch, size = [], 0
        for piece in pieces:
            self.watch(piece.text)
            batch.append(piece)
            size += len(piece.text)
            if size > min(BATCH_CHARACTERS, self.job.max_tokens or BATCH_CHARACTERS):
                yield from self.encoder.tokens(batch, closes)
                batch, size = [], 0
        if batch:
            yield from self.encoder.tokens(batch, closes)

    def windows(self, keeps_tail: bool) -> Iterator[TokenRow]:
        """Yield rows of seq_len tokens, packed from documents that each end in the EOS token."""
        stream: list[int] = []
        length = self.job.seq_len
        pieces = chain.from_iterable(map(self.encoder.pieces, self._documents()))
        for ids in self._tokens(pieces, closes=True):
            stream += ids
            while len(stream) >= length:
                if self._budget_spent(self.counts["tokens"]):
                    return
                self.counts["tokens"] += length
                yield self.encoder.take_row(stream, length), None
        wants_tail = keeps_tail and not self._budget_spent(self.counts["tokens"])
        if wants_tail and self.counts["tokens"] and len(stream) > 1:
            tail = self.encoder.take_row(stream, length)
            self.counts["tokens"] += len(tail)
            yield tail, None

    def joined(self) -> Iterator[int]:
        """Yield the tokens of the rows joined by two newlines, as the GPTQ paper's code does.

        The rows are tokenized as one text.
        """

        def parts() -> Iterator[str]:
            for at, (row, example) in enumerate(self._examples):
                if at > 0 and row.part <= 1:
                    yield "\n\n"
                if row.part or example.target.strip():
                    yield example.target

        for ids in self._tokens(self.encoder.pieces(parts()), closes=False):
            if self.job.max_tokens:
                ids = ids[: self.job.max_tokens - self.counts["tokens"]]
            self.counts["tokens"] += len(ids)
            yield from ids
            if self._budget_spent(self.counts["tokens"]):
                return

    # The other formats.

    def _encoded(self, example: Example, for_training: bool) -> list[Encoded]:
        if example.chat:
            self._roles.update(turn["role"] for turn in example.chat.turns)
            return self._chats.rows(example.chat, example.where)
        with_rationale = self.job.preset == "chain_of_thought"
        if example.format == "cot" and with_rationale and not example.target:
            if for_training:
                raise BitfoldError(
                    f"{example.where} has no rationale. Add one, or set data.preset: answer_only."
                )
            with_rationale = False
        return [self.encoder.supervised(example, with_rationale, self.job.row_len)]

    def supervised(self, for_training: bool) -> Iterator[tuple[Example, list[TokenRow]]]:
        """Yield each usable example, with those of its rows that have something to predict."""
        first_target = 0 if self.job.seq2seq else 1
        for _, example in self._examples:
            if self._budget_spent(self.counts["tokens"]):
                break
            if example.dropped == "empty" or (example.dropped and for_training):
                self._drop(example.dropped)
                continue
            encoded = self._encoded(example, for_training)
            self.watch(example.text[:BATCH_CHARACTERS])
            if any(row.truncated for row in encoded):
                self.counts["rows_truncated"] += 1
            rows: list[TokenRow] = [
                (row.input_ids, row.labels)
                for row in encoded
                if any(label != IGNORED for label in row.labels[first_target:])
            ]
            if not rows:
                self._drop("without_labels")
            if len(rows) > 1:
                self.counts["rows_added"] += len(rows) - 1
            self.counts["tokens"] += sum(len(ids) for ids, _ in rows)
            self._longest = max([self._longest, *(len(ids) for ids, _ in rows)])
            yield example, rows
        if not self.counts["tokens"]:
            reasons = {key: n for key, n in self.counts.items() if n and key != "rows_dropped"}
            raise BitfoldError(
                f"no row of {self.key} is left with anything to predict: {reasons}. "
                f"If they were truncated, raise data.seq_len from {self.job.row_len}."
            )

    def question(self, example: Example) -> dict[str, object]:
        """Return a chain-of-thought example as the question that the answers stage asks."""
        if len(example.prompt) > LONGEST_QUESTION:
            raise BitfoldError(
                f"{example.where}: a question may have {LONGEST_QUESTION} characters"
            )
        prompt = reasoning_prompt(example.prompt, self.job.seq2seq)
        return {
            "question": example.prompt,
            "input_ids": self.encoder.prompt(prompt),
            "answer": example.answer,
            "expects_marker": self.job.preset == "chain_of_thought",
        }

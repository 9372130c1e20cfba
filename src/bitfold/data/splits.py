"""Reading one split: as training rows, or as test text."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain

from bitfold.config.jobs import Source, TokenizeJob
from bitfold.console import progress
from bitfold.data.encoding import Encoder
from bitfold.data.formats import Example, RowReader, reasoning_prompt
from bitfold.data.readers import Row, numbered, read_source
from bitfold.data.store import IGNORED, TokenRow
from bitfold.errors import BitfoldError

PIECE_CHARACTERS = 1 << 14
BATCH_CHARACTERS = 1 << 18
COUNTS = ("rows_read", "rows_dropped", "rows_truncated", "tokens")

Piece = tuple[str, bool]  # some text, and whether its document ends there


@dataclass
class Split:
    job: TokenizeJob
    encoder: Encoder
    key: str  # the parameter, for messages
    sources: list[Source]
    chosen_rows: list[int] | None = None
    sampled: Iterable[str] = ()  # the documents of the source `self`
    counts: Counter[str] = field(default_factory=lambda: Counter(dict.fromkeys(COUNTS, 0)))

    def __post_init__(self) -> None:
        examples = self._read()
        first = next(examples, None)
        if first is None:
            raise BitfoldError(f"{self.key} has no rows")
        self.format = first[1].format
        self._examples = chain([first], examples)

    def _read(self) -> Iterator[tuple[Row, Example]]:
        reader = RowReader(self.job.format, self.job.columns)
        # The built-in and sampled sets have columns of their own.
        own_reader = RowReader("auto", type(self.job.columns)())
        rows = (
            (row, own_reader if source.kind in ("builtin", "self") else reader)
            for source in self.sources
            for row in self._rows(source, reader)
        )
        wanted = set(self.chosen_rows or ())
        index, first = -1, None
        for index, (row, row_reader) in enumerate(progress(rows, self.key, "row")):
            if self.chosen_rows and index not in wanted:
                continue
            example = row_reader.read(row)
            first = first or example
            if example.format != first.format:
                raise BitfoldError(
                    f"{row.where} is in the {example.format} format, but {first.where} is "
                    f"{first.format}. {self.key} must keep to one."
                )
            self.counts["rows_read"] += 1
            yield row, example
        if wanted and max(wanted) > index:
            raise BitfoldError(f"data.rows holds {max(wanted)}, but the last row is {index}")

    def _rows(self, source: Source, reader: RowReader) -> Iterator[Row]:
        if source.kind == "self":
            return numbered(source.name, ({"text": text} for text in self.sampled))
        return read_source(source, reader.known_columns)

    def _drop(self, reason: str) -> None:
        self.counts.update(["rows_dropped", f"rows_{reason}"])

    def _budget_spent(self, tokens: int) -> bool:
        return self.job.max_tokens is not None and tokens >= self.job.max_tokens

    def _pieces(self) -> Iterator[Piece]:
        """A text file is one document, read in pieces; any other row is a document."""
        held = ""
        for row, example in self._examples:
            if not row.is_line and not example.target.strip():
                self._drop("empty")
                continue
            # Cut only where a line starts with a word, which no tokenizer joins to the last one.
            long_enough = PIECE_CHARACTERS * (1 if example.target[:1].isalnum() else 16)
            if len(held) > long_enough:
                yield held, False
                held = ""
            held += example.target
            if row.is_last_line or not row.is_line:
                yield held, True
                held = ""
        if held:
            yield held, True

    def _piece_batches(self) -> Iterator[list[Piece]]:
        batch, size = [], 0
        for piece in self._pieces():
            batch.append(piece)
            size += len(piece[0])
            if size > min(BATCH_CHARACTERS, self.job.max_tokens or BATCH_CHARACTERS):
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def windows(self) -> Iterator[TokenRow]:
        """Documents, each closed by the end token, packed into rows of seq_len."""
        stream: list[int] = []
        length, starting = self.job.seq_len, True
        for batch in self._piece_batches():
            encoded = self.encoder.plain([text for text, _ in batch])
            for ids, (_, ends) in zip(encoded, batch, strict=True):
                stream += self.encoder.bos * starting + ids + self.encoder.eos * ends
                starting = ends
            whole = len(stream) - len(stream) % length
            for start in range(0, whole, length):
                if self._budget_spent(self.counts["tokens"]):
                    return
                self.counts["tokens"] += length
                yield stream[start : start + length], None
            del stream[:whole]

    def joined_text(self) -> tuple[str, list[int]]:
        """Rows joined by two newlines and tokenized once, as the GPTQ paper's code does."""
        lines, seen = [], 0
        for _, example in self._examples:
            lines.append(example.target if example.target.strip() else "")
            if self.job.max_tokens:
                seen += len(self.encoder.plain(lines[-1:])[0])
                if self._budget_spent(seen):
                    break
        text = "\n\n".join(lines)
        ids = (self.encoder.bos + self.encoder.plain([text])[0])[: self.job.max_tokens]
        self.counts["tokens"] = len(ids)
        return text, ids

    def supervised(self, for_training: bool) -> Iterator[tuple[Example, TokenRow | None]]:
        """Each usable example, with its tokens unless truncation left nothing to predict."""
        for _, example in self._examples:
            if self._budget_spent(self.counts["tokens"]):
                break
            if example.dropped == "empty" or (example.dropped and for_training):
                self._drop(example.dropped)
                continue
            with_rationale = self.job.preset == "chain_of_thought"
            if example.format == "cot" and with_rationale and not example.target:
                if for_training:
                    raise BitfoldError(
                        f"{example.where} has no rationale. Add one, or set "
                        "data.preset: answer_only."
                    )
                with_rationale = False
            encoded = self.encoder.supervised(example, with_rationale, self.job.seq_len)
            self.counts["rows_truncated"] += encoded.truncated
            if all(label == IGNORED for label in encoded.labels[0 if self.job.seq2seq else 1 :]):
                self._drop("without_labels")
                yield example, None
            else:
                self.counts["tokens"] += len(encoded.input_ids)
                yield example, (encoded.input_ids, encoded.labels)
        if not self.counts["tokens"]:
            reasons = {k: n for k, n in self.counts.items() if n and k not in COUNTS[1:2]}
            raise BitfoldError(
                f"no row of {self.key} is left with anything to predict: {reasons}. "
                f"If they were truncated, raise data.seq_len from {self.job.seq_len}."
            )

    def question(self, example: Example) -> dict[str, object]:
        """A chain-of-thought row as the answers stage asks it."""
        prompt = reasoning_prompt(example.prompt, self.job.seq2seq)
        return {
            "question": example.prompt,
            "input_ids": self.encoder.prompt(prompt),
            "answer": example.answer,
            "expects_marker": self.job.preset == "chain_of_thought",
        }

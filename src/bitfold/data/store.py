"""Store token rows on disk, as Arrow streams that `datasets.Dataset.from_file` opens."""

import tempfile
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bitfold.config.jobs import Samples

IGNORED = -100
MAIN_TEST = "test"
# A chat model's tests. The name of one in perplexity.extra has no hyphen.
CHAT_TESTS = "chat-answers", "chat-code", "chat-languages", "chat-long"
SCHEMA = pa.schema({"input_ids": pa.list_(pa.int32()), "labels": pa.list_(pa.int32())})
ROWS_PER_BATCH = 1024

# Plain text has no labels: every token is a target.
TokenRow = tuple[list[int], list[int] | None]


def _compact(ids: list[int], labels: list[int] | None) -> tuple[np.ndarray, np.ndarray | None]:
    return np.array(ids, np.int32), None if labels is None else np.array(labels, np.int32)


def write_rows(path: Path, rows: Iterable[TokenRow]) -> None:
    path.parent.mkdir(exist_ok=True)
    remaining = iter(rows)
    with pa.OSFile(str(path), "wb") as sink, pa.ipc.new_stream(sink, SCHEMA) as writer:
        # As Python's integers, a batch of long rows would take ten times the memory.
        while batch := [_compact(*row) for row in islice(remaining, ROWS_PER_BATCH)]:
            writer.write_batch(pa.record_batch(list(zip(*batch, strict=True)), schema=SCHEMA))


class TokenRows:
    """The rows of a token file, memory-mapped so that only those that are read take memory."""

    def __init__(self, path: Path) -> None:
        table = pa.ipc.open_stream(pa.memory_map(str(path))).read_all()
        self._ids, self._labels = table["input_ids"], table["labels"]

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: int) -> TokenRow:
        return self._ids[index].as_py(), self._labels[index].as_py()

    @property
    def is_text(self) -> bool:
        return bool(self._labels.null_count == len(self))

    def lengths(self) -> np.ndarray:
        return np.asarray(pc.list_value_length(self._ids))

    def first(self, count: int | None) -> list[TokenRow]:
        return [self[index] for index in range(min(count or len(self), len(self)))]


@dataclass(frozen=True)
class TokenFiles:
    """The paths of the files that the tokenize stage writes into its folder."""

    folder: Path

    @property
    def train(self) -> Path:
        return self.folder / "train.arrow"

    @property
    def calibration(self) -> Path:
        return self.folder / "calibration.arrow"

    @property
    def validation(self) -> Path:
        return self.folder / "validation.arrow"

    @property
    def validation_questions(self) -> Path:
        return self.folder / "validation-questions.jsonl"

    def test(self, name: str = MAIN_TEST) -> Path:
        return self.folder / "test" / f"{name}.arrow"

    @property
    def questions(self) -> Path:
        return self.folder / "test" / "questions.jsonl"

    @property
    def chat(self) -> Path:
        """The prompts of a chat model's held-out answers, and which of those ended."""
        return self.folder / "test" / "chat.json"

    @property
    def last_word(self) -> Path:
        return self.folder / "test" / "last_word.jsonl"

    @property
    def preview(self) -> Path:
        return self.folder / "preview.json"

    def calibration_file(self, samples: Samples) -> Path:
        return self.train if isinstance(samples, int) else self.calibration

    def calibration_rows(self, samples: Samples) -> list[TokenRow]:
        """A count means the first rows of the training split, which is shuffled by the seed."""
        if not samples:
            return []
        count = samples if isinstance(samples, int) else None
        return TokenRows(self.calibration_file(samples)).first(count)


def tokens_in(rows: Iterable[TokenRow]) -> int:
    return sum(len(ids) for ids, _ in rows)


def first_tokens(rows: Iterable[TokenRow], tokens: int) -> list[TokenRow]:
    """Return the fewest rows from the start that have `tokens` tokens, or else all of them."""
    taken = []
    for row in rows:
        taken.append(row)
        tokens -= len(row[0])
        if tokens <= 0:
            break
    return taken


class Spool:
    """A temporary file of rows, so that a corpus larger than memory can be shuffled."""

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._starts = array("q")

    def __len__(self) -> int:
        return len(self._starts)

    def append(self, ids: list[int], labels: list[int] | None) -> None:
        self._starts.append(self._file.tell())
        array("i", [len(ids), len(labels or []), *ids, *(labels or [])]).tofile(self._file)

    def read(self, indices: Sequence[int] | np.ndarray) -> Iterator[TokenRow]:
        for index in indices:
            self._file.seek(self._starts[index])
            values = array("i")
            values.fromfile(self._file, 2)
            values.fromfile(self._file, values[0] + values[1])
            yield values[2 : 2 + values[0]].tolist(), values[2 + values[0] :].tolist() or None

    def close(self) -> None:
        self._file.close()

"""Detect a row's format from its columns, and read the row as an example."""

from dataclasses import dataclass
from typing import Any

from bitfold.config.params import Columns, RowFormat
from bitfold.data.conversations import ARGUMENTS, Conversation, read_conversation, text_of
from bitfold.data.grading import same_answer
from bitfold.data.jsonfiles import decoded
from bitfold.data.readers import Row
from bitfold.data.tables import column_name
from bitfold.data.textfiles import is_valid_unicode
from bitfold.errors import BitfoldError, some
from bitfold.files import hash_values

USUAL_NAMES = {
    "text": ("text", "content"),
    "prompt": ("instruction", "prompt"),
    "input": ("input", "context"),
    "completion": ("completion", "output", "response"),
    "messages": ("messages", "conversations"),
    "system": ("system", "system_prompt"),
    "question": ("question",),
    "rationale": ("rationale", "reasoning"),
    "answer": ("answer",),
    "teacher_answer": ("teacher_answer",),
}
NEEDED_ROLES: dict[RowFormat, tuple[str, ...]] = {
    "chat": ("messages",),
    "cot": ("question", "answer"),
    "completion": ("prompt", "completion"),
    "text": ("text",),
}
GSM8K_MARKER = "####"
# How many characters of a turn identify it. Splitting all of a huge turn takes 30 times its size.
IDENTIFYING = 1 << 17


@dataclass(frozen=True)
class Example:
    format: RowFormat
    where: str
    prompt: str = ""  # a chain-of-thought row's question
    target: str = ""  # plain text, a completion, or a rationale
    answer: str = ""
    chat: Conversation | None = None
    dropped: str | None = None  # the reason, if the row is of no use

    @property
    def _turns(self) -> list[dict[str, Any]]:
        return self.chat.turns if self.chat else []

    @property
    def text(self) -> str:
        return " ".join([self.prompt, self.target, *map(text_of, self._turns)])

    @property
    def digest(self) -> int:
        """A hash that is equal for equal rows, within this process."""
        return hash((self.prompt, self.target, self.answer, repr(self.chat)))

    @property
    def identity(self) -> str:
        """A hash of what the row asks. Rows with the same identity belong in the same split."""
        asked = [text_of(turn) for turn in self._turns if turn["role"] != "assistant"]
        starts = (text[:IDENTIFYING] for text in (self.prompt, *asked))
        # Short, since one is kept for every row.
        return hash_values(" ".join(starts).lower().split())[:20]


class RowReader:
    def __init__(self, format_name: str, columns: Columns) -> None:
        self._format = format_name
        self.named = {role: column_name(name) for role, name in columns if name}
        taken = set(self.named.values())
        self._names = {
            role: (self.named[role],)
            if role in self.named
            else tuple(column for column in usual if column not in taken)
            for role, usual in USUAL_NAMES.items()
        }
        self.obeyed: set[str] = set()  # the roles that some row has had a column for
        self.unused: set[str] = set()  # columns that held something, and were not read
        self._read: set[str] = set()  # the columns that were read from the current row

    @property
    def known_columns(self) -> set[str]:
        return {name for names in self._names.values() for name in names}

    def read(self, row: Row) -> Example:
        if row.is_line:
            return Example("text", row.where, target=row.values["text"])
        self._read.clear()
        readers = {"text": self._document, "chat": self._chat, "cot": self._reasoning}
        example = readers.get(self._detect(row), self._completion)(row)
        others = row.values.keys() - self._read - self.unused
        self.unused |= {name for name in others if _holds_something(row.values[name])}
        return example

    def _column(self, row: Row, role: str) -> str | None:
        """Return the name of the row's column for a role, if it has one.

        Of several, take the first that holds something: merged data sets leave the others empty.
        """
        names = [name for name in self._names[role] if name in row.values]
        filled = (name for name in names if _holds_something(row.values[name]))
        return next(filled, names[0] if names else None)

    def _detect(self, row: Row) -> RowFormat:
        allowed = [name for name in NEEDED_ROLES if self._format in ("auto", name)]
        if "chat" in allowed and self._has_turns(row) and not self._column(row, "messages"):
            return "chat"
        # A format whose columns the user named comes first.
        allowed.sort(key=lambda name: not self.named.keys() & NEEDED_ROLES[name])
        for name in allowed:
            if all(self._column(row, role) for role in NEEDED_ROLES[name]):
                return name
        wanted = "; ".join(
            " and ".join(
                (self._names[role] or [role])[-1 if role == "prompt" else 0] for role in roles
            )
            for roles in map(NEEDED_ROLES.__getitem__, allowed)
        )
        raise BitfoldError(
            f"{row.where}: has the columns {some(row.values, 8) or '(none)'}, but needs: {wanted}. "
            "Name yours under data.columns."
        )

    def _has_turns(self, row: Row) -> bool:
        """Return whether the row has TRL's layout: a prompt or completion that lists turns."""
        columns = [self._column(row, role) for role in NEEDED_ROLES["completion"]]
        return all(columns) and any(isinstance(row.values[name or ""], list) for name in columns)

    def _value(self, row: Row, role: str) -> Any:
        if not (column := self._column(row, role)):
            return None
        self._read.add(column)
        self.obeyed.add(role)
        return row.values[column]

    def _text(self, row: Row, role: str) -> str:
        return as_text(self._value(row, role), f"{row.where}, {self._column(row, role)}")

    def _document(self, row: Row) -> Example:
        text = self._text(row, "text")
        return Example("text", row.where, target=text, dropped=None if text.strip() else "empty")

    def _completion(self, row: Row) -> Example:
        roles = "system", "prompt", "input", "completion"
        system, prompt, extra, target = (self._text(row, role) for role in roles)
        dropped = None if (prompt + extra).strip() and target.strip() else "empty"
        if self._column(row, "prompt") == "instruction" or extra.strip():
            section = f"### Input:\n{extra}\n\n" if extra.strip() else ""
            prompt = f"### Instruction:\n{prompt}\n\n{section}### Response:\n"
        if system.strip():
            prompt = f"{system}\n\n{prompt}"
        return Example("completion", row.where, prompt, target, dropped=dropped)

    def _reasoning(self, row: Row) -> Example:
        roles = ("input", "question", "rationale", "answer", "teacher_answer")
        facts, question, rationale, answer, teacher = (self._text(row, r).strip() for r in roles)
        if GSM8K_MARKER in answer:
            steps, _, answer = (part.strip() for part in answer.rpartition(GSM8K_MARKER))
            rationale = rationale or steps
        dropped = None if question and answer else "empty"
        if not dropped and teacher and not same_answer(teacher, answer):
            dropped = "wrong_teacher"
        question = f"{facts} {question}".strip()
        return Example("cot", row.where, question, rationale, answer, dropped=dropped)

    def _chat(self, row: Row) -> Example:
        if self._column(row, "messages"):
            context, target = None, self._value(row, "messages")
            if isinstance(target, str) and target:
                target = decoded(target, row.where)
        else:
            context, target = self._value(row, "prompt"), self._value(row, "completion")
        self._read.update(ARGUMENTS)
        values = row.values | {"system": self._text(row, "system")}
        chat = read_conversation(context, target, values, row.where)
        return Example("chat", row.where, chat=chat, dropped=None if chat.turns else "empty")


def _holds_something(value: Any) -> bool:
    if isinstance(value, str):
        return bool(value) and not value.isspace()
    return value not in (None, [], {}) and value == value  # NaN differs from itself.


def as_text(value: Any, where: str) -> str:
    if isinstance(value, str):
        if not is_valid_unicode(value):
            raise BitfoldError(f"{where}: holds half of a surrogate pair, which is no character")
        return str(value)
    if value is None or value != value:  # pandas writes a missing cell as NaN
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | dict | bytes):
        raise BitfoldError(f"{where}: should be text, not a {type(value).__name__}")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def reasoning_prompt(question: str, seq2seq: bool) -> str:
    return question if seq2seq else f"{question} ###"

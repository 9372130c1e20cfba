"""Telling a row's format from its columns, and reading it as an example."""

import json
from dataclasses import dataclass, field
from typing import Any

from bitfold.config.params import Columns, RowFormat
from bitfold.data.grading import same_answer
from bitfold.data.readers import Row, column_name
from bitfold.data.textfiles import is_valid_unicode
from bitfold.errors import BitfoldError, some
from bitfold.files import hash_values

USUAL_NAMES = {
    "text": ("text", "content"),
    "prompt": ("instruction", "prompt"),
    "input": ("input", "context"),
    "completion": ("completion", "output", "response"),
    "messages": ("messages", "conversations"),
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
SPEAKERS = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
GSM8K_MARKER = "####"


@dataclass(frozen=True)
class Example:
    format: RowFormat
    where: str
    prompt: str = ""  # a chain-of-thought row's question
    target: str = ""  # plain text, a completion, or a rationale
    answer: str = ""
    messages: list[dict[str, str]] = field(default_factory=list)
    dropped: str | None = None  # the reason, if the row is of no use

    @property
    def identity(self) -> str:
        """Rows with the same one belong in the same split."""
        asked = [turn["content"] for turn in self.messages if turn["role"] != "assistant"]
        # A digest, since one is kept for every row.
        return hash_values(" ".join([self.prompt, *asked]).lower().split())[:20]


class RowReader:
    def __init__(self, format_name: str, columns: Columns) -> None:
        self._format = format_name
        named = {role: column_name(name) for role, name in columns if name}
        self._named = set(named)
        self._names = {
            role: (named[role],) if role in named else usual for role, usual in USUAL_NAMES.items()
        }

    @property
    def known_columns(self) -> set[str]:
        return {name for names in self._names.values() for name in names}

    def read(self, row: Row) -> Example:
        if row.is_line:
            return Example("text", row.where, target=row.values["text"])
        format_name = self._detect(row)
        if format_name == "text":
            return Example("text", row.where, target=self._text(row, "text"))
        if format_name == "chat":
            return Example("chat", row.where, messages=self._messages(row))
        return self._reasoning(row) if format_name == "cot" else self._completion(row)

    def _column(self, row: Row, role: str) -> str | None:
        return next((name for name in self._names[role] if name in row.values), None)

    def _detect(self, row: Row) -> RowFormat:
        allowed = [name for name in NEEDED_ROLES if self._format in ("auto", name)]
        # A format whose columns the user named comes first.
        allowed.sort(key=lambda name: not self._named.intersection(NEEDED_ROLES[name]))
        for name in allowed:
            if all(self._column(row, role) for role in NEEDED_ROLES[name]):
                return name
        wanted = "; ".join(
            " and ".join(self._names[role][-1 if role == "prompt" else 0] for role in roles)
            for roles in map(NEEDED_ROLES.__getitem__, allowed)
        )
        raise BitfoldError(
            f"{row.where}: has the columns {some(row.values, 8) or '(none)'}, but needs: {wanted}. "
            "Name yours under data.columns."
        )

    def _text(self, row: Row, role: str) -> str:
        column = self._column(row, role)
        return as_text(row.values[column], f"{row.where}, {column}") if column else ""

    def _completion(self, row: Row) -> Example:
        prompt, extra, target = (self._text(row, r) for r in ("prompt", "input", "completion"))
        dropped = None if prompt.strip() and target.strip() else "empty"
        if self._column(row, "prompt") == "instruction" or extra.strip():
            section = f"### Input:\n{extra}\n\n" if extra.strip() else ""
            prompt = f"### Instruction:\n{prompt}\n\n{section}### Response:\n"
        return Example("completion", row.where, prompt, target, dropped=dropped)

    def _reasoning(self, row: Row) -> Example:
        roles = ("question", "rationale", "answer", "teacher_answer")
        question, rationale, answer, teacher = (self._text(row, role).strip() for role in roles)
        if GSM8K_MARKER in answer:
            steps, _, answer = (part.strip() for part in answer.rpartition(GSM8K_MARKER))
            rationale = rationale or steps
        dropped = None if question and answer else "empty"
        if not dropped and teacher and not same_answer(teacher, answer):
            dropped = "wrong_teacher"
        return Example("cot", row.where, question, rationale, answer, dropped=dropped)

    def _messages(self, row: Row) -> list[dict[str, str]]:
        turns = row.values[self._column(row, "messages") or ""]
        try:
            turns = json.loads(turns) if isinstance(turns, str) else turns
            pairs = [
                (t["role"], t["content"]) if "role" in t else (t["from"], t["value"]) for t in turns
            ]
        except (TypeError, KeyError, ValueError):
            raise BitfoldError(
                f"{row.where}: a conversation must be a list of turns, each with role and "
                "content, or from and value"
            ) from None
        roles = [column_name(as_text(role, row.where)) for role, _ in pairs]
        return [
            {"role": SPEAKERS.get(role, role), "content": as_text(content, row.where)}
            for role, (_, content) in zip(roles, pairs, strict=True)
        ]


def as_text(value: Any, where: str) -> str:
    if isinstance(value, str):
        if not is_valid_unicode(value):
            raise BitfoldError(f"{where}: holds half of a surrogate pair, which is no character")
        return value
    if value is None or value != value:  # pandas writes a missing cell as NaN
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | dict | bytes):
        raise BitfoldError(f"{where}: should be text, not a {type(value).__name__}")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def reasoning_prompt(question: str, seq2seq: bool) -> str:
    return question if seq2seq else f"{question} ###"

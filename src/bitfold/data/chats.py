"""A conversation through the model's template, with labels on what it must say at inference.

A turn's labels run from the end of its generation prompt to the marker that ends it. Some
templates write an earlier turn otherwise than the model said it, as by cutting its reasoning.
Such a turn gets a row of its own.
"""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from bitfold.data.conversations import Conversation, Turn, text_of
from bitfold.data.encoding import Encoded, Encoder
from bitfold.data.store import IGNORED
from bitfold.errors import BitfoldError, first_line
from bitfold.models.chat import STAND_IN, end_of_turn

THINK, THOUGHT = "<think>", "</think>"
BESIDE_CALLS = "content beside tool_calls"
NEAR = 8  # turns. Past that many, a turn is first tried after only the opening and the last few.

Span = tuple[int, int]  # of characters


class ChatEncoder:
    def __init__(self, encoder: Encoder, seq_len: int) -> None:
        self._encoder, self._tokenizer, self._seq_len = encoder, encoder.tokenizer, seq_len
        self.unread = Counter[str]()  # the rows in which the template passed over each field
        self.ending_of_prompt = ""  # what a generation prompt had, and the turn after it lacked
        self._read, self._written = set[str](), set[str]()  # fields, and the texts of roles

    def rows(self, chat: Conversation, where: str) -> list[Encoded]:
        if self._encoder.seq2seq or not self._tokenizer.chat_template:
            raise BitfoldError(
                f"{where} is a conversation, but this model has no chat template. Use a decoder's "
                "instruct version, set model.chat_template, or give prompt and completion as text."
            )
        try:
            chat, text = self._fitted(chat)
            self._find_unread(chat, text)
            return self._rows(chat, text)
        except BitfoldError as error:
            raise BitfoldError(f"{where}: {error}") from None

    def _render(self, chat: Conversation, turns: list[Turn], prompts: bool = False) -> str:
        options = {**chat.arguments, "tokenize": False, "add_generation_prompt": prompts}
        try:
            return str(self._tokenizer.apply_chat_template(turns, **options))
        except Exception as error:  # Templates raise what they like.
            raise BitfoldError(f"the chat template says: {first_line(error)}") from None

    def _tried(self, chat: Conversation, turns: list[Turn], prompts: bool = False) -> str | None:
        try:
            return self._render(chat, turns, prompts)
        except BitfoldError:
            return None

    # What the template can take.

    @cached_property
    def _takes_parts(self) -> bool:
        parts = [{"type": "text", "text": STAND_IN}]
        turns = [{"role": role, "content": parts} for role in ("user", "assistant")]
        return (self._tried(Conversation([], []), turns) or "").count(STAND_IN) == 2

    def _fitted(self, chat: Conversation) -> tuple[Conversation, str]:
        """The turns as they are, unless the template would refuse them or write Python's syntax."""
        turns = chat.turns if self._takes_parts else list(map(_joined, chat.turns))
        text = self._tried(chat, turns)
        if any(turn["content"] is None for turn in turns):
            filled = [turn | {"content": turn["content"] or ""} for turn in turns]
            other = self._tried(chat, filled)
            if text is None or (other and text.count("None") > other.count("None")):
                turns, text = filled, other
        if text is None and (text := self._tried(chat, written := list(map(_as_json, turns)))):
            turns = written
        return replace(chat, turns=turns), text or self._render(chat, turns)

    def _find_unread(self, chat: Conversation, text: str) -> None:
        """A field is read if the text changes without it, where its turn is the last."""
        for key in chat.arguments.keys() - self._read:
            without = replace(chat, arguments={k: v for k, v in chat.arguments.items() if k != key})
            prompt = chat.turns[: next(_answers(chat), 1)]
            changes = self._tried(without, chat.turns) != text
            self._note(
                key, changes or len({self._tried(own, prompt, True) for own in (chat, without)}) > 1
            )
        last = {key: at for at, turn in enumerate(chat.turns) for key, own in turn.items() if own}
        for key in last.keys() - self._read - {"role", "content"}:
            turns = chat.turns[: last[key] + 1]
            without_key = [{k: own for k, own in turn.items() if k != key} for turn in turns]
            self._note(key, self._tried(chat, without_key) != self._tried(chat, turns))
        texts = {
            BESIDE_CALLS if "tool_calls" in turn else turn["role"]: at
            for at, turn in enumerate(chat.turns)
            if text_of(turn).strip()
        }
        for kind, at in (item for item in texts.items() if item[0] not in self._written):
            marked = chat.turns[at] | {"content": STAND_IN}
            if self._tried(chat, [*chat.turns[:at], marked, *chat.turns[at + 1 :]]) != text:
                self._written.add(kind)
            elif kind == BESIDE_CALLS:
                self.unread[kind] += 1
            else:
                raise BitfoldError(f"the chat template leaves out turn {at + 1}, the {kind}'s")
        if self.unread["tool_calls"]:
            raise BitfoldError(
                "the chat template does not write tool_calls, so the model would learn to say "
                "nothing. Set model.chat_template to one that does."
            )

    def _note(self, key: str, read: bool) -> None:
        if read:
            self._read.add(key)
        else:
            self.unread[key] += 1

    # Labels.

    @cached_property
    def _marker(self) -> str | None:
        token = end_of_turn(self._tokenizer)
        return None if token is None else str(self._tokenizer.convert_ids_to_tokens(token))

    def _said(self, chat: Conversation, turns: list[Turn]) -> tuple[str, int]:
        """The text up to the end of the last turn, and where in it the model starts."""
        prompt, text = self._render(chat, turns[:-1], prompts=True), self._render(chat, turns)
        start = len(prompt) if text.startswith(prompt) else _shared_start(prompt, text)
        said, content = text[start:], text_of(turns[-1])
        if self._marker and self._marker in said:
            said = said[: said.rindex(self._marker) + len(self._marker)]
        reasoning, _, answer = content.rpartition(THOUGHT)
        thought, words = reasoning.replace(THINK, "").strip(), said.removesuffix(self._marker or "")
        # Some templates cut even the last turn's reasoning, which the model must say all the same.
        if thought and THOUGHT not in said and words.count(thought) <= answer.count(thought):
            opened = prompt.rstrip().endswith(THINK)
            ending = said.partition(answer.strip())[2] if answer.strip() else said
            whole = content.strip().removeprefix(THINK).lstrip() if opened else content.strip()
            return prompt + whole + ending.rstrip(), len(prompt)
        self.ending_of_prompt = self.ending_of_prompt or prompt[start:].strip()
        return text[:start] + said.rstrip(), start

    def _next_span(self, chat: Conversation, text: str, before: Span, turn: int) -> Span | None:
        """Without rendering all earlier turns. `before` is the last answer's index and its end."""
        opening = next((i for i, own in enumerate(chat.turns) if own["role"] == "user"), turn) + 1
        if before[0] < opening + NEAR:
            return None
        few = [*chat.turns[:opening], *chat.turns[before[0] : turn + 1]]
        try:
            (known, _), (own, start) = self._said(chat, few[: opening + 1]), self._said(chat, few)
        except BitfoldError:  # The whole conversation will tell.
            return None
        if not own.startswith(known) or not text.startswith(own[len(known) :], before[1]):
            return None
        return before[1] + start - len(known), before[1] + len(own) - len(known)

    def _rows(self, chat: Conversation, text: str) -> list[Encoded]:
        ids, offsets = self._encode(text)
        reach = offsets[self._seq_len][0] if len(ids) > self._seq_len else len(text)
        rows, spans, before, is_cut = [], list[Span](), (0, 0), False
        for index in _answers(chat):
            if not (span := self._next_span(chat, text, before, index)):
                own, start = self._said(chat, chat.turns[: index + 1])
                span = start, len(own)
                if not text.startswith(own):
                    if is_cut := start >= reach and reach < len(text):
                        break
                    if chat.learnt[index]:
                        rows.append(self._labelled(own, *self._encode(own), [span]))
                    before = 0, 0
                    continue
            if is_cut := span[0] >= reach:
                break
            before = index, span[1]
            spans += [span] * chat.learnt[index]
        if spans or not rows:
            rows.append(self._labelled(text, ids, offsets, spans))
        return [replace(rows[0], truncated=True), *rows[1:]] if is_cut else rows

    def _encode(self, text: str) -> tuple[list[int], list[Span]]:
        found = self._tokenizer(
            self._encoder.start_of(text, self._seq_len),
            add_special_tokens=False,
            return_offsets_mapping=True,
            verbose=False,
        )
        return list(found["input_ids"]), list(found["offset_mapping"])

    def _labelled(
        self, text: str, ids: list[int], offsets: list[Span], spans: list[Span]
    ) -> Encoded:
        labels, waiting = [IGNORED] * len(ids), spans[::-1]
        for index, (first, last) in enumerate(offsets):
            while waiting and first >= waiting[-1][1]:
                waiting.pop()
            if waiting and last > waiting[-1][0]:
                labels[index] = ids[index]
        said = [label for label in labels if label != IGNORED]
        ends_the_text = said and not text[spans[-1][1] :].strip()
        if ends_the_text and said[-1] not in self._stops:  # Without one, it would never stop.
            kept = max(at for at, label in enumerate(labels) if label != IGNORED) + 1
            ids, labels = ids[:kept] + self._encoder.eos, labels[:kept] + self._encoder.eos
        return Encoded(ids[: self._seq_len], labels[: self._seq_len], len(ids) > self._seq_len)

    @cached_property
    def _stops(self) -> set[int | None]:
        special = (i for i, own in self._tokenizer.added_tokens_decoder.items() if own.special)
        return {*special, end_of_turn(self._tokenizer)}


def _shared_start(first: str, second: str) -> int:
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def _answers(chat: Conversation) -> Iterator[int]:
    """An opening turn of the assistant's has no prompt, so it is only context."""
    return (at for at, turn in enumerate(chat.turns) if at and turn["role"] == "assistant")


def _joined(turn: Turn) -> Turn:
    if not isinstance(parts := turn["content"], list):
        return turn
    if others := [part["type"] for part in parts if part["type"] != "text"]:
        raise BitfoldError(f"the chat template takes no parts, so none of type {others[0]}")
    return turn | {"content": text_of(turn)}


def _as_json(turn: Turn) -> Turn:
    """For a template that adds a call's arguments, or a tool's answer, to its text as they are."""

    def written(value: Any) -> Any:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else value

    calls = [
        call | {"function": {key: written(own) for key, own in call["function"].items()}}
        for call in turn.get("tool_calls", ())
    ]
    return turn | {"content": written(turn["content"])} | ({"tool_calls": calls} if calls else {})

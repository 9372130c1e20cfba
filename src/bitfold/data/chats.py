"""Tokenize a conversation through the chat template, with labels on what the model must say.

A turn's labels run from the end of its generation prompt to the marker that ends it. Some templates
rewrite earlier turns, for example by cutting their reasoning. Such a turn gets a row of its own, in
which it reads as the model says it at inference.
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
# Past this many turns, an answer is first rendered after only the opening and the last few turns.
NEAR = 8

Span = tuple[int, int]  # the start and the end, in characters


class ChatEncoder:
    def __init__(self, encoder: Encoder, seq_len: int) -> None:
        self._encoder = encoder
        self._tokenizer = encoder.tokenizer
        self._seq_len = seq_len
        self.unread = Counter[str]()  # for each field, the rows in which the template ignored it
        self.ending_of_prompt = ""  # what a generation prompt had, and the turn after it lacked
        self._read = set[str]()  # the fields that the template is known to read
        self._written = set[str]()  # the roles whose text it is known to write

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

    def _render(self, chat: Conversation, turns: list[Turn], as_prompt: bool = False) -> str:
        options = {**chat.arguments, "tokenize": False, "add_generation_prompt": as_prompt}
        try:
            return str(self._tokenizer.apply_chat_template(turns, **options))
        except Exception as error:  # Templates raise what they like.
            raise BitfoldError(f"the chat template says: {first_line(error)}") from None

    def _try_render(
        self, chat: Conversation, turns: list[Turn], as_prompt: bool = False
    ) -> str | None:
        try:
            return self._render(chat, turns, as_prompt)
        except BitfoldError:
            return None

    # What the template can take.

    @cached_property
    def _takes_parts(self) -> bool:
        parts = [{"type": "text", "text": STAND_IN}]
        turns = [{"role": role, "content": parts} for role in ("user", "assistant")]
        return (self._try_render(Conversation([], []), turns) or "").count(STAND_IN) == 2

    def _fitted(self, chat: Conversation) -> tuple[Conversation, str]:
        """Return the conversation in a form that the template takes, and its rendered text.

        The turns change only if the template would refuse them, or would write Python's syntax.
        """
        turns = chat.turns if self._takes_parts else list(map(_joined, chat.turns))
        text = self._try_render(chat, turns)
        if any(turn["content"] is None for turn in turns):
            filled = [turn | {"content": turn["content"] or ""} for turn in turns]
            filled_text = self._try_render(chat, filled)
            if text is None or (filled_text and text.count("None") > filled_text.count("None")):
                turns, text = filled, filled_text
        if text is None:
            json_turns = list(map(_as_json, turns))
            if text := self._try_render(chat, json_turns):
                turns = json_turns
        return replace(chat, turns=turns), text or self._render(chat, turns)

    def _find_unread(self, chat: Conversation, text: str) -> None:
        """Count the fields that the template ignores, and raise if it drops a turn or a tool call.

        A field counts as read if the text changes without it, when its turn is the last one.
        """
        for key in chat.arguments.keys() - self._read:
            without = replace(chat, arguments={k: v for k, v in chat.arguments.items() if k != key})
            prompt = chat.turns[: next(_answers(chat), 1)]
            is_read = self._try_render(without, chat.turns) != text or (
                self._try_render(chat, prompt, as_prompt=True)
                != self._try_render(without, prompt, as_prompt=True)
            )
            self._note_field(key, is_read)
        last_with_field = {
            key: at for at, turn in enumerate(chat.turns) for key, value in turn.items() if value
        }
        for key in last_with_field.keys() - self._read - {"role", "content"}:
            turns = chat.turns[: last_with_field[key] + 1]
            without_key = [{k: value for k, value in turn.items() if k != key} for turn in turns]
            self._note_field(
                key, self._try_render(chat, without_key) != self._try_render(chat, turns)
            )
        last_with_text = {
            BESIDE_CALLS if "tool_calls" in turn else turn["role"]: at
            for at, turn in enumerate(chat.turns)
            if text_of(turn).strip()
        }
        for kind, at in last_with_text.items():
            if kind in self._written:
                continue
            marked = chat.turns[at] | {"content": STAND_IN}
            if self._try_render(chat, [*chat.turns[:at], marked, *chat.turns[at + 1 :]]) != text:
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

    def _note_field(self, key: str, is_read: bool) -> None:
        if is_read:
            self._read.add(key)
        else:
            self.unread[key] += 1

    # Labels.

    @cached_property
    def _marker(self) -> str | None:
        token = end_of_turn(self._tokenizer)
        return None if token is None else str(self._tokenizer.convert_ids_to_tokens(token))

    def _render_answer(self, chat: Conversation, turns: list[Turn]) -> tuple[str, int]:
        """Return the text up to the end of the last turn, and where the model's part starts."""
        prompt = self._render(chat, turns[:-1], as_prompt=True)
        text = self._render(chat, turns)
        start = len(prompt) if text.startswith(prompt) else _shared_start(prompt, text)
        said = text[start:]
        if self._marker and self._marker in said:
            said = said[: said.rindex(self._marker) + len(self._marker)]
        content = text_of(turns[-1])
        reasoning, _, answer = content.rpartition(THOUGHT)
        thought = reasoning.replace(THINK, "").strip()
        words = said.removesuffix(self._marker or "")
        # Some templates cut even the last turn's reasoning, which the model must say all the same.
        if thought and THOUGHT not in said and words.count(thought) <= answer.count(thought):
            opened = prompt.rstrip().endswith(THINK)
            ending = said.partition(answer.strip())[2] if answer.strip() else said
            whole = content.strip().removeprefix(THINK).lstrip() if opened else content.strip()
            return prompt + whole + ending.rstrip(), len(prompt)
        self.ending_of_prompt = self.ending_of_prompt or prompt[start:].strip()
        return text[:start] + said.rstrip(), start

    def _next_span(
        self, chat: Conversation, text: str, previous: tuple[int, int], index: int
    ) -> Span | None:
        """Return the span in `text` of the answer at `index`, without rendering all earlier turns.

        `previous` is the last answer's index and its end in `text`. Return None if this shortcut
        does not apply.
        """
        previous_index, previous_end = previous
        user_turns = (at for at, turn in enumerate(chat.turns) if turn["role"] == "user")
        opening = next(user_turns, index) + 1
        if previous_index < opening + NEAR:
            return None
        few_turns = [*chat.turns[:opening], *chat.turns[previous_index : index + 1]]
        try:
            prefix, _ = self._render_answer(chat, few_turns[: opening + 1])
            rendered, start = self._render_answer(chat, few_turns)
        except BitfoldError:  # The caller then renders all the turns, and reports any real error.
            return None
        added = rendered[len(prefix) :]
        if not rendered.startswith(prefix) or not text.startswith(added, previous_end):
            return None
        return previous_end + start - len(prefix), previous_end + len(added)

    def _rows(self, chat: Conversation, text: str) -> list[Encoded]:
        """Return a row for each answer that the template rewrites, and one row for the others."""
        ids, offsets = self._encode(text)
        cut_at = offsets[self._seq_len][0] if len(ids) > self._seq_len else len(text)
        rows = []
        spans: list[Span] = []
        previous = 0, 0
        is_cut = False
        for index in _answers(chat):
            if not (span := self._next_span(chat, text, previous, index)):
                rendered, start = self._render_answer(chat, chat.turns[: index + 1])
                span = start, len(rendered)
                if not text.startswith(rendered):
                    if start >= cut_at and cut_at < len(text):
                        is_cut = True
                        break
                    if chat.learnt[index]:
                        rows.append(self._labelled(rendered, *self._encode(rendered), [span]))
                    previous = 0, 0
                    continue
            if span[0] >= cut_at:
                is_cut = True
                break
            previous = index, span[1]
            if chat.learnt[index]:
                spans.append(span)
        if spans or not rows:
            rows.append(self._labelled(text, ids, offsets, spans))
        return [replace(rows[0], truncated=True), *rows[1:]] if is_cut else rows

    def _encode(self, text: str) -> tuple[list[int], list[Span]]:
        encoded = self._tokenizer(
            self._encoder.start_of(text, self._seq_len),
            add_special_tokens=False,
            return_offsets_mapping=True,
            verbose=False,
        )
        return list(encoded["input_ids"]), list(encoded["offset_mapping"])

    def _labelled(
        self, text: str, ids: list[int], offsets: list[Span], spans: list[Span]
    ) -> Encoded:
        labels = [IGNORED] * len(ids)
        waiting = spans[::-1]
        for index, (first, last) in enumerate(offsets):
            while waiting and first >= waiting[-1][1]:
                waiting.pop()
            if waiting and last > waiting[-1][0]:
                labels[index] = ids[index]
        said = [label for label in labels if label != IGNORED]
        ends_the_text = said and not text[spans[-1][1] :].strip()
        # Without a stop token to learn, the model would never stop.
        if ends_the_text and said[-1] not in self._stops:
            kept = max(at for at, label in enumerate(labels) if label != IGNORED) + 1
            ids = ids[:kept] + self._encoder.eos
            labels = labels[:kept] + self._encoder.eos
        return Encoded(ids[: self._seq_len], labels[: self._seq_len], len(ids) > self._seq_len)

    @cached_property
    def _stops(self) -> set[int | None]:
        added = self._tokenizer.added_tokens_decoder
        special = (token_id for token_id, token in added.items() if token.special)
        return {*special, end_of_turn(self._tokenizer)}


def _shared_start(first: str, second: str) -> int:
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def _answers(chat: Conversation) -> Iterator[int]:
    """Yield the indices of the assistant's turns, except an opening one, which has no prompt."""
    return (at for at, turn in enumerate(chat.turns) if at and turn["role"] == "assistant")


def _joined(turn: Turn) -> Turn:
    if not isinstance(parts := turn["content"], list):
        return turn
    if others := [part["type"] for part in parts if part["type"] != "text"]:
        raise BitfoldError(f"the chat template takes no parts, so none of type {others[0]}")
    return turn | {"content": text_of(turn)}


def _as_json(turn: Turn) -> Turn:
    """Return the turn with a call's arguments, or a tool's answer, as JSON text.

    Some templates add these to their text as they are, and so cannot take an object.
    """

    def dumped(value: Any) -> Any:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else value

    calls = [
        call | {"function": {key: dumped(value) for key, value in call["function"].items()}}
        for call in turn.get("tool_calls", ())
    ]
    return turn | {"content": dumped(turn["content"])} | ({"tool_calls": calls} if calls else {})

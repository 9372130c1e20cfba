"""Examples to tokens, with labels on what the model should learn to say."""

from dataclasses import dataclass
from typing import Any

from bitfold.data.formats import Example, reasoning_prompt
from bitfold.data.grading import MARKER
from bitfold.data.store import IGNORED
from bitfold.errors import BitfoldError, first_line
from bitfold.models.chat import STAND_IN


@dataclass(frozen=True)
class Encoded:
    input_ids: list[int]
    labels: list[int]  # one a token; for an encoder-decoder, the target sequence
    truncated: bool


class Encoder:
    def __init__(self, tokenizer: Any, add_bos: bool, seq2seq: bool) -> None:
        if tokenizer.eos_token_id is None:
            raise BitfoldError("the model's tokenizer has no end-of-sequence token")
        self.tokenizer = tokenizer
        self.seq2seq = seq2seq
        self.bos: list[int] = [tokenizer.bos_token_id] if add_bos else []
        self.eos: list[int] = [tokenizer.eos_token_id]

    def plain(self, texts: list[str]) -> list[list[int]]:
        return list(self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"])

    def prompt(self, text: str) -> list[int]:
        """As training sees it, and so as generation must."""
        return self.bos + self.plain([text])[0] + (self.eos if self.seq2seq else [])

    def asked(self, question: str) -> list[int]:
        """A chat's first turn, up to where the model answers."""
        turns = [{"role": "user", "content": question}]
        text = self.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        return self.plain([text])[0]

    def supervised(self, example: Example, with_rationale: bool, seq_len: int) -> Encoded:
        if example.format == "chat":
            ids, labels = self._chat(example)
        else:
            prompt, target = example.prompt, example.target
            if example.format == "cot":
                prompt = reasoning_prompt(prompt, self.seq2seq)
                steps = f" {target} {MARKER}" if with_rationale else ""
                target = f"{steps} {example.answer}"
            ids, labels = self._pair(prompt, target)
        return Encoded(ids[:seq_len], labels[:seq_len], max(len(ids), len(labels)) > seq_len)

    def _pair(self, prompt: str, target: str) -> tuple[list[int], list[int]]:
        asked = self.prompt(prompt)
        alone, joined = self.plain([target.lstrip() if self.seq2seq else target, prompt + target])
        if self.seq2seq:
            return asked, alone + self.eos
        # SentencePiece would give the target a leading space of its own.
        joined = self.bos + joined
        said = (joined[len(asked) :] if joined[: len(asked)] == asked else alone) + self.eos
        return asked + said, [IGNORED] * len(asked) + said

    def _render(self, messages: list[dict[str, str]], where: str) -> str:
        if self.seq2seq or not self.tokenizer.chat_template:
            raise BitfoldError(
                f"{where} is a conversation, but this model has no chat template. Use a "
                "decoder's instruct version, or prompt and completion columns."
            )
        try:
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False))
        except Exception as error:  # Templates raise what they like.
            raise BitfoldError(f"{where}: the chat template says: {first_line(error)}") from None

    def _chat(self, example: Example) -> tuple[list[int], list[int]]:
        """Find each assistant turn by rendering the conversation with a stand-in for it."""
        messages = example.messages
        if not messages:
            return [], []
        text = self._render(messages, example.where)
        encoded = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ids, offsets = list(encoded["input_ids"]), encoded["offset_mapping"]
        labels = [IGNORED] * len(ids)
        for turn, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            marked = [*messages[:turn], {**message, "content": STAND_IN}, *messages[turn + 1 :]]
            before, found, after = self._render(marked, example.where).partition(STAND_IN)
            if not found:
                raise BitfoldError(f"{example.where}: the chat template drops turn {turn + 1}")
            start = _shared_start(before, text)
            end = len(text) - _shared_start(after[::-1], text[::-1])
            end = self._with_end_of_turn(ids, offsets, text, end)
            for index, (first, last) in enumerate(offsets):
                if last > start and first < end:
                    labels[index] = ids[index]
        said = [label for label in labels if label != IGNORED]
        if said and messages[-1]["role"] == "assistant" and not self._is_marker(said[-1]):
            ids, labels = ids + self.eos, labels + self.eos
        return ids, labels

    def _is_marker(self, token: int) -> bool:
        return token in self.tokenizer.added_tokens_decoder

    def _with_end_of_turn(self, ids: list[int], offsets: Any, text: str, end: int) -> int:
        for token, (first, last) in zip(ids, offsets, strict=True):
            if last > end and self._is_marker(token) and not text[end:first].strip():
                return int(last)
        return end


def _shared_start(first: str, second: str) -> int:
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))

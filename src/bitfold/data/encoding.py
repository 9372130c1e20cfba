"""Tokenize text and prompt-target pairs, with labels on what the model should learn to say."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from bitfold.data.formats import Example, reasoning_prompt
from bitfold.data.grading import MARKER
from bitfold.data.store import IGNORED
from bitfold.errors import BitfoldError
from bitfold.models.chat import render_turns

# A tokenizer needs hundreds of bytes of memory a character, so it is never given much at once.
PIECE = 1 << 14  # characters
CONTEXT = 128  # characters on each side of a cut, that decide how the text there is split
CUTS_TRIED = 64


@dataclass(frozen=True)
class Encoded:
    input_ids: list[int]
    labels: list[int]  # one a token; for an encoder-decoder, the target sequence
    truncated: bool


@dataclass(frozen=True)
class Piece:
    """A part of a document, whose tokens are those that `text` adds to the tokens of `before`."""

    before: str
    text: str
    is_last: bool


class Encoder:
    """A wrapper of a tokenizer that adds BOS and EOS unless the text has them already."""

    def __init__(self, tokenizer: Any, add_bos: bool, seq2seq: bool) -> None:
        if tokenizer.eos_token_id is None:
            raise BitfoldError("the model's tokenizer has no end-of-sequence token")
        self.tokenizer = tokenizer
        self.seq2seq = seq2seq
        self.bos: list[int] = [tokenizer.bos_token_id] if add_bos else []
        self.eos: list[int] = [tokenizer.eos_token_id]

    def plain(self, texts: list[str]) -> list[list[int]]:
        return list(self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"])

    def _with_bos(self, ids: list[int]) -> list[int]:
        return ids if ids[:1] == self.bos else self.bos + ids

    def _with_eos(self, ids: list[int]) -> list[int]:
        return ids if ids[-1:] == self.eos else ids + self.eos

    def _trimmed(self, text: str) -> str:
        """Return the text without the whitespace that a template leaves after a final EOS token."""
        return text.rstrip() if text.rstrip().endswith(self.tokenizer.eos_token) else text

    def pieces(self, parts: Iterable[str]) -> Iterator[Piece]:
        """Yield one document, given in parts of any size, as pieces cut where two tokens meet."""
        before = pending = ""
        for part in parts:
            for start in range(0, len(part), PIECE):
                pending += part[start : start + PIECE]
                while len(pending) > PIECE + 4 * CONTEXT:
                    cut = self._cut(pending)
                    yield Piece(before, pending[:cut], False)
                    before, pending = pending[cut - CONTEXT : cut], pending[cut:]
        yield Piece(before, pending, True)

    def _cut(self, text: str) -> int:
        """Return a place to cut the text where two tokens meet, between words if possible.

        If there is no such place, one token is split in two.
        """
        words = re.compile(r"(?<=\w)\s").finditer(text, PIECE // 2, PIECE)
        places = chain(
            islice((m.start() for m in words), CUTS_TRIED), range(PIECE, PIECE + CUTS_TRIED)
        )
        for cut in places:
            left, both = self.plain(
                [text[cut - CONTEXT : cut], text[cut - CONTEXT : cut + CONTEXT]]
            )
            if both[: len(left)] == left:
                return cut
        return PIECE

    def tokens(self, pieces: list[Piece], closes: bool) -> Iterator[list[int]]:
        """Yield the tokens of each piece.

        A document starts with BOS if the model uses one, and ends with EOS if `closes` is set.
        """
        ends = [closes and piece.is_last for piece in pieces]
        texts = [
            self._trimmed(piece.text) if end else piece.text
            for piece, end in zip(pieces, ends, strict=True)
        ]
        in_context = [piece.before + text for piece, text in zip(pieces, texts, strict=True)]
        for piece, text, ids, end in zip(pieces, texts, self.plain(in_context), ends, strict=True):
            if not piece.before:
                ids = self._with_bos(ids)
            else:
                prefix = self.plain([piece.before])[0]
                ids = ids[len(prefix) :] if ids[: len(prefix)] == prefix else self.plain([text])[0]
            yield self._with_eos(ids) if end else ids

    def prompt(self, text: str) -> list[int]:
        """Return a prompt's tokens as training sees them, which generation must match."""
        if self.seq2seq:
            return self._with_eos(self._with_bos(self.plain([self._trimmed(text)])[0]))
        return self._with_bos(self.plain([text])[0])

    def asked(self, question: str) -> list[int]:
        """Return the tokens of a chat that opens with the question, up to the model's answer."""
        text = render_turns(self.tokenizer, [("user", question)], add_generation_prompt=True)
        return self.plain([text])[0]

    def start_of(self, text: str, tokens: int) -> str:
        """Return the whole text, or a start of it that has more than `tokens` tokens."""
        size = 4 * tokens + CONTEXT
        wanted = tokens + CONTEXT  # A cut may change the last few tokens.
        while size < len(text) and len(self.plain([text[:size]])[0]) < wanted:
            size *= 2
        return text[:size]

    def take_row(self, stream: list[int], length: int) -> list[int]:
        """Remove and return the first row of packed text. Each row starts as a document does."""
        opening = [] if stream[:1] == self.bos else self.bos
        row = opening + stream[: length - len(opening)]
        del stream[: length - len(opening)]
        return row

    def supervised(self, example: Example, with_rationale: bool, seq_len: int) -> Encoded:
        prompt, target = example.prompt, example.target
        if example.format == "cot":
            prompt = reasoning_prompt(prompt, self.seq2seq)
            steps = f" {target} {MARKER}" if with_rationale else ""
            target = f"{steps} {example.answer}"
        prompt, target = (self.start_of(text, seq_len) for text in (prompt, target))
        ids, labels = self._pair(prompt, self._trimmed(target))
        return Encoded(ids[:seq_len], labels[:seq_len], max(len(ids), len(labels)) > seq_len)

    def _pair(self, prompt: str, target: str) -> tuple[list[int], list[int]]:
        prompt_ids = self.prompt(prompt)
        alone, joined = self.plain([target.lstrip() if self.seq2seq else target, prompt + target])
        if self.seq2seq:
            return prompt_ids, self._with_eos(alone)
        # Prefer the joined text: alone, the target would get a leading space from SentencePiece.
        joined = self._with_bos(joined)
        keeps_prompt = joined[: len(prompt_ids)] == prompt_ids
        target_ids = self._with_eos(joined[len(prompt_ids) :] if keeps_prompt else alone)
        return prompt_ids + target_ids, [IGNORED] * len(prompt_ids) + target_ids

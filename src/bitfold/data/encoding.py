"""Text and pairs to tokens, with labels on what the model should learn to say."""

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

# A tokenizer takes hundreds of bytes for each character, so it is never given much at once.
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
    """Of a document. Its tokens are those that it adds to the tokens of what is `before` it."""

    before: str
    text: str
    is_last: bool


class Encoder:
    """No marker is added to a text that has it already."""

    def __init__(self, tokenizer: Any, add_bos: bool, seq2seq: bool) -> None:
        if tokenizer.eos_token_id is None:
            raise BitfoldError("the model's tokenizer has no end-of-sequence token")
        self.tokenizer = tokenizer
        self.seq2seq = seq2seq
        self.bos: list[int] = [tokenizer.bos_token_id] if add_bos else []
        self.eos: list[int] = [tokenizer.eos_token_id]

    def plain(self, texts: list[str]) -> list[list[int]]:
        return list(self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"])

    def _opened(self, ids: list[int]) -> list[int]:
        return ids if ids[:1] == self.bos else self.bos + ids

    def _closed(self, ids: list[int]) -> list[int]:
        return ids if ids[-1:] == self.eos else ids + self.eos

    def _trimmed(self, text: str) -> str:
        """Without the space that a template leaves after an end token."""
        return text.rstrip() if text.rstrip().endswith(self.tokenizer.eos_token) else text

    def pieces(self, parts: Iterable[str]) -> Iterator[Piece]:
        """One document, which comes in parts of any size, cut only where two tokens meet."""
        before = held = ""
        for part in parts:
            for start in range(0, len(part), PIECE):
                held += part[start : start + PIECE]
                while len(held) > PIECE + 4 * CONTEXT:
                    cut = self._cut(held)
                    yield Piece(before, held[:cut], False)
                    before, held = held[cut - CONTEXT : cut], held[cut:]
        yield Piece(before, held, True)

    def _cut(self, text: str) -> int:
        """Between two words if it can be. If no place is found, one token is split in two."""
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
        """Of each piece. A document gets its first token, and if it `closes` the end token."""
        ends = [closes and piece.is_last for piece in pieces]
        texts = [
            self._trimmed(p.text) if end else p.text for p, end in zip(pieces, ends, strict=True)
        ]
        found = self.plain([piece.before + text for piece, text in zip(pieces, texts, strict=True)])
        for piece, text, ids, end in zip(pieces, texts, found, ends, strict=True):
            if not piece.before:
                ids = self._opened(ids)
            elif ids[: len(known := self.plain([piece.before])[0])] == known:
                ids = ids[len(known) :]
            else:
                ids = self.plain([text])[0]
            yield self._closed(ids) if end else ids

    def prompt(self, text: str) -> list[int]:
        """As training sees it, and so as generation must."""
        if self.seq2seq:
            return self._closed(self._opened(self.plain([self._trimmed(text)])[0]))
        return self._opened(self.plain([text])[0])

    def asked(self, question: str) -> list[int]:
        """A chat's first turn, up to where the model answers."""
        text = render_turns(self.tokenizer, {"user": question}, add_generation_prompt=True)
        return self.plain([text])[0]

    def start_of(self, text: str, tokens: int) -> str:
        """All of the text, or enough of it for more than that many tokens."""
        size, wanted = 4 * tokens + CONTEXT, tokens + CONTEXT  # A cut may change the last few.
        while size < len(text) and len(self.plain([text[:size]])[0]) < wanted:
            size *= 2
        return text[:size]

    def take_row(self, stream: list[int], length: int) -> list[int]:
        """Remove a row from the front of packed text. Each starts as a document does."""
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
        asked = self.prompt(prompt)
        alone, joined = self.plain([target.lstrip() if self.seq2seq else target, prompt + target])
        if self.seq2seq:
            return asked, self._closed(alone)
        # SentencePiece would give the target a leading space of its own.
        joined = self._opened(joined)
        said = self._closed(joined[len(asked) :] if joined[: len(asked)] == asked else alone)
        return asked + said, [IGNORED] * len(asked) + said

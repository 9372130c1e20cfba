"""Calibration text that needs no data set: the built-in mix, and what the model itself writes."""

import math
import random
from itertools import islice

from bitfold.config.jobs import OwnText
from bitfold.data.builtin import MIX_KINDS, mixed_documents
from bitfold.data.encoding import Encoder
from bitfold.data.prompts import Prompter
from bitfold.data.sampler import Sampler, continuations

CHAT_SHARE = 0.5  # of a chat model's tokens
LONG_SHARE = 0.125  # of the tokens, in long windows
ANSWER_TO_DOCUMENT = 64  # tokens at the end of a chat model's long window


def own_windows(
    wanted: OwnText, tokens: int, encoder: Encoder, sampler: Sampler, seed: int
) -> tuple[list[list[int]], list[list[int]]]:
    """Return windows of chats and other windows, of about `tokens` tokens in all.

    An encoder-decoder gets only the mix, which may be fewer.
    """
    length, long, use_bfloat16 = wanted.seq_len, wanted.long_len, wanted.use_bfloat16
    prompter = Prompter(encoder.tokenizer, seed)
    chat_count = math.ceil(CHAT_SHARE * tokens / wanted.chat_len) if wanted.chat_len else 0
    chats = sampler.rows(list(islice(prompter.chats(), chat_count)), wanted.chat_len, use_bfloat16)

    documents = [text for kind in MIX_KINDS for text in mixed_documents(kind)]
    random.Random(seed).shuffle(documents)
    pieces = [piece for text in documents for piece in encoder.pieces([text])]
    stream = [token for ids in encoder.tokens(pieces, closes=True) for token in ids]
    long_count = int(min(LONG_SHARE * tokens, len(stream) / 2) / long) if long else 0
    longs = [encoder.take_row(stream, long) for _ in range(long_count)]
    if longs and wanted.chat_len:
        # Inside a turn, a token that ends a text would end the turn.
        special, gap = {*encoder.bos, *encoder.eos}, encoder.plain(["\n\n"])[0]
        texts = (
            [t for token in row for t in (gap if token in special else [token])] for row in longs
        )
        scripts = [prompter.about(t, at, long - ANSWER_TO_DOCUMENT) for at, t in enumerate(texts)]
        longs = [row.tokens for row in sampler.rows(scripts, long, use_bfloat16)]

    rest = max(tokens - long_count * long - chat_count * wanted.chat_len, 0)
    lacking = math.ceil(rest / length)
    plain = [encoder.take_row(stream, length) for _ in range(min(lacking, len(stream) // length))]
    if not encoder.seq2seq:
        openings = continuations(encoder.tokenizer, (encoder.bos or encoder.eos)[0], seed)
        written = sampler.rows(list(islice(openings, lacking - len(plain))), length, use_bfloat16)
        plain += [row.tokens for row in written]
    return [row.tokens for row in chats], plain + longs

"""How much text a run calibrates on, where that comes from, and what a chat model is scored on."""

import math

from bitfold.config.jobs import CalibrationText, ChatTests, OwnText, Samples
from bitfold.config.layout import Layout
from bitfold.config.params import MIX, Params

TOKENS_PER_COLUMN = 32  # of the widest matrix. With fewer, the solver fits the sample.
MOST_TOKENS = 1 << 19
# A CPU gets the tokens that take about as long as 64,000 do for 1.7 billion weights.
WEIGHTS_TIMES_TOKENS_ON_CPU = 1.1e14
FEWEST_PER_COLUMN_ON_CPU = 4
WINDOW, LONG_WINDOW = 512, 2048
# The time to sample a token grows with its window, and a small model repeats its earlier turns.
CHAT_WINDOW, THINKING_WINDOW = 384, 768
ANSWER_TOKENS, THINKING_TOKENS = 256, 2048


def wanted_tokens(params: Params, layout: Layout, on_gpu: bool) -> int:
    """Return the tokens for `calibrate.samples: auto`. An expert sees only its share of them."""
    if params.calibrate.tokens:
        return params.calibrate.tokens
    reached = (t for t in layout.layers.values() if t.block not in layout.idle_blocks)
    width = max(t.columns / (1 if t.expert is None else layout.chosen_experts) for t in reached)
    tokens = min(TOKENS_PER_COLUMN * width, MOST_TOKENS)
    if not on_gpu:
        affordable = WEIGHTS_TIMES_TOKENS_ON_CPU / layout.active_weights
        tokens = min(tokens, max(affordable, FEWEST_PER_COLUMN_ON_CPU * width))
    return WINDOW * math.ceil(tokens / WINDOW)


def all_tokens(params: Params, layout: Layout, on_gpu: bool) -> int:
    """Return the most tokens that the run calibrates on."""
    if params.calibrate.samples == "auto":
        return wanted_tokens(params, layout, on_gpu)
    return params.calibrate.samples * params.data.text_len


def samples(params: Params, layout: Layout) -> Samples:
    """A tuned model needs more than its data, or rounding would spoil the rest of what it knows."""
    settings, data = params.calibrate, params.data
    if settings.samples != "auto":
        return settings.samples
    if not settings.own_text:
        return CalibrationText(tokens=settings.tokens, from_train=True, own=None)
    positions = layout.max_positions or LONG_WINDOW
    has_long = positions >= LONG_WINDOW and not (data.seq_len or layout.seq2seq)
    chat_len = THINKING_WINDOW if layout.thinks else CHAT_WINDOW
    own = OwnText(
        seq_len=data.seq_len or min(WINDOW, positions),
        long_len=LONG_WINDOW if has_long else 0,
        chat_len=(data.seq_len or min(chat_len, positions)) if layout.chats else 0,
        use_bfloat16=settings.precision == "auto",
    )
    return CalibrationText(
        tokens=settings.tokens,
        from_train=data.train not in (MIX, [MIX]),
        own=own,
        trains_on_chats=not params.train.tunes,
    )


def chat_tests(params: Params, layout: Layout) -> ChatTests | None:
    chat = params.perplexity.chat
    if not (layout.chats and chat.answers):
        return None
    new_tokens = chat.max_new_tokens or (THINKING_TOKENS if layout.thinks else ANSWER_TOKENS)
    positions = layout.max_positions or MOST_TOKENS
    return ChatTests(
        answers=chat.answers,
        max_new_tokens=new_tokens,
        long_len=min(chat.long_len or 0, positions),
        positions=positions,
    )

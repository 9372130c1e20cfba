"""What a chat template adds to a chat by itself, and where a model's answer ends."""

import re
from collections.abc import Callable, Sequence
from typing import Any

STAND_IN = "\ue000turn\ue001"  # for a turn's text. No template has a use for these characters.
DATE = "\ue000date\ue001"
TODAY = "2025-01-15"  # for templates that tell the date, so that a rerun gives the same text


def _rendered(tokenizer: Any, **texts: str) -> str:
    """Render a chat with a stand-in for today's date. Return "" if no template accepts the chat."""
    try:
        return render_turns(tokenizer, list(texts.items()), today=DATE)
    except Exception:  # Templates raise what they like.
        return ""


def render_turns(
    tokenizer: Any, texts: Sequence[tuple[str, str]], today: str = TODAY, **options: Any
) -> str:
    """Render a chat, given as the role and the text of each turn.

    A vision model's template may take a turn's text only as a list of parts.
    """

    template = tokenizer.get_chat_template(tools=options.get("tools"))
    clock = f"{{% macro strftime_now(format) %}}{today}{{% endmacro %}}"
    settings = {"tokenize": False, "chat_template": clock + template, **options}

    def render(content: Callable[[str], Any]) -> str:
        turns = [{"role": role, "content": content(text)} for role, text in texts]
        return str(tokenizer.apply_chat_template(turns, **settings))

    if STAND_IN in render(lambda _: STAND_IN):
        return render(str)
    return render(lambda text: [{"type": "text", "text": text}])


def default_system(tokenizer: Any) -> str | None:
    """Return the system prompt that the template adds to a chat with none, without today's date."""
    before, marker, after = _rendered(tokenizer, system=STAND_IN, user="Hello").partition(STAND_IN)
    match = re.fullmatch(
        f"(?s){re.escape(before)}(.+){re.escape(after)}", _rendered(tokenizer, user="Hello")
    )
    if not (marker and match):
        return None
    prompt = match[1]
    sentence_with_date = rf"(?:[^.\n ][^.\n]*)?{DATE}[^.\n]*\.?\s*"
    return re.sub(sentence_with_date, "", prompt).strip() if DATE in prompt else prompt


def end_of_turn(tokenizer: Any) -> int | None:
    """Return the token that the chat template puts after an answer, if it has one."""
    text = _rendered(tokenizer, user="Hello", assistant=STAND_IN)
    after = tokenizer.encode(text.partition(STAND_IN)[2].lstrip(), add_special_tokens=False)
    return after[0] if after and after[0] in tokenizer.added_tokens_decoder else None


def chats(tokenizer: Any) -> bool:
    """Return whether the model has a chat template that marks the end of an answer."""
    return end_of_turn(tokenizer) is not None


def thinks(tokenizer: Any) -> bool:
    """Return whether the chat template has a place for reasoning before the answer."""
    return chats(tokenizer) and bool(re.search("think|reasoning", tokenizer.get_chat_template()))


def listed_stops(generation_config: Any) -> list[int]:
    eos = generation_config.eos_token_id
    if eos is None:
        return []
    return list(eos) if isinstance(eos, list) else [eos]


def stop_tokens(generation_config: Any, tokenizer: Any) -> list[int]:
    """Return the config's stop tokens, and the tokens that end a text or a turn in training."""
    tokens = *listed_stops(generation_config), tokenizer.eos_token_id, end_of_turn(tokenizer)
    return [token for token in dict.fromkeys(tokens) if token is not None]

"""What a chat template does of its own accord, and where a model's answer ends."""

import re
from typing import Any

STAND_IN = "\ue000turn\ue001"  # for a turn's text. No template has a use for these characters.


def _rendered(tokenizer: Any, **said: str) -> str:
    """Nothing, if there is no template or it refuses such a chat."""
    turns = [{"role": role, "content": text} for role, text in said.items()]
    try:
        return str(tokenizer.apply_chat_template(turns, tokenize=False))
    except Exception:  # Templates raise what they like.
        return ""


def default_system(tokenizer: Any) -> str | None:
    """The system prompt that the chat template puts into a chat that has none."""
    before, found, after = _rendered(tokenizer, system=STAND_IN, user="Hello").partition(STAND_IN)
    own = re.fullmatch(
        f"(?s){re.escape(before)}(.+){re.escape(after)}", _rendered(tokenizer, user="Hello")
    )
    return own[1] if found and own else None


def end_of_turn(tokenizer: Any) -> int | None:
    """The marker that the chat template puts after an answer, if it has one."""
    text = _rendered(tokenizer, user="Hello", assistant=STAND_IN)
    after = tokenizer.encode(text.partition(STAND_IN)[2].lstrip(), add_special_tokens=False)
    return after[0] if after and after[0] in tokenizer.added_tokens_decoder else None


def listed_stops(generation_config: Any) -> list[int]:
    own = generation_config.eos_token_id
    return list(own) if isinstance(own, list) else [] if own is None else [own]


def stop_tokens(generation_config: Any, tokenizer: Any) -> list[int]:
    """Those of the generation config, and those that training ends a text or a turn with."""
    found = *listed_stops(generation_config), tokenizer.eos_token_id, end_of_turn(tokenizer)
    return [token for token in dict.fromkeys(found) if token is not None]

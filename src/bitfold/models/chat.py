"""Where a model's answer ends."""

from typing import Any

STAND_IN = "\ue000turn\ue001"  # for a turn's text. No template has a use for these characters.


def end_of_turn(tokenizer: Any) -> int | None:
    """The marker that the chat template puts after an answer, if it has one."""
    if not tokenizer.chat_template:
        return None
    turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": STAND_IN}]
    try:
        text = tokenizer.apply_chat_template(turns, tokenize=False)
    except Exception:  # Templates raise what they like. One that refuses this ends no plain chat.
        return None
    after = tokenizer.encode(text.partition(STAND_IN)[2].lstrip(), add_special_tokens=False)
    return after[0] if after and after[0] in tokenizer.added_tokens_decoder else None


def listed_stops(generation_config: Any) -> list[int]:
    own = generation_config.eos_token_id
    return list(own) if isinstance(own, list) else [] if own is None else [own]


def stop_tokens(generation_config: Any, tokenizer: Any) -> list[int]:
    """Those of the generation config, and those that training ends a text or a turn with."""
    found = *listed_stops(generation_config), tokenizer.eos_token_id, end_of_turn(tokenizer)
    return [token for token in dict.fromkeys(found) if token is not None]

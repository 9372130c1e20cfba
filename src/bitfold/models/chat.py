"""What a chat template does of its own accord, and where a model's answer ends."""

import re
from collections.abc import Callable
from typing import Any

STAND_IN = "\ue000turn\ue001"  # for a turn's text. No template has a use for these characters.
DATE = "\ue000date\ue001"


def _rendered(tokenizer: Any, **said: str) -> str:
    """With a stand-in for today's date. Nothing, if there is no template or it refuses the chat."""
    try:
        clock = f"{{% macro strftime_now(format) %}}{DATE}{{% endmacro %}}"
        return render_turns(tokenizer, said, chat_template=clock + tokenizer.get_chat_template())
    except Exception:  # Templates raise what they like.
        return ""


def render_turns(tokenizer: Any, said: dict[str, str], **options: Any) -> str:
    """One turn for each role. A vision model's template may take text only in parts."""

    def render(content: Callable[[str], Any]) -> str:
        turns = [{"role": role, "content": content(text)} for role, text in said.items()]
        return str(tokenizer.apply_chat_template(turns, tokenize=False, **options))

    if STAND_IN in render(lambda _: STAND_IN):
        return render(str)
    return render(lambda text: [{"type": "text", "text": text}])


def default_system(tokenizer: Any) -> str | None:
    """The system prompt that the template puts into a chat that has none, without today's date."""
    before, found, after = _rendered(tokenizer, system=STAND_IN, user="Hello").partition(STAND_IN)
    own = re.fullmatch(
        f"(?s){re.escape(before)}(.+){re.escape(after)}", _rendered(tokenizer, user="Hello")
    )
    if not (found and own):
        return None
    sentence_with_date = rf"(?:[^.\n ][^.\n]*)?{DATE}[^.\n]*\.?\s*"
    return re.sub(sentence_with_date, "", own[1]).strip() if DATE in own[1] else own[1]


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

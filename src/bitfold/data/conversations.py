"""Convert chat rows in TRL's, OpenAI's and ShareGPT's layouts for transformers' templates."""

import json
from dataclasses import dataclass, field
from typing import Any
from unicodedata import normalize

from bitfold.data.jsonfiles import decoded, with_numbers
from bitfold.data.textfiles import is_valid_unicode
from bitfold.errors import BitfoldError

Turn = dict[str, Any]

SPEAKERS = {
    **dict.fromkeys(("gpt", "bot", "chatbot", "ai", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function"), "tool"),
    "human": "user",
}
ROLES = "system", "developer", "user", "assistant", "tool", "ipython"
# By these keys OpenAI, axolotl and ms-swift say whether a turn is to be learnt.
SWITCHES = "weight", "train", "training", "loss"
# A row's columns that a template takes beside the turns.
ARGUMENTS = "tools", "functions", "documents", "chat_template_kwargs"


@dataclass(frozen=True)
class Conversation:
    turns: list[Turn]
    learnt: list[bool]  # for each turn
    arguments: dict[str, Any] = field(default_factory=dict)  # of apply_chat_template


def text_of(turn: Turn) -> str:
    content = turn.get("content") or ""
    if not isinstance(content, list):
        return str(content)
    return "".join(part["text"] for part in content if part["type"] == "text")


def read_conversation(context: Any, target: Any, row: dict[str, Any], where: str) -> Conversation:
    """Return the turns of `context` and then of `target` as one conversation.

    Only the assistant's turns in `target` are learnt.
    """
    earlier = _listed(context, "user", where)
    later = _listed(target, "assistant", where)
    turns, learnt = [], []
    for index, given in enumerate([*earlier, *later]):
        turn, is_learnt = _turn(given, f"{where}, turn {index + 1}")
        turns.append(turn)
        learnt.append(is_learnt and index >= len(earlier))
    if system := row.get("system"):
        if not (turns and turns[0]["role"] == "system"):
            turns.insert(0, {"role": "system", "content": system})
            learnt.insert(0, False)
        elif text_of(turns[0]) != system:
            raise BitfoldError(f"{where}: has one system prompt as a column, and another as a turn")
    columns = {key: _structure(row[key], f"{where}, {key}") for key in ARGUMENTS if row.get(key)}
    arguments = columns.pop("chat_template_kwargs", {})
    if not isinstance(arguments, dict) or not all(isinstance(v, list) for v in columns.values()):
        raise BitfoldError(
            f"{where}: tools and documents are lists, chat_template_kwargs an object"
        )
    if functions := columns.pop("functions", None):
        columns["tools"] = [*columns.get("tools", ()), *map(_as_function, functions)]
    chat = Conversation(turns, learnt, arguments | columns)
    if not is_valid_unicode(json.dumps(vars(chat), ensure_ascii=False, default=str)):
        raise BitfoldError(f"{where}: holds half of a surrogate pair, which is no character")
    return chat


def _structure(value: Any, where: str) -> Any:
    """Return the value, parsed if it is a string: tables and some layouts hold JSON as text."""
    return with_numbers(decoded(value, where) if type(value) is str else value)


def _listed(value: Any, role: str, where: str) -> list[Any]:
    if isinstance(value, str) and value.strip():
        return [{"role": role, "content": value}]
    if isinstance(value, list):
        return value
    if value is None or isinstance(value, str):
        return []
    raise BitfoldError(f"{where}: a conversation must be a list of turns")


def _as_function(function: Any) -> Turn:
    return {"type": "function", "function": function}


def _turn(given: Any, where: str) -> tuple[Turn, bool]:
    """Return the turn in transformers' layout with all its fields, and whether it is learnt."""
    if not isinstance(given, dict) or not isinstance(given.get("role") or given.get("from"), str):
        raise BitfoldError(f"{where}: a turn must have a role and content, or from and value")
    role_key, content_key = ("role", "content") if given.get("role") else ("from", "value")
    name = normalize("NFKC", given[role_key]).strip().lower()
    content = given.get(content_key)
    # Tables fill the fields that a turn lacks with null.
    turn = {
        key: with_numbers(value)
        for key, value in given.items()
        if value is not None and key not in (role_key, content_key)
    }
    turn = {"role": SPEAKERS.get(name, name), "content": _content(content, where), **turn}
    if name == "function_call":
        calls = _structure(content, where)
        turn |= {"content": "", "tool_calls": calls if isinstance(calls, list) else [calls]}
    if "function_call" in turn:
        turn["tool_calls"] = [turn.pop("function_call")]
    if calls := _structure(turn.pop("tool_calls", None) or [], where):
        turn["tool_calls"] = [_call(call, where) for call in calls]
    if content_key not in given and len(turn) == 2:
        raise BitfoldError(f"{where}: has no {content_key}")
    switches = [turn.pop(key) for key in SWITCHES if key in turn]
    if any(switch not in (0, 1) for switch in switches):
        raise BitfoldError(f"{where}: a turn is learnt or not, so its weight must be 1 or 0")
    if turn["role"] != "assistant" and any(switches) and "weight" not in given:
        raise BitfoldError(f"{where}: only the assistant's turns can be learnt")
    says_something = any(value for key, value in turn.items() if key not in ("role", "name"))
    return turn, turn["role"] == "assistant" and all(switches) and says_something


def _content(content: Any, where: str) -> Any:
    # A tool may answer with an object, which templates write as JSON.
    if content is None or isinstance(content, dict):
        return with_numbers(content)
    if not isinstance(content, list):
        return str(content)
    parts = [{"type": "text", "text": item} if isinstance(item, str) else item for item in content]
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        if not isinstance(kind, str) or (kind == "text" and not isinstance(part.get("text"), str)):
            raise BitfoldError(f'{where}: a part must be such as {{"type": "text", "text": "..."}}')
        if any(medium in kind for medium in ("image", "audio", "video", "file")):
            raise BitfoldError(f"{where}: has a part of type {kind}, and bitfold reads only text")
    return parts


def _call(given: Any, where: str) -> Turn:
    """Return a tool call with its arguments as an object, since OpenAI writes them as JSON text."""
    call = given if isinstance(given, dict) and "function" in given else _as_function(given)
    if not isinstance(function := call["function"], dict) or not function.get("name"):
        raise BitfoldError(f"{where}: a tool call must have a function's name")
    arguments = _structure(function.get("arguments") or {}, f"{where}, arguments")
    return {**call, "function": {**function, "arguments": arguments}}

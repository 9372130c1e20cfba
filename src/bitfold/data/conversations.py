"""A chat row as transformers' templates take it, from TRL's, OpenAI's and ShareGPT's layouts."""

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
    """The assistant's turns in `target` are learnt, and none in `context`, which comes first."""
    earlier, later = _listed(context, "user", where), _listed(target, "assistant", where)
    turns, learnt = [], []
    for index, given in enumerate([*earlier, *later]):
        turn, wanted = _turn(given, f"{where}, turn {index + 1}")
        turns.append(turn)
        learnt.append(wanted and index >= len(earlier))
    if system := row.get("system"):
        if not (turns and turns[0]["role"] == "system"):
            turns, learnt = [{"role": "system", "content": system}, *turns], [False, *learnt]
        elif text_of(turns[0]) != system:
            raise BitfoldError(f"{where}: has one system prompt as a column, and another as a turn")
    given = {key: _structure(row[key], f"{where}, {key}") for key in ARGUMENTS if row.get(key)}
    arguments = given.pop("chat_template_kwargs", {})
    if not isinstance(arguments, dict) or not all(isinstance(own, list) for own in given.values()):
        raise BitfoldError(
            f"{where}: tools and documents are lists, chat_template_kwargs an object"
        )
    if functions := given.pop("functions", None):
        given["tools"] = [*given.get("tools", ()), *(_as_function(own) for own in functions)]
    found = Conversation(turns, learnt, arguments | given)
    if not is_valid_unicode(json.dumps(vars(found), ensure_ascii=False, default=str)):
        raise BitfoldError(f"{where}: holds half of a surrogate pair, which is no character")
    return found


def _structure(value: Any, where: str) -> Any:
    """Tables, and some layouts, hold JSON as text."""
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
    """With every field that it has, and whether it is to be learnt."""
    if not isinstance(given, dict) or not isinstance(given.get("role") or given.get("from"), str):
        raise BitfoldError(f"{where}: a turn must have a role and content, or from and value")
    speaker, content = ("role", "content") if given.get("role") else ("from", "value")
    name, said = normalize("NFKC", given[speaker]).strip().lower(), given.get(content)
    # Tables fill the fields that a turn lacks with null.
    turn = {
        k: with_numbers(v)
        for k, v in given.items()
        if v is not None and k not in (speaker, content)
    }
    turn = {"role": SPEAKERS.get(name, name), "content": _content(said, where), **turn}
    if name == "function_call":
        calls = _structure(said, where)
        turn |= {"content": "", "tool_calls": calls if isinstance(calls, list) else [calls]}
    if "function_call" in turn:
        turn["tool_calls"] = [turn.pop("function_call")]
    if calls := _structure(turn.pop("tool_calls", None) or [], where):
        turn["tool_calls"] = [_call(own, where) for own in calls]
    if content not in given and len(turn) == 2:
        raise BitfoldError(f"{where}: has no {content}")
    switches = [turn.pop(key) for key in SWITCHES if key in turn]
    if any(own not in (0, 1) for own in switches):
        raise BitfoldError(f"{where}: a turn is learnt or not, so its weight must be 1 or 0")
    if turn["role"] != "assistant" and any(switches) and "weight" not in given:
        raise BitfoldError(f"{where}: only the assistant's turns can be learnt")
    says_something = any(own for key, own in turn.items() if key not in ("role", "name"))
    return turn, turn["role"] == "assistant" and all(switches) and says_something


def _content(said: Any, where: str) -> Any:
    if not isinstance(said, list):
        # A tool may answer with an object, which templates write as JSON.
        return with_numbers(said) if said is None or isinstance(said, dict) else str(said)
    parts = [{"type": "text", "text": own} if isinstance(own, str) else own for own in said]
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        if not isinstance(kind, str) or (kind == "text" and not isinstance(part.get("text"), str)):
            raise BitfoldError(f'{where}: a part must be such as {{"type": "text", "text": "..."}}')
        if any(medium in kind for medium in ("image", "audio", "video", "file")):
            raise BitfoldError(f"{where}: has a part of type {kind}, and bitfold reads only text")
    return parts


def _call(given: Any, where: str) -> Turn:
    """OpenAI writes the arguments as JSON text, and templates expect an object."""
    call = given if isinstance(given, dict) and "function" in given else _as_function(given)
    if not isinstance(function := call["function"], dict) or not function.get("name"):
        raise BitfoldError(f"{where}: a tool call must have a function's name")
    arguments = _structure(function.get("arguments") or {}, f"{where}, arguments")
    return {**call, "function": {**function, "arguments": arguments}}

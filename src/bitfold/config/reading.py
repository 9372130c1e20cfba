"""Reading params.yaml as DVC does, and explaining what is wrong with it."""

import json
import typing
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from bitfold.config.params import Params
from bitfold.errors import BitfoldError, first_line, suggest


@lru_cache(maxsize=4)
def _parse_yaml(content: bytes) -> Any:
    """The parser is slow, and every stage reads params.yaml twice."""
    return YAML(typ="safe", pure=True).load(content)


def read_yaml(path: Path) -> dict[str, Any]:
    """Read YAML 1.2, in which `1e-5` is a number and `no` is a word. Refuse a repeated key."""
    if not path.is_file():
        raise BitfoldError(f"{path} does not exist. Run this in the folder that holds dvc.yaml.")
    try:
        content = deepcopy(_parse_yaml(path.read_bytes()))
    except MarkedYAMLError as error:
        raise BitfoldError(f"{path}, line {error.problem_mark.line + 1}: {error.problem}") from None
    except YAMLError as error:
        raise BitfoldError(f"{path}: {first_line(error)}") from None
    except RecursionError:
        raise BitfoldError(f"{path} is nested too deeply") from None
    if not isinstance(content, dict | None):
        raise BitfoldError(f"{path} must hold keys and values, not a {type(content).__name__}")
    return content or {}


def read_params(path: Path) -> Params:
    return parse_params(read_yaml(path), str(path))


def parse_params(values: dict[str, Any], origin: str = "parameters") -> Params:
    try:
        return Params.model_validate(values)
    except ValidationError as error:
        # A value that fits no branch of a union gives one error a branch.
        complaints: dict[str, list[str]] = {}
        for problem in error.errors():
            subject, complaint = _explain(problem)
            complaints.setdefault(subject, []).append(complaint)
        lines = [f"{subject} {' or '.join(found)}" for subject, found in complaints.items()]
        raise BitfoldError(f"{origin}: " + "\n  ".join(lines)) from None


def overlay(base: Any, changes: dict[str, Any]) -> Any:
    """Write nested `changes` into `base`, in place."""
    for key, value in changes.items():
        if value and isinstance(value, dict) and isinstance(base.get(key), dict):
            overlay(base[key], value)
        else:
            base[key] = value
    return base


def remove_key(values: dict[str, Any], key: str) -> None:
    """Take a dotted key out of nested values, in place, if they have it."""
    first, _, rest = key.partition(".")
    if rest:
        remove_key(values.get(first, {}), rest)
    else:
        values.pop(first, None)


def nested(settings: dict[str, Any]) -> dict[str, Any]:
    """{'a.b': 1} becomes {'a': {'b': 1}}."""
    result: dict[str, Any] = {}
    for key, value in settings.items():
        for part in reversed(key.split(".")):
            value = {part: value}
        overlay(result, deepcopy(value))
    return result


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """{'a': {'b': 1}} becomes {'a.b': 1}."""
    flat = {}
    for key, value in values.items():
        if isinstance(value, dict) and value:
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def override(value: Any) -> str:
    """Write a value in the grammar of `-S`, which is Hydra's."""
    from hydra.core.override_parser.types import Quote, QuotedString

    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{override(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(override, value))}]"
    if isinstance(value, str):
        return str(QuotedString(value, Quote.double).with_quotes())
    return json.dumps(value)


def _explain(problem: Any) -> tuple[str, str]:
    keys, section = _follow(problem["loc"])
    if problem["type"] in ("extra_forbidden", "invalid_key") and section:
        unknown = str(problem["loc"][-1])
        elsewhere = [key for key in flatten(Params().model_dump()) if key.endswith(f".{unknown}")]
        hint = f" Did you mean {' or '.join(elsewhere)}?" if elsewhere else ""
        prefix = "".join(f"{key}." for key in keys)
        hint = hint or suggest(unknown, section.model_fields).replace("mean ", f"mean {prefix}")
        return f"unknown key {prefix}{unknown}.", hint.strip()
    if problem["type"] == "missing":
        return ".".join(keys), "is missing"
    rule = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if problem["type"] == "model_type":
        rule = "should hold keys and values"
    return f"{'.'.join(keys)} is {problem['input']!r}, but", rule[0].lower() + rule[1:]


def _follow(location: tuple[Any, ...]) -> tuple[list[str], type[BaseModel] | None]:
    """Return the user's keys in an error's location, without the names of union branches."""
    keys: list[str] = []
    section: type[BaseModel] | None = Params
    free_key = False
    for part in location:
        if isinstance(part, int) or free_key:
            keys.append(str(part))
            free_key = False
        elif section and part in section.model_fields:
            keys.append(part)
            kind = section.model_fields[part].annotation
            free_key = typing.get_origin(kind) is dict
            inner = (kind, *typing.get_args(kind))
            section = next((k for k in inner if isinstance(k, type(BaseModel))), None)
    return keys, section

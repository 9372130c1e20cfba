"""A folder's files beside the weights: the source's own, with only what a run changed.

transformers would write them anew in its latest layout, which older readers misread.
"""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from transformers import AutoConfig, GenerationConfig

from bitfold.config.layout import StoredDtype
from bitfold.files import read_json, write_json, write_text
from bitfold.models.chat import listed_stops, stop_tokens
from bitfold.models.graph import Model
from bitfold.models.hub import OTHER_FILES, TOKENIZER_FILES, read_tokenizer, with_stored_rules

CONFIG, GENERATION = "config.json", "generation_config.json"
DTYPE_KEYS = "dtype", "torch_dtype"
# What transformers notes about its own loading and saving.
BOOKKEEPING = (*DTYPE_KEYS, "transformers_version", "architectures")

Settings = dict[str, Any]


def write_settings(
    folder: Path, model: Model, tokenizer: Any, source: Path | None, trust: bool, dtype: StoredDtype
) -> None:
    """What was changed in memory, or has no `source`, is written as transformers has it."""
    folder.mkdir(parents=True, exist_ok=True)
    if source:
        _copy(source, folder, *OTHER_FILES, *["*.py"] * trust)
    if source and is_sources(tokenizer, source, trust):
        _copy(source, folder, *TOKENIZER_FILES, *tokenizer.vocab_files_names.values())
        theirs = read_tokenizer(source, trust).chat_template
        _replace_template(folder, tokenizer.chat_template or theirs, theirs)
    else:
        tokenizer.save_pretrained(folder)
    for file in folder.glob("*_config.json"):
        if (public := _without_paths(stated := read_json(file))) != stated:
            write_json(file, public)
    write_json(
        folder / CONFIG,
        {"dtype": dtype} | _with_dtype(_without_paths(_config(model, source, trust)), dtype),
    )

    own, stops = model.generation_config, stop_tokens(model.generation_config, tokenizer)
    more: Settings = {} if stops == listed_stops(own) else {"eos_token_id": stops}
    if not source or not (source / GENERATION).is_file():
        write_json(folder / GENERATION, json.loads(own.to_json_string()) | more)
        return
    before = read_json(source / GENERATION)
    after = _patched(before, GenerationConfig.from_pretrained(source).to_dict(), own.to_dict())
    if after | more == before:
        _copy(source, folder, GENERATION)
    else:
        write_json(folder / GENERATION, after | more)


def is_sources(tokenizer: Any, source: Path, trust: bool) -> bool:
    """Whether a tokenizer is the folder's, unchanged but for its chat template."""
    if not any(source.glob("tokenizer*.json")):
        return False
    theirs, state = read_tokenizer(source, trust), _state(tokenizer)
    return state == _state(theirs) or state == _state(with_stored_rules(theirs, source))


def _without_paths(settings: Any) -> Any:
    """Without the notes of older transformers on where it loaded a model and its files from."""
    if not isinstance(settings, dict):
        return settings
    return {
        key: _without_paths(value)
        for key, value in settings.items()
        if not (key.endswith(("name_or_path", "_file")) and re.search(r"[/\\]", str(value)))
    }


def _copy(source: Path, folder: Path, *patterns: str) -> None:
    for file in {file for pattern in patterns for file in source.glob(pattern) if file.is_file()}:
        (copy := folder / file.relative_to(source)).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)


def _state(tokenizer: Any) -> object:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = json.loads(backend.to_str()) if backend else tokenizer.get_vocab()
    # A call that pads or truncates leaves that behind.
    rules |= {"padding": None, "truncation": None}
    return rules, tokenizer.special_tokens_map, tokenizer.model_max_length


def _replace_template(folder: Path, own: Any, theirs: Any) -> None:
    """In both places where readers look for it."""
    if own == theirs:
        return
    shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)
    for name in "chat_template.jinja", "chat_template.json":
        (folder / name).unlink(missing_ok=True)
    if isinstance(own, str):
        write_text(folder / "chat_template.jinja", own)
    elif own:
        own = [{"name": name, "template": text} for name, text in own.items()]
    file = folder / "tokenizer_config.json"
    write_json(file, (read_json(file) if file.exists() else {}) | {"chat_template": own})


def _config(model: Model, source: Path | None, trust: bool) -> Settings:
    if source:
        before = AutoConfig.from_pretrained(source, trust_remote_code=trust)
        if before.model_type == model.config.model_type:
            return _patched(read_json(source / CONFIG), before.to_dict(), model.config.to_dict())
    return dict(json.loads(model.config.to_json_string()), architectures=[type(model).__name__])


def _patched(file: Settings, before: Settings, after: Settings) -> Settings:
    """`before` is what transformers makes of `file`."""
    found = dict(file)
    for key, value in after.items():
        if key.startswith("_") or key in BOOKKEEPING or value == before.get(key):
            continue
        is_part = key.endswith("_config") and value and isinstance(before.get(key), dict)
        found[key] = _patched(file.get(key) or {}, before[key], value) if is_part else value
        if key == "rope_parameters":  # Their older names would win.
            found = {k: own for k, own in found.items() if k not in ("rope_theta", "rope_scaling")}
    return found


def _with_dtype(config: Any, dtype: StoredDtype) -> Any:
    if not isinstance(config, dict):
        return config
    return {k: dtype if k in DTYPE_KEYS else _with_dtype(own, dtype) for k, own in config.items()}

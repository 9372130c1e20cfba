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
    folder: Path,
    model: Model,
    tokenizer: Any,
    source: Path | None,
    tokenizer_source: Path | None,
    trust: bool,
    dtype: StoredDtype,
) -> None:
    """Write a model's config, tokenizer and generation config, copied from the source if possible.

    What was changed in memory, or has no `source`, is written as transformers has it.
    """
    folder.mkdir(parents=True, exist_ok=True)
    if source:
        _copy(source, folder, *OTHER_FILES)
        if trust:
            _copy(source, folder, "*.py")
    if tokenizer_source and is_sources(tokenizer, tokenizer_source, trust):
        _copy(tokenizer_source, folder, *TOKENIZER_FILES, *tokenizer.vocab_files_names.values())
        source_template = read_tokenizer(tokenizer_source, trust).chat_template
        _replace_template(folder, tokenizer.chat_template or source_template, source_template)
    else:
        tokenizer.save_pretrained(folder)
    for file in folder.glob("*_config.json"):
        stated = read_json(file)
        public = _without_paths(stated)
        if public != stated:
            write_json(file, public)
    config = _without_paths(_config(model, source, trust))
    write_json(folder / CONFIG, {"dtype": dtype} | _with_dtype(config, dtype))

    generation = model.generation_config
    stops = stop_tokens(generation, tokenizer)
    new_stops: Settings = {} if stops == listed_stops(generation) else {"eos_token_id": stops}
    if not source or not (source / GENERATION).is_file():
        write_json(folder / GENERATION, json.loads(generation.to_json_string()) | new_stops)
        return
    before = read_json(source / GENERATION)
    after = _patched(
        before, GenerationConfig.from_pretrained(source).to_dict(), generation.to_dict()
    )
    if after | new_stops == before:
        _copy(source, folder, GENERATION)
    else:
        write_json(folder / GENERATION, after | new_stops)


def is_sources(tokenizer: Any, source: Path, trust: bool) -> bool:
    """Return whether a tokenizer is that of `source`, unchanged but for its chat template."""
    if not any(source.glob("tokenizer*.json")):
        return False
    original = read_tokenizer(source, trust)
    state = _state(tokenizer)
    return state == _state(original) or state == _state(with_stored_rules(original, source))


def _without_paths(settings: Any) -> Any:
    """Return settings without the paths that older transformers noted when it loaded a model."""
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
    # A call that pads or truncates leaves those settings on the tokenizer.
    rules |= {"padding": None, "truncation": None}
    return rules, tokenizer.special_tokens_map, tokenizer.model_max_length


def _replace_template(folder: Path, template: Any, source_template: Any) -> None:
    """Write a changed chat template to both places where readers look for it."""
    if template == source_template:
        return
    shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)
    for name in "chat_template.jinja", "chat_template.json":
        (folder / name).unlink(missing_ok=True)
    if isinstance(template, str):
        write_text(folder / "chat_template.jinja", template)
    elif template:
        template = [{"name": name, "template": text} for name, text in template.items()]
    file = folder / "tokenizer_config.json"
    write_json(file, (read_json(file) if file.exists() else {}) | {"chat_template": template})


def _config(model: Model, source: Path | None, trust: bool) -> Settings:
    if source:
        before = AutoConfig.from_pretrained(source, trust_remote_code=trust)
        if before.model_type == model.config.model_type:
            return _patched(read_json(source / CONFIG), before.to_dict(), model.config.to_dict())
    return dict(json.loads(model.config.to_json_string()), architectures=[type(model).__name__])


def _patched(file: Settings, before: Settings, after: Settings) -> Settings:
    """Return the settings of `file`, with the changes from `before` to `after`.

    `before` is what transformers makes of `file`.
    """
    # That of the source describes the source's files.
    patched = {key: value for key, value in file.items() if key != "quantization_config"}
    for key, value in after.items():
        if key.startswith("_") or key in BOOKKEEPING or value == before.get(key):
            continue
        is_part = key.endswith("_config") and value and isinstance(before.get(key), dict)
        patched[key] = _patched(file.get(key) or {}, before[key], value) if is_part else value
        if key == "rope_parameters":  # Their older names would win.
            patched.pop("rope_theta", None)
            patched.pop("rope_scaling", None)
    return patched


def _with_dtype(config: Any, dtype: StoredDtype) -> Any:
    if not isinstance(config, dict):
        return config
    return {
        key: dtype if key in DTYPE_KEYS else _with_dtype(value, dtype)
        for key, value in config.items()
    }

"""Parameters and metrics as an export may hold them: with no local path, and no user's text."""

from copy import deepcopy
from typing import Any

from bitfold.config.jobs import ModelRef, Source
from bitfold.config.params import SELF
from bitfold.files import Metrics, last_part

# The parameters whose values may be local paths, besides model.name and perplexity.extra.
PATHS = {
    "model": ("chat_template",),
    "data": ("train", "validation", "test", "rows"),
    "train": ("accelerate_config", "start_from"),
    "lm_eval": ("include_path", "files"),
    "export": ("gguf_from", "mmproj"),
}
# The metrics of tokenize that quote the data: its column names and its chat roles.
QUOTES = "unused", "unknown_roles"


def _shortened(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _shortened(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_shortened, value))
    if not isinstance(value, str) or value == SELF or value.startswith(("hub:", "builtin:")):
        return value
    return last_part(value)


def public_data(data: dict[str, list[Source]]) -> dict[str, list[Source]]:
    return {split: [source.public() for source in sources] for split, sources in data.items()}


def public_params(params: dict[str, Any], ref: ModelRef) -> dict[str, Any]:
    """Return `params` without local paths. It is laid out as params.yaml, and may lack any key."""
    public = deepcopy(params)
    for section, keys in PATHS.items():
        values = public.get(section, {})
        values |= {key: _shortened(values[key]) for key in keys if key in values}
    for extra in public.get("perplexity", {}).get("extra", ()):
        if "data" in extra:
            extra["data"] = _shortened(extra["data"])
    if "name" in public.get("model", {}):
        public["model"]["name"] = ref.public().name
    return public


def public_metrics(metrics: Metrics, ref: ModelRef) -> Metrics:
    """Return metrics without local paths or quoted data: one stage's, or several by stage name."""
    public = {}
    for key, value in metrics.items():
        if isinstance(value, dict):
            public[key] = public_metrics(value, ref)
        elif key not in QUOTES:
            public[key] = value
    if "model" in public.get("protocol", {}):
        public["protocol"]["model"] = ref.public().name
    return public

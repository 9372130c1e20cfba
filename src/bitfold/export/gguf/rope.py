"""A model's rotary embeddings as GGUF keys and tensors."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from bitfold.export.settings import head_width, rope_parameters

# The YaRN settings that llama.cpp uses, whatever a file says.
YARN = {"beta_fast": 32, "beta_slow": 1, "attention_factor": None}
UNROTATED = 1e30  # as a divisor of a frequency


def rope_obstacles(config: Any, types: Collection[str]) -> Iterator[tuple[bool, str]]:
    rope = rope_parameters(config)
    yield (
        rope["rope_type"] not in types,
        f"rotary embeddings of type {rope['rope_type']} are not supported",
    )
    if rope["rope_type"] == "yarn":
        # Only with DeepSeek's attention does llama.cpp read a key for these.
        growths = () if hasattr(config, "kv_lora_rank") else ("mscale", "mscale_all_dim")
        for key, usual in (YARN | dict.fromkeys(growths)).items():
            yield rope.get(key) not in (None, usual), f"llama.cpp would ignore YaRN's {key}"


def rope_remarks(config: Any) -> list[str]:
    if rope_parameters(config).get("truncate", True):
        return []
    return [
        "llama.cpp rounds the ends of YaRN's ramp to whole frequencies, and transformers does not "
        "for this model. That holds for every GGUF file of it."
    ]


def rope_keys(config: Any) -> dict[str, Any]:
    rope = rope_parameters(config)
    kind, keys = rope["rope_type"], dict[str, Any]()
    keys["rope.dimension_count"], keys["rope.freq_base"] = _width(config), float(rope["rope_theta"])
    if kind in ("linear", "yarn"):
        keys["rope.scaling.type"], keys["rope.scaling.factor"] = kind, float(rope["factor"])
    if kind in ("yarn", "longrope"):
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if kind == "yarn":
        for key in rope.keys() & {"beta_fast", "beta_slow"}:
            keys[f"rope.scaling.yarn_{key}"] = rope[key] and float(rope[key])
    if kind == "longrope":
        keys["rope.scaling.attn_factor"] = float(ROPE_INIT_FUNCTIONS[kind](config)[1])
    return dict(sorted(keys.items()))


def rope_tensors(config: Any) -> dict[str, Tensor]:
    """Return the divisors of the frequencies."""
    rope, width = rope_parameters(config), _width(config)
    kind = rope["rope_type"]
    if kind == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, width, 2) / width)
        return {"rope_freqs.weight": plain / ROPE_INIT_FUNCTIONS[kind](config)[0]}
    if kind == "proportional":
        turns = torch.arange(width // 2) < int(rope["partial_rotary_factor"] * width // 2)
        return {"rope_freqs.weight": torch.where(turns, float(rope.get("factor", 1)), UNROTATED)}
    if kind == "longrope":
        return {
            f"rope_factors_{length}.weight": torch.tensor(rope[f"{length}_factor"]).float()
            for length in ("long", "short")
        }
    return {}


def _width(config: Any) -> int:
    rope = rope_parameters(config)
    share = 1.0 if rope["rope_type"] == "proportional" else rope.get("partial_rotary_factor", 1.0)
    return int(head_width(config) * share)

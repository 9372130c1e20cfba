"""A model's rotary embeddings as GGUF keys and tensors."""

from collections.abc import Collection
from typing import Any

import gguf
import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

# The YaRN settings that llama.cpp uses, since bitfold's files do not state them.
YARN = {
    **{"beta_fast": 32, "beta_slow": 1, "truncate": True},
    **dict.fromkeys(("attention_factor", "mscale", "mscale_all_dim")),
}


def head_width(config: Any) -> int:
    return int(
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )


def _parameters(config: Any) -> dict[str, Any]:
    """Return the RoPE settings. Gemma has a set per kind of attention: take full attention's."""
    return dict(config.rope_parameters.get("full_attention", config.rope_parameters))


def rope_base(config: Any) -> float:
    return float(_parameters(config)["rope_theta"])


def rope_obstacle(config: Any, types: Collection[str]) -> str | None:
    rope = _parameters(config)
    if rope["rope_type"] not in types:
        return f"rotary embeddings of type {rope['rope_type']} are not supported"
    if rope["rope_type"] == "yarn":
        for key, usual in YARN.items():
            if rope.get(key) not in (None, usual):
                return f"llama.cpp would ignore YaRN's {key}"
    return None


def write_rope(writer: gguf.GGUFWriter, config: Any) -> dict[str, torch.Tensor]:
    """Write the keys, and return the tensors of factors that the file needs."""
    rope = _parameters(config)
    kind, theta = rope["rope_type"], rope_base(config)
    width = int(head_width(config) * rope.get("partial_rotary_factor", 1.0))
    writer.add_rope_dimension_count(width)
    writer.add_rope_freq_base(theta)
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
    if kind in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if kind == "llama3":
        plain = theta ** -(torch.arange(0, width, 2) / width)
        return {"rope_freqs.weight": plain / ROPE_INIT_FUNCTIONS[kind](config)[0]}
    if kind == "longrope":
        writer.add_rope_scaling_attn_factors(ROPE_INIT_FUNCTIONS[kind](config)[1])
        return {
            f"rope_factors_{length}.weight": torch.tensor(rope[f"{length}_factor"]).float()
            for length in ("long", "short")
        }
    return {}

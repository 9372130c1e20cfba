"""The families that mlx-lm computes as transformers does: their tensors' names, and their config.

The names are mlx-lm's, and the tests compare each family's logits with it.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from bitfold.errors import BitfoldError
from bitfold.export.settings import activation_of, head_width, last_block, period, rope_parameters
from bitfold.export.sources import EXPERT, Piece, Sources
from bitfold.models.graph import Model

Settings = dict[str, Any]
Obstacles = Iterator[tuple[bool, str]]
NO_BIASES = "mlx-lm has no attention biases here"


@dataclass(frozen=True)
class Family:
    rope_types: tuple[str, ...] = ("default", "linear", "llama3", "yarn")
    activation: str = "silu"
    # A part of a tensor's name, and mlx-lm's for it. Several each take an equal share of the rows.
    renamed: dict[str, tuple[str, ...]] = field(default_factory=dict)
    is_wrapped: bool = False  # whether mlx-lm holds it as a `language_model` even with no tower
    settings: Callable[[Any], Settings] = lambda _: {}  # that mlx-lm reads under other names
    obstacles: Callable[[Any], Obstacles] = lambda _: iter(())


def _plain_attention(config: Any) -> Obstacles:
    window = getattr(config, "sliding_window", None) or config.max_position_embeddings
    yield window < config.max_position_embeddings, "mlx-lm would ignore its sliding window"
    yield getattr(config, "attention_bias", False), NO_BIASES


def _mixtral_obstacles(config: Any) -> Obstacles:
    usual = config.hidden_size // config.num_attention_heads
    yield config.head_dim not in (None, usual), "mlx-lm would ignore its head_dim"
    yield from _plain_attention(config)


def _granite4_settings(config: Any) -> Settings:
    return {
        "layer_types": ["attention"] * config.num_hidden_layers,
        "intermediate_size": config.shared_intermediate_size,
    }


def _granite4_obstacles(config: Any) -> Obstacles:
    recurs = any(kind not in ("attention", "full_attention") for kind in config.layer_types)
    yield (
        recurs or bool(config.num_local_experts),
        "bitfold writes Granite 4 for it only with attention in every block, and no experts",
    )


def _experts(config: Any) -> Settings:
    return {"num_experts": config.num_experts, "head_dim": head_width(config)}


def _even_intervals(config: Any) -> Obstacles:
    yield not period(config.layer_types), "mlx-lm expects full attention at even intervals"


def _gemma3_settings(config: Any) -> Settings:
    return {
        "sliding_window_pattern": period(config.layer_types),
        "rope_local_base_freq": config.rope_parameters["sliding_attention"]["rope_theta"],
    }


def _gemma_obstacles(config: Any) -> Obstacles:
    yield config.attention_bias, NO_BIASES
    yield config.use_bidirectional_attention in (True, "all"), "mlx-lm would attend only backwards"


def _gemma3_obstacles(config: Any) -> Obstacles:
    yield bool(config.final_logit_softcapping), "mlx-lm would not cap its logits"
    yield from _even_intervals(config)
    yield from _gemma_obstacles(config)


def _gemma4_settings(config: Any) -> Settings:
    first, full = config.per_layer_config[0], last_block(config)
    return {
        "head_dim": first.head_dim,
        "num_key_value_heads": first.num_key_value_heads,
        "global_head_dim": full.head_dim,
        "num_global_key_value_heads": full.num_key_value_heads,
    }


def _lfm2_settings(config: Any) -> Settings:
    return {"block_dim": config.hidden_size}


def _gpt_oss_obstacles(config: Any) -> Obstacles:
    yield (
        (config.swiglu_alpha, config.swiglu_limit) != (1.702, 7.0),
        "mlx-lm would use its own swiglu_alpha and swiglu_limit",
    )
    yield not config.attention_bias, "mlx-lm needs attention biases here"


_SWITCH: dict[str, tuple[str, ...]] = {"mlp.experts.": ("mlp.switch_mlp.",)}
_QWEN35 = Family(
    ("default",),
    is_wrapped=True,
    settings=lambda config: {"full_attention_interval": period(config.layer_types)},
    obstacles=_even_intervals,
)
# By the model_type of transformers' text model.
FAMILIES = {
    "llama": Family(),
    "mistral": Family(obstacles=_plain_attention),
    "mixtral": Family(
        ("default",),
        renamed={"mlp.experts.": ("block_sparse_moe.switch_mlp.",), "mlp.": ("block_sparse_moe.",)},
        obstacles=_mixtral_obstacles,
    ),
    "qwen2": Family(obstacles=_plain_attention),
    "qwen3": Family(obstacles=_plain_attention),
    "qwen3_moe": Family(
        ("default",), renamed=_SWITCH, settings=_experts, obstacles=_plain_attention
    ),
    "qwen3_5_text": _QWEN35,
    "qwen3_5_moe_text": replace(_QWEN35, renamed=_SWITCH),
    "gemma3_text": Family(
        ("default", "linear"),
        "gelu_pytorch_tanh",
        settings=_gemma3_settings,
        obstacles=_gemma3_obstacles,
    ),
    "gemma4_text": Family(
        ("proportional",),
        "gelu_pytorch_tanh",
        renamed={"experts.": ("experts.switch_glu.",)},
        settings=_gemma4_settings,
        obstacles=_gemma_obstacles,
    ),
    "phi3": Family(("default",), obstacles=_plain_attention),
    "granite": Family(),
    "granitemoe": Family(
        renamed={"experts.": ("switch_mlp.",), "router.weight": ("router.layer.weight",)}
    ),
    "granitemoehybrid": Family(
        ("default",),
        renamed={
            "shared_mlp.input_linear.": ("mlp.gate_proj.", "mlp.up_proj."),
            "shared_mlp.output_linear.": ("mlp.down_proj.",),
        },
        settings=_granite4_settings,
        obstacles=_granite4_obstacles,
    ),
    "gpt_oss": Family(obstacles=_gpt_oss_obstacles),
    "lfm2": Family(("default",), settings=_lfm2_settings),
}
# The vision models whose text model mlx-lm runs.
WRAPPERS = "qwen3_5", "qwen3_5_moe", "gemma3", "gemma4"


def family_of(model: Model) -> Family:
    """Return the model's row of the table. Refuse one that mlx-lm would compute otherwise."""
    config, kind = model.config.get_text_config(), model.config.model_type
    if not (family := FAMILIES.get(config.model_type)) or kind not in (*FAMILIES, *WRAPPERS):
        raise BitfoldError(f"bitfold's table of MLX's families lacks {kind}")
    activation, rope = activation_of(config), rope_parameters(config)["rope_type"]
    for holds, reason in (
        (activation != family.activation, f"mlx-lm would not use {activation}"),
        (rope not in family.rope_types, f"mlx-lm has no rotary embeddings of type {rope} here"),
        *family.obstacles(config),
    ):
        if holds:
            raise BitfoldError(reason)
    return family


@dataclass(frozen=True)
class Stored:
    """A float tensor of the file. Its pieces lie one below the other, one for each expert."""

    shape: tuple[int, ...]
    pieces: list[Piece]


def stored_tensors(sources: Sources) -> dict[str, Stored]:
    model, family = sources.model, family_of(sources.model)
    is_wrapped = family.is_wrapped or model.config.model_type in WRAPPERS
    pieces: dict[str, list[Piece]] = {}
    for key, plain in sources.plain_names():
        part = next((part for part in family.renamed if f".{part}" in plain), None)
        names = [plain.replace(part, new) for new in family.renamed[part]] if part else [plain]
        for name, piece in zip(names, sources.shares(key, len(names)), strict=True):
            pieces.setdefault("language_model." * is_wrapped + name, []).append(piece)

    def shape(listed: list[Piece]) -> tuple[int, ...]:
        key = listed[0].key
        whole = tuple(sources.stored(key).shape)
        if key in sources.matrices:
            whole = len(listed[0].rows), whole[1]
        return (len(listed), *whole) if EXPERT.search(key) else whole

    return {name: Stored(shape(listed), listed) for name, listed in pieces.items()}


def with_older_names(stated: Settings, model: Model) -> Settings:
    """Return a config.json with all that mlx-lm reads. Its defaults are not transformers'."""
    config, family = model.config.get_text_config(), family_of(model)
    values = config.to_dict()
    rope = rope_parameters(config)
    scaling = None if rope["rope_type"] in ("default", "proportional") else rope
    older = {"rope_theta": rope["rope_theta"]} | ({"rope_scaling": scaling} if scaling else {})
    known = {k: v for k, v in values.items() if not re.match(r"_|transformers_|dtype$", k)}
    known |= {"tie_word_embeddings": model.config.tie_word_embeddings}
    if config is model.config:
        kind = stated["model_type"].removesuffix("_text" if family.is_wrapped else "")
        return known | stated | older | family.settings(config) | {"model_type": kind}
    text = known | stated.get("text_config", {}) | older | family.settings(config)
    text["tie_word_embeddings"] = model.config.tie_word_embeddings
    return stated | {"text_config": text, "vocab_size": config.vocab_size}

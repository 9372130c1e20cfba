"""The table of architectures that llama.cpp computes as transformers does.

The names of keys and tensors are llama.cpp's, and the tests compare each family with its converter.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import gguf
import torch
from gguf import MODEL_ARCH
from torch import Tensor

from bitfold.export.gguf.template import FileTensor
from bitfold.export.settings import head_width, period, rope_parameters
from bitfold.export.sources import Piece

Keys = dict[str, Any]  # without the architecture's name in front. None is left out.
Obstacles = Iterator[tuple[bool, str]]  # whether each holds, and what llama.cpp does
# Makes the file's tensors of one in the model's own order, from the config, its kind and itself.
Arrange = Callable[[Any, str, FileTensor], dict[str, FileTensor]]

GEMMA_27B_BLOCKS = 62
NO_BIASES = "llama.cpp has no attention biases here"


@dataclass(frozen=True)
class Architecture:
    """How llama.cpp computes one family of models, and how that differs from transformers."""

    name: MODEL_ARCH
    rope_types: tuple[str, ...] = ("default", "linear", "yarn")
    activation: str = "silu"
    slides: bool = False  # whether llama.cpp keeps to a sliding window
    # A block's tensors that the gguf package has no right name for, by how their keys end.
    # Where there are several names, each takes an equal share of the rows.
    named: dict[str, tuple[str, ...]] = field(default_factory=dict)
    arrange: Arrange = lambda _, kind, tensor: {kind: tensor}
    keys: Callable[[Any], Keys] = lambda _: {}
    obstacles: Callable[[Any], Obstacles] = lambda _: iter(())
    drafts: bool = False  # whether llama.cpp runs its draft layers
    # How the names end of tensors that others' files may have, and that llama.cpp does not use.
    spare: tuple[str, ...] = ()


def _reordered(tensor: FileTensor, order: Tensor) -> FileTensor:
    return replace(tensor, pieces=[Piece(tensor.pieces[0].key, order)])


def _experts(config: Any) -> Keys:
    return {
        "expert_count": getattr(config, "num_local_experts", None) or config.num_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": getattr(config, "moe_intermediate_size", None),
    }


# Llama and Granite.


def _interleave(config: Any, kind: str, tensor: FileTensor) -> dict[str, FileTensor]:
    """llama.cpp rotates neighbouring rows of a head, where transformers pairs its two halves."""
    if kind.startswith(("attn_q.", "attn_k.")):
        halves = torch.arange(tensor.shape[0]).view(-1, 2, head_width(config) // 2)
        tensor = _reordered(tensor, halves.mT.flatten())
    return {kind: tensor}


def _granite_keys(config: Any) -> Keys:
    return {
        "attention.scale": float(config.attention_multiplier),
        "embedding_scale": float(config.embedding_multiplier),
        "residual_scale": float(config.residual_multiplier),
        "logit_scale": float(config.logits_scaling),
    }


def _granite4_obstacles(config: Any) -> Obstacles:
    recurs = any(kind not in ("attention", "full_attention") for kind in config.layer_types)
    yield (
        recurs or bool(config.num_local_experts) or config.position_embedding_type != "rope",
        "bitfold's table has Granite 4 only with rotary attention in every block, and no experts",
    )


# Qwen.


def _qwen3_obstacles(config: Any) -> Obstacles:
    yield config.attention_bias, NO_BIASES


def _qwen3_moe_obstacles(config: Any) -> Obstacles:
    has_dense = bool(config.mlp_only_layers) or config.decoder_sparse_step != 1
    yield has_dense, "llama.cpp expects experts in every block"
    yield not config.norm_topk_prob, "llama.cpp would normalize the chosen experts' weights"
    yield config.attention_bias, NO_BIASES


def _sections(config: Any) -> list[int]:
    """Return how many frequencies turn with time, height, width and a fourth position."""
    return [*rope_parameters(config).get("mrope_section", (11, 11, 10)), 0][:4]


def _qwen35_keys(config: Any) -> Keys:
    return {
        "rope.dimension_sections": _sections(config),
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        "full_attention_interval": period(config.layer_types),
    }


def _qwen35_moe_keys(config: Any) -> Keys:
    shared = {"expert_shared_feed_forward_length": config.shared_expert_intermediate_size}
    return _qwen35_keys(config) | _experts(config) | shared


def _qwen35_obstacles(config: Any) -> Obstacles:
    yield not period(config.layer_types), "llama.cpp expects full attention at even intervals"
    yield (
        config.linear_key_head_dim != config.linear_value_head_dim,
        "llama.cpp expects linear attention's keys and values to be equally wide",
    )
    sections, turned = _sections(config), rope_parameters(config)["partial_rotary_factor"]
    places = (i % sum(sections) for i in range(int(config.head_dim * turned) // 2))
    yield (
        any(place >= 3 * sections[place % 3] for place in places),
        "with this mrope_section, llama.cpp would leave some of a head unrotated",
    )
    yield config.attention_bias, NO_BIASES


def _qwen35_arrange(config: Any, kind: str, tensor: FileTensor) -> dict[str, FileTensor]:
    """Value head v reads key head v % n in llama.cpp, and v // (heads a key) in transformers."""
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads
    stem, inner = kind.partition(".")[0], values * config.linear_value_head_dim

    def in_turn(size: int) -> Tensor:
        return torch.arange(size).view(keys, values // keys, -1).transpose(0, 1).flatten()

    if kind.endswith("norm.weight") and stem != "ssm_norm":
        return {kind: replace(tensor, change="1 + w")}
    if keys == values:
        pass
    elif stem in ("attn_qkv", "ssm_conv1d"):  # The values come last.
        first = tensor.shape[0] - inner
        tensor = _reordered(tensor, torch.cat([torch.arange(first), first + in_turn(inner)]))
    elif stem in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
        tensor = _reordered(tensor, in_turn(tensor.shape[0]))
    elif stem == "ssm_out":
        tensor = replace(tensor, columns=in_turn(inner))
    return {kind: replace(tensor, change="-exp(w)") if stem == "ssm_a" else tensor}


# Gemma.


def _gemma_keys(config: Any) -> Keys:
    return {
        "attention.sliding_window": config.sliding_window,
        "rope.freq_base_swa": float(config.rope_parameters["sliding_attention"]["rope_theta"]),
        "final_logit_softcapping": float(config.final_logit_softcapping or 0) or None,
    }


def _gemma_obstacles(config: Any) -> Obstacles:
    yield (
        config.rope_parameters["sliding_attention"]["rope_type"] != "default",
        "llama.cpp does not scale the rotary embeddings of sliding attention",
    )
    yield (
        config.use_bidirectional_attention in (True, "all"),
        "llama.cpp would attend only backwards",
    )
    yield config.attention_bias, NO_BIASES


def _gemma3_keys(config: Any) -> Keys:
    every = period(config.layer_types)
    return _gemma_keys(config) | {"attention.sliding_window_pattern": None if every == 6 else every}


def _gemma3_obstacles(config: Any) -> Obstacles:
    is_27b = config.num_hidden_layers == GEMMA_27B_BLOCKS
    scalar = config.hidden_size / config.num_attention_heads if is_27b else config.head_dim
    yield (
        config.query_pre_attn_scalar != scalar,
        "llama.cpp would scale attention by another query_pre_attn_scalar",
    )
    yield not period(config.layer_types), "llama.cpp expects full attention at even intervals"
    yield from _gemma_obstacles(config)


def _gemma3_arrange(_: Any, kind: str, tensor: FileTensor) -> dict[str, FileTensor]:
    return {kind: replace(tensor, change="1 + w") if kind.endswith("norm.weight") else tensor}


def _gemma4_keys(config: Any) -> Keys:
    blocks = [config.per_layer_config[index] for index in range(config.num_hidden_layers)]
    slides = [kind == "sliding_attention" for kind in config.layer_types]
    narrow = blocks[slides.index(True) if any(slides) else -1].head_dim
    heads = [block.num_key_value_heads for block in blocks]
    shared, inner = config.num_kv_shared_layers, config.intermediate_size
    inners = [inner] * (len(blocks) - shared) + [2 * inner] * shared
    experts = {
        "expert_count": config.num_experts,
        "expert_used_count": config.top_k_experts,
        "expert_feed_forward_length": config.moe_intermediate_size,
    }
    return {
        **_gemma_keys(config),
        **(experts if config.enable_moe_block else {}),
        # Without this key, llama.cpp would cap the logits at 30.
        "final_logit_softcapping": float(config.final_logit_softcapping or 0),
        "feed_forward_length": inners if config.use_double_wide_mlp else inner,
        "attention.head_count_kv": heads if len(set(heads)) > 1 else heads[0],
        "attention.shared_kv_layers": shared,
        "attention.sliding_window_pattern": slides,
        "attention.key_length_swa": narrow,
        "attention.value_length_swa": narrow,
        "rope.dimension_count_swa": narrow,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input or 0,
    }


def _gemma4_obstacles(config: Any) -> Obstacles:
    yield (
        bool(config.hidden_size_per_layer_input)
        and config.vocab_size_per_layer_input != config.vocab_size,
        "llama.cpp expects per-layer embeddings for every token",
    )
    last = config.layer_types[: config.num_hidden_layers - config.num_kv_shared_layers][-2:]
    yield (
        bool(config.num_kv_shared_layers) and last != ["sliding_attention", "full_attention"],
        "llama.cpp would share the keys and values of other blocks",
    )
    yield from _gemma_obstacles(config)


# gpt-oss, LFM2 and DeepSeek.


def _gpt_oss_keys(config: Any) -> Keys:
    every = period(config.layer_types)
    return _experts(config) | {
        "expert_feed_forward_length": config.intermediate_size,
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": None if every == 2 else every,
    }


def _gpt_oss_obstacles(config: Any) -> Obstacles:
    yield not period(config.layer_types), "llama.cpp expects full attention at even intervals"
    yield (
        (config.swiglu_alpha, config.swiglu_limit) != (1.702, 7.0),
        "llama.cpp would use its own swiglu_alpha and swiglu_limit",
    )
    yield not config.attention_bias, "llama.cpp needs attention biases here"


def _lfm2_keys(config: Any) -> Keys:
    heads = [0 if kind == "conv" else config.num_key_value_heads for kind in config.layer_types]
    return {"attention.head_count_kv": heads, "shortconv.l_cache": config.conv_L_cache}


def _lfm2_obstacles(config: Any) -> Obstacles:
    yield config.conv_bias, "llama.cpp has no biases in these convolutions"


def _deepseek_keys(config: Any) -> Keys:
    """llama.cpp attends in the latent space, with one head of keys and values."""
    rank, rotated = config.kv_lora_rank, config.qk_rope_head_dim
    groups = config.n_group if (config.topk_group or 1) < (config.n_group or 1) else 1
    growth = rope_parameters(config).get("mscale_all_dim")
    return _experts(config) | {
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": config.q_lora_rank or 0,
        "attention.kv_lora_rank": rank,
        "attention.key_length": rank + rotated,
        "attention.value_length": rank,
        "attention.key_length_mla": config.qk_nope_head_dim + rotated,
        "attention.value_length_mla": config.v_head_dim,
        "leading_dense_block_count": config.first_k_dense_replace,
        "expert_shared_count": config.n_shared_experts,
        "expert_group_count": groups,
        "expert_group_used_count": config.topk_group if groups > 1 else 1,
        "expert_gating_func": int(gguf.ExpertGatingFuncType.SIGMOID),
        "expert_weights_scale": float(config.routed_scaling_factor),
        "expert_weights_norm": config.norm_topk_prob or None,
        "rope.scaling.yarn_log_multiplier": growth and 0.1 * growth,
    }


def _deepseek_obstacles(config: Any) -> Obstacles:
    rope, blocks = rope_parameters(config), config.num_hidden_layers
    yield not config.rope_interleave, "llama.cpp would rotate neighbouring rows of a head"
    yield (
        rope.get("mscale") != rope.get("mscale_all_dim"),
        "llama.cpp would take YaRN's mscale_all_dim for its mscale too",
    )
    is_lite = blocks in (26, 27) or (blocks, config.vocab_size) == (48, 128256)
    yield (
        is_lite and bool(config.q_lora_rank),
        f"llama.cpp takes a model of {blocks} blocks for one with no q_lora_rank",
    )
    yield config.attention_bias, NO_BIASES


def _deepseek_arrange(config: Any, kind: str, tensor: FileTensor) -> dict[str, FileTensor]:
    """llama.cpp takes the queries into the latent space, by the transpose of the keys' matrix."""
    if kind != "attn_kv_b.weight":
        return {kind: tensor}
    heads, rank, width = config.num_attention_heads, config.kv_lora_rank, config.qk_nope_head_dim
    rows = torch.arange(tensor.shape[0]).view(heads, -1)
    keys, values = (_reordered(tensor, part.flatten()) for part in rows.tensor_split([width], 1))
    return {
        "attn_k_b.weight": replace(keys, shape=(heads, rank, width), transposed=True),
        "attn_v_b.weight": replace(values, shape=(heads, config.v_head_dim, rank)),
    }


_LLAMA = Architecture(
    MODEL_ARCH.LLAMA, ("default", "linear", "yarn", "llama3"), arrange=_interleave
)
_GRANITE = Architecture(MODEL_ARCH.GRANITE, ("default",), arrange=_interleave, keys=_granite_keys)
_QWEN35 = Architecture(
    MODEL_ARCH.QWEN35,
    named={"dt_bias": ("ssm_dt.bias",)},
    arrange=_qwen35_arrange,
    keys=_qwen35_keys,
    obstacles=_qwen35_obstacles,
    drafts=True,
)
# By the model_type of transformers' text model.
ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": replace(_LLAMA, keys=_experts),
    "qwen2": Architecture(MODEL_ARCH.QWEN2),
    "qwen3": Architecture(MODEL_ARCH.QWEN3, obstacles=_qwen3_obstacles),
    "qwen3_moe": Architecture(MODEL_ARCH.QWEN3MOE, keys=_experts, obstacles=_qwen3_moe_obstacles),
    "qwen3_5_text": _QWEN35,
    "qwen3_5_moe_text": replace(_QWEN35, name=MODEL_ARCH.QWEN35MOE, keys=_qwen35_moe_keys),
    "gemma3_text": Architecture(
        MODEL_ARCH.GEMMA3,
        rope_types=("default", "linear"),
        activation="gelu_pytorch_tanh",
        slides=True,
        arrange=_gemma3_arrange,
        keys=_gemma3_keys,
        obstacles=_gemma3_obstacles,
    ),
    "gemma4_text": Architecture(
        MODEL_ARCH.GEMMA4,
        rope_types=("proportional",),
        activation="gelu_pytorch_tanh",
        slides=True,
        named={
            "layer_scalar": ("layer_output_scale.weight",),
            "router.scale": ("ffn_gate_inp.scale",),
            "router.per_expert_scale": ("ffn_down_exps.scale",),
            "experts.gate_proj.weight": ("ffn_gate_up_exps.weight",),
            "experts.up_proj.weight": ("ffn_gate_up_exps.weight",),
        },
        keys=_gemma4_keys,
        obstacles=_gemma4_obstacles,
        spare=("attn_k.weight", "attn_v.weight", "attn_k_norm.weight"),
    ),
    "phi3": Architecture(
        MODEL_ARCH.PHI3,
        rope_types=("default", "longrope"),
        keys=lambda config: {
            "rope.scaling.original_context_length": config.original_max_position_embeddings
        },
    ),
    "granite": _GRANITE,
    "granitemoe": replace(
        _GRANITE,
        name=MODEL_ARCH.GRANITE_MOE,
        named={
            "router.weight": ("ffn_gate_inp.weight",),
            **{f"{m}_proj.weight": (f"ffn_{m}_exps.weight",) for m in ("gate", "up", "down")},
        },
        keys=lambda config: _granite_keys(config) | _experts(config),
    ),
    "granitemoehybrid": replace(
        _GRANITE,
        named={
            "shared_mlp.input_linear.weight": ("ffn_gate.weight", "ffn_up.weight"),
            "shared_mlp.output_linear.weight": ("ffn_down.weight",),
        },
        obstacles=_granite4_obstacles,
    ),
    "gpt_oss": Architecture(
        MODEL_ARCH.GPT_OSS,
        slides=True,
        named={"sinks": ("attn_sinks.weight",)},
        keys=_gpt_oss_keys,
        obstacles=_gpt_oss_obstacles,
    ),
    "lfm2": Architecture(MODEL_ARCH.LFM2, keys=_lfm2_keys, obstacles=_lfm2_obstacles),
    "deepseek_v3": Architecture(
        MODEL_ARCH.DEEPSEEK2,
        rope_types=("default", "yarn"),
        named={"e_score_correction_bias": ("exp_probs_b.bias",)},
        arrange=_deepseek_arrange,
        keys=_deepseek_keys,
        obstacles=_deepseek_obstacles,
    ),
}

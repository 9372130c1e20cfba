"""The table of architectures that llama.cpp computes as transformers does."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
from gguf import MODEL_ARCH

from bitfold.errors import BitfoldError, some
from bitfold.export.gguf.rope import rope_obstacle
from bitfold.export.gguf.tokenizer import rules_of, splitter
from bitfold.models.graph import Model, Weights, distinct_tensors, is_tied, name_of

IN_EVERY_BLOCK = "attn_norm", "attn_output", "ffn_norm"
GEMMA_PERIOD = 6  # Every sixth block attends to all tokens.
GEMMA_27B_BLOCKS = 62


@dataclass(frozen=True)
class Architecture:
    """How llama.cpp computes one family of models, and how that differs from transformers."""

    name: MODEL_ARCH
    # llama.cpp rotates neighbouring rows of a head, where transformers pairs its two halves.
    interleaves: bool = False
    rope_types: tuple[str, ...] = ("default", "linear", "yarn")
    activation: str = "silu"
    slides: bool = False  # whether llama.cpp keeps to a sliding window
    norm_offset: float = 0.0  # transformers adds this to a norm's weight, and llama.cpp does not
    # Layers that llama.cpp knows by Llama's names. With several, each takes a share of the rows.
    renamed: dict[str, tuple[str, ...]] = field(default_factory=dict)
    feed_forward: str = "intermediate_size"  # the config's key for the MLP's inner size
    keys: Callable[[gguf.GGUFWriter, Any], None] | None = None  # writes the family's extra keys
    obstacle: Callable[[Any], str | None] | None = None  # says why a config cannot be written


def _granite_keys(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_attention_scale(config.attention_multiplier)
    writer.add_embedding_scale(config.embedding_multiplier)
    writer.add_residual_scale(config.residual_multiplier)
    writer.add_logit_scale(config.logits_scaling)


def _granite_obstacle(config: Any) -> str | None:
    attends = all(kind in ("attention", "full_attention") for kind in config.layer_types)
    if attends and not config.num_local_experts and config.position_embedding_type == "rope":
        return None
    return "Granite is written only with rotary attention in every block, and no experts"


def _expert_keys(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_expert_count(config.num_local_experts)
    writer.add_expert_used_count(config.num_experts_per_tok)
    if width := getattr(config, "moe_intermediate_size", None):
        writer.add_expert_feed_forward_length(width)


def _granite_moe_keys(writer: gguf.GGUFWriter, config: Any) -> None:
    _granite_keys(writer, config)
    _expert_keys(writer, config)


def _qwen3_moe_obstacle(config: Any) -> str | None:
    if config.mlp_only_layers or config.decoder_sparse_step != 1:
        return "llama.cpp expects experts in every block"
    if not config.norm_topk_prob:
        return "llama.cpp would normalize the chosen experts' weights"
    return _bias_obstacle(config)


def _bias_obstacle(config: Any) -> str | None:
    return "llama.cpp has no attention biases here" if config.attention_bias else None


def _gemma3_keys(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_sliding_window(config.sliding_window)
    writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
    if config.final_logit_softcapping:
        writer.add_final_logit_softcapping(config.final_logit_softcapping)


def _gemma3_obstacle(config: Any) -> str | None:
    count = config.num_hidden_layers
    width = config.hidden_size / config.num_attention_heads
    if config.query_pre_attn_scalar != (width if count == GEMMA_27B_BLOCKS else config.head_dim):
        return "llama.cpp would scale attention by another query_pre_attn_scalar"
    full = [kind == "full_attention" for kind in config.layer_types]
    if full != [(index + 1) % GEMMA_PERIOD == 0 for index in range(count)]:
        return "llama.cpp has full attention in every sixth block, and only there"
    if config.rope_parameters["sliding_attention"]["rope_type"] != "default":
        return "llama.cpp does not scale the rotary embeddings of sliding attention"
    if config.use_bidirectional_attention:
        return "llama.cpp would attend only backwards"
    return _bias_obstacle(config)


_LLAMA_ROPES = ("default", "linear", "yarn", "llama3")
_LLAMA = Architecture(MODEL_ARCH.LLAMA, True, _LLAMA_ROPES)
# By the model_type of transformers' text model.
ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": Architecture(MODEL_ARCH.LLAMA, True, _LLAMA_ROPES, keys=_expert_keys),
    "qwen2": Architecture(MODEL_ARCH.QWEN2),
    "qwen3": Architecture(MODEL_ARCH.QWEN3, obstacle=_bias_obstacle),
    "qwen3_moe": Architecture(MODEL_ARCH.QWEN3MOE, keys=_expert_keys, obstacle=_qwen3_moe_obstacle),
    "gemma3_text": Architecture(
        MODEL_ARCH.GEMMA3,
        rope_types=("default", "linear"),
        activation="gelu_pytorch_tanh",
        slides=True,
        norm_offset=1.0,
        keys=_gemma3_keys,
        obstacle=_gemma3_obstacle,
    ),
    "phi3": Architecture(MODEL_ARCH.PHI3, rope_types=("default", "longrope")),
    "granite": Architecture(MODEL_ARCH.GRANITE, True, ("default",), keys=_granite_keys),
    "granitemoe": Architecture(
        MODEL_ARCH.GRANITE_MOE,
        interleaves=True,
        rope_types=("default",),
        renamed={
            "block_sparse_moe.router": ("mlp.gate",),
            "block_sparse_moe.experts": ("mlp.experts",),
        },
        keys=_granite_moe_keys,
    ),
    "granitemoehybrid": Architecture(
        MODEL_ARCH.GRANITE,
        interleaves=True,
        rope_types=("default",),
        renamed={
            "shared_mlp.input_linear": ("mlp.gate_proj", "mlp.up_proj"),
            "shared_mlp.output_linear": ("mlp.down_proj",),
        },
        feed_forward="shared_intermediate_size",
        keys=_granite_keys,
        obstacle=_granite_obstacle,
    ),
}


def architecture_of(model: Model) -> Architecture:
    return ARCHITECTURES[model.config.get_text_config().model_type]


def obstacle(model: Model, tokenizer: Any = None, source: Path | None = None) -> str | None:
    """Return why llama.cpp would not compute what this model does, or None if it would."""
    config = model.config.get_text_config()
    if not (architecture := ARCHITECTURES.get(config.model_type)):
        return f"it is written for {', '.join(ARCHITECTURES)}, not {config.model_type}"
    activation = getattr(config, "hidden_activation", None) or config.hidden_act
    if activation != architecture.activation:
        return f"llama.cpp would use {architecture.activation} in place of {activation}"
    if architecture.obstacle and (reason := architecture.obstacle(config)):
        return reason
    if reason := rope_obstacle(config, architecture.rope_types):
        return reason
    try:
        if tokenizer:
            splitter(rules_of(tokenizer, source))
        file_tensors(model)
    except BitfoldError as error:
        return str(error)
    return None


def _text_prefix(model: Model) -> str:
    """Return the prefix of the text model's tensor names, which differs between vision models."""
    return name_of(model, model.get_input_embeddings()).rpartition(".")[0] + "."


def text_tensors(model: Model) -> Weights:
    """Return the text model's tensors, without those of a vision tower.

    llama.cpp reads a vision tower from a separate file, which is not written.
    """
    tensors = distinct_tensors(model)
    if model.config.get_text_config() is model.config:
        return tensors
    prefixes = _text_prefix(model), f"{name_of(model, model.get_output_embeddings())}."
    return tensors.without({key for key in tensors if not key.startswith(prefixes)})


@dataclass(frozen=True)
class FileTensor:
    """Where one tensor of a GGUF file comes from in the model."""

    keys: list[str]  # the model's tensor, or one for each expert
    part: int  # which of `parts` equal shares of that tensor's rows this is
    parts: int


def file_tensors(model: Model) -> dict[str, FileTensor]:
    """Return the source of each tensor of the file, by its GGUF name."""
    architecture = architecture_of(model)
    count = model.config.get_text_config().num_hidden_layers
    table = gguf.get_tensor_name_map(architecture.name, count)
    prefix = _text_prefix(model)
    head = name_of(model, model.get_output_embeddings())
    tensors: dict[str, FileTensor] = {}
    unknown = []
    for key in text_tensors(model):
        plain = key.replace(f"{head}.", "lm_head.").replace(prefix, "model.", 1)
        plain = re.sub(r"\.experts\.\d+\.", ".experts.", plain)
        old = next((old for old in architecture.renamed if f".{old}." in key), None)
        keys = [plain.replace(old, new) for new in architecture.renamed[old]] if old else [plain]
        for part, llama_key in enumerate(keys):
            if name := table.get_name(llama_key, (".weight", ".bias")):
                tensors.setdefault(name, FileTensor([], part, len(keys))).keys.append(key)
            else:
                unknown.append(key)
    if unknown:
        raise BitfoldError(f"GGUF has no name for {some(unknown)}")
    needed = ["token_embd", "output_norm"]
    if not is_tied(model):
        needed.append("output")
    needed += [f"blk.{index}.{name}" for index in range(count) for name in IN_EVERY_BLOCK]
    if absent := [name for name in needed if f"{name}.weight" not in tensors]:
        raise BitfoldError(
            f"llama.cpp needs {some(absent)}, which bitfold cannot find in the model"
        )
    return tensors

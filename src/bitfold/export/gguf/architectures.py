"""The table of architectures that llama.cpp computes as transformers does."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import gguf

from bitfold.errors import BitfoldError, some
from bitfold.export.gguf.tokenizer import splitter
from bitfold.models.graph import Model, distinct_tensors


@dataclass(frozen=True)
class Architecture:
    name: gguf.MODEL_ARCH
    # llama.cpp rotates neighbouring rows of a head, where transformers pairs its two halves.
    interleaves: bool
    # Those other than the default change each frequency by a fixed factor.
    rope_types: tuple[str, ...] = ("default",)
    # Layers that llama.cpp knows by Llama's names. With several, each takes a share of the rows.
    renamed: dict[str, tuple[str, ...]] = field(default_factory=dict)
    feed_forward: str = "intermediate_size"  # the config's name for that width
    keys: Callable[[gguf.GGUFWriter, Any], None] | None = None  # writes its own, from the config
    obstacle: Callable[[Any], str | None] | None = None


def _granite_keys(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_attention_scale(config.attention_multiplier)
    writer.add_embedding_scale(config.embedding_multiplier)
    writer.add_residual_scale(config.residual_multiplier)
    writer.add_logit_scale(config.logits_scaling)


def _plain_granite(config: Any) -> str | None:
    attends = all(kind in ("attention", "full_attention") for kind in config.layer_types)
    if attends and not config.num_local_experts and config.position_embedding_type == "rope":
        return None
    return "Granite is written only with rotary attention in every block, and no experts"


_LLAMA = Architecture(gguf.MODEL_ARCH.LLAMA, True, ("default", "linear", "llama3"))
# By transformers' model_type.
ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": Architecture(gguf.MODEL_ARCH.QWEN2, interleaves=False),
    "granite": Architecture(gguf.MODEL_ARCH.GRANITE, interleaves=True, keys=_granite_keys),
    "granitemoehybrid": Architecture(
        gguf.MODEL_ARCH.GRANITE,
        interleaves=True,
        renamed={
            "shared_mlp.input_linear": ("mlp.gate_proj", "mlp.up_proj"),
            "shared_mlp.output_linear": ("mlp.down_proj",),
        },
        feed_forward="shared_intermediate_size",
        keys=_granite_keys,
        obstacle=_plain_granite,
    ),
}


def obstacle(model: Model, tokenizer: Any) -> str | None:
    """Why llama.cpp would not compute what this model does."""
    config = model.config
    if not (architecture := ARCHITECTURES.get(config.model_type)):
        return f"it is written for {', '.join(ARCHITECTURES)}, not {config.model_type}. Use dense."
    if architecture.obstacle and (found := architecture.obstacle(config)):
        return f"{found}. Use dense."
    if (rope := config.rope_parameters["rope_type"]) not in architecture.rope_types:
        return f"rotary embeddings of type {rope} are not supported. Use dense."
    if config.hidden_act != "silu":
        return f"llama.cpp would use silu in place of {config.hidden_act}. Use dense."
    try:
        splitter(tokenizer)
    except BitfoldError as error:
        return f"{error}. Use dense."
    return None


def tensor_names(model: Model) -> dict[str, list[str]]:
    """For each of the model's tensors, those in the file that share its rows evenly."""
    architecture = ARCHITECTURES[model.config.model_type]
    table = gguf.get_tensor_name_map(architecture.name, model.config.num_hidden_layers)

    def names(key: str) -> list[str]:
        old = next((old for old in architecture.renamed if f".{old}." in key), None)
        keys = [key.replace(old, new) for new in architecture.renamed[old]] if old else [key]
        return [table.get_name(own, (".weight", ".bias")) or "" for own in keys]

    found = {key: names(key) for key in distinct_tensors(model)}
    if unknown := [key for key, own in found.items() if not all(own)]:
        raise BitfoldError(f"GGUF has no name for {some(unknown)}")
    return found

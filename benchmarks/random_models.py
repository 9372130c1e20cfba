"""Llama models of real size with random weights, and their layouts."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from bitfold.config.layout import Layout, Target
from bitfold.devices import best_device
from bitfold.models.describe import describe
from tests.tiny import VOCABULARY, make_model, make_tokenizer

KEYS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads"),
)
SIZES = {
    "1.1B": (2048, 5632, 22, 32, 4),
    "7B": (4096, 11008, 32, 32, 32),
}


def _model(size: str, depth: int | None = None) -> torch.nn.Module:
    config = LlamaConfig(**dict(zip(KEYS, SIZES[size], strict=True)))
    config.num_hidden_layers = depth or config.num_hidden_layers
    model: torch.nn.Module = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model


def random_model(size: str, work: Path, depth: int | None = None) -> Path:
    """With a `depth`, it has only that many blocks."""
    folder = work / f"{size}-{depth or 'whole'}"
    if not folder.exists():
        with best_device():
            _model(size, depth).save_pretrained(folder)
        make_tokenizer().save_pretrained(folder)
    return folder


def layout_of(size: str, depth: int | None = None) -> Layout:
    """That of a small model of the same depth, with each of its widths replaced."""
    hidden, inner, blocks, heads, kv_heads = SIZES[size]
    widths = {
        64: hidden,
        128: inner,
        32: hidden // heads * kv_heads,
        VOCABULARY: LlamaConfig().vocab_size,
    }
    small = make_model(num_hidden_layers=depth or blocks, tie_word_embeddings=False)
    layout = describe(small, make_tokenizer(), "bfloat16")

    def widened(target: Target) -> Target:
        return target.model_copy(
            update={"rows": widths[target.rows], "columns": widths[target.columns]}
        )

    with torch.device("meta"):
        weights = _model(size, depth).num_parameters()
    return layout.model_copy(
        update={
            "weights": weights,
            "layers": {name: widened(target) for name, target in layout.layers.items()},
            "embeddings": widened(layout.embeddings),
            "head": widened(layout.head),
        }
    )

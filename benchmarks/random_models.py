"""Models of real size with random weights, and their layouts."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3Config, Qwen3MoeConfig

from bitfold.config.layout import Layout, Target
from bitfold.models.describe import describe
from bitfold.models.experts import split_experts
from tests.tiny import make_tokenizer

KEYS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"),
)
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
# The shapes of TinyLlama, Llama-2-7B, Llama-3-8B, Qwen3-32B and Qwen3-30B-A3B.
SIZES = {
    "1.1B": (LlamaConfig, (2048, 5632, 22, 32, 4, 64, 32000)),
    "7B": (LlamaConfig, (4096, 11008, 32, 32, 32, 128, 32000)),
    "8B": (LlamaConfig, (4096, 14336, 32, 32, 8, 128, 128256)),
    "32B": (Qwen3Config, (5120, 25600, 64, 64, 8, 128, 151936)),
    "30B-A3B": (Qwen3MoeConfig, (2048, 768, 48, 32, 4, 128, 151936)),
}
NARROWER = 32  # All their widths are multiples of this.


def _model(
    size: str, depth: int | None = None, narrower: int = 1, vocabulary: int | None = None
) -> Any:
    kind, values = SIZES[size]
    settings = dict(zip(KEYS, values, strict=True)) | {"tie_word_embeddings": False}
    settings["num_hidden_layers"] = depth or settings["num_hidden_layers"]
    settings["vocab_size"] = vocabulary or settings["vocab_size"]
    for key in "hidden_size", "intermediate_size", "head_dim", "vocab_size":
        settings[key] //= narrower
    if kind is Qwen3MoeConfig:
        settings |= EXPERTS | {"moe_intermediate_size": settings["intermediate_size"]}
    config = kind(**settings, max_position_embeddings=8192, bos_token_id=1, eos_token_id=0)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def random_model(
    size: str, work: Path, depth: int | None = None, vocabulary: int | None = None
) -> Path:
    """With a `depth`, it has only that many blocks."""
    folder = work / f"{size}-{depth or 'whole'}-{vocabulary or 'whole'}"
    if not folder.exists():
        torch.manual_seed(0)
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            model = _model(size, depth, vocabulary=vocabulary)
        model.save_pretrained(folder)
        del model
        torch.cuda.empty_cache()
        make_tokenizer().save_pretrained(folder)
    return folder


def layout_of(size: str, depth: int | None = None) -> Layout:
    """That of one block of a narrow copy, with its widths multiplied and the block repeated."""
    small = split_experts(_model(size, 1, NARROWER).float().eval())
    layout, count = describe(small, make_tokenizer(), "bfloat16"), depth or SIZES[size][1][2]

    def widened(target: Target, index: int = 0) -> Target:
        text = target.model_dump_json().replace("layers.0", f"layers.{index}")
        sides = {"rows": target.rows * NARROWER, "columns": target.columns * NARROWER}
        return Target.model_validate_json(text).model_copy(update=sides)

    layers = [widened(target, index) for index in range(count) for target in layout.layers.values()]
    outside = {"embeddings": widened(layout.embeddings), "head": widened(layout.head)}
    return Layout.model_validate(
        layout.model_dump()
        | outside
        | {
            "weights": sum(target.size for target in (*layers, *outside.values())),
            "layers": {target.name: target for target in layers},
            "block_groups": [[f"model.layers.{index}"] for index in range(count)],
        }
    )

"""Llama models of real size with random weights, and their layouts."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from bitfold.models.layout import Layout, Matrix
from bitfold.models.loading import best_device
from bitfold.models.structure import block_layers
from tests.tiny import make_tokenizer

KEYS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads"),
)
SIZES = {
    "1.1B": (2048, 5632, 22, 32, 4),
    "7B": (4096, 11008, 32, 32, 32),
    "70B": (8192, 28672, 80, 64, 8),
}


def _model(size: str) -> torch.nn.Module:
    config = LlamaConfig(**dict(zip(KEYS, SIZES[size], strict=True)))
    model: torch.nn.Module = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model


def random_model(size: str, work: Path) -> Path:
    folder = work / size
    if not folder.exists():
        with best_device():
            _model(size).save_pretrained(folder)
        make_tokenizer().save_pretrained(folder)
    return folder


def layout_of(size: str) -> Layout:
    with torch.device("meta"):
        model = _model(size)

    def matrix(layer: torch.nn.Module) -> Matrix:
        return Matrix(rows=layer.weight.shape[0], columns=layer.weight.shape[1])

    return Layout(
        model_type="llama",
        seq2seq=False,
        max_positions=None,
        weights=sum(parameter.numel() for parameter in model.parameters()),
        dtype="bfloat16",
        layers={name: matrix(layer) for name, layer in block_layers(model).items()},
        uncovered=[],
        attention=[],
        embeddings="model.embed_tokens",
        head="lm_head",
        vocabulary=matrix(model.lm_head),
        tied=False,
        has_bos=True,
        adds_bos=False,
    )

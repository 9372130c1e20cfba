"""Describing a loaded model."""

from collections import Counter
from typing import Any

from torch import nn

from bitfold.errors import BitfoldError
from bitfold.models.activations import find_attention
from bitfold.models.head import check_head
from bitfold.models.layout import Layout, Matrix
from bitfold.models.structure import (
    LINEAR_TYPES,
    Model,
    block_layers,
    block_stacks,
    is_tied,
    is_transposed,
    matrix_of,
    name_of,
)


def _matrix(layer: nn.Module) -> Matrix:
    rows, columns = matrix_of(layer).shape
    return Matrix(rows=rows, columns=columns, transposed=is_transposed(layer))


def describe(model: Model, tokenizer: Any) -> Layout:
    kind, layers = type(model).__name__, block_layers(model)
    if getattr(model.config, "quantization_config", None):
        raise BitfoldError("model.name: the model is already quantized. Start from float weights.")
    if not layers or not isinstance(model.get_output_embeddings(), nn.Linear):
        raise BitfoldError(f"model.name: {kind} has no stack of linear layers under a linear head")
    embeddings = model.get_input_embeddings()
    if len(tokenizer) > embeddings.num_embeddings:
        raise BitfoldError(
            f"model.name: the tokenizer has {len(tokenizer)} tokens, but the model has "
            f"embeddings for {embeddings.num_embeddings}"
        )
    check_head(model)
    dtypes: Counter[str] = Counter()
    for parameter in model.parameters():
        dtypes[str(parameter.dtype).removeprefix("torch.")] += parameter.numel()
    bos = tokenizer.bos_token_id
    return Layout(
        model_type=model.config.model_type,
        seq2seq=bool(model.config.is_encoder_decoder),
        max_positions=getattr(model.config.get_text_config(), "max_position_embeddings", None),
        weights=dtypes.total(),
        dtype=dtypes.most_common(1)[0][0],  # type: ignore[arg-type]
        layers={name: _matrix(layer) for name, layer in layers.items()},
        uncovered=[
            f"{name}.{own}"
            for prefix, stack in block_stacks(model).items()
            for name, module in stack.named_modules(prefix=prefix)
            for own, parameter in module.named_parameters(recurse=False)
            if parameter.squeeze().ndim > 1
            and not isinstance(module, (*LINEAR_TYPES, nn.Embedding))
        ],
        attention=find_attention(model),
        embeddings=name_of(model, embeddings),
        head=name_of(model, model.get_output_embeddings()),
        vocabulary=_matrix(embeddings),
        tied=is_tied(model),
        has_bos=bos is not None,
        adds_bos=bos is not None and tokenizer("a")["input_ids"][0] == bos,
    )

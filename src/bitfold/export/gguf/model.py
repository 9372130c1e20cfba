"""A model as GGUF: its architecture, its tensors and its shape."""

import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from bitfold.checkpoint.standalone import Standalone
from bitfold.errors import BitfoldError, some
from bitfold.export.base import ExportInput, Widening, weight_error
from bitfold.export.gguf.tokenizer import splitter, write_tokenizer
from bitfold.models.graph import Model, distinct_tensors
from bitfold.models.load import narrow_if_exact, source_dtype


@dataclass(frozen=True)
class Architecture:
    name: gguf.MODEL_ARCH
    # llama.cpp rotates neighbouring rows of a head, where transformers pairs its two halves.
    interleaves: bool
    # Those other than the default change each frequency by a fixed factor.
    rope_types: tuple[str, ...] = ("default",)


FILE = "model.gguf"
_LLAMA = Architecture(gguf.MODEL_ARCH.LLAMA, True, ("default", "linear", "llama3"))
# By transformers' model_type.
ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": Architecture(gguf.MODEL_ARCH.QWEN2, interleaves=False),
}


def obstacle(model: Model, tokenizer: Any) -> str | None:
    """Why llama.cpp would not compute what this model does."""
    config = model.config
    if config.model_type not in ARCHITECTURES:
        return f"it is written for {some(ARCHITECTURES)}, not {config.model_type}. Use dense."
    rope = config.rope_parameters["rope_type"]
    if rope not in ARCHITECTURES[config.model_type].rope_types:
        return f"rotary embeddings of type {rope} are not supported. Use dense."
    if config.hidden_act != "silu":
        return f"llama.cpp would use silu in place of {config.hidden_act}. Use dense."
    try:
        splitter(tokenizer)
    except BitfoldError as error:
        return f"{error}. Use dense."
    return None


def _names(model: Model) -> dict[str, str]:
    config = model.config
    table = gguf.get_tensor_name_map(
        ARCHITECTURES[config.model_type].name, config.num_hidden_layers
    )
    names = {
        key: table.get_name(key, (".weight", ".bias")) or "" for key in distinct_tensors(model)
    }
    if unknown := [key for key, name in names.items() if not name]:
        raise BitfoldError(f"GGUF has no name for {some(unknown)}")
    return names


def _row_order(given: ExportInput, key: str, rows: int) -> Tensor:
    order, config = torch.arange(rows), given.final.model.config
    target = given.layout.layers.get(key.rpartition(".")[0])
    if target and target.role in ("query", "key") and ARCHITECTURES[config.model_type].interleaves:
        return order.view(-1, 2, _head_width(config) // 2).transpose(1, 2).flatten()
    return order


def _head_width(config: Any) -> int:
    return int(
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )


def _encode_float(tensor: Tensor, dtype: torch.dtype) -> tuple[str, Tensor]:
    """llama.cpp wants vectors in float32."""
    narrow = (narrow_if_exact(tensor, dtype) if tensor.ndim > 1 else tensor).contiguous()
    if narrow.dtype == torch.bfloat16:
        return "BF16", narrow.view(torch.uint8)
    return "F16" if narrow.dtype == torch.float16 else "F32", narrow


def decode(data: np.ndarray, kind: Type) -> np.ndarray:
    if kind != Type.Q1_0:
        return gguf.quants.dequantize(data, kind)
    # The gguf package names this type but cannot read it. Tests have llama.cpp do so.
    blocks = data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
    scale = blocks[:, :2].copy().view(np.float16).astype(np.float32)
    signs = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little")
    return np.where(signs, scale, -scale).reshape(len(data), -1)


def write_gguf(given: ExportInput, folder: Path) -> Widening:
    final, model, widening = given.final, given.final.model, Widening()
    folder.mkdir(parents=True, exist_ok=True)
    architecture = gguf.MODEL_ARCH_NAMES[ARCHITECTURES[model.config.model_type].name]
    writer = gguf.GGUFWriter(folder / FILE, architecture)
    tensors, in_blocks = distinct_tensors(model), Counter[str]()
    for key, name in _names(model).items():
        layer = key.removesuffix(".weight")
        if weight := final.changes.layers.get(layer):
            kind, data = weight.grid.ggml(weight.codes())
            scheme = weight.grid.scheme
            if (extra := data.nbytes - scheme.nbytes(*weight.shape)) > 0:
                block = gguf.GGML_QUANT_SIZES[Type[kind]][0]
                widening.add(f"{scheme.bits:g} bits as {kind}, a scale every {block}", extra)
        else:
            kind, data = _encode_float(tensors[key], source_dtype(final.ref))
        if layer in given.layout.layers:
            in_blocks[kind] += 1
        rows = data[_row_order(given, key, len(data))]
        writer.add_tensor(name, rows.numpy(), raw_dtype=Type[kind])

    usual = in_blocks.most_common(1)[0][0]
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if usual == "F32" else f"MOSTLY_{usual}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _write_shape(writer, model)
    _write_metadata(writer, final)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return widening


def _write_metadata(writer: gguf.GGUFWriter, final: Standalone) -> None:
    """The gguf package reads a model's folder, and goes by its name too."""
    config, name = final.model.config, Path(final.ref.name).resolve().name
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, name)
        final.save_settings(folder)
        gguf.Metadata.load(None, folder, name, final.ref.weights).set_gguf_meta_model(writer)
        write_tokenizer(writer, final.tokenizer, folder, config.vocab_size, final.ref.add_bos)


def _write_shape(writer: gguf.GGUFWriter, model: Model) -> None:
    config, width = model.config, _head_width(model.config)
    # Within its window, sliding attention is the full attention that llama.cpp computes.
    window = getattr(config, "sliding_window", None) or config.max_position_embeddings
    writer.add_context_length(min(window, config.max_position_embeddings))
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(width)
    writer.add_value_length(width)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(width)
    theta = float(config.rope_parameters["rope_theta"])
    writer.add_rope_freq_base(theta)
    if config.rope_parameters["rope_type"] != "default":
        plain = theta ** -(torch.arange(0, width, 2) / width)
        writer.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq).numpy())


def verify_gguf(given: ExportInput, folder: Path) -> float:
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(folder / FILE).tensors}
    expected, errors = distinct_tensors(given.final.model), []
    for key, name in _names(given.final.model).items():
        values = torch.tensor(decode(stored[name].data, stored[name].tensor_type))
        order = _row_order(given, key, len(values))
        errors.append(weight_error({key: values}, {key: expected[key][order]}))
    return max(errors)

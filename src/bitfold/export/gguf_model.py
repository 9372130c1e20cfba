"""The GGUF format, for llama.cpp."""

from collections import Counter
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from bitfold.errors import BitfoldError, some
from bitfold.export.checking import Widening, weight_error
from bitfold.export.gguf_blocks import decode, encode_float, encode_quantized
from bitfold.export.gguf_tokenizer import splitter, write_tokenizer
from bitfold.models.loading import source_dtype
from bitfold.models.structure import Model, distinct_tensors
from bitfold.models.whole import Finished

FILE = "model.gguf"
ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
}
# These change each frequency by a fixed factor.
ROPE_TYPES = ("default", "linear", "llama3")


def obstacle(model: Model, tokenizer: Any) -> str | None:
    """Why llama.cpp would not compute what this model does."""
    config = model.config
    if config.model_type not in ARCHITECTURES:
        return f"it is written for {some(ARCHITECTURES)}, not {config.model_type}. Use dense."
    rope = config.rope_parameters["rope_type"]
    if rope not in ROPE_TYPES or (rope != "default" and config.model_type == "qwen2"):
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
    table = gguf.get_tensor_name_map(ARCHITECTURES[config.model_type], config.num_hidden_layers)
    names = {
        key: table.get_name(key, (".weight", ".bias")) or "" for key in distinct_tensors(model)
    }
    if unknown := [key for key, name in names.items() if not name]:
        raise BitfoldError(f"GGUF has no name for {some(unknown)}")
    return names


def _row_order(model: Model, key: str, rows: int) -> Tensor:
    """llama.cpp's Llama rotates neighbouring rows of a head; transformers pairs its two halves."""
    order = torch.arange(rows)
    rotated = ".q_proj." in key or ".k_proj." in key
    if not rotated or ARCHITECTURES[model.config.model_type] != gguf.MODEL_ARCH.LLAMA:
        return order
    return order.view(-1, 2, _head_width(model.config) // 2).transpose(1, 2).flatten()


def _head_width(config: Any) -> int:
    return int(
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )


def write_gguf(finished: Finished, folder: Path) -> Widening:
    model, config, widening = finished.model, finished.model.config, Widening()
    folder.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(folder / FILE, gguf.MODEL_ARCH_NAMES[ARCHITECTURES[config.model_type]])
    tensors, kinds = distinct_tensors(model), Counter[str]()
    for key, name in _names(model).items():
        if weight := finished.changes.layers.get(key.removesuffix(".weight")):
            data, kind = encode_quantized(weight)
            scheme = weight.grid.scheme
            if (extra := data.nbytes - scheme.stored_bytes(*weight.shape)) > 0:
                block = gguf.GGML_QUANT_SIZES[kind][0]
                widening.add(f"{scheme.bits:g} bits as {kind.name}, a scale every {block}", extra)
        else:
            data, kind = encode_float(tensors[key], source_dtype(finished.ref))
        kinds[kind.name] += ".layers." in key and key.endswith("proj.weight")
        writer.add_tensor(name, data[_row_order(model, key, len(data)).numpy()], raw_dtype=kind)

    usual = kinds.most_common(1)[0][0]
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if usual == "F32" else f"MOSTLY_{usual}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_name(Path(finished.ref.name).name or config.model_type)
    _write_shape(writer, model)
    write_tokenizer(writer, finished.tokenizer, config.vocab_size, finished.ref.add_bos)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return widening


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


def verify_gguf(finished: Finished, folder: Path) -> float:
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(folder / FILE).tensors}
    expected, errors = distinct_tensors(finished.model), []
    for key, name in _names(finished.model).items():
        values = torch.tensor(decode(stored[name].data, stored[name].tensor_type))
        order = _row_order(finished.model, key, len(values))
        errors.append(weight_error({key: values}, {key: expected[key][order]}))
    return max(errors)

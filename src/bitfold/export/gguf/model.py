"""A model as GGUF: its tensors and its shape."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from bitfold.checkpoint.standalone import Standalone
from bitfold.errors import some
from bitfold.export.base import ExportInput, Widening, Written
from bitfold.export.gguf.architectures import (
    Architecture,
    FileTensor,
    architecture_of,
    file_tensors,
    text_tensors,
)
from bitfold.export.gguf.ollama import modelfile
from bitfold.export.gguf.rope import head_width, write_rope
from bitfold.export.gguf.tokenizer import model_name, write_tokenizer
from bitfold.files import write_text
from bitfold.models.chat import stop_tokens
from bitfold.models.graph import distinct_tensors
from bitfold.models.hub import licence_of
from bitfold.models.load import narrow_if_exact, source_dtype

FILE = "model.gguf"


def _row_order(given: ExportInput, key: str, rows: int) -> Tensor:
    order, model = torch.arange(rows), given.final.model
    target = given.layout.layers.get(key.rpartition(".")[0])
    if target and target.role in ("query", "key") and architecture_of(model).interleaves:
        half = head_width(model.config.get_text_config()) // 2
        return order.view(-1, 2, half).transpose(1, 2).flatten()
    return order


def _encode_float(tensor: Tensor, dtype: torch.dtype) -> tuple[str, Tensor]:
    """llama.cpp wants vectors in float32."""
    narrow = (narrow_if_exact(tensor, dtype) if tensor.ndim > 1 else tensor).contiguous()
    if narrow.dtype == torch.bfloat16:
        return "BF16", narrow.view(torch.uint8)
    return "F16" if narrow.dtype == torch.float16 else "F32", narrow


def _encoded(given: ExportInput, widening: Widening) -> Iterator[tuple[str, str, Tensor]]:
    """Each tensor of the file: its name, its type and its rows."""
    final, tensors = given.final, distinct_tensors(given.final.model)
    offset = architecture_of(final.model).norm_offset

    def encode(name: str, key: str, own: FileTensor) -> tuple[str, Tensor]:
        if weight := final.changes.layers.get(key.removesuffix(".weight")):
            kind, data = weight.grid.ggml(weight.codes())
            scheme = weight.grid.scheme
            if not own.part and (extra := data.nbytes - scheme.nbytes(*weight.shape)) > 0:
                block = gguf.GGML_QUANT_SIZES[Type[kind]][0]
                widening.add(f"{scheme.bits:g} bits as {kind}, a scale every {block}", extra)
        else:
            values = tensors[key] + offset if offset and "norm" in name else tensors[key]
            wide = "ffn_gate_inp" in name  # a router
            kind, data = _encode_float(values, torch.float32 if wide else source_dtype(final.ref))
        return kind, data[_row_order(given, key, len(data))].chunk(own.parts)[own.part]

    for name, own in file_tensors(final.model).items():
        kinds, rows = zip(*(encode(name, key, own) for key in own.keys), strict=True)
        (kind,) = set(kinds)
        yield name, kind, torch.stack(rows) if "_exps" in name else rows[0]


def write_gguf(given: ExportInput, folder: Path) -> Written:
    folder.mkdir(parents=True, exist_ok=True)
    final, written, in_blocks = given.final, Written(), Counter[str]()
    writer, written.remarks = _start(final, folder)
    for name, kind, rows in _encoded(given, written.widening):
        writer.add_tensor(name, rows.numpy(), raw_dtype=Type[kind])
        in_blocks[kind] += rows.nbytes * (name.startswith("blk.") and rows.ndim > 1)
    _finish(writer, in_blocks.most_common(1)[0][0])
    if left := distinct_tensors(final.model).keys() - text_tensors(final.model).keys():
        modules = sorted({".".join(key.split(".")[:2]) for key in left})
        written.remarks.append(f"It holds only the text model, without {some(modules)}.")
    if "TQ1_0" in in_blocks:
        written.remarks.append("llama.cpp multiplies TQ1_0 only on a CPU, and Ollama lacks it.")
    write_text(
        folder / "Modelfile", modelfile(FILE, final.model.generation_config, final.tokenizer)
    )
    return written


def header_bytes(final: Standalone) -> int:
    """All of the file but the model's own tensors. It is the same whatever their types."""
    tensors, stand_in = distinct_tensors(final.model), torch.zeros(gguf.GGUF_DEFAULT_ALIGNMENT)
    names = file_tensors(final.model)
    with tempfile.TemporaryDirectory() as scratch:
        writer, _ = _start(final, Path(scratch))
        for name, own in names.items():
            axes = tensors[own.keys[0]].ndim + ("_exps" in name)
            writer.add_tensor(name, stand_in.view(*[1] * (axes - 1), -1).numpy())
        _finish(writer, "F32")
        return Path(scratch, FILE).stat().st_size - stand_in.nbytes * len(names)


def _start(final: Standalone, folder: Path) -> tuple[gguf.GGUFWriter, list[str]]:
    """A writer with all the keys, and where llama.cpp will differ from transformers."""
    architecture, config = architecture_of(final.model), final.model.config.get_text_config()
    writer = gguf.GGUFWriter(folder / FILE, gguf.MODEL_ARCH_NAMES[architecture.name])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _write_shape(writer, config, architecture)
    write_rope(writer, config)
    if architecture.keys:
        architecture.keys(writer, config)
    return writer, _write_metadata(writer, final)


def _finish(writer: gguf.GGUFWriter, usual: str) -> None:
    """A file's type is only a label, and the K types have one for each of their mixes."""
    labels = gguf.LlamaFileType.__members__
    known = (label for label in (f"MOSTLY_{usual}", f"MOSTLY_{usual}_M") if label in labels)
    writer.add_file_type(labels[next(known, "ALL_F32")])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _write_metadata(writer: gguf.GGUFWriter, final: Standalone) -> list[str]:
    """The gguf package reads a model's folder, and goes by its name too."""
    config, name = final.model.config.get_text_config(), Path(final.ref.name).resolve().name
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, name)
        final.save_settings(folder)
        shown = model_name(name, final.tokenizer)
        metadata = gguf.Metadata.load(None, folder, shown, final.ref.weights)
        replace(metadata, **licence_of(final.source)).set_gguf_meta_model(writer)
        stops, rows = stop_tokens(final.model.generation_config, final.tokenizer), config.vocab_size
        return write_tokenizer(writer, final.tokenizer, folder, rows, final.ref.add_bos, stops)


def _write_shape(writer: gguf.GGUFWriter, config: Any, architecture: Architecture) -> None:
    width, positions = head_width(config), config.max_position_embeddings
    # Within its window, sliding attention is the full attention that llama.cpp computes.
    window = None if architecture.slides else getattr(config, "sliding_window", None)
    writer.add_context_length(min(window or positions, positions))
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(getattr(config, architecture.feed_forward))
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(width)
    writer.add_value_length(width)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

"""Writing a model as GGUF, a tensor at a time, and checking the file."""

import math
import tempfile
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from bitfold.checkpoint.standalone import Standalone
from bitfold.errors import BitfoldError, some
from bitfold.export.checked import weight_error
from bitfold.export.exporter import ExportInput, Widening, Written
from bitfold.export.gguf.architectures import (
    Architecture,
    FileTensor,
    architecture_of,
    file_tensors,
    text_tensors,
)
from bitfold.export.gguf.exporter import LARGEST_FILE
from bitfold.export.gguf.ollama import modelfile
from bitfold.export.gguf.read import GgufFile
from bitfold.export.gguf.rope import head_width, write_rope
from bitfold.export.gguf.tokenizer import model_name, write_tokenizer
from bitfold.files import write_text
from bitfold.formats.scheme import GGML_SIZES
from bitfold.models.chat import stop_tokens
from bitfold.models.graph import distinct_tensors
from bitfold.models.hub import licence
from bitfold.models.load import cast_if_exact, source_dtype

FILE = "model.gguf"
FLOAT_TYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


def _row_order(given: ExportInput, key: str, rows: int) -> Tensor:
    order, model = torch.arange(rows), given.final.model
    target = given.layout.layers.get(key.rpartition(".")[0])
    if target and target.role in ("query", "key") and architecture_of(model).interleaves:
        half = head_width(model.config.get_text_config()) // 2
        return order.view(-1, 2, half).transpose(1, 2).flatten()
    return order


class _Encoder:
    """Gives the type and the bytes of each tensor of the file."""

    def __init__(self, given: ExportInput) -> None:
        self._given, self._final = given, given.final
        self._tensors = distinct_tensors(given.final.model)
        self.widening = Widening()

    def _floats(self, name: str, key: str) -> Tensor:
        """llama.cpp reads vectors and routers in float32."""
        values, offset = self._tensors[key], architecture_of(self._final.model).norm_offset
        if offset and "norm" in name:
            values = values + offset
        if values.ndim < 2 or "ffn_gate_inp" in name:
            return values
        return cast_if_exact(values, source_dtype(self._final.ref))

    def describe(self, name: str, tensor: FileTensor) -> tuple[str, tuple[int, ...]]:
        """Return the type, and the shape in weights."""
        kinds = set()
        for key in tensor.keys:
            if weight := self._final.changes.layers.get(key.removesuffix(".weight")):
                kinds.add(weight.scheme.ggml_type(weight.shape[1]))
                shape: tuple[int, ...] = weight.shape
            else:
                values = self._floats(name, key)
                kinds.add(FLOAT_TYPES[values.dtype])
                shape = tuple(values.shape)
        shape = shape[0] // tensor.parts, *shape[1:]
        # Experts in float share a type, which is F32 if any of them needs it.
        kind = kinds.pop() if len(kinds) == 1 else "F32"
        return kind, (len(tensor.keys), *shape) if "_exps" in name else shape

    def encode(self, name: str, tensor: FileTensor, kind: str) -> Tensor:
        """Return the bytes, as [experts, rows, bytes of a row]."""
        return torch.stack([self._rows(name, key, tensor, kind) for key in tensor.keys])

    def _rows(self, name: str, key: str, tensor: FileTensor, kind: str) -> Tensor:
        if weight := self._final.changes.layers.get(key.removesuffix(".weight")):
            data, scheme = weight.grid.ggml(weight.codes()), weight.scheme
            if not tensor.part and (extra := data.nbytes - scheme.nbytes(*weight.shape)) > 0:
                reason = f"{scheme.bits:g} bits as {kind}, a scale every {GGML_SIZES[kind][0]}"
                self.widening.add(reason, extra)
        else:
            data = self._floats(name, key).float() if kind == "F32" else self._floats(name, key)
        rows = data[_row_order(self._given, key, len(data))].chunk(tensor.parts)[tensor.part]
        return rows.contiguous().view(torch.uint8)


def write_gguf(given: ExportInput, folder: Path) -> Written:
    final, encoder, tensors = given.final, _Encoder(given), file_tensors(given.final.model)
    writer, extras, remarks = _start(final, folder)
    writer.split_max_size = LARGEST_FILE
    kinds, in_blocks = {}, Counter[str]()
    for name, tensor in tensors.items():
        kinds[name], shape = encoder.describe(name, tensor)
        size = _declare(writer, name, kinds[name], shape)
        if name.startswith("blk.") and len(shape) > 1:
            in_blocks[kinds[name]] += size
    encoded = (encoder.encode(name, tensor, kinds[name]) for name, tensor in tensors.items())
    _finish(writer, in_blocks.most_common(1)[0][0], chain(extras, encoded))

    if left := distinct_tensors(final.model).keys() - text_tensors(final.model).keys():
        modules = sorted({".".join(key.split(".")[:2]) for key in left})
        remarks.append(f"It holds only the text model, without {some(modules)}.")
    if "TQ1_0" in in_blocks:
        remarks.append("llama.cpp multiplies TQ1_0 only on a CPU, and Ollama lacks it.")
    first = _first_file(folder).name
    if first != FILE:
        remarks.append(
            f"It comes in shards, and llama.cpp is given the first. For Ollama, join them with "
            f"`llama-gguf-split --merge {first} {FILE}`."
        )
    write_text(
        folder / "Modelfile", modelfile(FILE, final.model.generation_config, final.tokenizer)
    )
    return Written(encoder.widening, remarks)


def _first_file(folder: Path) -> Path:
    return min(folder.glob("*.gguf"))


def verify_gguf(final: Standalone, folder: Path) -> float:
    file, weights, errors = GgufFile(_first_file(folder)), distinct_tensors(final.model), []
    for name, tensor in file_tensors(final.model).items():
        if "_exps" in name and file.shape(name)[0] != len(tensor.keys):
            raise BitfoldError(f"the export loads back with another count of experts in {name}")
        for expert, key in enumerate(tensor.keys):
            expected = weights[key].chunk(tensor.parts)[tensor.part]
            expected = expected + offset if (offset := file.norm_offset(key)) else expected
            errors.append(weight_error({key: file.matrix(name, expert)}, {key: expected}))
    return max(errors)


def header_bytes(final: Standalone) -> int:
    """Return the size of all but the model's tensors, which is the same whatever their types."""
    weights, stand_in = (
        distinct_tensors(final.model).unread(),
        torch.zeros(gguf.GGUF_DEFAULT_ALIGNMENT),
    )
    tensors = file_tensors(final.model)
    with tempfile.TemporaryDirectory() as scratch:
        writer, extras, _ = _start(final, Path(scratch))
        for name, tensor in tensors.items():
            axes = len(weights[tensor.keys[0]].shape) + ("_exps" in name)
            _declare(writer, name, "F32", (*[1] * (axes - 1), len(stand_in)))
        _finish(writer, "F32", [*extras, *[stand_in] * len(tensors)])
        return Path(scratch, FILE).stat().st_size - stand_in.nbytes * len(tensors)


def _start(final: Standalone, folder: Path) -> tuple[gguf.GGUFWriter, list[Tensor], list[str]]:
    """Return a writer with all the keys, its first tensors, and where llama.cpp will differ."""
    architecture, config = architecture_of(final.model), final.model.config.get_text_config()
    writer = gguf.GGUFWriter(folder / FILE, gguf.MODEL_ARCH_NAMES[architecture.name])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _write_shape(writer, config, architecture)
    factors = write_rope(writer, config)
    for name, values in factors.items():
        _declare(writer, name, "F32", values.shape)
    if architecture.keys:
        architecture.keys(writer, config)
    return writer, list(factors.values()), _write_metadata(writer, final)


def _declare(writer: gguf.GGUFWriter, name: str, kind: str, shape: tuple[int, ...]) -> int:
    """Add a tensor to the header, and return its bytes."""
    in_bytes = gguf.quant_shape_to_byte_shape(shape, Type[kind])
    writer.add_tensor_info(name, in_bytes, np.dtype(np.uint8), math.prod(in_bytes), Type[kind])
    return math.prod(in_bytes)


def _finish(writer: gguf.GGUFWriter, commonest_type: str, tensors: Iterable[Tensor]) -> None:
    # A file's type is only a label, and the K types have one for each of their mixes.
    labels, mostly = gguf.LlamaFileType.__members__, f"MOSTLY_{commonest_type}"
    writer.add_file_type(labels.get(mostly, labels.get(f"{mostly}_M", labels["ALL_F32"])))
    writer.split_max_size = 0  # The tensors are divided by now. It would warn of a single file.
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors:
        writer.write_tensor_data(tensor.numpy())
    writer.close()


def _write_metadata(writer: gguf.GGUFWriter, final: Standalone) -> list[str]:
    """The gguf package reads a model's folder, and goes by its name too."""
    config, name = final.model.config.get_text_config(), Path(final.ref.name).resolve().name
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, name)
        final.save_settings(folder)
        shown = model_name(name, final.tokenizer)
        metadata = gguf.Metadata.load(None, folder, shown, final.ref.weights)
        replace(metadata, **licence(final.ref, final.source)).set_gguf_meta_model(writer)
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

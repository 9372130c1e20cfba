"""Writing a template as a GGUF file, a tensor at a time, and checking the file."""

import math
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from bitfold.checkpoint.standalone import Standalone
from bitfold.errors import BitfoldError, some
from bitfold.export.checked import weight_error
from bitfold.export.exporter import Widening
from bitfold.export.gguf.exporter import LARGEST_FILE, aligned
from bitfold.export.gguf.read import DTYPES, FLOAT_TYPES, GgufFile, decode
from bitfold.export.gguf.template import FileTensor, Template
from bitfold.export.sources import Sources, as_indices
from bitfold.formats.scheme import GGML_SIZES
from bitfold.models.load import cast_if_exact, source_dtype
from bitfold.tensorfile import loaded

# Draft layers are rounded to nearest. The model checks their tokens, so only speed is at stake.
DRAFT_TYPE = "Q5_0"

Entry = tuple[str, tuple[int, ...]]  # a tensor's type, and its shape in weights


class Encoder:
    """Gives the type and the bytes of each tensor of a template."""

    def __init__(self, template: Template, final: Standalone, sources: Sources) -> None:
        self.template, self._sources, self._dtype = template, sources, source_dtype(final.ref)
        self._layers = {f"{name}.weight": w for name, w in final.changes.layers.items()}
        self.names = [*template.given, *template.tensors]

    def is_of_model(self, name: str) -> bool:
        """Return whether a tensor's type is the plan's to choose."""
        tensor = self.template.tensors.get(name)
        return bool(tensor and tensor.pieces[0].key not in self._sources.carried)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple((self.template.tensors.get(name) or self.template.given[name]).shape)

    def kind(self, name: str) -> str:
        if not (tensor := self.template.tensors.get(name)):
            return FLOAT_TYPES[self.template.given[name].dtype]
        keys = list(dict.fromkeys(piece.key for piece in tensor.pieces))
        if not self.is_of_model(name):
            return DRAFT_TYPE if tensor.widest_block else "F32"
        if packed := [self._layers[key] for key in keys if key in self._layers]:
            kinds = {weight.scheme.ggml_type(weight.shape[1]) for weight in packed}
            kind, block = min(kinds), tensor.widest_block
            if (
                len(kinds) > 1
                or len(packed) < len(keys)
                or not block
                or block % GGML_SIZES[kind][0]
            ):
                raise BitfoldError(f"{name} cannot hold {some(keys)} as they were rounded")
            return kind
        if tensor.wide or not all(map(self._is_narrow, keys)):
            return "F32"
        return FLOAT_TYPES[self._dtype]

    def _is_narrow(self, key: str) -> bool:
        stored = self._sources.stored(key)
        if stored.dtype == self._dtype:
            return True
        return cast_if_exact(loaded(stored), self._dtype).dtype == self._dtype

    def values(self, name: str) -> Iterator[Tensor]:
        if tensor := self.template.tensors.get(name):
            return tensor.values(self._sources)
        return iter([loaded(self.template.given[name])])

    def encode(self, name: str, kind: str) -> Tensor:
        """Return a tensor's bytes."""
        parts: Iterable[Tensor]
        if kind in DTYPES:
            parts = (part.to(DTYPES[kind]).contiguous() for part in self.values(name))
        elif self.is_of_model(name):
            parts = self._blocks(self.template.tensors[name], kind)
        else:
            parts = (torch.from_numpy(_to_nearest(part, kind)) for part in self.values(name))
        data, end = torch.empty(_bytes(kind, self.shape(name)), dtype=torch.uint8), 0
        for part in parts:
            data[end : (end := end + part.nbytes)] = part.flatten().view(torch.uint8)
        return data

    def _blocks(self, tensor: FileTensor, kind: str) -> Iterator[Tensor]:
        block, size = GGML_SIZES[kind]
        for piece in tensor.pieces:
            whole = self._layers[piece.key].to("cpu")
            for part in piece.parts(whole.shape[1]):
                weight = whole.take(as_indices(part.rows))
                rows = weight.grid.ggml(weight.codes())
                if tensor.columns is not None:
                    rows = rows.view(len(rows), -1, size)[:, tensor.columns[::block] // block]
                yield rows.contiguous()

    def widening(self) -> Widening:
        widening = Widening()
        for key, weight in self._layers.items():
            scheme, kind = weight.scheme, weight.scheme.ggml_type(weight.shape[1])
            extra = _bytes(kind, weight.shape) - scheme.nbytes(*weight.shape)
            if key in self._sources and extra > 0:
                every = GGML_SIZES[kind][0]
                widening.add(f"{scheme.bits:g} bits as {kind}, a scale every {every}", extra)
        return widening


def _to_nearest(values: Tensor, kind: str) -> np.ndarray:
    return gguf.quants.quantize(values.float().numpy(), Type[kind])


def _bytes(kind: str, shape: tuple[int, ...]) -> int:
    return math.prod(gguf.quant_shape_to_byte_shape(shape, Type[kind]))


def write_file(encoder: Encoder, path: Path) -> set[str]:
    """Write the file, or its shards. Return the types of its tensors."""
    entries = {name: (encoder.kind(name), encoder.shape(name)) for name in encoder.names}
    _write(encoder.template, path, entries, lambda name: encoder.encode(name, entries[name][0]))
    return {kind for kind, _ in entries.values()}


def _write(
    template: Template, path: Path, entries: dict[str, Entry], encode: Callable[[str], Tensor]
) -> None:
    writer = gguf.GGUFWriter(path, template.architecture, split_max_size=LARGEST_FILE)
    writer.kv_data[0] |= template.keys
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    in_blocks = Counter(F32=0)
    for name, (kind, shape) in entries.items():
        in_bytes = gguf.quant_shape_to_byte_shape(shape, Type[kind])
        writer.add_tensor_info(name, in_bytes, np.dtype(np.uint8), _bytes(kind, shape), Type[kind])
        if "blk." in name and len(shape) > 1:
            in_blocks[kind] += _bytes(kind, shape)
    # A file's type is only a label, and the K types have one for each of their mixes.
    labels, mostly = gguf.LlamaFileType.__members__, f"MOSTLY_{in_blocks.most_common(1)[0][0]}"
    writer.add_file_type(labels.get(mostly, labels.get(f"{mostly}_M", labels["ALL_F32"])))
    writer.split_max_size = 0  # The tensors are divided by now. It would warn of a single file.
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name in entries:
        writer.write_tensor_data(encode(name).numpy())
    writer.close()


def verify_file(encoder: Encoder, path: Path) -> float:
    file, errors = GgufFile(path), []
    for name in encoder.names:
        if name not in file.tensors or file.shape(name) != encoder.shape(name):
            raise BitfoldError(f"the export loads back without {name}")
        start, kind = 0, file.kind(name)
        for expected in encoder.values(name):
            if kind not in DTYPES and not encoder.is_of_model(name):
                expected = torch.from_numpy(decode(_to_nearest(expected, kind), Type[kind]))
            found = file.values(name, start, expected.numel())
            errors.append(weight_error({name: found}, {name: expected.flatten()}))
            start += expected.numel()
    return max(errors)


def other_bytes(encoder: Encoder) -> int:
    """Return the size of all but the model's tensors, which is the same whatever their types."""
    stand_in = torch.zeros(gguf.GGUF_DEFAULT_ALIGNMENT)
    ones = {name: [1] * (len(encoder.shape(name)) - 1) for name in encoder.names}
    entries = {name: ("F32", (*axes, len(stand_in))) for name, axes in ones.items()}
    with tempfile.TemporaryDirectory() as scratch:
        _write(encoder.template, path := Path(scratch, "header"), entries, lambda _: stand_in)
        header = path.stat().st_size - stand_in.nbytes * len(entries)
    others = (name for name in encoder.names if not encoder.is_of_model(name))
    sizes = (_bytes(encoder.kind(name), encoder.shape(name)) for name in others)
    return header + sum(map(aligned, sizes))

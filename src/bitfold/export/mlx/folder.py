"""Writing an MLX folder, and reading anyone's.

A quantized matrix is three tensors, with weight = scale * code + bias. Each row of codes is one
stream of bits, lowest first, in 32-bit words.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bitfold.checkpoint.changes import Changes
from bitfold.checkpoint.standalone import Standalone
from bitfold.config.layout import Storage
from bitfold.errors import BitfoldError, some
from bitfold.export.checked import weight_error
from bitfold.export.exporter import Widening, Written
from bitfold.export.mlx.exporter import stored_bits
from bitfold.export.mlx.families import Stored, stored_tensors, with_older_names
from bitfold.export.sources import Piece, Sources, as_indices, without_numbers
from bitfold.export.transformers_folder import write_shards
from bitfold.files import read_json, write_json
from bitfold.formats.blocks import Blocks
from bitfold.formats.packing import pack
from bitfold.formats.scheme import MLX_GROUPS, Scheme
from bitfold.formats.uniform import Uniform
from bitfold.formats.weight import QuantizedWeight
from bitfold.models.graph import Model, distinct_tensors
from bitfold.models.load import cast_if_exact, source_dtype
from bitfold.tensorfile import AnyTensor, Computed, OnDisk, loaded, tensors_in

# Where Qwen3.5's convolutions are in MLX's order, these norms have had their 1 added.
SHIFTED = "layernorm.weight", "model.norm.weight", "q_norm.weight", "k_norm.weight"


def inspect_model(model: Model) -> Storage:
    sources = Sources(model, {})
    try:
        tensors = stored_tensors(sources)
    except BitfoldError as error:
        return Storage(obstacle=str(error))
    parts: dict[str, list[int]] = {}
    merged = []
    for tensor in tensors.values():
        keys = [piece.key for piece in tensor.pieces if piece.key in sources.matrices]
        merged += [[key.removesuffix(".weight") for key in keys]] if keys[1:] else []
        for key in keys:
            parts.setdefault(key, []).append(math.prod(tensor.shape[-2:]))
    unfit = [key for key in parts if sources.shape(key)[1] % min(MLX_GROUPS)]
    note = f"No group divides the rows of {without_numbers(unfit)}, so these stay in float."
    return Storage(
        widest_blocks={key.removesuffix(".weight"): 0 for key in unfit},
        notes=[note] if unfit else [],
        merged=merged,
        parts={key: counts for key, counts in parts.items() if counts[1:]},
    )


def _packed(weight: QuantizedWeight) -> tuple[Tensor, Tensor, Tensor]:
    """Return a matrix's words, scales and biases."""
    grid, codes, bits = weight.grid, weight.codes(), stored_bits(weight.scheme)
    if isinstance(grid, Uniform):
        codes, scales = grid.as_symmetric(codes)
        biases = scales * -(1 << bits - 1)
    else:
        assert isinstance(grid, Blocks) and grid.minimum is not None
        scales, biases = grid.scale, -grid.minimum
    return pack(codes, Scheme(bits)).view(len(codes), -1).view(torch.uint32), scales, biases


def write_folder(final: Standalone, folder: Path) -> Written:
    sources, dtype = Sources(final.model, {}), source_dtype(final.ref)
    layers = {f"{name}.weight": weight for name, weight in final.changes.layers.items()}
    described: dict[str, dict[str, int]] = {}
    widening = Widening()

    def encoded(name: str, tensor: Stored) -> Iterator[tuple[str, Tensor]]:
        first = layers.get(tensor.pieces[0].key)
        if not first:
            values = torch.cat([sources.read(piece.key, piece.rows) for piece in tensor.pieces])
            yield name, cast_if_exact(values, dtype).view(tensor.shape)
            return
        module, scheme = name.removesuffix(".weight"), first.scheme
        assert isinstance(scheme.group_size, int)
        described[module] = {"group_size": scheme.group_size, "bits": stored_bits(scheme)}
        taken = (layers[p.key].to("cpu").take(as_indices(p.rows)) for p in tensor.pieces)
        words, *floats = (torch.cat(parts) for parts in zip(*map(_packed, taken), strict=True))
        scales, biases = (cast_if_exact(part, dtype) for part in floats)
        if not scheme.type:
            size = words.nbytes + scales.nbytes + biases.nbytes
            reason = f"{scheme.label} as {stored_bits(scheme)}, with a bias for each group"
            widening.add(reason, size - scheme.nbytes(len(words), tensor.shape[-1]))
        if scales.dtype != biases.dtype:
            scales, biases = floats
        for end, part in (("weight", words), ("scales", scales), ("biases", biases)):
            yield f"{module}.{end}", part.view(*tensor.shape[:-1], -1)

    tensors = stored_tensors(sources).items()
    write_shards(folder, (pair for name, tensor in tensors for pair in encoded(name, tensor)))
    final.save_settings(folder, final.ref.dtype)
    config = with_older_names(read_json(folder / "config.json"), final.model)
    if listed := list(described.values()):
        usual = max(listed, key=listed.count)
        others = {module: stated for module, stated in described.items() if stated != usual}
        config["quantization"] = usual | {"mode": "affine"} | others
        config["quantization_config"] = config["quantization"]  # The Hub reads this one.
    write_json(folder / "config.json", config)

    left = [key for key in distinct_tensors(final.model) if key not in sources]
    remarks = inspect_model(final.model).notes
    if modules := sorted({".".join(key.split(".")[:2]) for key in left}):
        remarks.append(f"It holds only the text model, without {some(modules)}.")
    if carried := list(final.changes.carried):
        remarks.append(f"It lacks {without_numbers(carried)}, which mlx-lm would not use.")
    return Written(widening, remarks)


class MlxFolder:
    """The weights of a folder, by their places in transformers' model."""

    def __init__(self, folder: Path, sources: Sources) -> None:
        self._sources, self.tensors = sources, stored_tensors(sources)
        self._stored: dict[str, OnDisk] = {}
        for file in sorted(folder.glob("model*.safetensors")):
            self._stored |= tensors_in(file)
        convolutions = (t for name, t in self._stored.items() if "linear_attn.conv1d" in name)
        self._is_shifted = any(tensor.shape[-1] == 1 for tensor in convolutions)
        for name in self._stored.keys() - self.tensors.keys():
            if name.endswith("lm_head.weight"):
                raise BitfoldError("it has a head of its own, where the original's is tied")
        for name, tensor in self.tensors.items():
            self._check(name, tensor.shape)

    def _part(self, name: str, end: str) -> OnDisk | None:
        is_weight = name.endswith(".weight")
        return self._stored.get(f"{name.removesuffix('weight')}{end}") if is_weight else None

    def _check(self, name: str, shape: tuple[int, ...]) -> None:
        if not (found := self._stored.get(name)):
            raise BitfoldError(f"it has no {name}")
        if self._part(name, "scales"):
            if not self._part(name, "biases"):
                raise BitfoldError(f"{name} is not in MLX's affine mode, which bitfold reads")
            fits = found.shape[:-1] == shape[:-1] and 32 * found.shape[-1] % shape[-1] == 0
        else:  # A convolution may have its axis of length 1 in another place.
            fits = [n for n in found.shape if n > 1] == [n for n in shape if n > 1]
        if not fits:
            raise BitfoldError(f"{name} is {list(found.shape)}, for the original's {list(shape)}")

    def values(self, name: str, at: int, rows: range) -> Tensor:
        """Return some rows of a tensor's piece, in float32."""
        tensor = self.tensors[name]
        columns = self._sources.shape(tensor.pieces[at].key)[1]

        def read(stored: OnDisk, width: int | None = None) -> Tensor:
            width = width or stored.shape[-1]
            start = at * len(tensor.pieces[0].rows)
            as_rows = replace(stored, shape=(stored.numel() // width, width))
            return as_rows.rows(start + as_indices(rows))

        scales, biases = self._part(name, "scales"), self._part(name, "biases")
        if not (scales and biases):
            shift = 1 if self._is_shifted and name.endswith(SHIFTED) else 0
            return read(self._stored[name], columns).float() - shift
        stream = np.unpackbits(read(self._stored[name]).view(torch.uint8), 1, bitorder="little")
        codes = np.packbits(stream.reshape(len(rows), columns, -1), -1, bitorder="little")
        groups = torch.from_numpy(codes).view(len(rows), scales.shape[-1], -1).float()
        return groups.mul_(read(scales)[..., None]).add_(read(biases)[..., None]).flatten(1)

    def parts(self) -> Iterator[tuple[Piece, Computed]]:
        """Yield runs of the model's rows that memory holds, each with its values in the file."""
        for name, tensor in self.tensors.items():
            for at, piece in enumerate(tensor.pieces):
                start, columns = 0, self._sources.shape(piece.key)[1]
                for part in piece.parts(columns):
                    rows = range(start, start := start + len(part.rows))
                    read = partial(self.values, name, at, rows)
                    yield part, Computed((len(rows), columns), torch.float32, read)

    def changes(self) -> Changes:
        """Return what gives the original these weights, which are decoded at each use."""
        by_key: dict[str, list[Computed]] = {}
        for piece, values in self.parts():
            by_key.setdefault(piece.key, []).append(values)
        floats: dict[str, AnyTensor] = {}
        for key, parts in by_key.items():
            shape = tuple(self._sources.stored(key).shape)
            floats[key] = Computed(shape, torch.float32, partial(_joined, shape), tuple(parts))
        return Changes(floats=floats)


def _joined(shape: tuple[int, ...], *parts: Tensor) -> Tensor:
    return torch.cat(parts).view(shape)


def verify_folder(final: Standalone, folder: Path) -> float:
    sources = Sources(final.model, {})
    return max(
        weight_error({part.key: loaded(values)}, {part.key: sources.read(part.key, part.rows)})
        for part, values in MlxFolder(folder, sources).parts()
    )

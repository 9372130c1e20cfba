"""Our codes and scales in ggml's block types. Nothing here rounds."""

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from bitfold.export.widening import on_symmetric_grid
from bitfold.models.loading import narrow_if_exact
from bitfold.quant.weight import QuantizedWeight

Encoded = tuple[np.ndarray, Type]  # [rows, bytes] for block types


def encode_float(tensor: Tensor, dtype: torch.dtype) -> Encoded:
    """llama.cpp wants vectors in float32."""
    narrow = (narrow_if_exact(tensor, dtype) if tensor.ndim > 1 else tensor).contiguous()
    if narrow.dtype == torch.bfloat16:
        return narrow.view(torch.uint8).numpy(), Type.BF16
    return narrow.numpy(), Type.F16 if narrow.dtype == torch.float16 else Type.F32


def encode_quantized(weight: QuantizedWeight) -> Encoded:
    """The smallest type that holds the weight exactly."""
    scheme, (rows, columns) = weight.grid.scheme, weight.shape
    group = scheme.group_size if isinstance(scheme.group_size, int) else columns

    def per_block(values: Tensor, kind: Type) -> np.ndarray:
        spread = values.expand(rows, -1).repeat_interleave(group // GGML_QUANT_SIZES[kind][0], 1)
        return spread.half().numpy().reshape(-1, 1).view(np.uint8)

    def blocks(kind: Type, *fields: np.ndarray) -> Encoded:
        return np.concatenate(fields, axis=1).reshape(rows, -1), kind

    if scheme.levels == 3 and group % GGML_QUANT_SIZES[Type.TQ1_0][0] == 0:
        # Its scale is each block's largest magnitude, which is ours.
        return quants.quantize(weight.dequantize().numpy(), Type.TQ1_0), Type.TQ1_0
    if not scheme.symmetric and scheme.width in (4, 5):
        lowest = weight.grid.scale * (scheme.lo - weight.grid.offset)
        if lowest.half().float().equal(lowest):
            kind = Type.Q4_1 if scheme.width == 4 else Type.Q5_1
            bits = _nibbles(weight.codes().numpy(), scheme.width)
            return blocks(kind, per_block(weight.grid.scale, kind), per_block(lowest, kind), *bits)

    signed, scale, width = on_symmetric_grid(weight)
    codes = signed.numpy()
    if scheme.levels == 2 and group % GGML_QUANT_SIZES[Type.Q1_0][0] == 0:
        signs = np.packbits(codes.reshape(-1, 128) > 0, axis=1, bitorder="little")
        return blocks(Type.Q1_0, per_block(scale, Type.Q1_0), signs)
    if width > 5:
        return blocks(Type.Q8_0, per_block(scale, Type.Q8_0), codes.reshape(-1, 32).view(np.uint8))
    kind = Type.Q5_0 if width == 5 else Type.Q4_0
    return blocks(kind, per_block(scale, kind), *_nibbles(codes, max(width, 4)))


def _nibbles(codes: np.ndarray, width: int) -> list[np.ndarray]:
    """Blocks of 32: the fifth bits if there are any, then codes j and j + 16 in one byte."""
    unsigned = (codes.reshape(-1, 32) + (1 << width - 1)).astype(np.uint8)
    low = (unsigned[:, :16] & 15) | (unsigned[:, 16:] << 4)
    return [np.packbits(unsigned >> 4, axis=1, bitorder="little"), low] if width == 5 else [low]


def decode(data: np.ndarray, kind: Type) -> np.ndarray:
    if kind != Type.Q1_0:
        return quants.dequantize(data, kind)
    # The gguf package names this type but cannot read it. Tests have llama.cpp do so.
    blocks = data.reshape(-1, GGML_QUANT_SIZES[kind][1])
    scale = blocks[:, :2].copy().view(np.float16).astype(np.float32)
    signs = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little")
    return np.where(signs, scale, -scale).reshape(len(data), -1)

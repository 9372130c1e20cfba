"""ggml's own rounding, as llama-quantize calls it."""

import ctypes
import shutil
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from bitfold.formats.scheme import Scheme


def library() -> Path | None:
    """Return libggml-base, from beside the llama.cpp that is on the path."""
    if not (program := shutil.which("llama-quantize")):
        return None
    return min((Path(program).resolve().parents[1] / "lib").glob("libggml-base.*"), default=None)


def ggml_rounds(weight: Tensor, name: str, importance: Tensor) -> Tensor:
    """`importance` is a row of an importance matrix: the mean square of each input."""
    weight, importance = weight.contiguous(), importance.contiguous()
    kind, (rows, columns) = gguf.GGMLQuantizationType[name], weight.shape
    data = np.zeros((rows, Scheme.named(name).nbytes(1, columns)), np.uint8)
    source, target, costs = map(
        ctypes.c_void_p, (weight.data_ptr(), data.ctypes.data, importance.data_ptr())
    )
    sizes = map(ctypes.c_int64, (0, rows, columns))
    ctypes.CDLL(str(library())).ggml_quantize_chunk(int(kind), source, target, *sizes, costs)
    return torch.tensor(gguf.quants.dequantize(data, kind))

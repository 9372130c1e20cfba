"""The bytes of an export before it is written, and never too few. No torch import."""

import json
import math
from dataclasses import dataclass
from typing import Literal

from bitfold.config.jobs import Activations
from bitfold.config.layout import Target
from bitfold.export.compressed.config import INT8, storage
from bitfold.formats.scheme import GGML_SIZES, SCALE_BYTES, Scheme

GGUF_ALIGNMENT = 32
SAFETENSORS_PREAMBLE = 48  # its length, its metadata and its padding


@dataclass(frozen=True)
class FileSizes:
    format: Literal["gguf", "compressed-tensors"]
    limit: int  # of the whole file, which bounds the digits of an offset
    activations: Activations | None = None

    def floats(self, key: str, shape: list[int], width: int) -> int:
        return self._tensor(key, shape, math.prod(shape) * width)

    def quantized(self, target: Target, scheme: Scheme) -> int:
        rows, columns = target.rows, target.columns
        if self.format == "gguf":
            block, size = GGML_SIZES[scheme.ggml_type(columns)]
            parts = 2 if target.role == "gate_up" else 1  # each of which is aligned
            return parts * self._tensor("", [], rows // parts * (columns // block) * size)
        width = scheme.symmetric_width if scheme.symmetric else scheme.width
        groups, words = scheme.scale_shape(rows, columns), math.ceil(columns * width / 32)
        wide = target.expert is not None or storage(target.name, scheme, self.activations) == INT8
        scale = 4 if wide or scheme.type == "FP8" else SCALE_BYTES
        tensors = {"packed": ((rows, words), 4), "scale": (groups, scale), "shape": ((2,), 8)}
        if not scheme.symmetric:
            tensors["zero_point"] = (math.ceil(groups[0] * width / 32), groups[1]), 4
        return sum(
            self.floats(f"{target.parameter}_{key}", list(shape), size)
            for key, (shape, size) in tensors.items()
        )

    def _tensor(self, key: str, shape: list[int], size: int) -> int:
        """With its padding in GGUF, or its entry in safetensors' header."""
        if self.format == "gguf":
            return size + -size % GGUF_ALIGNMENT
        entry = {key: {"dtype": "BF16", "shape": shape, "data_offsets": [self.limit] * 2}}
        return size + len(json.dumps(entry, separators=(",", ":"))) - 1

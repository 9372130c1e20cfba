"""Reading a GGUF file as llama.cpp does. This shares only names with bitfold's writer."""

import re
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from bitfold.errors import BitfoldError, first_line

# The architectures for which llama.cpp's `llama_model_rope_type` is LLAMA_ROPE_TYPE_NORM.
ROTATE_NEIGHBOURS = ("llama", "granite", "granitemoe")
ADD_ONE_TO_NORMS = ("gemma3",)  # in transformers, where llama.cpp multiplies by the weight alone


def decode(data: np.ndarray, kind: Type) -> np.ndarray:
    if kind != Type.Q1_0:
        return gguf.quants.dequantize(data, kind)
    # The gguf package names this type but cannot read it. Tests check this against llama.cpp.
    blocks = data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
    scale = blocks[:, :2].copy().view(np.float16).astype(np.float32)
    signs = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little")
    return np.where(signs, scale, -scale).reshape(*data.shape[:-1], -1)


def parts_of(path: Path) -> list[Path]:
    """Return all files of a model that llama-gguf-split has divided, or else just `path`."""
    if not (match := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", path.name)):
        return [path]
    names = (f"{match[1]}-{n:05}-of-{match[2]}.gguf" for n in range(1, int(match[2]) + 1))
    return list(map(path.with_name, names))


class GgufFile:
    def __init__(self, path: Path) -> None:
        try:
            readers = [gguf.GGUFReader(part) for part in parts_of(path)]
        except (OSError, ValueError, IndexError) as error:
            raise BitfoldError(
                f"the gguf package cannot read {path}: {first_line(error)}. It may be cut short, "
                "or have a type that is newer than that package."
            ) from None
        self._fields = readers[0].fields
        self._files = {
            t.name: p for p, r in zip(parts_of(path), readers, strict=True) for t in r.tensors
        }
        self.tensors = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
        self.architecture: str = self.get("general.architecture")

    def get(self, key: str) -> Any:
        return self._fields[key].contents() if key in self._fields else None

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(map(int, self.tensors[name].shape[::-1]))

    def matrix(self, name: str, expert: int = 0) -> Tensor:
        """Return a tensor's values, or one expert's, with their rows in transformers' order."""
        stored = self.tensors[name]
        like = stored.data[expert] if len(stored.shape) == 3 else stored.data
        # The reader's own pages would stay in memory for as long as it lives.
        start = stored.data_offset + expert * like.nbytes
        data = np.fromfile(self._files[name], like.dtype, like.size, offset=start)
        values = torch.from_numpy(decode(data.reshape(like.shape), stored.tensor_type))
        kind = name.split(".")[-2]
        if self.architecture in ROTATE_NEIGHBOURS and kind in ("attn_q", "attn_k"):
            # Frequency i rotates a head's rows 2i and 2i + 1 in llama.cpp, but rows i and
            # i + width / 2 in transformers.
            heads = self.get(f"{self.architecture}.attention.head_count")
            width = self.shape(name.replace("attn_k", "attn_q"))[0] // heads
            values = torch.cat([head[odd::2] for head in values.split(width) for odd in (0, 1)])
        return values

    def norm_offset(self, key: str) -> float:
        """Return the constant that the file has added to transformers' tensor `key`."""
        return float(self.architecture in ADD_ONE_TO_NORMS and key.endswith("norm.weight"))

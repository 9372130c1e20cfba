"""Reading a GGUF file."""

import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValue, GGUFValueType
from torch import Tensor

from bitfold.errors import BitfoldError, first_line
from bitfold.files import parts_of

DECODED_AT_ONCE, MOST_THREADS = 1 << 17, 4  # More would wait for the interpreter's lock.
FLOAT_TYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
DTYPES = {name: dtype for dtype, name in FLOAT_TYPES.items()}


def decode(data: np.ndarray, kind: Type) -> np.ndarray:
    if kind != Type.Q1_0:
        return gguf.quants.dequantize(data, kind)
    # The gguf package names this type but cannot read it. Tests check this against llama.cpp.
    blocks = data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
    scale = blocks[:, :2].copy().view(np.float16).astype(np.float32)
    signs = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little")
    return np.where(signs, scale, -scale).reshape(*data.shape[:-1], -1)


class GgufFile:
    def __init__(self, path: Path) -> None:
        try:
            readers = [gguf.GGUFReader(part) for part in parts_of(path)]
        except (OSError, ValueError, IndexError, KeyError) as error:
            raise BitfoldError(
                f"the gguf package cannot read {path}: {first_line(error)}. It may be cut short, "
                "or have a type that is newer than that package."
            ) from None
        self._fields = readers[0].fields
        self._files = {
            t.name: p.absolute()
            for p, r in zip(parts_of(path), readers, strict=True)
            for t in r.tensors
        }
        self.tensors = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
        self.architecture: str = self.get("general.architecture")

    def get(self, key: str) -> Any:
        return self._fields[key].contents() if key in self._fields else None

    def keys(self) -> dict[str, GGUFValue]:
        """Return the keys as a writer takes them. Strings stay bytes: tokens may not be UTF-8."""
        found = {}
        for key, field in self._fields.items():
            if field.data and not key.startswith("GGUF."):  # A writer takes no empty list.
                is_list, kind = field.types[0] == GGUFValueType.ARRAY, field.types[-1]
                is_text, parts = kind == GGUFValueType.STRING, (field.parts[i] for i in field.data)
                items = [part.tobytes() if is_text else part.item() for part in parts]
                found[key] = (
                    GGUFValue(items, field.types[0], kind) if is_list else GGUFValue(items[0], kind)
                )
        return found

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(map(int, self.tensors[name].shape[::-1]))

    def kind(self, name: str) -> str:
        return self.tensors[name].tensor_type.name

    def values(self, name: str, start: int = 0, count: int | None = None) -> Tensor:
        """Return a run of a tensor's values in float32. It must begin and end with a block."""
        stored = self.tensors[name]
        block, size = gguf.GGML_QUANT_SIZES[stored.tensor_type]
        count = math.prod(self.shape(name)) - start if count is None else count
        # The reader's own pages would stay in memory for as long as it lives.
        offset = stored.data_offset + start // block * size
        data = np.fromfile(self._files[name], np.uint8, count // block * size, offset=offset)
        # The package decodes on one core, and fastest while its arrays stay in the cache.
        values, step = np.empty(count, np.float32), DECODED_AT_ONCE // block

        def fill(first: int) -> None:
            part = data[None, first * size : (first + step) * size]
            values[first * block : (first + step) * block] = decode(part, stored.tensor_type)[0]

        with ThreadPoolExecutor(min(torch.get_num_threads(), MOST_THREADS)) as pool:
            list(pool.map(fill, range(0, count // block, step)))
        return torch.from_numpy(values)

    def whole(self, name: str) -> Tensor:
        return self.values(name).view(self.shape(name))

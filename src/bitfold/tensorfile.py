"""Tensors that are read or computed at each use, and safetensors files of those.

The library maps a whole file, which Linux refuses if the file is larger than the memory, and its
writer needs all tensors at once. So a tensor is read by its offset, and written when it is made.
"""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from bitfold.errors import BitfoldError
from bitfold.files import changed_inputs

# The format's names, in the order in which its own writer lays out tensors to keep them aligned.
DTYPES = {
    torch.int64: "I64",
    torch.float64: "F64",
    torch.float32: "F32",
    torch.uint32: "U32",
    torch.int32: "I32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int16: "I16",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


@dataclass(frozen=True, eq=False)
class Unread(ABC):
    """A tensor that takes no memory until it is read."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @abstractmethod
    def read(self) -> Tensor: ...

    @abstractmethod
    def slab(self, index: int) -> "Unread":
        """Return one entry of the first axis, such as one expert's matrix."""

    def rows(self, indices: Tensor) -> Tensor:
        return self.read()[indices]

    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel() * self.dtype.itemsize

    def __deepcopy__(self, _: Any) -> Self:
        return self


AnyTensor = Tensor | Unread


def loaded(tensor: AnyTensor) -> Tensor:
    return tensor if isinstance(tensor, Tensor) else tensor.read()


@dataclass(frozen=True, eq=False)
class OnDisk(Unread):
    file: Path
    start: int
    stamp: tuple[int, int]  # of the file when its header was read

    def _check(self) -> None:
        if _stamp(self.file) != self.stamp:
            raise changed_inputs([self.file])

    def read(self) -> Tensor:
        data = torch.empty(self.nbytes, dtype=torch.uint8)
        with self.file.open("rb") as stream:
            stream.seek(self.start)
            stream.readinto(data.numpy().data)
        self._check()
        return data.view(self.dtype).view(self.shape)

    def slab(self, index: int) -> "OnDisk":
        start = self.start + index * (self.nbytes // self.shape[0])
        return replace(self, shape=self.shape[1:], start=start)

    def rows(self, indices: Tensor) -> Tensor:
        self._check()
        shape = self.shape[0], self.nbytes // self.shape[0]
        table = np.memmap(self.file, np.uint8, "r", self.start, shape)
        return torch.from_numpy(table.take(indices.numpy(), 0)).view(self.dtype)

    def mapped(self) -> Tensor:
        """Return the tensor in pages that all processes share, and that are read when touched."""
        data = torch.from_file(str(self.file), False, self.start + self.nbytes, dtype=torch.uint8)
        if self.start % self.dtype.itemsize:  # Older writers did not align their tensors.
            return self.read()
        return data[self.start :].view(self.dtype).view(self.shape)


@dataclass(frozen=True, eq=False)
class Computed(Unread):
    """`make` of the `inputs`. For `slab`, it must treat each entry of their first axis alike."""

    make: Callable[..., Tensor]
    inputs: tuple[AnyTensor, ...] = ()

    @classmethod
    def like(cls, tensor: AnyTensor, make: Callable[[], Tensor]) -> "Computed":
        return cls(tuple(tensor.shape), tensor.dtype, make)

    @classmethod
    def by_trial(cls, make: Callable[..., Tensor], *inputs: AnyTensor) -> "Computed":
        """Compute the tensor once, to learn its shape and type."""
        tensor = make(*map(loaded, inputs))
        return cls(tuple(tensor.shape), tensor.dtype, make, inputs)

    def read(self) -> Tensor:
        return self.make(*map(loaded, self.inputs))

    def slab(self, index: int) -> "Computed":
        inputs = (t[index] if isinstance(t, Tensor) else t.slab(index) for t in self.inputs)
        return replace(self, shape=self.shape[1:], inputs=tuple(inputs))


def _stamp(file: Path) -> tuple[int, int]:
    stat = file.stat()
    return stat.st_size, stat.st_mtime_ns


def tensors_in(file: Path) -> dict[str, OnDisk]:
    """Return a file's tensors. The library checks its header, and raises its own errors."""
    file, stamp = file.absolute(), _stamp(file)
    with safe_open(file, "pt", backend="pread"), file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(length))
    header.pop("__metadata__", None)
    dtypes, tensors = {name: dtype for dtype, name in DTYPES.items()}, {}
    for key, entry in sorted(header.items()):
        if entry["dtype"] not in dtypes:
            raise BitfoldError(f"{file} holds {key} as {entry['dtype']}, which bitfold cannot read")
        start = 8 + length + entry["data_offsets"][0]
        tensors[key] = OnDisk(tuple(entry["shape"]), dtypes[entry["dtype"]], file, start, stamp)
    return tensors


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data


def write_safetensors(path: Path, tensors: Mapping[str, AnyTensor]) -> None:
    order = sorted(tensors, key=lambda key: (list(DTYPES).index(tensors[key].dtype), key))
    header, offsets, end = dict[str, object](__metadata__={"format": "pt"}), {}, 0
    for key in order:
        tensor = tensors[key]
        offsets[key], end = end, end + tensor.nbytes
        header[key] = {
            "dtype": DTYPES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [offsets[key], end],
        }
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for key, tensor in tensors.items():  # In their own order, neighbours share what is read.
            file.seek(8 + len(text) + offsets[key])
            file.write(bytes_of(loaded(tensor)))

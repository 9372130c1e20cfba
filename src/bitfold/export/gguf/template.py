"""A GGUF file's template: its keys, and where the rows of each tensor come from.

from_table.py and from_file.py each make one. The writer, the plan and `bitfold eval` read only it.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import torch
from gguf import GGUFValue
from torch import Tensor

from bitfold.config.layout import Storage
from bitfold.export.gguf.exporter import BLOCK
from bitfold.export.sources import Piece, Sources, without_numbers
from bitfold.tensorfile import AnyTensor

# The matrices that llama.cpp wants in float32.
IN_FLOAT32 = re.compile(
    r"ffn_gate_inp|_norm\.|conv1d|shortconv\.conv|position_embd|token_types|indexer\.proj"
    r"|altup_\w+_coef|time_mix_(first|lerp|w\d|decay_w\d)"
)

Change = Literal["none", "1 + w", "-exp(w)"]
# What a file may hold in place of a value w, and the way back.
CHANGES: dict[Change, tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]] = {
    "none": (lambda w: w, lambda v: v),
    "1 + w": (lambda w: w.float() + 1, lambda v: v - 1),
    "-exp(w)": (lambda w: -w.float().exp(), lambda v: (-v).log()),
}


@dataclass(frozen=True, eq=False)
class FileTensor:
    """The pieces lie one below the other. The other fields say what becomes of that matrix."""

    shape: tuple[int, ...]
    pieces: list[Piece]
    columns: Tensor | None = None  # their order, if it is not the model's
    transposed: bool = False  # in its last two axes
    change: Change = "none"
    wide: bool = False  # whether it must be float32

    def parts(self, sources: Sources) -> Iterator[Piece]:
        for piece in self.pieces:
            yield from piece.parts(sources.shape(piece.key)[1])

    def values(self, sources: Sources) -> Iterator[Tensor]:
        """Yield the tensor's values in the file's order, a part at a time."""
        parts = (sources.read(part.key, part.rows) for part in self.parts(sources))
        if self.transposed:
            whole = torch.cat([part.float() for part in parts])
            yield whole.view(*self.shape[:-2], self.shape[-1], self.shape[-2]).mT.contiguous()
            return
        for part in parts:
            yield CHANGES[self.change][0](part if self.columns is None else part[:, self.columns])

    @property
    def widest_block(self) -> int:
        """The most neighbours in a row of the model that stay so in the file. 0: it is float."""
        if self.wide or self.transposed or self.change != "none":
            return 0
        width = self.shape[-1]
        if self.columns is not None:
            breaks = (self.columns.diff() != 1).nonzero()[:, 0] + 1
            width = math.gcd(
                width, int(self.columns[0]), *breaks.tolist(), *self.columns[breaks].tolist()
            )
        return 0 if width % BLOCK else width


@dataclass
class Template:
    architecture: str
    keys: dict[str, GGUFValue] = field(default_factory=dict)
    tensors: dict[str, FileTensor] = field(default_factory=dict)
    given: dict[str, AnyTensor] = field(default_factory=dict)  # tensors to write as they are
    # The model's tensors that reach the file through `given`, and so must keep their values.
    fixed: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)


def must_be_wide(name: str, tensor: FileTensor, sources: Sources) -> bool:
    """Return whether a tensor is anything but the matrix of a product or of a look-up."""
    keys = [piece.key for piece in tensor.pieces]
    is_matrix = all(key in sources.matrices or key in sources.carried for key in keys)
    is_weight = len(tensor.shape) > 1 and name.endswith(".weight")
    return not (is_matrix and is_weight) or bool(IN_FLOAT32.search(name))


def storage_of(template: Template, sources: Sources) -> Storage:
    """Return what the plan must know of the file."""
    parts: dict[str, list[int]] = {}
    widest = dict.fromkeys(template.fixed, 0)
    reasons = {"holds other values than the model's for": list(template.fixed)}
    wide, merged = [], []
    for name, tensor in template.tensors.items():
        keys = list(dict.fromkeys(piece.key for piece in tensor.pieces))
        counts = dict.fromkeys(keys, 0)
        for piece in tensor.pieces:
            counts[piece.key] += len(piece.rows) * sources.shape(piece.key)[1]
        for key, count in counts.items():
            parts.setdefault(key, []).append(count)
        wide += keys if tensor.wide else []
        merged += [keys] if keys[1:] else []
        if (block := tensor.widest_block) != tensor.shape[-1]:
            widest |= {key: min(block, widest.get(key, block)) for key in keys}
            reasons.setdefault(_reason(name, tensor), []).extend(keys)
    merged = [keys for keys in merged if keys[0] in sources.matrices]
    for keys in merged:  # One tensor has one type.
        if any(widest.get(key) == 0 for key in keys):
            widest |= dict.fromkeys(keys, 0)

    def layers(keys: list[str]) -> list[str]:
        return [key.removesuffix(".weight") for key in keys if key in sources.matrices]

    return Storage(
        widest_blocks={name: widest[f"{name}.weight"] for name in layers(list(widest))},
        merged=list(map(layers, merged)),
        parts={
            key: counts
            for key, counts in parts.items()
            if counts != [math.prod(sources.shape(key))]
        },
        wide=wide,
        fixed=template.fixed,
        notes=[
            f"The file {reason} {without_numbers(names)}, so these "
            + (
                f"take only types whose blocks divide {block}."
                if (block := widest[f"{names[0]}.weight"])
                else "stay in float."
            )
            for reason, keys in reasons.items()
            if reason and (names := layers(keys))
        ],
    )


def _reason(name: str, tensor: FileTensor) -> str:
    """Say why a tensor cannot have every type. It is no news that routers stay in float."""
    if tensor.wide:
        return "" if IN_FLOAT32.search(name) else "has float32 for"
    if tensor.transposed:
        return "transposes"
    if tensor.columns is not None:
        return "reorders the columns of"
    return f"has no blocks of {BLOCK} that divide the rows of"

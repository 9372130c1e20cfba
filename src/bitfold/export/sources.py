"""The tensors that a GGUF or MLX file is made from, each seen as a list of rows."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from bitfold.errors import some
from bitfold.formats.weight import QuantizedWeight
from bitfold.models.graph import Model, Weights, distinct_tensors, is_linear, is_transposed, name_of
from bitfold.models.lazy import lazy_layers
from bitfold.tensorfile import AnyTensor, OnDisk, loaded

VALUES_AT_ONCE = 1 << 24
EXPERT = re.compile(r"(?<=\.experts\.)(\d+)\.")

Rows = range | Tensor


@dataclass(frozen=True, eq=False)
class Piece:
    key: str
    rows: Rows

    def parts(self, columns: int) -> Iterator["Piece"]:
        """Cut the piece to a size that memory holds."""
        step = max(1, VALUES_AT_ONCE // columns)
        for start in range(0, len(self.rows), step):
            yield replace(self, rows=self.rows[start : start + step])


def as_indices(rows: Rows) -> Tensor:
    return torch.arange(rows.start, rows.stop) if isinstance(rows, range) else rows


def without_numbers(names: list[str]) -> str:
    """Name layers as a rule would, with a star for the block and the expert."""
    return some(dict.fromkeys(re.sub(r"\.\d+\b", ".*", n.removesuffix(".weight")) for n in names))


def text_prefix(model: Model) -> str:
    """Return the prefix of the text model's tensor names, which differs between vision models."""
    return name_of(model, model.get_input_embeddings()).rpartition(".")[0] + "."


def text_tensors(model: Model) -> Weights:
    """Return the text model's tensors, without those of a vision tower."""
    tensors = distinct_tensors(model)
    if model.config.get_text_config() is model.config:
        return tensors
    prefixes = text_prefix(model), f"{name_of(model, model.get_output_embeddings())}."
    return tensors.without({key for key in tensors if not key.startswith(prefixes)})


class Sources:
    """A text model's tensors, and those that it carries along, by key.

    A linear layer's rows are its outputs, however it is stored. A vector's rows are single values.
    """

    def __init__(self, model: Model, carried: Mapping[str, AnyTensor]) -> None:
        self.model, self.carried = model, carried.keys()
        self._tensors = text_tensors(model).unread() | dict(carried)
        layers = {f"{name}.weight": module for name, module in model.named_modules()}
        # The weights of linear layers and embeddings.
        self.matrices = {
            key
            for key, layer in layers.items()
            if key in self._tensors and (is_linear(layer) or isinstance(layer, nn.Embedding))
        }
        self.transposed = {key for key in self.matrices if is_transposed(layers[key])}
        self._packed = {
            f"{name}.weight": layer.source
            for name, layer in lazy_layers(model).items()
            if isinstance(layer.source, QuantizedWeight)
        }
        self._last: tuple[str, Tensor | QuantizedWeight] | None = None

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __contains__(self, key: str) -> bool:
        return key in self._tensors

    def plain_names(self) -> Iterator[tuple[str, str]]:
        """Yield each key with its name in a plain text model, less the number of any expert.

        Experts come in their order.
        """
        prefix = text_prefix(self.model)
        head = name_of(self.model, self.model.get_output_embeddings())
        for key in sorted(self, key=lambda key: int([0, *EXPERT.findall(key)][-1])):
            plain = key.replace(f"{head}.", "lm_head.").replace(prefix, "model.", 1)
            yield key, EXPERT.sub("", plain)

    def stored(self, key: str) -> AnyTensor:
        return self._tensors[key]

    def shape(self, key: str) -> tuple[int, int]:
        """Return the number of rows, and their length."""
        shape = tuple(self._tensors[key].shape)
        if key in self.matrices:
            return (shape[1], shape[0]) if key in self.transposed else (shape[0], shape[1])
        axes = [size for size in shape if size != 1]
        columns = axes[-1] if axes[1:] else 1
        return math.prod(shape) // columns, columns

    def shares(self, key: str, count: int) -> list[Piece]:
        """Cut a tensor into equal runs of rows, as where a file has a tensor for each."""
        share = self.shape(key)[0] // count
        return [Piece(key, range(at * share, (at + 1) * share)) for at in range(count)]

    def read(self, key: str, rows: Rows) -> Tensor:
        """Return some rows, in the type in which they are stored."""
        stored, indices = self._tensors[key], as_indices(rows)
        if isinstance(stored, OnDisk) and key in self.matrices and key not in self.transposed:
            return stored.rows(indices)
        if not self._last or self._last[0] != key:  # A large matrix is asked for in parts.
            self._last = None
            self._last = key, self._packed[key].to("cpu") if key in self._packed else loaded(stored)
        whole = self._last[1]
        if isinstance(whole, QuantizedWeight):
            return whole.take(indices).dequantize()
        return (whole.T if key in self.transposed else whole.reshape(self.shape(key)))[indices]

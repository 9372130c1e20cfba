"""Stock layers whose matrix is read or decoded at each use, so that no model need be whole."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from bitfold.devices import traits
from bitfold.formats.weight import QuantizedWeight
from bitfold.layers.product import affine
from bitfold.machine import free_memory
from bitfold.models.experts import expert_modules

# The share of a device's free memory that weights may take. The rest is for activations.
SHARE_FOR_WEIGHTS = 0.7


@dataclass(frozen=True)
class OnDisk:
    """A tensor in a safetensors file, which is read on demand."""

    file: Path
    key: str
    part: Callable[[Tensor], Tensor] | None = None  # cuts out one expert's matrix

    def read(self) -> Tensor:
        # The file stays mapped only while the tensor lives.
        with safe_open(self.file, "pt") as tensors:
            tensor: Tensor = tensors.get_tensor(self.key)
        return self.part(tensor) if self.part else tensor


Stored = OnDisk | Tensor | QuantizedWeight


class Lazy(nn.Module):
    """A layer that has no weight parameter, and gets its weight from `source` at each use."""

    source: Stored
    count: int  # the number of weights
    anchor: Tensor  # empty, and on the device that the layer was moved to

    stock: type[nn.Module]  # the layer's class before `make_lazy`

    @property
    def stored(self) -> Tensor:
        """The weight, in the dtype in which it is stored."""
        source = _compact(self.source, self.anchor.device)
        if isinstance(source, Tensor):
            return source
        values = source.dequantize()
        return values.T.contiguous() if isinstance(self, Conv1D) else values

    @property
    def weight(self) -> Tensor:
        return self.stored.float()


class LazyLinear(Lazy, nn.Linear):  # type: ignore[override]
    def forward(self, inputs: Tensor) -> Tensor:
        return affine(inputs, self.stored, self.bias)


class LazyConv1D(Lazy, Conv1D):
    bias: Tensor

    def forward(self, inputs: Tensor) -> Tensor:
        return affine(inputs, self.stored.T, self.bias)


class LazyEmbedding(Lazy, nn.Embedding):  # type: ignore[override]
    def forward(self, tokens: Tensor) -> Tensor:
        if isinstance(self.source, OnDisk):
            return self.source.read()[tokens.cpu()].to(tokens.device).float()
        return super().forward(tokens)


# By class name, so that no family need be imported.
LAZY_TYPES: dict[str, Any] = {
    "Linear": LazyLinear,
    "FalconLinear": LazyLinear,
    "Conv1D": LazyConv1D,
    "Embedding": LazyEmbedding,
}


def can_be_lazy(layer: nn.Module) -> bool:
    """Return whether a layer's class is a known one. Others may compute more than the product."""
    is_stock = type(layer).__module__.startswith(("torch.", "transformers."))
    return is_stock and type(layer).__name__ in LAZY_TYPES


def _compact(source: Stored, device: torch.device) -> Tensor | QuantizedWeight:
    """Return a source on `device`, without decoding it or changing its dtype."""
    if isinstance(source, QuantizedWeight):
        return replace(source, grid=source.grid.to(device), packed=source.packed.to(device))
    return (source.read() if isinstance(source, OnDisk) else source).to(device)


def make_lazy(layer: Any, source: Stored) -> None:
    """Make a stock layer lazy in place, so that it keeps its hooks and its name."""
    layer.count = layer.weight.numel()
    layer.register_buffer("anchor", layer.weight.new_empty(0), persistent=False)
    del layer.weight
    layer.stock = type(layer)
    layer.source = source
    layer.__class__ = LAZY_TYPES[layer.stock.__name__]


def lazy_layers(model: nn.Module) -> dict[str, Lazy]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, Lazy)}


def make_stock(layer: Any, weight: Tensor) -> None:
    layer.__class__ = layer.stock
    del layer.source, layer.count, layer.anchor, layer.stock
    layer.weight = nn.Parameter(weight, requires_grad=False)


def materialize(model: Any) -> Any:
    """Turn every lazy layer back into a stock one in float32."""
    for layer in lazy_layers(model).values():
        make_stock(layer, layer.weight)
    return model


def hold(model: nn.Module) -> None:
    """Make lazy matrices frozen parameters of their stored dtype, so that they move and shard."""
    for layer in lazy_layers(model).values():
        if not isinstance(layer, nn.Embedding):
            layer.source = nn.Parameter(layer.stored.contiguous(), requires_grad=False)


def with_bfloat16_products(model: Any) -> Any:
    """Make the lazy linear layers and the head multiply in bfloat16, and leave all else in float32.

    Autocast would take attention along, which a CPU is ten times slower at for a single token.
    """
    head = model.get_output_embeddings()
    for layer in model.modules():
        if isinstance(layer, LazyLinear):
            layer.forward = partial(_bfloat16_product, layer.stored.bfloat16(), layer.bias)  # type: ignore[method-assign]
    if type(head) is nn.Linear:
        head.forward = partial(_bfloat16_product, head.weight.bfloat16(), head.bias)  # type: ignore[method-assign]
    return model


def _bfloat16_product(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    # For few rows, a CPU is faster with the weight on the left.
    outputs = (weight @ inputs.reshape(-1, inputs.shape[-1]).bfloat16().T).T
    outputs = outputs.to(inputs.dtype, memory_format=torch.contiguous_format)
    outputs = outputs.view(*inputs.shape[:-1], len(weight))
    return outputs if bias is None else outputs + bias


@contextmanager
def cached_weights(block: nn.Module, dtype: torch.dtype = torch.float32) -> Iterator[None]:
    """Read each lazy matrix once, for many uses. Experts are too many to hold in float32."""
    layers = lazy_layers(block)
    sources = {layer: layer.source for layer in layers.values()}
    experts = tuple(f"{name}." for name in expert_modules(block))
    for name, layer in layers.items():
        layer.source = layer.stored if name.startswith(experts) else layer.stored.to(dtype)
    try:
        yield
    finally:
        for layer, source in sources.items():
            layer.source = source


def to_device(
    model: Any, device: torch.device, widen: bool = True, memory_gb: float | None = None
) -> Any:
    """Move a model to a device, with its lazy weights in the fastest form that fits.

    The results are the same in each form. `widen` allows float32 copies of the weights.
    """
    layers = lazy_layers(model.to(device)).values()
    on_gpu = traits(device).is_gpu
    free = torch.cuda.mem_get_info(device)[0] if on_gpu else free_memory(memory_gb)
    room = SHARE_FOR_WEIGHTS * free
    weights = sum(layer.count for layer in layers)
    if widen and 4 * weights <= room:
        for layer in layers:
            layer.source = layer.weight
        return model
    if not on_gpu:
        return model
    for layer in layers:
        compact = _compact(layer.source, device)
        room -= (compact if isinstance(compact, Tensor) else compact.packed).nbytes
        if room < 0:
            break
        layer.source = compact
    return model

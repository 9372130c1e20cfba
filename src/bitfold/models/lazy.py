"""Stock layers whose matrix is read or decoded at each use, so that no model need be whole."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from bitfold.devices import KV_CACHE_BYTES, SHARE_FOR_WEIGHTS, free_bytes, traits
from bitfold.formats.weight import QuantizedWeight
from bitfold.layers.product import affine
from bitfold.models.experts import expert_modules
from bitfold.tensorfile import AnyTensor, OnDisk, Unread, loaded

Stored = AnyTensor | QuantizedWeight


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
        if isinstance(self.source, Unread):
            return self.source.rows(tokens.cpu()).to(tokens.device).float()
        if isinstance(self.source, QuantizedWeight):
            return self.source.to(tokens.device).rows(tokens)
        return self.source.to(tokens.device)[tokens].float()


class LazyScaledEmbedding(LazyEmbedding):
    """Gemma's, whose own `forward` would read the whole table to learn its type."""

    embed_scale: Tensor

    def forward(self, tokens: Tensor) -> Tensor:
        return super().forward(tokens) * self.embed_scale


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
    name = type(layer).__name__
    return is_stock and (name in LAZY_TYPES or name.endswith("ScaledWordEmbedding"))


def _compact(source: Stored, device: torch.device) -> Tensor | QuantizedWeight:
    """Return a source on `device`, without decoding it or changing its dtype."""
    return source.to(device) if isinstance(source, QuantizedWeight) else loaded(source).to(device)


def make_lazy(layer: Any, source: Stored) -> None:
    """Make a stock layer lazy in place, so that it keeps its hooks and its name."""
    layer.count = layer.weight.numel()
    layer.register_buffer("anchor", layer.weight.new_empty(0), persistent=False)
    del layer.weight
    layer.stock = type(layer)
    layer.source = source
    layer.__class__ = LAZY_TYPES.get(layer.stock.__name__, LazyScaledEmbedding)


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


def map_sources(model: nn.Module) -> None:
    """Map the matrices from their files, so that a process which keeps a shard reads no more."""
    for layer in lazy_layers(model).values():
        if isinstance(layer.source, OnDisk) and not isinstance(layer, nn.Embedding):
            layer.source = layer.source.mapped()


def hold(model: nn.Module) -> None:
    """Make lazy matrices frozen parameters of their stored dtype, so that they move and shard."""
    for layer in lazy_layers(model).values():
        if not isinstance(layer, nn.Embedding):
            layer.source = nn.Parameter(layer.stored.contiguous(), requires_grad=False)


def with_bfloat16_products(
    model: Any, device: torch.device, memory_gb: float | None, spare: float | None = None
) -> Any:
    """Make the lazy linear layers and the head multiply in bfloat16, and leave all else in float32.

    Autocast would take attention along, which a CPU is ten times slower at for a single token.
    """
    head = model.to(device).get_output_embeddings()
    if type(head) is nn.Linear:
        narrow = head.weight.bfloat16()
        head.forward = partial(_bfloat16_product, lambda: narrow, head.bias)  # type: ignore[method-assign]
    for layer in to_device(model, device, memory_gb, torch.bfloat16, spare=spare).modules():
        if isinstance(layer, LazyLinear):
            stored = partial(getattr, layer, "stored")
            layer.forward = partial(_bfloat16_product, stored, layer.bias)  # type: ignore[method-assign]
    return model


def _bfloat16_product(stored: Callable[[], Tensor], bias: Tensor | None, inputs: Tensor) -> Tensor:
    weight = stored().bfloat16()
    if torch.is_autocast_enabled(inputs.device.type):
        return nn.functional.linear(inputs, weight, bias)
    # For few rows, a CPU is faster with the weight on the left.
    outputs = (weight @ inputs.reshape(-1, inputs.shape[-1]).bfloat16().T).T
    outputs = outputs.to(inputs.dtype, memory_format=torch.contiguous_format)
    outputs = outputs.view(*inputs.shape[:-1], len(weight))
    return outputs if bias is None else outputs + bias


@contextmanager
def cached_weights(block: nn.Module, dtype: torch.dtype = torch.float32) -> Iterator[None]:
    """Read each lazy matrix once, for many uses. Experts are too many to hold in float32."""
    layers = {n: m for n, m in lazy_layers(block).items() if not isinstance(m, nn.Embedding)}
    sources = {layer: layer.source for layer in layers.values()}
    experts = tuple(f"{name}." for name in expert_modules(block))
    for name, layer in layers.items():
        stored = layer.stored
        stays = name.startswith(experts) and stored.itemsize < dtype.itemsize
        layer.source = stored if stays else stored.to(dtype)
    try:
        yield
    finally:
        for layer, source in sources.items():
            layer.source = source


def to_device(
    model: Any,
    device: torch.device,
    memory_gb: float | None = None,
    dtype: torch.dtype = torch.float32,
    widen: bool = True,
    spare: float | None = None,
) -> Any:
    """Move a model to a device, with its lazy weights in the fastest form that fits.

    If `widen` allows it, that is decoded, with linear layers in `dtype`. Or else a GPU holds as
    many as it can as they are stored, and the rest are read at each use. The results are the same.
    `spare` is the memory to leave free, if the caller knows what its work takes.
    """
    dtypes = {
        layer: dtype if isinstance(layer, LazyLinear) else torch.float32
        for layer in lazy_layers(model.to(device)).values()
        if not (isinstance(layer, nn.Embedding) and isinstance(layer.source, OnDisk))
    }
    decoded = sum(layer.count * kind.itemsize for layer, kind in dtypes.items())
    free = free_bytes(device, memory_gb)
    room = free - spare if spare else SHARE_FOR_WEIGHTS * (free - min(KV_CACHE_BYTES, decoded))
    for layer, kind in dtypes.items():
        if widen and decoded <= room:
            layer.source = layer.stored.to(kind)
        elif traits(device).is_gpu and (room := room - layer.source.nbytes) >= 0:
            layer.source = _compact(layer.source, device)
    return model

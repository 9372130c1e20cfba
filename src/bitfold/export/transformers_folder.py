"""What `dense` and `compressed-tensors` share: folders that stock transformers loads."""

import contextlib
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from bitfold.checkpoint.standalone import Standalone
from bitfold.errors import BitfoldError, first_line
from bitfold.export.checked import check_carried, weight_error
from bitfold.export.streaming import write_safetensors
from bitfold.layers.product import stock_products
from bitfold.models.experts import join_tensors, split_tensors
from bitfold.models.graph import Model, Weights, distinct_tensors, logit_error, sample_logits
from bitfold.models.load import load_folder
from bitfold.models.stored import stored_tensors


def _stock(weights: Weights) -> Weights:
    return weights.without({key for key in weights if "_quantizer." in key})


def stock_tensors(model: Model) -> Weights:
    return _stock(distinct_tensors(model))


def as_stored(model: Model, tensors: Mapping[str, Tensor], joins: bool = True) -> dict[str, Tensor]:
    """Return the tensors under the names, and in the shapes, that the source's files have."""
    state = {key: tensor.cpu().contiguous() for key, tensor in tensors.items()}
    return dict(revert_weight_conversion(model, join_tensors(model, state) if joins else state))


def write_weights(
    final: Standalone,
    folder: Path,
    keys: Iterable[str],
    encode: Callable[[str], dict[str, Tensor]],
    joins: bool = True,
) -> dict[str, Tensor]:
    """Write the tensors that `encode` makes of each key, and return them on the meta device.

    They are encoded a block at a time, since a file may store several of a block's as one.
    """
    by_block: dict[str, list[str]] = {}
    for key in keys:
        block = re.match(r".*?\.\d+\.", key)
        by_block.setdefault(block[0] if block else key, []).append(key)

    def stored() -> Iterator[tuple[str, Tensor]]:
        for together in by_block.values():
            tensors = {name: tensor for key in together for name, tensor in encode(key).items()}
            yield from as_stored(final.model, tensors, joins).items()
        yield from final.changes.carried.items()

    return write_safetensors(folder / "model.safetensors", stored())


def verify_folder(final: Standalone, folder: Path) -> float:
    """Load the folder in float32, in which no product of a code and its scale is rounded."""
    expected, errors = _stock(Weights(final.model)), dict[str, float]()
    # compressed-tensors draws progress bars that cannot be turned off.
    with contextlib.redirect_stderr(io.StringIO()):
        try:
            loaded = load_folder(folder, final.ref.trust_remote_code)
            for unpacked in (p for p in loaded.parameters() if p.dtype == torch.bfloat16):
                unpacked.data = unpacked.data.float()  # FP4 experts, whatever type is asked for
            with _unpacking_by_layer(loaded, expected, errors), stock_products():
                logits = sample_logits(loaded)
        except (AttributeError, KeyError, RuntimeError, ValueError) as error:
            raise BitfoldError(
                f"stock transformers cannot load the export ({first_line(error)}). The trained "
                "model is safe: choose another of export.formats, and only export runs again."
            ) from error
    difference = weight_error(split_tensors(loaded, loaded.state_dict()), expected.without(errors))
    stored = stored_tensors(folder)
    check_carried({k: stored[k].read() for k in final.changes.carried if k in stored}, final)
    # Rounded activations agree only with the same kernels: one that flips moves all later ones.
    with stock_products():
        logit_error(logits, sample_logits(final.model), "the export")
    return max([difference, *errors.values()])


@contextlib.contextmanager
def _unpacking_by_layer(
    loaded: Model, expected: Weights, errors: dict[str, float]
) -> Iterator[None]:
    """The reader would unpack all layers at the first forward pass. Have it do one at a time."""
    if not hasattr(loaded, "ct_decompress_hook"):
        yield
        return
    from compressed_tensors.compressors import decompress_module

    def unpack(key: str, layer: Any, _: Any) -> None:
        decompress_module(layer)
        layer.weight.data = layer.weight.float()
        errors[key] = weight_error({key: layer.weight.detach()}, {key: expected[key]})

    def drop(layer: Any, *_: Any) -> None:
        layer.weight.data = layer.weight.new_empty(0)

    loaded.ct_decompress_hook.remove()
    packed = {f"{n}.weight": m for n, m in loaded.named_modules() if hasattr(m, "weight_scale")}
    for key, layer in packed.items():
        layer.register_forward_pre_hook(partial(unpack, key))
        layer.register_forward_hook(drop)
    yield
    # An expert that no token reached.
    for key in packed.keys() - errors.keys():
        unpack(key, packed[key], None)
        drop(packed[key])

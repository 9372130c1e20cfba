"""Folders that stock transformers loads: `dense`, and the common part of `compressed-tensors`."""

import contextlib
import io
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.core_model_loading import revert_weight_conversion

from bitfold.checkpoint.standalone import Standalone
from bitfold.config.layout import StoredDtype
from bitfold.errors import BitfoldError, first_line
from bitfold.export.base import ExportInput, Written, check_carried, weight_error
from bitfold.files import read_json, write_json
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
    """Under the names, and in the shapes, that the source's files have."""
    state = {key: tensor.cpu().contiguous() for key, tensor in tensors.items()}
    return dict(revert_weight_conversion(model, join_tensors(model, state) if joins else state))


def write_folder(
    final: Standalone,
    folder: Path,
    stored: dict[str, Tensor],
    quantization: Any = None,
    dtype: StoredDtype = "float32",
) -> None:
    state = stored | {key: tensor.clone() for key, tensor in final.changes.carried.items()}
    # It refuses to save some generation configs that it loads. The source's is copied anyway.
    with patch.object(final.model, "generation_config", GenerationConfig()):
        final.model.save_pretrained(folder, state_dict=state, save_original_format=False)
    final.save_settings(folder, dtype)
    if quantization:
        config = read_json(folder / "config.json")
        write_json(folder / "config.json", config | {"quantization_config": quantization})


def write_dense(given: ExportInput, folder: Path) -> Written:
    model = given.final.model
    write_folder(given.final, folder, as_stored(model, stock_tensors(model)))
    return Written()


def verify_folder(given: ExportInput, folder: Path) -> float:
    """Load it in float32, in which no product of a code and its scale is rounded."""
    final = given.final
    expected, errors = _stock(Weights(final.model)), dict[str, float]()
    # compressed-tensors draws progress bars that cannot be turned off.
    with contextlib.redirect_stderr(io.StringIO()):
        try:
            loaded = load_folder(folder, final.ref.trust_remote_code)
            for unpacked in (own for own in loaded.parameters() if own.dtype == torch.bfloat16):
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

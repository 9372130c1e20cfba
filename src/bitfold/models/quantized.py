"""Sources that are published in FP8, MXFP4 or compressed-tensors, decoded as they are read."""

import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bitfold.errors import BitfoldError, first_line, some
from bitfold.formats.floats import E2M1
from bitfold.formats.tables import look_up
from bitfold.models.hub import quantization_of
from bitfold.tensorfile import AnyTensor, Computed, Unread, loaded

Tensors = dict[str, Unread]
Settings = Mapping[str, Any]

# These say how to round activations, and are no part of any weight.
ACTIVATION_RANGES = re.compile(
    r"[._](input|output|activation|[qkv]|kv|prob)_(global_)?(scale|scale_ub|zero_point)$"
)
FP8 = torch.float8_e4m3fn, torch.float8_e5m2
EXPONENT_BIAS = 127  # of a scale that is only an exponent


def decoded(folder: Path, stored: Mapping[str, Unread]) -> Tensors:
    """Return the tensors that the model's files would hold if it were stored in float."""
    if not (settings := quantization_of(folder)):
        return dict(stored)
    tensors = {key: t for key, t in stored.items() if not ACTIVATION_RANGES.search(key)}
    method = settings.get("quant_method")
    if method not in DECODERS:
        raise BitfoldError(
            f"model.name: {folder} is already quantized, by {method}. Start from float weights, "
            f"or from any of {', '.join(DECODERS)}."
        )
    DECODERS[method](tensors, settings)
    if bare := [key for key, tensor in tensors.items() if tensor.dtype in FP8]:
        raise BitfoldError(f"model.name: {folder} holds {some(bare)} in FP8 with no scale")
    return tensors


def _fp8(tensors: Tensors, settings: Settings) -> None:
    for key in [key for key, tensor in tensors.items() if tensor.dtype in FP8]:
        # Despite its name, the first of these is multiplied too.
        scale = tensors.pop(f"{key}_scale_inv", None) or tensors.pop(f"{key}_scale", None)
        if scale is None:
            continue
        weight = tensors[key]
        block = _block(key, weight, scale, settings.get("weight_block_size"))
        tensors[key] = Computed(
            weight.shape, torch.float32, partial(_scaled, block), (weight, scale)
        )


def _block(key: str, weight: Unread, scale: Unread, stated: list[int] | None) -> tuple[int, int]:
    """Return the rows and columns that share a scale. The last blocks may be cut short."""
    *experts, rows, columns = weight.shape
    by_expert, given = scale.shape[: len(experts)], scale.shape[len(experts) :]
    counts = [*given, 1, 1][:2]
    for height, width in (stated or (rows, columns), (rows, columns), (1, columns), (rows, 1)):
        fits = counts == [math.ceil(rows / height), math.ceil(columns / width)]
        if fits and list(by_expert) == experts and len(given) <= 2:
            return height, width
    raise BitfoldError(
        f"model.name: {key} is {list(weight.shape)}, and its scales of {list(scale.shape)} are "
        "not one for the matrix, for each row, or for each block of config.json's size"
    )


def _scaled(block: tuple[int, int], weight: Tensor, scale: Tensor) -> Tensor:
    *experts, rows, _ = weight.shape
    scale = _powers(scale) if scale.dtype == torch.uint8 else scale.float()
    scale = scale.reshape(*experts, math.ceil(rows / block[0]), -1)
    scale = scale[..., torch.arange(rows) // block[0], :]
    values = weight.float()
    for index, part in enumerate(values.split(block[1], -1)):
        part *= scale[..., index, None]
    return values


def _powers(exponents: Tensor) -> Tensor:
    return (exponents.float() - EXPONENT_BIAS).exp2_()


def _mxfp4(tensors: Tensors, _: Settings) -> None:
    """gpt-oss stores [experts, outputs, groups, 16] bytes for its [experts, inputs, outputs]."""
    for name in [key.removesuffix("_blocks") for key in tensors if key.endswith("_blocks")]:
        blocks, scales = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales", None)
        if scales is None or scales.shape != blocks.shape[:-1]:
            raise BitfoldError(f"model.name: {name}_blocks lacks a scale for each of its groups")
        *experts, outputs, groups, size = blocks.shape
        shape = *experts, 2 * groups * size, outputs
        tensors[name] = Computed(shape, torch.bfloat16, _from_mxfp4, (blocks, scales))


def _from_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """The earlier weight is in a byte's low half. bfloat16 holds every value."""
    sizes = E2M1.levels(torch.arange(8.0))
    levels = torch.cat([sizes, -sizes]).bfloat16()
    pairs = torch.stack([levels.repeat(16), levels.repeat_interleave(16)], 1)
    values = look_up(pairs, blocks.int()).flatten(-2)
    return values.mul_(_powers(scales).bfloat16()[..., None]).flatten(-2).mT


def rotates_activations(settings: Mapping[str, Any]) -> bool:
    """Return whether a compressed-tensors config has a transform that is not in the weights."""
    groups = (settings.get("transform_config") or {}).get("config_groups", {}).values()
    return any(not use["location"].startswith("weight") for g in groups for use in g["apply"])


def _compressed(tensors: Tensors, settings: Settings) -> None:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import QuantizationConfig

    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise BitfoldError("model.name: its weights are stored sparse, which is no longer read")
    if rotates_activations(settings):
        raise BitfoldError("model.name: it rotates activations as it runs, as no export can")
    try:
        config = QuantizationConfig.model_validate(settings)
    except ValueError as error:
        raise BitfoldError(
            f"model.name: compressed-tensors refuses its config: {' '.join(str(error).split())}"
        ) from None
    schemes = [scheme for scheme in config.config_groups.values() if scheme.weights]
    for name in [k.removesuffix(".weight_scale") for k in tensors if k.endswith(".weight_scale")]:
        scheme = _scheme_of(name, schemes)
        kind = scheme.format or config.format
        if kind == "dense":
            raise BitfoldError(f"model.name: {name} has scales, but was saved before its rounding")
        if kind == "mixed-precision":
            kind = infer_module_format(torch.nn.Linear, scheme)
        reader = BaseCompressor.get_value_from_registry(getattr(kind, "value", kind))
        keys = reader.compression_param_names(scheme)
        if absent := [f"{name}.{key}" for key in keys if f"{name}.{key}" not in tensors]:
            raise BitfoldError(f"model.name: its files lack {some(absent)}")
        parts: dict[str, AnyTensor] = {key: tensors.pop(f"{name}.{key}") for key in keys}
        if scheme.weights.symmetric:  # Some writers store zeros for it.
            tensors.pop(f"{name}.weight_zero_point", None)
        shape = _unpacked_shape(name, parts, scheme.weights.num_bits)
        make = partial(_decompressed, name, reader, scheme, keys)
        tensors[f"{name}.weight"] = Computed(shape, torch.float32, make, tuple(parts.values()))


def _scheme_of(name: str, schemes: list[Any]) -> Any:
    """A scheme that names the layer comes before one that names a class of layers."""
    from compressed_tensors.utils.match import match_name

    named = [s for s in schemes if any(match_name(name, target) for target in s.targets)]
    by_class = [scheme for scheme in schemes if "Linear" in scheme.targets]
    if not (matches := named or by_class or (schemes if len(schemes) == 1 else [])):
        raise BitfoldError(f"model.name: no group of its quantization_config is for {name}")
    return next((scheme for scheme in matches if name in scheme.targets), matches[0])


def _unpacked_shape(name: str, parts: Mapping[str, AnyTensor], bits: int) -> tuple[int, ...]:
    if "weight" in parts:
        return tuple(parts["weight"].shape)
    rows, words = parts["weight_packed"].shape[-2:]
    if "weight_shape" not in parts:  # FP4
        return rows, 2 * words
    shape = tuple(loaded(parts["weight_shape"]).tolist())
    if words != math.ceil(shape[-1] * bits / 32):
        raise BitfoldError(
            f"model.name: {name} is packed as older versions of compressed-tensors packed {bits} "
            "bits, which today's would misread"
        )
    return shape


def _decompressed(
    name: str, reader: Any, scheme: Any, keys: tuple[str, ...], *tensors: Tensor
) -> Tensor:
    parts = dict(zip(keys, tensors, strict=True))
    if parts["weight_scale"].itemsize == 2:  # The reader multiplies in this type.
        parts["weight_scale"] = parts["weight_scale"].float()
    try:
        weight: Tensor = reader.decompress(parts, scheme)["weight"]
    except (RuntimeError, ValueError) as error:
        raise BitfoldError(
            f"model.name: compressed-tensors cannot decode {name}: {first_line(error)}"
        ) from error
    return weight.float()


# By the config's quant_method. Each replaces a weight's parts by the weight, in place.
DECODERS: dict[Any, Callable[[Tensors, Settings], None]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "mxfp4": _mxfp4,
    "compressed-tensors": _compressed,
}

"""A model's schemes as the config of compressed-tensors. No torch import."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

from bitfold.config.jobs import Activations
from bitfold.config.layout import Layout
from bitfold.config.solver import Schemes
from bitfold.formats.scheme import Scheme

PACKED, INT8 = "pack-quantized", "int-quantized"
FLOAT_FORMATS = {
    "FP8": "float-quantized",
    "NVFP4": "nvfp4-pack-quantized",
    "MXFP4": "mxfp4-pack-quantized",
}
EXPERTS = r"re:.*\.experts\.\d+\.\w+$"

Arguments = dict[str, Any]  # the fields of compressed-tensors' QuantizationArgs
_FP8: Arguments = {"type": "float", "num_bits": 8}
_FP4: Arguments = {"type": "float", "num_bits": 4, "scale_dtype": "torch.float8_e4m3fn"}
FLOAT_WEIGHTS: dict[str, Arguments] = {
    "FP8": _FP8 | {"strategy": "channel"},
    "NVFP4": _FP4 | {"strategy": "tensor_group", "group_size": 16},
    "MXFP4": _FP4 | {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"},
}


def is_int8(scheme: Scheme, input_bits: int | None) -> bool:
    """Return whether the product is of plain 8-bit integers, which servers read unpacked."""
    return input_bits == 8 and scheme in (Scheme(8, None), Scheme(8, "tensor"))


def storage(name: str, scheme: Scheme, activations: Activations | None) -> str:
    if scheme.type:
        return FLOAT_FORMATS[scheme.type]
    return (
        INT8 if is_int8(scheme, activations.inputs.get(name) if activations else None) else PACKED
    )


def stored_in_float(layout: Layout, schemes: Schemes) -> dict[str, str]:
    """Return the quantized layers that cannot be packed, and why."""
    targets = layout.targets
    embeddings = [name for name in schemes if targets[name].role == "embedding"]
    found = dict.fromkeys(embeddings, "transformers cannot load packed embeddings")
    if layout.unpacks_on_load:
        kinds = {
            n: (scheme, targets[n].transposed) for n, scheme in schemes.items() if n not in found
        }
        usual = [kind for kind, _ in Counter(kinds.values()).most_common(1)]
        reason = f"transformers unpacks only one scheme for {layout.model_type}"
        found |= {name: reason for name, kind in kinds.items() if kind not in usual}
    return found


def weight_arguments(layout: Layout, schemes: Schemes) -> dict[str, Arguments]:
    """Return the config's arguments for each layer that is packed."""
    targets, floats, found = layout.targets, stored_in_float(layout, schemes), {}
    packed = {name: scheme for name, scheme in schemes.items() if name not in floats}
    common_columns = math.gcd(*(targets[name].columns for name in packed))
    for name, scheme in packed.items():
        size, width = (
            scheme.group_size,
            scheme.symmetric_width if scheme.symmetric else scheme.width,
        )
        arguments: Arguments = {"num_bits": width, "symmetric": scheme.symmetric}
        if scheme.type:
            arguments = FLOAT_WEIGHTS[scheme.type]
        elif size == "tensor":
            arguments["strategy"] = "tensor"
        elif targets[name].transposed:
            # Our groups run down its columns, which the format calls blocks.
            arguments |= {"strategy": "block", "block_structure": [size or common_columns, 1]}
        else:
            arguments |= {"strategy": "group" if size else "channel", "group_size": size}
        found[name] = arguments
    return found


def _ranged(activations: Activations, arguments: Arguments) -> Arguments:
    dynamic = activations.range == "dynamic"
    return arguments | {"strategy": "token" if dynamic else "tensor", "dynamic": dynamic}


def _inputs(activations: Activations, name: str) -> Arguments:
    kind = activations.types.get(name)
    if kind and kind != "FP8":
        return FLOAT_WEIGHTS[kind] | {"dynamic": "local" if kind == "NVFP4" else True}
    integers = {"num_bits": activations.inputs[name], "symmetric": activations.symmetric}
    return _ranged(activations, _FP8 if kind else integers)


def _cache(activations: Activations | None) -> Arguments | None:
    if not activations or not activations.kv_bits:
        return None
    if activations.float_cache:
        return _FP8 | {"strategy": "tensor"}
    return _ranged(activations, {"num_bits": activations.kv_bits, "symmetric": False})


def quantization_config(
    layout: Layout,
    schemes: Schemes,
    activations: Activations | None,
    linear: Iterable[str],
) -> dict[str, Any] | None:
    """Return the config, if anything is quantized. `linear` names all linear layers."""
    weights, cache, linear = weight_arguments(layout, schemes), _cache(activations), list(linear)
    inputs = {n: _inputs(activations, n) for n in activations.inputs} if activations else {}
    by_scheme: dict[str, dict[str, Any]] = {}
    for name in (covered := weights | inputs):
        scheme = {
            "weights": weights.get(name),
            "input_activations": inputs.get(name),
            "format": storage(name, schemes[name], activations) if name in weights else "dense",
        }
        by_scheme.setdefault(repr(scheme), scheme | {"targets": []})["targets"].append(name)
    groups, experts = list(by_scheme.values()), layout.experts.keys()
    if len(groups) == 1 and covered.keys() <= set(linear):
        # Servers that merge layers understand a class better than a list of names. To vLLM, a
        # head is not of that class.
        groups[0]["targets"] = ["Linear", *covered.keys() & {layout.head.name}]
    elif shared := next((group for group in groups if experts & group["targets"]), None):
        # transformers finds the experts' scheme by a pattern that names them.
        shared["targets"] = [*(name for name in shared["targets"] if name not in experts), EXPERTS]
    formats = list({group["format"] for group in groups} - {"dense"}) or ["dense"]
    if activations and activations.query_bits:  # These arguments then serve keys and values too.
        groups.append({"targets": activations.attention, "input_activations": cache})
    if not groups and not cache:
        return None
    return {
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "format": "mixed-precision" if formats[1:] else formats[0],
        "quantization_status": "compressed",
        "kv_cache_scheme": cache,
        "ignore": [name for name in linear if name not in covered],
    }

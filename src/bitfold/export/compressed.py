"""The compressed-tensors format, written from our own codes."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bitfold.config.jobs import Activations
from bitfold.export.checking import Widening
from bitfold.export.transformers_folder import stock_tensors, write_folder
from bitfold.export.widening import on_symmetric_grid
from bitfold.models.activations import static_quantizers
from bitfold.models.loading import narrow_if_exact, source_dtype
from bitfold.models.structure import Model, block_layers, is_transposed
from bitfold.models.whole import Finished
from bitfold.quant.weight import QuantizedWeight

PACKED = "pack-quantized"

Arguments = dict[str, Any]  # the format's description of a quantizer


def write_compressed(finished: Finished, folder: Path) -> Widening:
    model, changes, widening = finished.model, finished.changes, Widening()
    dtype = source_dtype(finished.ref)
    obstacles = _obstacles(model, changes.layers)
    packable = {name: w for name, w in changes.layers.items() if name not in obstacles}
    floats = stock_tensors(model).without({f"{name}.weight" for name in packable})
    tensors = {key: narrow_if_exact(tensor, dtype) for key, tensor in floats.items()}
    unpacks_on_load = _unpacks_on_load(model)
    narrowest = math.gcd(*(weight.shape[1] for weight in packable.values()))
    arguments: dict[str, Arguments] = {}
    for name, weight in changes.layers.items():
        scheme, reason = weight.grid.scheme, obstacles.get(name)
        if name not in packable:
            size = tensors[f"{name}.weight"].nbytes
        else:
            transposed = is_transposed(model.get_submodule(name))
            arguments[name], packed = _pack(weight, narrowest if transposed else None)
            if unpacks_on_load:  # It then multiplies in the scale's own type.
                packed["scale"] = packed["scale"].float()
            tensors |= {f"{name}.weight_{key}": tensor for key, tensor in packed.items()}
            size = sum(tensor.nbytes for key, tensor in packed.items() if key != "shape")
            if (bits := arguments[name]["num_bits"]) != scheme.bits:
                reason = f"{scheme.levels} levels are stored in {bits} bits"
        if reason:
            widening.add(reason, size - scheme.stored_bytes(*weight.shape))
    for name, quantizer in static_quantizers(model).items():
        scale, zero = quantizer.scale_and_zero()
        layer = name.removesuffix(".input_quantizer")
        tensors |= {f"{layer}.input_scale": scale, f"{layer}.input_zero_point": zero.to(torch.int8)}
    write_folder(finished, folder, tensors, _config(model, arguments, changes.activations))
    return widening


def _unpacks_on_load(model: Model) -> bool:
    """transformers cannot build T5 or GPT-2 around packed layers, but can unpack as it loads."""
    return model.config.is_encoder_decoder or any(map(is_transposed, block_layers(model).values()))


def _obstacles(model: Model, layers: dict[str, QuantizedWeight]) -> dict[str, str]:
    """The layers that must be written as floats, and why."""
    embeddings = [name for name in layers if isinstance(model.get_submodule(name), nn.Embedding)]
    obstacles = dict.fromkeys(embeddings, "transformers cannot load packed embeddings")
    if _unpacks_on_load(model):
        kinds = {
            name: (weight.grid.scheme, is_transposed(model.get_submodule(name)))
            for name, weight in layers.items()
            if name not in obstacles
        }
        usual = [kind for kind, _ in Counter(kinds.values()).most_common(1)]
        reason = f"transformers unpacks only one scheme for {model.config.model_type}"
        obstacles |= {name: reason for name, kind in kinds.items() if kind not in usual}
    return obstacles


def _pack(
    weight: QuantizedWeight, transposed_rows: int | None
) -> tuple[Arguments, dict[str, Tensor]]:
    """`transposed_rows` marks a layer stored [in, out], and divides every such layer's inputs."""
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    scheme, scale, zero = weight.grid.scheme, weight.grid.scale, weight.grid.zero
    if zero is None:
        codes, scale, width = on_symmetric_grid(weight)
    else:
        codes, width = weight.codes(), scheme.width
    (rows, columns), size = weight.shape, scheme.group_size
    arguments: Arguments = {"num_bits": width, "type": "int", "symmetric": scheme.symmetric}
    parts = {"scale": scale.half()} | ({} if zero is None else {"zero_point": zero})
    if size == "tensor":
        arguments["strategy"] = "tensor"
        parts = {key: part.flatten() for key, part in parts.items()}
    elif transposed_rows:
        # Our groups run down its columns, which the format calls blocks.
        height = size or transposed_rows
        arguments |= {"strategy": "block", "block_structure": [height, 1]}
        parts = {key: part.expand(rows, columns // height).T for key, part in parts.items()}
    else:
        arguments |= {"strategy": "group" if size else "channel", "group_size": size}
        if zero is not None:
            parts["zero_point"] = pack_to_int32(zero, width, packed_dim=0)
    codes = codes.T if transposed_rows else codes
    return arguments, parts | {
        "packed": pack_to_int32(codes, width),
        "shape": torch.tensor(codes.shape),
    }


def _input_arguments(bits: int, activations: Activations) -> Arguments:
    dynamic = activations.range == "dynamic"
    return {
        "num_bits": bits,
        "type": "int",
        "symmetric": False,
        "strategy": "token" if dynamic else "tensor",
        "dynamic": dynamic,
    }


def _config(model: Model, weights: dict[str, Arguments], activations: Activations | None) -> Any:
    from compressed_tensors.quantization import QuantizationConfig

    inputs, cache = {}, None
    if activations:
        inputs = {n: _input_arguments(bits, activations) for n, bits in activations.inputs.items()}
        cache = activations.kv_bits and _input_arguments(activations.kv_bits, activations)
    groups: dict[str, Arguments] = {}
    for name in (covered := weights | inputs):
        scheme = {
            "weights": weights.get(name),
            "input_activations": inputs.get(name),
            "format": PACKED if name in weights else "dense",
        }
        groups.setdefault(repr(scheme), scheme | {"targets": []})["targets"].append(name)
    schemes = list(groups.values())
    linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    if len(schemes) == 1 and covered.keys() <= set(linear):
        # Servers that merge layers understand a class better than a list of names.
        schemes[0]["targets"] = ["Linear"]
    if activations and activations.query_bits:  # These arguments then serve keys and values too.
        schemes.append({"targets": activations.attention, "input_activations": cache})
    if not schemes and not cache:
        return None
    config = QuantizationConfig.model_validate(
        {
            "config_groups": {f"group_{index}": scheme for index, scheme in enumerate(schemes)},
            "format": PACKED if weights else "dense",
            "quantization_status": "compressed",
            "kv_cache_scheme": cache,
            "ignore": [name for name in linear if name not in covered],
        }
    ).model_dump(mode="json")
    return config | {"dequantize": True} if _unpacks_on_load(model) else config

"""The compressed-tensors format, written from our own codes."""

import math
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bitfold.config.jobs import Activations
from bitfold.config.layout import Layout
from bitfold.export.base import ExportInput, Widening
from bitfold.export.transformers_folder import stock_tensors, write_folder
from bitfold.formats.uniform import Uniform
from bitfold.formats.weight import QuantizedWeight
from bitfold.models.activations import static_quantizers
from bitfold.models.graph import Model
from bitfold.models.load import narrow_if_exact, source_dtype
from bitfold.models.stored import expert_names

PACKED = "pack-quantized"
EXPERTS = r"re:.*\.experts\.\d+\.\w+$"

Arguments = Any  # compressed-tensors' QuantizationArgs, which is slow to import


def write_compressed(given: ExportInput, folder: Path) -> Widening:
    model, changes, widening = given.final.model, given.final.changes, Widening()
    dtype, layout, targets = source_dtype(given.final.ref), given.layout, given.layout.targets
    obstacles = _obstacles(layout, changes.layers)
    packable = {name: w for name, w in changes.layers.items() if name not in obstacles}
    floats = stock_tensors(model).without({f"{name}.weight" for name in packable})
    tensors = {key: narrow_if_exact(tensor, dtype) for key, tensor in floats.items()}
    narrowest = math.gcd(*(weight.shape[1] for weight in packable.values()))
    arguments: dict[str, Arguments] = {}
    experts, projections = layout.experts, expert_names(model)
    for name, weight in changes.layers.items():
        scheme, reason = weight.grid.scheme, obstacles.get(name)
        if name not in packable:
            size = tensors[f"{name}.weight"].nbytes
        else:
            arguments[name], packed = _pack(weight, narrowest if targets[name].transposed else None)
            if layout.unpacks_on_load or name in experts:  # It multiplies in the scale's own type.
                packed["scale"] = packed["scale"].float()
            module, _, last = name.rpartition(".")
            stored = f"{module}.{projections[last]}" if name in experts else name
            tensors |= {f"{stored}.weight_{key}": tensor for key, tensor in packed.items()}
            size = sum(tensor.nbytes for key, tensor in packed.items() if key != "shape")
            if name in experts:
                reason = "transformers needs the scales of experts in float32"
            if (bits := arguments[name].num_bits) != scheme.bits:
                reason = f"{scheme.levels} levels are stored in {bits} bits"
        if reason:
            widening.add(reason, size - scheme.nbytes(*weight.shape))
    for name, quantizer in static_quantizers(model).items():
        scale, zero = quantizer.scale_and_zero()
        layer = name.removesuffix(".input_quantizer")
        tensors |= {f"{layer}.input_scale": scale, f"{layer}.input_zero_point": zero.to(torch.int8)}
    config = _config(model, arguments, changes.activations, experts)
    if config and layout.unpacks_on_load:
        config["dequantize"] = True
    write_folder(given.final, folder, tensors, config)
    return widening


def _obstacles(layout: Layout, layers: dict[str, QuantizedWeight]) -> dict[str, str]:
    """The layers that must be written as floats, and why."""
    targets = layout.targets
    embeddings = [name for name in layers if targets[name].role == "embedding"]
    obstacles = dict.fromkeys(embeddings, "transformers cannot load packed embeddings")
    if layout.unpacks_on_load:
        kinds = {
            name: (weight.grid.scheme, targets[name].transposed)
            for name, weight in layers.items()
            if name not in obstacles
        }
        usual = [kind for kind, _ in Counter(kinds.values()).most_common(1)]
        reason = f"transformers unpacks only one scheme for {layout.model_type}"
        obstacles |= {name: reason for name, kind in kinds.items() if kind not in usual}
    return obstacles


def _pack(
    weight: QuantizedWeight, transposed_rows: int | None
) -> tuple[Arguments, dict[str, Tensor]]:
    """`transposed_rows` marks a layer stored [in, out], and divides every such layer's inputs."""
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
    from compressed_tensors.quantization import QuantizationArgs

    grid, scheme, codes = weight.grid, weight.grid.scheme, weight.codes()
    assert isinstance(grid, Uniform), "rules.py lets no other format through"
    if grid.zero is None:
        (codes, scale), zero, width = grid.as_symmetric(codes), None, scheme.symmetric_width
    else:
        scale, zero, width = grid.scale, grid.zero.to(torch.int8), scheme.width
    (rows, columns), size = weight.shape, scheme.group_size
    arguments: dict[str, Any] = {"num_bits": width, "symmetric": scheme.symmetric}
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
    return QuantizationArgs(**arguments), parts | {
        "packed": pack_to_int32(codes, width),
        "shape": torch.tensor(codes.shape),
    }


def _config(
    model: Model,
    weights: dict[str, Arguments],
    activations: Activations | None,
    experts: Collection[str],
) -> Any:
    from compressed_tensors.quantization import (
        QuantizationArgs,
        QuantizationConfig,
        QuantizationScheme,
    )

    def of_inputs(bits: int | None) -> Arguments:
        dynamic = bool(activations and activations.range == "dynamic")
        strategy = "token" if dynamic else "tensor"
        return bits and QuantizationArgs(
            num_bits=bits, symmetric=False, strategy=strategy, dynamic=dynamic
        )

    inputs = {n: of_inputs(bits) for n, bits in activations.inputs.items()} if activations else {}
    cache = of_inputs(activations.kv_bits) if activations else None
    groups: dict[str, Any] = {}
    for name in (covered := weights | inputs):
        scheme = QuantizationScheme(
            targets=[],
            weights=weights.get(name),
            input_activations=inputs.get(name),
            format=PACKED if name in weights else "dense",
        )
        groups.setdefault(repr(scheme), scheme).targets.append(name)
    schemes = list(groups.values())
    linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    if len(schemes) == 1 and covered.keys() <= set(linear):
        # Servers that merge layers understand a class better than a list of names.
        schemes[0].targets = ["Linear"]
    elif shared := next((s for s in schemes if set(s.targets) & set(experts)), None):
        # transformers finds the experts' scheme by a pattern that names them.
        shared.targets = [*(name for name in shared.targets if name not in experts), EXPERTS]
    if activations and activations.query_bits:  # These arguments then serve keys and values too.
        schemes.append(QuantizationScheme(targets=activations.attention, input_activations=cache))
    if not schemes and not cache:
        return None
    return QuantizationConfig(
        config_groups={f"group_{index}": scheme for index, scheme in enumerate(schemes)},
        format=PACKED if weights else "dense",
        quantization_status="compressed",
        kv_cache_scheme=cache,
        ignore=[name for name in linear if name not in covered],
    ).model_dump(mode="json")

"""The compressed-tensors format, written from our own codes."""

from dataclasses import replace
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
from bitfold.models.structure import Model, is_tied
from bitfold.models.whole import Finished
from bitfold.quant.scheme import Scheme
from bitfold.quant.weight import QuantizedWeight

PACKED = "pack-quantized"

Group = tuple[Scheme | None, int | None]  # of the weights, and the bits of the input


def write_compressed(finished: Finished, folder: Path) -> Widening:
    model, changes, widening = finished.model, finished.changes, Widening()
    dtype = source_dtype(finished.ref)
    tensors = {key: narrow_if_exact(t, dtype) for key, t in stock_tensors(model).items()}
    inputs = changes.activations.inputs if changes.activations else {}
    groups: dict[Group, list[str]] = {}
    for name in dict.fromkeys([*changes.layers, *inputs]):
        scheme = None
        if weight := changes.layers.get(name):
            stored = weight.grid.scheme.stored_bytes(*weight.shape)
            if reason := _needs_floats(model, name):
                widening.add(reason, tensors[f"{name}.weight"].nbytes - stored)
            else:
                del tensors[f"{name}.weight"]
                scheme, packed = _pack(weight)
                tensors |= {f"{name}.weight_{key}": tensor for key, tensor in packed.items()}
                if scheme.bits != weight.grid.scheme.bits:
                    reason = f"{weight.grid.scheme.levels} levels are stored in {scheme.width} bits"
                    widening.add(reason, scheme.stored_bytes(*weight.shape) - stored)
        if scheme or name in inputs:
            groups.setdefault((scheme, inputs.get(name)), []).append(name)
    for name, quantizer in static_quantizers(model).items():
        scale, zero = quantizer.scale_and_zero()
        layer = name.removesuffix(".input_quantizer")
        tensors |= {f"{layer}.input_scale": scale, f"{layer}.input_zero_point": zero.to(torch.int8)}
    write_folder(finished, folder, tensors, _config(model, groups, changes.activations))
    return widening


def _needs_floats(model: Model, name: str) -> str | None:
    layer = model.get_submodule(name)
    if isinstance(layer, nn.Embedding):
        shared = is_tied(model) or model.config.is_encoder_decoder
        return "transformers cannot load shared embeddings packed" if shared else None
    if not isinstance(layer, nn.Linear):
        return f"the format cannot pack {type(layer).__name__} layers (the bitfold format can)"
    return None


def _pack(weight: QuantizedWeight) -> tuple[Scheme, dict[str, Tensor]]:
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    scheme, scale, zero = weight.grid.scheme, weight.grid.scale, weight.grid.zero
    if zero is None:
        codes, scale, width = on_symmetric_grid(weight)
        scheme = Scheme(width, scheme.group_size)
    else:
        codes = weight.codes()
    if scheme.group_size == "tensor" and zero is not None:
        # The reader unpacks zero points only for channels and groups.
        scale, zero = scale.expand(len(codes), 1), zero.expand(len(codes), 1)
        scheme = replace(scheme, group_size=None)
    tensors = {
        "packed": pack_to_int32(codes, scheme.width),
        "scale": (scale.flatten() if scheme.group_size == "tensor" else scale).half(),
        "shape": torch.tensor(weight.shape),
    }
    if zero is not None:
        tensors["zero_point"] = pack_to_int32(zero, scheme.width, packed_dim=0)
    return scheme, tensors


def _weight_arguments(scheme: Scheme) -> dict[str, Any]:
    size = scheme.group_size
    strategy = "group" if isinstance(size, int) else size or "channel"
    return {
        "num_bits": scheme.width,
        "type": "int",
        "symmetric": scheme.symmetric,
        "strategy": strategy,
        "group_size": size if strategy == "group" else None,
    }


def _input_arguments(bits: int, activations: Activations) -> dict[str, Any]:
    dynamic = activations.range == "dynamic"
    return {
        "num_bits": bits,
        "type": "int",
        "symmetric": False,
        "strategy": "token" if dynamic else "tensor",
        "dynamic": dynamic,
    }


def _config(model: Model, groups: dict[Group, list[str]], activations: Activations | None) -> Any:
    from compressed_tensors.quantization import QuantizationConfig

    linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    covered = {name for names in groups.values() for name in names}
    # Servers that merge layers, as vLLM does, understand a class better than a list of names.
    uniform = len(groups) == 1 and covered <= set(linear)
    schemes = [
        {
            "targets": ["Linear"] if uniform else names,
            "weights": _weight_arguments(scheme) if scheme else None,
            "input_activations": _input_arguments(bits, activations)
            if bits and activations
            else None,
            "format": PACKED if scheme else "dense",
        }
        for (scheme, bits), names in groups.items()
    ]
    cache = None
    if activations and activations.kv_bits:
        cache = _input_arguments(activations.kv_bits, activations)
        if activations.query_bits:  # Its arguments then serve keys and values too.
            schemes.append({"targets": activations.attention, "input_activations": cache})
    if not schemes and not cache:
        return None
    config = QuantizationConfig.model_validate(
        {
            "config_groups": {f"group_{index}": scheme for index, scheme in enumerate(schemes)},
            "format": PACKED if any(scheme for scheme, _ in groups) else "dense",
            "quantization_status": "compressed",
            "kv_cache_scheme": cache,
            "ignore": [name for name in linear if name not in covered],
        }
    )
    return config.model_dump(mode="json")

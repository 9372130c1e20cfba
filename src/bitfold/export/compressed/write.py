"""A compressed-tensors folder, written from our own codes."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bitfold.config.layout import StoredDtype
from bitfold.errors import some
from bitfold.export.base import ExportInput, Written
from bitfold.export.compressed import vllm
from bitfold.export.compressed.config import (
    INT8,
    Arguments,
    quantization_config,
    storage,
    stored_in_float,
    weight_arguments,
)
from bitfold.export.transformers_folder import as_stored, stock_tensors, write_folder
from bitfold.formats.floats import Floats
from bitfold.formats.scheme import needs_bfloat16
from bitfold.formats.uniform import Uniform
from bitfold.formats.weight import QuantizedWeight
from bitfold.models.activations import quantizers
from bitfold.models.experts import has_sequential_experts
from bitfold.models.graph import Model
from bitfold.models.load import narrow_if_exact
from bitfold.models.stored import expert_names


def write_compressed(given: ExportInput, folder: Path) -> Written:
    from compressed_tensors.quantization import QuantizationConfig

    model, changes, layout, written = (
        given.final.model,
        given.final.changes,
        given.layout,
        Written(),
    )
    plan = {name: weight.grid.scheme for name, weight in changes.layers.items()}
    arguments, unpacked = weight_arguments(layout, plan), stored_in_float(layout, plan)
    declared: StoredDtype = "bfloat16" if needs_bfloat16(plan.values()) else given.final.ref.dtype
    dtype = getattr(torch, declared)
    floats = stock_tensors(model).without({f"{name}.weight" for name in arguments})
    tensors = {key: narrow_if_exact(tensor, dtype) for key, tensor in floats.items()}
    # A runtime rounds a quantized layer's values too, whether it finds them packed or not.
    exempt = {*layout.wide, *(f"{name}.weight" for name in unpacked)}
    inexact = [key for key, t in tensors.items() if key not in exempt and not _holds(dtype, t)]
    experts, by_layer = layout.experts, dict[str, dict[str, Tensor]]()
    for name, weight in changes.layers.items():
        scheme, reason = plan[name], unpacked.get(name)
        if reason:
            size = tensors[f"{name}.weight"].nbytes
        else:
            as_bytes = storage(name, scheme, changes.activations) == INT8
            by_layer[name] = own = _pack(
                weight, arguments[name], as_bytes, layout.targets[name].transposed
            )
            if not scheme.type and not as_bytes:
                if not _holds(dtype, own["weight_scale"]):
                    inexact.append(f"{name}.weight_scale")
                elif dtype != torch.float32:
                    own["weight_scale"] = own["weight_scale"].to(dtype)
            if not scheme.type and (layout.unpacks_on_load or name in experts):
                own["weight_scale"] = own["weight_scale"].float()  # It multiplies in this type.
                if name in experts:
                    reason = "transformers needs the scales of experts in float32"
            size = sum(tensor.nbytes for key, tensor in own.items() if key != "weight_shape")
            if (bits := arguments[name]["num_bits"]) != scheme.bits:
                reason = f"{scheme.levels} levels are stored in {bits} bits"
        if reason:
            written.widening.add(reason, size - scheme.nbytes(*weight.shape))
    for name, quantizer in quantizers(model).items():
        module, _, subject = name.removesuffix("_quantizer").rpartition(".")
        for key, tensor in quantizer.stored().items():
            by_layer.setdefault(module, {})[f"{subject}_{key}"] = tensor
    projections = expert_names(model)
    for name, own in by_layer.items():
        module, _, last = name.rpartition(".")
        stored = f"{module}.{projections[last]}" if name in experts else name
        tensors |= {f"{stored}.{key}": tensor for key, tensor in own.items()}

    linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    config = quantization_config(layout, plan, changes.activations, linear)
    state = as_stored(model, tensors, joins=not (config and has_sequential_experts(model)))
    if config:
        inputs = changes.activations.inputs if changes.activations else ()
        quantized = [name for name in (*arguments, *inputs) if name not in experts]
        _add_stored_names(config, model, state | changes.carried, quantized)
        config = QuantizationConfig.model_validate(config).model_dump(mode="json")
        config |= {"dequantize": True} if layout.unpacks_on_load else {}
    verdict = vllm.judge(config, layout, by_layer)
    written.remarks, written.passes_vllm_rules = verdict.sentences(), not verdict.obstacles
    if inexact:
        written.remarks.append(
            f"It declares float32, since {declared} would round {some(inexact, 2)}. vLLM computes "
            "in 16 bits, and so rounds those."
        )
    write_folder(given.final, folder, state, config, "float32" if inexact else declared)
    return written


def _holds(dtype: torch.dtype, tensor: Tensor) -> bool:
    return not tensor.is_floating_point() or narrow_if_exact(tensor, dtype).dtype == dtype


def _stored_name(model: Model, module: str) -> str:
    key = f"{module}.weight_scale"
    return next(iter(as_stored(model, {key: torch.zeros(1)}, False))).removesuffix(".weight_scale")


def _add_stored_names(
    config: dict[str, Any], model: Model, state: dict[str, Tensor], quantized: list[str]
) -> None:
    """Name every float matrix in `ignore`, and every target, as the file does.

    transformers renames some modules as it loads, and holds some matrices as bare parameters. A
    server reads the file's names, and may have a linear layer for any matrix.
    """
    scaled = {key.rpartition(".")[0] for key in state if key.endswith(".weight_scale")}
    floats = {
        key.rpartition(".")[0]
        for key, tensor in state.items()
        if tensor.is_floating_point() and tensor.ndim > 1
    }
    renamed = {name: _stored_name(model, name) for name in quantized}
    for group in config["config_groups"].values():
        targets = group["targets"]
        targets += [renamed[name] for name in targets if renamed.get(name, name) != name]
    config["ignore"] += sorted(
        floats - scaled - {*renamed, *renamed.values(), *config["ignore"], ""}
    )


def _pack(
    weight: QuantizedWeight, arguments: Arguments, as_bytes: bool, transposed: bool
) -> dict[str, Tensor]:
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    grid, codes, width = weight.grid, weight.codes(), arguments["num_bits"]
    if isinstance(grid, Floats):
        return grid.served(codes)
    assert isinstance(grid, Uniform), "rules.py lets no other format through"
    if grid.zero is None:
        codes, scale = grid.as_symmetric(codes)
        parts = {"weight_scale": scale if as_bytes else scale.half()}
    else:
        parts = {"weight_scale": grid.scale.half(), "weight_zero_point": grid.zero.to(torch.int8)}
    if arguments["strategy"] == "tensor":
        parts = {key: part.flatten() for key, part in parts.items()}
    elif arguments["strategy"] == "block":
        rows, groups = len(codes), codes.shape[1] // arguments["block_structure"][0]
        parts = {key: part.expand(rows, groups).T for key, part in parts.items()}
    elif grid.zero is not None:
        parts["weight_zero_point"] = pack_to_int32(parts["weight_zero_point"], width, packed_dim=0)
    codes = codes.T if transposed else codes
    if as_bytes:
        return parts | {"weight": codes}
    shape = torch.tensor(codes.shape)
    return parts | {"weight_packed": pack_to_int32(codes, width), "weight_shape": shape}

"""A compressed-tensors folder, written from our own codes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bitfold.config.layout import StoredDtype
from bitfold.errors import some
from bitfold.export.compressed import vllm
from bitfold.export.compressed.config import (
    INT8,
    Arguments,
    quantization_config,
    storage,
    stored_in_float,
    weight_arguments,
)
from bitfold.export.exporter import ExportInput, Widening, Written
from bitfold.export.transformers_folder import as_stored, stock_tensors, write_weights
from bitfold.files import read_json, write_json
from bitfold.formats.floats import Floats
from bitfold.formats.scheme import needs_bfloat16
from bitfold.formats.uniform import Uniform
from bitfold.formats.weight import QuantizedWeight
from bitfold.models.activations import quantizers
from bitfold.models.experts import has_sequential_experts
from bitfold.models.graph import Model
from bitfold.models.load import cast_if_exact
from bitfold.models.stored import expert_names
from bitfold.tensorfile import loaded


class _Encoder:
    """Turns each of the model's tensors into those of the file."""

    def __init__(self, given: ExportInput) -> None:
        self._final, self._layout = given.final, given.layout
        self._targets, self._expert_names = given.layout.targets, expert_names(given.final.model)
        self.schemes = {name: w.scheme for name, w in given.final.changes.layers.items()}
        self.packed = weight_arguments(given.layout, self.schemes)
        self._unpacked = stored_in_float(given.layout, self.schemes)
        self.declared: StoredDtype = given.final.ref.dtype
        if needs_bfloat16(self.schemes.values()):
            self.declared = "bfloat16"
        self._dtype = getattr(torch, self.declared)
        self._weights = stock_tensors(given.final.model).unread()
        self._ranges = dict(_activation_ranges(given.final.model))
        self.keys = [*self._weights, *self._ranges]
        self.widening = Widening()
        self.inexact: list[str] = []  # the tensors that the declared type would round

    def encode(self, key: str) -> dict[str, Tensor]:
        name = key.removesuffix(".weight")
        if key in self._ranges:
            return {key: self._ranges[key]}
        if name in self.packed:
            return self._encode_packed(name)
        tensor = cast_if_exact(loaded(self._weights[key]), self._dtype)
        tensor = (
            tensor
            if tensor.dtype == self._dtype or not tensor.is_floating_point()
            else tensor.float()
        )
        if name in self._unpacked:  # A runtime rounds its values, as it does a packed layer's.
            self._count_widening(name, self._unpacked[name], tensor.nbytes)
        elif key not in self._layout.wide and not _holds(self._dtype, tensor):
            self.inexact.append(key)
        return {key: tensor}

    def _encode_packed(self, name: str) -> dict[str, Tensor]:
        changes, scheme, target = self._final.changes, self.schemes[name], self._targets[name]
        as_bytes = storage(name, scheme, changes.activations) == INT8
        parts = _pack(changes.layers[name], self.packed[name], as_bytes, target.transposed)
        is_expert, reason = target.expert is not None, None
        if not scheme.type and not as_bytes:
            if not _holds(self._dtype, parts["weight_scale"]):
                self.inexact.append(f"{name}.weight_scale")
            elif self._dtype != torch.float32:
                parts["weight_scale"] = parts["weight_scale"].to(self._dtype)
        if not scheme.type and (self._layout.unpacks_on_load or is_expert):
            parts["weight_scale"] = parts["weight_scale"].float()  # It multiplies in this type.
            if is_expert:
                reason = "transformers needs the scales of experts in float32"
        if (bits := self.packed[name]["num_bits"]) != scheme.bits:
            reason = f"{scheme.levels} levels are stored in {bits} bits"
        if reason:
            size = sum(tensor.nbytes for key, tensor in parts.items() if key != "weight_shape")
            self._count_widening(name, reason, size)
        if is_expert:
            expert, _, projection = name.rpartition(".")
            name = f"{expert}.{self._expert_names[projection]}"
        return {f"{name}.{key}": tensor for key, tensor in parts.items()}

    def _count_widening(self, name: str, reason: str, size: int) -> None:
        target = self._targets[name]
        self.widening.add(reason, size - self.schemes[name].nbytes(target.rows, target.columns))


def write_compressed(given: ExportInput, folder: Path) -> Written:
    from compressed_tensors.quantization import QuantizationConfig

    final, layout, encoder = given.final, given.layout, _Encoder(given)
    model, activations = final.model, final.changes.activations
    linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    config = quantization_config(layout, encoder.schemes, activations, linear)
    joins = not (config and has_sequential_experts(model))
    stored = write_weights(final, folder, encoder.keys, encoder.encode, joins)
    final.save_settings(folder, "float32" if encoder.inexact else encoder.declared)
    if config:
        quantized, experts = (
            [*encoder.packed, *(activations.inputs if activations else ())],
            layout.experts,
        )
        _add_stored_names(config, model, stored, [n for n in quantized if n not in experts])
        config = QuantizationConfig.model_validate(config).model_dump(mode="json")
        if layout.unpacks_on_load:
            config["dequantize"] = True
        file = folder / "config.json"
        write_json(file, read_json(file) | {"quantization_config": config})

    verdict = vllm.judge(layout, encoder.schemes, activations)
    remarks = verdict.sentences()
    if encoder.inexact:
        remarks.append(
            f"It declares float32, since {encoder.declared} would round "
            f"{some(encoder.inexact, 2)}. vLLM computes in 16 bits, and so rounds those."
        )
    return Written(encoder.widening, remarks, {"passes_vllm_rules": not verdict.obstacles})


def _activation_ranges(model: Model) -> Iterator[tuple[str, Tensor]]:
    for name, quantizer in quantizers(model).items():
        for key, tensor in quantizer.stored().items():
            yield f"{name.removesuffix('_quantizer')}_{key}", tensor


def _holds(dtype: torch.dtype, tensor: Tensor) -> bool:
    return not tensor.is_floating_point() or cast_if_exact(tensor, dtype).dtype == dtype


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
    assert isinstance(grid, Uniform), "the exporter's `types` let no other format through"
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

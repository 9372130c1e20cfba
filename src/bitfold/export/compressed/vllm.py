"""What vLLM 0.35 will make of a compressed-tensors file, to say so before the work."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from bitfold.config.jobs import Activations
from bitfold.config.layout import Layout, Target
from bitfold.config.solver import Schemes
from bitfold.errors import some
from bitfold.export.compressed.config import is_int8, weight_arguments
from bitfold.formats.scheme import Scheme


@dataclass
class Verdict:
    obstacles: dict[str, list[str]] = field(default_factory=dict)  # each with its layers
    cautions: dict[str, None] = field(default_factory=dict)

    def refuse(self, reason: str, *names: str) -> None:
        self.obstacles.setdefault(reason, []).extend(names)

    def sentences(self) -> list[str]:
        if not self.obstacles:
            return [f"In vLLM, {caution}." for caution in self.cautions]
        reasons = (
            f"{some(names, 2)}: {reason}" if names else reason
            for reason, names in self.obstacles.items()
        )
        return [f"transformers loads this file, but vLLM will not. {'. '.join(reasons)}."]


def judge(layout: Layout, schemes: Schemes, activations: Activations | None) -> Verdict:
    verdict, packed = Verdict(), weight_arguments(layout, schemes)
    inputs = activations.inputs if activations else {}
    if layout.seq2seq:
        verdict.refuse("It has no encoder-decoders for text")
    if activations and activations.kv_bits and not activations.float_cache:
        verdict.refuse("Its KV cache is FP8 only; set quant.kv_type: FP8")
    for name, target in layout.targets.items():
        if any(packed.get(other) != packed.get(name) for other in target.fused_with):
            verdict.refuse("it fuses these layers, so quant.layers must treat them alike", name)
        if name not in packed:
            if name in inputs:
                verdict.refuse("it quantizes inputs only beside weights", name)
        elif reason := _obstacle(target, schemes[name], activations if name in inputs else None):
            verdict.refuse(reason, name)
        else:
            bits = packed[name]["num_bits"]
            verdict.cautions |= dict.fromkeys(_cautions(schemes[name], bits, inputs.get(name)))
    return verdict


def _obstacle(target: Target, scheme: Scheme, activations: Activations | None) -> str | None:
    """`activations` is None if the layer's input stays in float."""
    bits = activations.inputs[target.name] if activations else None
    is_static = activations is not None and activations.range != "dynamic"
    if target.role == "router":
        return "it reads routers in float"
    if scheme.type == "NVFP4" and bits == 8:
        return "beside NVFP4 weights its inputs are NVFP4; set quant.act_bits: 4"
    if scheme.type == "MXFP4" and is_static:
        return "beside MXFP4 weights its inputs have no stored scale; set quant.act_range: dynamic"
    if scheme.type or is_int8(scheme, bits):
        return None
    if scheme.group_size == "tensor":
        return "it needs a scale for each row or group; set quant.group_size to a number or null"
    if target.transposed:
        return "it has no integer scheme for matrices that are stored transposed"
    if bits not in (None, 4, 8):
        return "its integer inputs have 4 or 8 bits; set quant.act_bits"
    if activations and (is_static or not activations.symmetric):
        return (
            "beside packed weights it needs quant.act_symmetric: true and quant.act_range: "
            "dynamic. With quant.bits: 8 and quant.group_size: null it takes any 8-bit inputs"
        )
    return None


def _cautions(scheme: Scheme, stored_bits: int, input_bits: int | None) -> Iterator[str]:
    if scheme.type == "MXFP4" and input_bits == 4:
        yield "the kernel decides whether MXFP4's inputs are rounded, whatever the file says"
    if not scheme.type and not is_int8(scheme, input_bits):
        if input_bits or stored_bits not in (4, 8):
            yield "these widths need CUDA, and have only the Humming kernel"
        elif stored_bits == 8:
            yield "8-bit packed weights do not run on a CPU"
        if scheme.group_size not in (None, 32, 64, 128):
            yield "the fast Marlin kernel takes only groups of 32, 64 or 128"

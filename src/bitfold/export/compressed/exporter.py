"""What compressed-tensors can hold, and in how many bytes."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

from bitfold.config.layout import Layout, Outline, StoredDtype, Target
from bitfold.config.params import ExportParams, Params
from bitfold.config.solver import Budget
from bitfold.errors import some
from bitfold.export.compressed import vllm
from bitfold.export.compressed.config import INT8, storage
from bitfold.export.exporter import (
    PREAMBLE,
    SHARD_BYTES,
    TRANSFORMERS_EXAMPLE,
    Contents,
    ExportInput,
    SizedExporter,
    Written,
    entry_bytes,
    stock_loading,
)
from bitfold.formats.scheme import FLOAT_TYPES, SCALE_BYTES, Scheme, needs_bfloat16

if TYPE_CHECKING:
    from bitfold.checkpoint.standalone import Standalone


class CompressedTensors(SizedExporter):
    library, example = "transformers", TRANSFORMERS_EXAMPLE
    advice = (
        'Install transformers and compressed-tensors. With `dtype="float32"` the weights are '
        "exactly those that were measured; in 16 bits, each code times its scale is rounded."
    )
    types = FLOAT_TYPES
    holds_activations, packs_embeddings, fuses_layers = True, False, True

    def write(self, given: ExportInput, folder: Path) -> Written:
        from bitfold.export.compressed.write import write_compressed

        return write_compressed(given, folder)

    def verify(self, given: ExportInput, folder: Path) -> float:
        from bitfold.export.stock_check import verify_folder

        return verify_folder(given.final, folder)

    def obstacle(self, contents: Contents) -> str | None:
        return (
            _expert_obstacle(contents)
            or _weight_obstacle(contents)
            or _activation_obstacle(contents)
        )

    def notes(self, contents: Contents, budget: Budget | None) -> list[str]:
        layout, schemes, activations = contents.layout, contents.schemes, contents.activations
        verdict = vllm.judge(layout, schemes, activations)
        if not budget:
            return verdict.sentences()
        # Any bits may be allocated, so both ends are tried, and cautions about bits must wait.
        smallest = {name: choices[0] for name, choices in budget.choices.items()}
        verdicts = vllm.judge(layout, schemes | smallest, activations), verdict
        return next((verdict.sentences() for verdict in verdicts if verdict.obstacles), [])

    def shared_schemes(self, layout: Layout) -> list[list[str]]:
        return [list(layout.experts)] if layout.experts else []

    def float_type(self, layout: Layout) -> StoredDtype | None:
        return None if layout.dtype == "float32" else layout.dtype

    def has_integer_kernels(self, params: Params) -> bool:
        """vLLM has them for inputs of 4 or 8 bits, unless it refuses the file for its KV cache."""
        quant = params.quant
        return quant.act_bits in (4, 8) and (quant.has_float_cache or not quant.kv_bits)

    def extra_memory(self, layout: Layout) -> int:
        return stock_loading(layout, packed=True)

    def shard_bytes(self, total: int) -> int:
        return PREAMBLE * (2 * total // SHARD_BYTES)  # Any two shards in a row overfill one.

    def outline(self, final: "Standalone", settings: ExportParams) -> Outline:
        from bitfold.models.graph import distinct_tensors

        shapes = {key: list(tensor.shape) for key, tensor in distinct_tensors(final.model).items()}
        return Outline(shapes=shapes, header_bytes=PREAMBLE)

    def quantized_bytes(self, contents: Contents, target: Target, scheme: Scheme) -> int:
        bits = scheme.symmetric_width if scheme.symmetric else scheme.width
        rows, groups = scheme.scale_shape(target.rows, target.columns)
        as_bytes = storage(target.name, scheme, contents.activations) == INT8
        in_float32 = target.expert is not None or as_bytes or scheme.type == "FP8"
        tensors = {
            "packed": ([target.rows, math.ceil(target.columns * bits / 32)], 4),
            "scale": ([rows, groups], 4 if in_float32 else SCALE_BYTES),
            "shape": ([2], 8),
        }
        if not scheme.symmetric:
            tensors["zero_point"] = [math.ceil(rows * bits / 32), groups], 4
        return sum(
            self.float_bytes(contents, f"{target.parameter}_{key}", shape, itemsize)
            for key, (shape, itemsize) in tensors.items()
        )

    def float_bytes(self, contents: Contents, key: str, shape: list[int], itemsize: int) -> int:
        entry = entry_bytes(key, shape, contents.params.quant.max_bytes)
        return math.prod(shape) * itemsize + entry

    def activation_bytes(self, contents: Contents) -> int:
        activations = contents.activations
        if not (activations and activations.observes):
            return 0
        keys = [f"{n}.input_{end}" for n in activations.inputs for end in ("scale", "zero_point")]
        keys += [f"{name}.{part}_scale" for name in activations.attention for part in "kv"]
        return sum(self.float_bytes(contents, key, [1], 4) for key in keys)


def _expert_obstacle(contents: Contents) -> str | None:
    layout = contents.layout
    if not (layout.experts and (contents.schemes or contents.activations)):
        return None
    scheme = contents.schemes.get(next(iter(layout.experts)))
    if not layout.packs_experts:
        return f"transformers reads no packed experts for {layout.model_type}"
    if not scheme:
        return "transformers would expect the experts to be packed too"
    if not scheme.symmetric:
        return "transformers drops the zero points of experts. Set quant.symmetric: true"
    if scheme.type == "NVFP4":
        return "transformers drops the global scales of experts in NVFP4"
    return None


def _weight_obstacle(contents: Contents) -> str | None:
    layout, schemes, quant = contents.layout, contents.schemes, contents.params.quant
    float_types = sorted({scheme.label for scheme in schemes.values() if scheme.is_float})
    integers = sorted(name for name, scheme in schemes.items() if not scheme.is_float)
    if float_types and layout.unpacks_on_load:
        return f"transformers cannot run {some(float_types)} in {layout.model_type}"
    if integers and needs_bfloat16(schemes.values()):
        return (
            f"beside FP4, transformers would round {some(integers)} to bfloat16. Give those type "
            "FP8, or 16 bits"
        )
    if quant.has_budget and layout.unpacks_on_load:
        budget = "quant.max_mb" if quant.max_mb else "quant.target_bits"
        return f"it packs only one width for {layout.model_type}, so the file would break {budget}"
    return None


def _activation_obstacle(contents: Contents) -> str | None:
    if not (activations := contents.activations):
        return None
    if contents.layout.unpacks_on_load:
        return f"its reader does not quantize the activations of {contents.layout.model_type}"
    if activations.query_bits not in (None, activations.kv_bits):
        return (
            "it gives queries, keys and values one width. Set quant.queries: false, or make "
            "quant.act_bits and quant.kv_bits equal"
        )
    if activations.kv_bits and not activations.float_cache and activations.range != "dynamic":
        return "its static KV ranges have no zero point. Set quant.act_range: dynamic"
    return None

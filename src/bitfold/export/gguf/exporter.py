"""What GGUF can hold, and in how many bytes."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

from bitfold.config.layout import Layout, Outline, Target
from bitfold.config.solver import Budget
from bitfold.errors import BitfoldError, some
from bitfold.export.exporter import Contents, ExportInput, SizedExporter, Written
from bitfold.formats.scheme import GGML_SIZES, GGML_TYPES, Scheme, types_near

if TYPE_CHECKING:
    from bitfold.checkpoint.standalone import Standalone

BLOCK = 32  # weights in the smallest block of any type
ALIGNMENT = 32  # of each tensor in the file
LARGEST_FILE = 48 * 10**9  # The Hub takes 50 GB.
SHARD_HEADER = 256  # bytes, besides the entries of its tensors
# What llama-quantize takes where a type's blocks of 256 do not divide the rows.
FOR_OTHER_ROWS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}


class Gguf(SizedExporter):
    library, advice, language = "gguf", "With llama.cpp, or with Ollama:", "sh"
    example = (
        'llama-completion -m {file} -p "Once upon a time"\nollama create my-model -f Modelfile'
    )
    types = budget_types = list(GGML_TYPES)

    def write(self, given: ExportInput, folder: Path) -> Written:
        from bitfold.export.gguf.write import write_gguf

        return write_gguf(given, folder)

    def verify(self, given: ExportInput, folder: Path) -> float:
        from bitfold.export.gguf.write import verify_gguf

        return verify_gguf(given.final, folder)

    def inspect(self, final: "Standalone") -> str | None:
        from bitfold.export.gguf.architectures import obstacle

        return obstacle(final.model, final.tokenizer, final.tokenizer_source)

    def obstacle(self, contents: Contents) -> str | None:
        schemes, targets = contents.schemes, contents.layout.targets
        if contents.layout.carried:
            return f"it has no place for {some(contents.layout.carried)}"
        if routers := [name for name in schemes if targets[name].role == "router"]:
            return f"llama.cpp reads {some(routers)} in float32"
        if unfit := [name for name in schemes if targets[name].columns % BLOCK]:
            return (
                f"its blocks of {BLOCK} do not divide the rows of {some(unfit)}. "
                "Leave those in float with quant.layers"
            )
        for scheme in (scheme for scheme in schemes.values() if not scheme.type):
            if isinstance(scheme.group_size, int) and scheme.group_size % BLOCK:
                return f"its blocks are wider. Set quant.group_size to a multiple of {BLOCK}"
            if scheme.symmetric_width > 8:
                return "it has no asymmetric 8-bit type. Set quant.symmetric: true"
        return None

    def check_as_first(self, contents: Contents) -> None:
        """Refuse fewer bits where they would give a worse file of the same size."""
        quant, targets = contents.params.quant, contents.layout.targets
        widened = {
            name: scheme
            for name, scheme in contents.schemes.items()
            if not scheme.type
            and (scheme.bits < 4 or quant.target_bits)
            and scheme.ggml_type(targets[name].columns) not in ("Q1_0", "TQ1_0")
        }
        if not widened:
            return
        bits = quant.target_bits or min(scheme.bits for scheme in widened.values())
        fitting = types_near(bits, math.gcd(*(targets[name].columns for name in widened)))
        raise BitfoldError(
            f"export.formats: GGUF would store {bits:g} bits in 4 or more, so the file would be no "
            f"smaller. The nearest types that fit these rows are {', '.join(fitting)}: set "
            "quant.type to one, or set quant.max_mb. For a widened copy, list gguf after another "
            "format."
        )

    def notes(self, contents: Contents, budget: Budget | None) -> list[str]:
        if contents.layout.idle_blocks:
            return ["It holds only the text model, without the blocks that text never reaches."]
        return []

    def expert_stack(self, expert: Target) -> object:
        return expert.stacked_in, expert.role

    def outline(self, final: "Standalone") -> Outline:
        from bitfold.export.gguf.architectures import text_tensors
        from bitfold.export.gguf.write import header_bytes

        shapes = {key: list(tensor.shape) for key, tensor in text_tensors(final.model).items()}
        return Outline(shapes=shapes, header_bytes=header_bytes(final))

    def usual_scheme(self, layout: Layout, target: Target, tied: bool) -> Scheme:
        """Return the type in llama-quantize's Q4_K_M, without its rules for single families."""
        blocks = [block for group in layout.block_groups for block in group]
        kind = "Q5_K" if target.role == "qkv" else "Q4_K"
        if target.role == "head" or (target.role == "embedding" and tied):
            kind = "Q6_K"
        elif target.role in ("value", "down") and target.block in blocks:
            index, eighth = blocks.index(target.block), len(blocks) // 8
            is_outer = index < eighth or index >= 7 * len(blocks) // 8
            kind = "Q6_K" if is_outer or (index - eighth) % 3 == 2 else kind
        fits = target.columns % GGML_TYPES[kind].block == 0
        return Scheme.named(kind if fits else FOR_OTHER_ROWS[kind])

    def shard_bytes(self, total: int) -> int:
        # Any two shards in a row overfill one.
        return SHARD_HEADER * (2 * total // LARGEST_FILE + 1) if total > LARGEST_FILE else 0

    def quantized_bytes(self, contents: Contents, target: Target, scheme: Scheme) -> int:
        block, block_bytes = GGML_SIZES[scheme.ggml_type(target.columns)]
        parts = 2 if target.role == "gate_up" else 1  # each of which is aligned
        return parts * _aligned(target.rows // parts * (target.columns // block) * block_bytes)

    def float_bytes(self, contents: Contents, key: str, shape: list[int], itemsize: int) -> int:
        """llama.cpp reads vectors and routers in float32."""
        is_router = any(router.parameter == key for router in contents.layout.routers)
        return _aligned(math.prod(shape) * (4 if len(shape) < 2 or is_router else itemsize))


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT

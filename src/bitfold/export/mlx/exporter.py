"""What an MLX folder can hold, and in how many bytes."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

from bitfold.config.layout import Layout, Outline, Storage, StoredDtype, Target
from bitfold.config.params import ExportParams, Params
from bitfold.errors import BitfoldError, some
from bitfold.export.exporter import (
    PREAMBLE,
    SHARD_BYTES,
    Contents,
    ExportInput,
    SizedExporter,
    Written,
    entry_bytes,
)
from bitfold.formats.scheme import MLX_BITS, MLX_GROUPS, MLX_TYPES, Scheme

if TYPE_CHECKING:
    from bitfold.checkpoint.standalone import Standalone

USUAL_BITS, USUAL_GROUP = 4, 64  # of `mlx_lm.convert -q`
RENAMING = 20  # the most letters by which a name in the file is longer than the model's


class Mlx(SizedExporter):
    library, advice, language = "mlx", "With mlx-lm, on a Mac:", "sh"
    example = 'mlx_lm.generate --model . --prompt "Once upon a time"'
    types, budget_types = MLX_TYPES, list(MLX_TYPES)
    always_packs_embeddings = True

    def example_for(self, folder: Path, chats: bool) -> str:
        return "mlx_lm.chat --model ." if chats else self.example

    def write(self, given: ExportInput, folder: Path) -> Written:
        from bitfold.export.mlx.folder import write_folder

        return write_folder(given.final, folder)

    def verify(self, given: ExportInput, folder: Path) -> float:
        from bitfold.export.mlx.folder import verify_folder

        return verify_folder(given.final, folder)

    def inspect(self, final: "Standalone", settings: ExportParams) -> Storage:
        from bitfold.export.mlx.folder import inspect_model

        return inspect_model(final.model)

    def outline(self, final: "Standalone", settings: ExportParams) -> Outline:
        from bitfold.export.sources import text_tensors

        tensors = text_tensors(final.model).unread()
        return Outline(shapes={k: list(t.shape) for k, t in tensors.items()}, header_bytes=PREAMBLE)

    def type_for(self, bits: float, group_size: object) -> str:
        if (name := f"MLX{bits:g}_G{group_size}") not in MLX_TYPES:
            raise BitfoldError(
                f"export.formats: MLX has {some(map(str, MLX_BITS), 6)} bits, in groups of "
                f"{some(map(str, MLX_GROUPS))}. It has no {bits:g} bits in groups of {group_size}."
            )
        return name

    def obstacle(self, contents: Contents) -> str | None:
        schemes, layout = contents.schemes, contents.layout
        if routers := [router.name for router in layout.routers if router.name in schemes]:
            return f"bitfold writes {some(routers)} for it only in float"
        for scheme in (scheme for scheme in schemes.values() if not scheme.type):
            if not scheme.symmetric or scheme.group_size not in MLX_GROUPS:
                groups = some(map(str, MLX_GROUPS))
                return f"as a further format, it needs symmetric groups of {groups}. Put it first"
        return None

    def shared_schemes(self, layout: Layout) -> list[list[str]]:
        return _storage(layout).merged

    def float_type(self, layout: Layout) -> StoredDtype | None:
        return None if layout.dtype == "float32" else layout.dtype

    def usual_types(self, params: Params, layout: Layout, tied: bool) -> dict[str, str]:
        return {
            name: self.type_for(USUAL_BITS, max(math.gcd(USUAL_GROUP, t.columns), MLX_GROUPS[-1]))
            for name, t in layout.targets.items()
        }

    def shard_bytes(self, total: int) -> int:
        return PREAMBLE * (2 * total // SHARD_BYTES)

    def quantized_bytes(self, contents: Contents, target: Target, scheme: Scheme) -> int:
        rows, groups = scheme.scale_shape(target.rows, target.columns)
        itemsize = 4 if contents.layout.dtype == "float32" else 2
        data = target.size * stored_bits(scheme) // 8 + 2 * itemsize * rows * groups
        if target.expert:  # The first one counts the entries of the stack.
            return data
        parts = len(_storage(contents.layout).parts.get(target.parameter, [target.size]))
        shape = [target.rows, target.rows, target.columns]
        return data + 3 * parts * _entry(contents, target.parameter, shape)

    def float_bytes(self, contents: Contents, key: str, shape: list[int], itemsize: int) -> int:
        if key in contents.layout.carried:
            return 0
        return math.prod(shape) * itemsize + _entry(contents, key, shape)


def stored_bits(scheme: Scheme) -> int:
    width = scheme.width if scheme.type else scheme.symmetric_width
    return next(bits for bits in MLX_BITS if bits >= width)


def _entry(contents: Contents, key: str, shape: list[int]) -> int:
    return RENAMING + entry_bytes(key, shape, contents.params.quant.max_bytes)


def _storage(layout: Layout) -> Storage:
    return layout.storage.get("mlx") or Storage()

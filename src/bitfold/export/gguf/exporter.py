"""What GGUF can hold, and in how many bytes."""

import math
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from bitfold.config.layout import Layout, Outline, Storage, Target
from bitfold.config.params import ExportParams, Params
from bitfold.config.solver import Budget
from bitfold.errors import BitfoldError, some
from bitfold.export.checksums import PROJECTOR, model_files
from bitfold.export.exporter import Contents, ExportInput, SizedExporter, Written
from bitfold.export.gguf.presets import preset_types
from bitfold.formats.scheme import GGML_SIZES, GGML_TYPES, PLAIN_PRESETS, Scheme, types_near

if TYPE_CHECKING:
    from bitfold.checkpoint.standalone import Standalone

BLOCK = 32  # weights in the smallest block of any type
ALIGNMENT = 32  # of each tensor in the file
LARGEST_FILE = 48 * 10**9  # The Hub takes 50 GB.
SHARD_HEADER = 256  # bytes, besides the entries of its tensors
USUAL_PRESET = "Q4_K_M"


class Gguf(SizedExporter):
    library, advice, language = "gguf", "With llama.cpp, or with Ollama:", "sh"
    example = 'llama-completion -m {file} -p "Once upon a time"'
    types, budget_types = [*GGML_TYPES, "MXFP4"], list(GGML_TYPES)

    def example_for(self, folder: Path, chats: bool) -> str:
        projector = next((file.name for file in folder.glob(f"{PROJECTOR}*")), None)
        return commands(model_files(folder)[0].name, projector, "Modelfile", chats)

    def write(self, given: ExportInput, folder: Path) -> Written:
        from bitfold.export.gguf.folder import write_folder

        return write_folder(given, folder)

    def verify(self, given: ExportInput, folder: Path) -> float:
        from bitfold.export.gguf.folder import verify_folder

        return verify_folder(given, folder)

    def inspect(self, final: "Standalone", settings: ExportParams) -> Storage:
        from bitfold.export.gguf.folder import inspect_model

        return inspect_model(final, settings)

    def way_around(self, params: Params) -> str:
        folder = shlex.quote(params.model.name)
        if not Path(params.model.name).expanduser().is_dir():
            pinned = (
                f" --revision {shlex.quote(params.model.revision)}" if params.model.revision else ""
            )
            folder = f'"$(hf download --quiet {folder}{pinned})"'
        return (
            ". If llama.cpp runs this model, make a float file with its converter, and give that "
            "as --gguf-from (export.gguf_from): "
            f"`python convert_hf_to_gguf.py {folder} --outtype auto --outfile float.gguf`"
        )

    def obstacle(self, contents: Contents) -> str | None:
        schemes, layout, train = contents.schemes, contents.layout, contents.params.train
        storage = _storage(layout)
        if routers := [router.name for router in layout.routers if router.name in schemes]:
            return f"llama.cpp reads {some(routers)} in float32"
        # A plan has left these in float, unless the model was rounded for another format.
        for name, block in storage.widest_blocks.items():
            columns = layout.targets[name].columns if name in schemes else 0
            if columns and (not block or block % _block(schemes[name], columns)):
                return f"it cannot hold {name} in {schemes[name].label}"
        for scheme in (scheme for scheme in schemes.values() if not scheme.type):
            if isinstance(scheme.group_size, int) and scheme.group_size % BLOCK:
                return f"its blocks are wider. Set quant.group_size to a multiple of {BLOCK}"
            if scheme.symmetric_width > 8:
                return "it has no asymmetric 8-bit type. Set quant.symmetric: true"
        if trained := [key for key in storage.fixed if _may_train(key, contents)]:
            return (
                f"{some(trained)} must stay as export.gguf_from has them, and training would "
                "change them. Set train.also: [], and train no float weights"
            )
        unties = layout.tied and len(train.parts & {"head", "embeddings"}) == 1
        if unties and contents.params.export.gguf_from:
            return (
                "the float file ties the head to the embeddings, so train.also needs both or none"
            )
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
        return _storage(contents.layout).notes if contents.schemes else []

    def shared_schemes(self, layout: Layout) -> list[list[str]]:
        return _storage(layout).merged

    def outline(self, final: "Standalone", settings: ExportParams) -> Outline:
        from bitfold.export.gguf.folder import outline_of

        return outline_of(final, settings)

    def usual_types(self, params: Params, layout: Layout, tied: bool) -> dict[str, str]:
        widest = _storage(layout).widest_blocks
        return preset_types(params.quant.preset or USUAL_PRESET, layout, tied, widest)

    def choices(self, params: Params, target: Target) -> Sequence[str]:
        preset = params.quant.preset
        return [preset] if preset in PLAIN_PRESETS and target.block else self.budget_types

    def shard_bytes(self, total: int) -> int:
        # Any two shards in a row overfill one.
        return SHARD_HEADER * (2 * total // LARGEST_FILE + 1) if total > LARGEST_FILE else 0

    def quantized_bytes(self, contents: Contents, target: Target, scheme: Scheme) -> int:
        block, block_bytes = GGML_SIZES[scheme.ggml_type(target.columns)]
        parts = _storage(contents.layout).parts.get(target.parameter, [target.size])
        return sum(aligned(count // block * block_bytes) for count in parts)

    def float_bytes(self, contents: Contents, key: str, shape: list[int], itemsize: int) -> int:
        storage = _storage(contents.layout)
        if key in contents.layout.carried:  # The outline has counted those that the file holds.
            return 0
        itemsize = 4 if key in storage.wide else itemsize
        return sum(
            aligned(count * itemsize) for count in storage.parts.get(key, [math.prod(shape)])
        )


def commands(file: str, projector: str | None, modelfile: str, chats: bool) -> str:
    """Return the commands that run a file, from its folder."""
    file = shlex.quote(file)
    lines = [f"llama-cli -m {file}" if chats else Gguf.example.format(file=file)]
    lines.append(f"ollama create my-model -f {shlex.quote(modelfile)}")
    if projector:
        seeing = f'--mmproj {shlex.quote(projector)} --image photo.jpg -p "What is this?"'
        lines.append(f"llama-mtmd-cli -m {file} {seeing}")
    return "\n".join(lines)


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def _storage(layout: Layout) -> Storage:
    return layout.storage.get("gguf") or Storage()


def _block(scheme: Scheme, columns: int) -> int:
    return GGML_SIZES[scheme.ggml_type(columns)][0]


def _may_train(key: str, contents: Contents) -> bool:
    train, target = contents.params.train, contents.layout.targets.get(key.rpartition(".")[0])
    # A method that rounds may yet turn out to take no step, which is known with the schemes.
    if not train.trains_anything or (train.traits.rounds and not contents.schemes):
        return False
    if target:
        return train.tunes_in_float if target.block else bool(train.parts & {"head", "embeddings"})
    return train.method == "full" or ("norms" in train.parts and bool(re.search(r"norm|\bln", key)))

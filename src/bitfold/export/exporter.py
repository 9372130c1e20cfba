"""The interface of an export. No torch import, so that a run is planned without it."""

import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from bitfold.config.jobs import Activations
from bitfold.config.layout import Layout, Outline, Storage, StoredDtype, Target
from bitfold.config.params import ExportParams, Params
from bitfold.config.solver import Budget, Schemes
from bitfold.files import Metrics
from bitfold.formats.scheme import TYPES, Scheme

if TYPE_CHECKING:
    from bitfold.checkpoint.standalone import Standalone

TRANSFORMERS_EXAMPLE = """from transformers import {auto}, AutoTokenizer

model = {auto}.from_pretrained(FOLDER)
tokenizer = AutoTokenizer.from_pretrained(FOLDER)"""

# A larger folder of safetensors comes in shards. transformers maps each whole, which Linux refuses
# for a file that is larger than the memory.
SHARD_BYTES = 10**10
PREAMBLE = 48  # bytes of a safetensors header's length, metadata and padding
WEIGHTS_CHECKED_AT_ONCE = 1 << 27  # in the blocks that transformers loads to check a folder


def stock_loading(layout: Layout, packed: bool) -> int:
    """Return the bytes that transformers takes for a part of a folder. It unpacks all experts."""
    by_block = Counter[str | None]()
    for target in layout.layers.values():
        by_block[target.block] += target.size * (8 if target.stacked_in else 1 if packed else 4)
    in_blocks = sum(target.size for target in layout.layers.values())
    part = max(*by_block.values(), 4 * min(WEIGHTS_CHECKED_AT_ONCE, in_blocks))
    return 6 * (layout.weights - in_blocks) + part


def entry_bytes(key: str, shape: list[int], file_bytes: int | None) -> int:
    """Return the most that a tensor's entry takes in the header of a safetensors file."""
    entry = {key: {"dtype": "BF16", "shape": shape, "data_offsets": [file_bytes] * 2}}
    return len(json.dumps(entry, separators=(",", ":"))) - 1


@dataclass(frozen=True)
class Contents:
    """What an export would have to hold."""

    params: Params
    layout: Layout
    schemes: Schemes = field(default_factory=dict)
    activations: Activations | None = None


@dataclass(frozen=True)
class ExportInput:
    final: "Standalone"
    layout: Layout
    settings: ExportParams = field(default_factory=ExportParams)
    # The checkpoints of train and fuse, which only an adapter needs.
    trained: Path | None = None
    fused: Path | None = None


@dataclass
class Widening:
    """Layers that a format stores in more bits than they have. No value changes."""

    layers: int = 0
    extra_bytes: int = 0
    reasons: set[str] = field(default_factory=set)

    def add(self, reason: str, extra_bytes: int) -> None:
        self.layers += 1
        self.extra_bytes += extra_bytes
        self.reasons.add(reason)

    def __str__(self) -> str:
        return (
            f"{self.layers} layers were widened without loss, at a cost of "
            f"{self.extra_bytes / 1e6:.1f} MB: {'; '.join(sorted(self.reasons))}."
        )


@dataclass
class Written:
    widening: Widening = field(default_factory=Widening)
    remarks: list[str] = field(default_factory=list)  # sentences on how runtimes will take the file
    metrics: Metrics = field(default_factory=dict)  # that only this format has


class Exporter(ABC):
    """All that is particular to one file format. The defaults are those of a format with no limits.

    A subclass imports torch only inside the methods that are given a model.
    """

    # For the model card: the Hub's name for the library, a sentence, and code with its language.
    library: ClassVar[str]
    advice: ClassVar[str]
    example: ClassVar[str]
    language: ClassVar[str] = "python"

    types: ClassVar[Collection[str]] = TYPES  # the named types that it holds
    holds_activations: ClassVar[bool] = False
    packs_embeddings: ClassVar[bool] = True
    always_packs_embeddings: ClassVar[bool] = False  # and the head, in the blocks' scheme
    is_adapter: ClassVar[bool] = False  # whether it holds what trained, and not the final model

    @abstractmethod
    def write(self, given: ExportInput, folder: Path) -> Written:
        """Write the model into an empty folder, a tensor at a time."""

    @abstractmethod
    def verify(self, given: ExportInput, folder: Path) -> float:
        """Read the folder with the format's own reader, and return its `weight_error`."""

    def example_for(self, folder: Path, chats: bool) -> str:
        return self.example

    def type_for(self, bits: float, group_size: object) -> str | None:
        """Return the named type that it takes in place of a uniform grid, as the first export."""
        return None

    def inspect(self, final: "Standalone", settings: ExportParams) -> Storage:
        """Return what the format asks of this model's layers, whatever their schemes."""
        return Storage()

    def way_around(self, params: Params) -> str:
        """Return what to add to the `obstacle` that `inspect` found."""
        return ""

    def obstacle(self, contents: Contents) -> str | None:
        """Return why the format cannot hold these contents exactly."""
        return None

    def check_as_first(self, contents: Contents) -> None:  # noqa: B027
        """Refuse contents that make sense only for a copy, and not for the file that ships."""

    def notes(self, contents: Contents, budget: Budget | None) -> list[str]:
        """Return what the user should know before the work."""
        return []

    def shared_schemes(self, layout: Layout) -> list[list[str]]:
        """Return the sets of layers that must have one scheme."""
        return []

    def float_type(self, layout: Layout) -> StoredDtype | None:
        """Return the type to which a runtime rounds the tensors that stay in float, if it does."""
        return None

    def has_integer_kernels(self, params: Params) -> bool:
        """Return whether a runtime will multiply the quantized inputs as integers."""
        return False

    def extra_memory(self, layout: Layout) -> int:
        """Return the bytes that checking the export takes, besides the packed model."""
        return 0

    def disk_bytes(self, layout: Layout, packed: float, trained: float) -> float:
        """Estimate the export's size, from that of the packed model and of what trained."""
        return packed


class SizedExporter(Exporter):
    """An export whose bytes are known before it is written, so that it can meet `quant.max_mb`.

    Each count is exact or a little too high, and never too low.
    """

    # The types that a budget chooses from, smallest first. With none, it chooses the bits.
    budget_types: ClassVar[Sequence[str]] = ()
    fuses_layers: ClassVar[bool] = False  # whether query, key and value need the same scheme

    @abstractmethod
    def outline(self, final: "Standalone", settings: ExportParams) -> Outline: ...

    @abstractmethod
    def quantized_bytes(self, contents: Contents, target: Target, scheme: Scheme) -> int: ...

    @abstractmethod
    def float_bytes(self, contents: Contents, key: str, shape: list[int], itemsize: int) -> int: ...

    def usual_types(self, params: Params, layout: Layout, tied: bool) -> dict[str, str]:
        """Return each matrix's type in the file whose size is the default, or the preset's."""
        raise NotImplementedError

    def choices(self, params: Params, target: Target) -> Sequence[str]:
        """Return those of `budget_types` that a matrix may get."""
        return self.budget_types

    def shard_bytes(self, total: int) -> int:
        """Return what it adds to split a model of `total` bytes into files."""
        return 0

    def activation_bytes(self, contents: Contents) -> int:
        return 0

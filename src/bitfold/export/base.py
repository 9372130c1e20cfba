"""What a writer is given and reports, and the comparison that every export must pass."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from bitfold.checkpoint.standalone import Standalone
from bitfold.config.layout import Layout
from bitfold.errors import BitfoldError, some


@dataclass(frozen=True)
class ExportInput:
    final: Standalone
    layout: Layout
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
            f"{self.extra_bytes / 1e6:.1f} MB: {'; '.join(sorted(self.reasons))}"
        )


@dataclass
class Written:
    widening: Widening = field(default_factory=Widening)
    remarks: list[str] = field(default_factory=list)  # sentences, on how runtimes will take it
    passes_vllm_rules: bool | None = None  # None: the format is not for vLLM

    @property
    def sentences(self) -> list[str]:
        return [f"{self.widening}."] * bool(self.widening.layers) + self.remarks


def check_carried(loaded: Mapping[str, Tensor], final: Standalone) -> None:
    """The tensors that transformers does not load must come back bit for bit."""

    def bits(tensor: Tensor) -> Tensor:
        return tensor.flatten().view(torch.uint8)

    for key, tensor in final.changes.carried.items():
        if key not in loaded or not bits(loaded[key]).equal(bits(tensor)):
            raise BitfoldError(f"the export loads back without the source's {key}")


def weight_error(loaded: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> float:
    """The largest difference. Anything but 0 is an error."""
    errors = {}
    for key, tensor in expected.items():
        found = loaded.get(key)
        if found is None or found.shape != tensor.shape:
            raise BitfoldError(f"the export loads back without {key}")
        errors[key] = float((found.float().cpu() - tensor.float().cpu()).abs_().max())
    if differing := [key for key, error in errors.items() if error != 0]:
        raise BitfoldError(
            f"the export loads back with other weights in {some(differing)}, "
            f"by up to {max(errors[key] for key in differing):.3g}"
        )
    return max(errors.values())

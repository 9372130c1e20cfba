"""Writing an export, loading it back, and comparing."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from bitfold.checkpoint.standalone import Standalone
from bitfold.console import notice
from bitfold.errors import BitfoldError, some
from bitfold.export.checksums import model_files, write_sums
from bitfold.export.exporter import ExportInput
from bitfold.export.table import exporter
from bitfold.files import Metrics
from bitfold.tensorfile import AnyTensor, bytes_of, loaded

COMPARED_AT_ONCE = 1 << 24  # weights


def export(given: ExportInput, name: str, folder: Path) -> tuple[Metrics, list[str]]:
    """Return the export's metrics, and the sentences that its user should know."""
    folder.mkdir(parents=True, exist_ok=True)
    written = exporter(name).write(given, folder)
    widening, remarks = written.widening, written.remarks
    if widening.layers:
        remarks = [str(widening), *remarks]
    for sentence in remarks:
        notice(f"{name}: {sentence}")
    error = exporter(name).verify(given, folder)
    metrics = {
        "bytes": sum(path.stat().st_size for path in model_files(folder)),
        "max_weight_error": error,
        "widened_layers": widening.layers,
        "widening_bytes": widening.extra_bytes,
        "sha256": write_sums(folder),
    }
    return metrics | written.metrics, remarks


def check_carried(found: Mapping[str, AnyTensor], final: Standalone) -> None:
    """Check that the tensors which transformers does not load came back bit for bit."""
    for key, tensor in final.changes.carried.items():
        if key not in found or bytes_of(loaded(found[key])) != bytes_of(loaded(tensor)):
            raise BitfoldError(f"the export loads back without the source's {key}")


def _gap(ours: Tensor, theirs: Tensor) -> Tensor:
    """Equal infinities have no gap."""
    return ours.new_zeros(()) if (ours == theirs).all() else (ours - theirs).abs_().max()


def weight_error(found: Mapping[str, Tensor], expected: Mapping[str, AnyTensor]) -> float:
    """Return the largest difference, and raise an error unless that is 0."""
    errors = {}
    for key, tensor in expected.items():
        read = found.get(key)
        if read is None or read.shape != tensor.shape:
            raise BitfoldError(f"the export loads back without {key}")
        count = 1 + read.numel() // COMPARED_AT_ONCE
        pairs = zip(
            *(torch.atleast_1d(t).chunk(count) for t in (read, loaded(tensor))), strict=True
        )
        gaps = [_gap(ours.cpu().float(), theirs.cpu()) for ours, theirs in pairs]
        errors[key] = float(torch.stack(gaps).max())
    if differing := [key for key, error in errors.items() if error != 0]:
        raise BitfoldError(
            f"the export loads back with other weights in {some(differing)}, "
            f"by up to {max(errors[key] for key in differing):.3g}"
        )
    return max(errors.values())

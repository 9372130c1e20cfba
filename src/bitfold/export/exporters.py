"""The table of exporters. rules.py says which weight formats each one takes."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from bitfold.checkpoint.standalone import Standalone
from bitfold.config.params import ExportFormat
from bitfold.console import notice
from bitfold.export.adapter import verify_adapter, write_adapter
from bitfold.export.base import ExportInput, Written, check_carried, weight_error
from bitfold.export.checksums import WEIGHTS, write_sums
from bitfold.export.compressed.write import write_compressed
from bitfold.export.gguf.model import write_gguf
from bitfold.export.gguf.verify import verify_gguf
from bitfold.export.transformers_folder import verify_folder, write_dense
from bitfold.files import Metrics
from bitfold.models.graph import Weights


@dataclass(frozen=True)
class Exporter:
    write: Callable[[ExportInput, Path], Written]
    verify: Callable[[ExportInput, Path], float]  # loads it back with the format's own reader


def _write_own(given: ExportInput, folder: Path) -> Written:
    given.final.save(folder)
    return Written()


def _verify_own(given: ExportInput, folder: Path) -> float:
    loaded = Standalone.load(folder, given.final.ref.trust_remote_code)
    check_carried(loaded.changes.carried, given.final)
    return weight_error(Weights(loaded.model), Weights(given.final.model))


EXPORTERS: dict[ExportFormat, Exporter] = {
    "compressed-tensors": Exporter(write_compressed, verify_folder),
    "dense": Exporter(write_dense, verify_folder),
    "gguf": Exporter(write_gguf, verify_gguf),
    "peft": Exporter(write_adapter, verify_adapter),
    "bitfold": Exporter(_write_own, _verify_own),
}


def export(given: ExportInput, name: ExportFormat, folder: Path) -> tuple[Metrics, list[str]]:
    """Its metrics, and what its user should know."""
    written = EXPORTERS[name].write(given, folder)
    for sentence in written.sentences:
        notice(f"{name}: {sentence}")
    error = EXPORTERS[name].verify(given, folder)
    files = [path for path in folder.iterdir() if path.suffix in WEIGHTS]
    metrics = {
        "bytes": sum(path.stat().st_size for path in files),
        "max_weight_error": error,
        "widened_layers": written.widening.layers,
        "widening_bytes": written.widening.extra_bytes,
        "sha256": write_sums(folder),
    }
    if written.passes_vllm_rules is not None:
        metrics["passes_vllm_rules"] = written.passes_vllm_rules
    return metrics, written.sentences

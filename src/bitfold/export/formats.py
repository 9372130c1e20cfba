"""The table of formats."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from bitfold.config.params import ExportFormat
from bitfold.console import notice
from bitfold.export.adapter import verify_adapter, write_adapter
from bitfold.export.checking import Widening, weight_error
from bitfold.export.compressed import write_compressed
from bitfold.export.gguf_model import verify_gguf, write_gguf
from bitfold.export.transformers_folder import verify_folder, write_dense
from bitfold.files import Metrics
from bitfold.models.structure import Weights
from bitfold.models.whole import Finished


@dataclass(frozen=True)
class Format:
    write: Callable[[Finished, Path], Widening]
    verify: Callable[[Finished, Path], float]  # loads it back with the format's own reader


def _write_own(finished: Finished, folder: Path) -> Widening:
    finished.save(folder)
    return Widening()


def _verify_own(finished: Finished, folder: Path) -> float:
    loaded = Finished.load(folder, finished.ref.trust_remote_code)
    return weight_error(Weights(loaded.model), Weights(finished.model))


FORMATS: dict[ExportFormat, Format] = {
    "compressed-tensors": Format(write_compressed, verify_folder),
    "dense": Format(write_dense, verify_folder),
    "gguf": Format(write_gguf, verify_gguf),
    "peft": Format(write_adapter, verify_adapter),
    "bitfold": Format(_write_own, _verify_own),
}


def export(finished: Finished, name: ExportFormat, folder: Path) -> tuple[Metrics, Widening]:
    widening = FORMATS[name].write(finished, folder)
    if widening.layers:
        notice(f"{name}: {widening}")
    error = FORMATS[name].verify(finished, folder)
    files = [path for path in folder.iterdir() if path.suffix in (".safetensors", ".gguf")]
    metrics = {
        "bytes": sum(path.stat().st_size for path in files),
        "max_weight_error": error,
        "widened_layers": widening.layers,
        "widening_bytes": widening.extra_bytes,
    }
    return metrics, widening

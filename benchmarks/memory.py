"""Peak memory on random models of real width, beside its estimate: python -m benchmarks.memory"""

import argparse
import shutil
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.project import Project
from benchmarks.random_models import layout_of, random_model
from benchmarks.tables import Measurements, publish
from bitfold.config.reading import nested, parse_params
from bitfold.devices import Hardware, best_device, has_bfloat16, traits
from bitfold.machine import prepare_process
from bitfold.plan.defaults import with_method
from bitfold.plan.memory import Estimate
from bitfold.plan.schemes import choose_schemes

# Memory follows the size of a batch, and not the amount of text.
BRIEFLY = {
    "perplexity": {"max_windows": 1, "chat": {"answers": 2, "max_new_tokens": 4, "long_len": None}},
    "perplexity.chat.must_end": False,
    "lm_eval.tasks": [],
}
# A few blocks would fit in float32, and be held so. The whole model is read at each use.
AS_IF_TOO_LARGE = """
from bitfold.machine import prepare_process
prepare_process(10**9)
import bitfold.models.lazy
bitfold.models.lazy.SHARE_FOR_WEIGHTS = 0
import bitfold.evaluation.samples
bitfold.evaluation.samples.NEW_TOKENS = 2
"""
STAGES = "resolve", "tokenize", "baseline", "calibrate", "ptq", "perplexity", "export"
EXPORTS = "gguf", "compressed-tensors"
DEPTHS = {"8B": (1, 2), "30B-A3B": (1, 2), "32B": (1,)}
GPU_GB = {"8B": 16, "30B-A3B": 16, "32B": 24}
# The allocator refuses more, so a stage that ends has kept within it.
ON_A_SMALL_GPU = """
import torch
from bitfold.devices import CUDA_CONTEXT_BYTES
total = torch.cuda.get_device_properties(0).total_memory
torch.cuda.set_per_process_memory_fraction(({gb}e9 - CUDA_CONTEXT_BYTES) / total)
"""
Q4_K_M = 0.61  # bytes a weight, roughly


def on_gpu() -> bool:
    return best_device().type == "cuda"


def settings_for(size: str) -> dict[str, Any]:
    """Two batches of text, on a GPU of the size that the model is meant to fit."""
    tokens = {"calibrate.tokens": 2 * traits(best_device()).tokens_per_batch}
    return BRIEFLY | tokens | ({"resources.gpu_gb": GPU_GB[size]} if on_gpu() else {})


def estimate(size: str, depth: int | None, export: str) -> dict[str, float]:
    layout, settings = layout_of(size, depth), {"export.formats": [export]}
    if export == "gguf":
        settings["quant.max_mb"] = Q4_K_M * layout.weights / 1e6
    params = with_method(parse_params(nested(settings_for(size) | settings)))
    device = best_device()
    hardware = Hardware(device.type, GPU_GB[size] * 1e9 * on_gpu(), has_bfloat16(device))
    needs = Estimate(params, layout, choose_schemes(params, layout, tied=False), hardware)
    hosts = {stage: needs.host(stage, need) for stage, need in needs.stages().items()}
    gpu = max(need.device for need in needs.stages().values()) if on_gpu() else 0
    return hosts | {"gpu": gpu, "disk": needs.disk(cached=False)}


@contextmanager
def watching_disk(folder: Path) -> Iterator[list[int]]:
    """Yield a list that gets the folder's bytes twice a second."""
    sizes, done = [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.5):
            with suppress(FileNotFoundError):
                sizes.append(sum(file.stat().st_size for file in folder.rglob("*")))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield sizes
    finally:
        done.set()


def measure(work: Path, size: str, depth: int) -> dict[str, dict[str, int]]:
    """The second export uses the text and the statistics of the first."""
    model = random_model(size, work, depth)
    settings, peaks = settings_for(size) | {"model.name": str(model)}, {}
    project = Project(work / f"project-{size}-{depth}", settings)
    project.prelude = AS_IF_TOO_LARGE + ON_A_SMALL_GPU.format(gb=GPU_GB[size]) * on_gpu()
    for export in EXPORTS:
        with watching_disk(project.folder) as sizes:
            project.run({"export.formats": [export]}, "export", STAGES)
        timings = {stage: project.timing(stage) for stage in STAGES}
        peaks[export] = {stage: timing["peak_memory_bytes"] for stage, timing in timings.items()}
        peaks[export]["gpu"] = max(t.get("peak_gpu_memory_bytes", 0) for t in timings.values())
        peaks[export]["disk"] = max(sizes)
        for stage in "ptq", "export":
            shutil.rmtree(project.artifact(stage))
    for folder in project.folder, model:
        shutil.rmtree(folder)
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/memory"))
    parser.add_argument("--sizes", nargs="+", choices=GPU_GB, default=list(GPU_GB))
    options = parser.parse_args()
    work, rows = options.work.resolve(), []
    prepare_process(weights=10**9)
    kept = Measurements(work)
    for size in options.sizes:
        runs = {d: kept.get(f"{size}, {d}", partial(measure, work, size, d)) for d in DEPTHS[size]}
        for export in EXPORTS:
            for depth, peaks in runs.items():
                rows.append([size, export, str(depth), *_cells(peaks[export])])
            rows.append(["", "", f"{depth}, estimated", *_cells(estimate(size, depth, export))])
    header = ["Widths", "Export", "Blocks", *STAGES, "GPU", "Disk"]
    publish("gpu-memory" if on_gpu() else "memory", header, rows)


def _cells(amounts: Mapping[str, float]) -> list[str]:
    keys = *STAGES, "gpu", "disk"
    return [f"{amounts[key] / 1e9:.1f}" if amounts.get(key) else "" for key in keys]


if __name__ == "__main__":
    main()

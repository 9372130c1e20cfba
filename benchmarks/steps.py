"""Time and memory of a training step on a random model of real size: python -m benchmarks.steps"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.memory import needs
from benchmarks.project import Project
from benchmarks.random_models import random_model
from benchmarks.tables import Measurements, publish
from bitfold.machine import prepare_process

RUNS = [
    *(("1.1B", method) for method in ("full", "lora", "sparse", "qat", "lr_qat")),
    ("7B", "lr_qat"),
]
SETTINGS = {
    "data.seq_len": 1024,
    "quant.group_size": 128,
    "calibrate": {"init": "rtn", "importance": "random"},
    "train": {"steps": 8, "batch_size": 2, "validation_rows": 1, "validate_every": 8, "loss": "ce"},
    "lm_eval.tasks": [],
}


def changes(size: str, method: str) -> dict[str, Any]:
    return {"train.method": method, "train.gradient_checkpointing": size == "7B"}


def measure(project: Project, size: str, method: str) -> dict[str, Any]:
    model = str(random_model(size, project.folder))
    project.run(changes(size, method) | {"model.name": model}, "train", alone=["train"])
    return project.timing("train") | {"trained": project.metrics("train")["trainable_parameters"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/steps"))
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    prepare_process()
    project, kept, cells = Project(options.work, SETTINGS), Measurements(options.work), []
    for size, method in RUNS:
        found = kept.get(f"{size}, {method}", partial(measure, project, size, method))
        estimate = needs(size, True, SETTINGS, changes(size, method)).stages()["train"].device
        trained, seconds = f"{found['trained'] / 1e6:,.0f}", f"{found['step_seconds']:.2f}"
        memory = (f"{amount / 1e9:.1f}" for amount in (found["peak_gpu_memory_bytes"], estimate))
        cells.append([size, method, trained, seconds, *memory])
    header = ["Model", "Method", "Trained, millions", "Seconds a step", "GPU GB", "Estimated GB"]
    publish("steps", header, cells)


if __name__ == "__main__":
    main()

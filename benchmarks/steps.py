"""Time and memory of a training step on a random model of real size: python -m benchmarks.steps"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.project import Project
from benchmarks.tables import Rows, publish
from bitfold.models.loading import best_device
from bitfold.pipeline import prepare_process
from tests.tiny import make_tokenizer

SIZES = {
    "1.1B": {
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 22,
        "num_key_value_heads": 4,
    },
    "7B": {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32},
}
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


def random_model(size: str, work: Path) -> Path:
    folder = work / size
    if not folder.exists():
        with best_device():
            model = AutoModelForCausalLM.from_config(
                LlamaConfig(**SIZES[size]), dtype=torch.bfloat16
            )
        model.save_pretrained(folder)
        make_tokenizer().save_pretrained(folder)
    return folder


def measure(project: Project, size: str, method: str) -> dict[str, Any]:
    model = str(random_model(size, project.folder))
    changes = {
        "model.name": model,
        "train.method": method,
        "train.gradient_checkpointing": size == "7B",
    }
    project.run(changes, "train", alone="train")
    return project.timing("train") | {"trained": project.metrics("train")["trainable_parameters"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/steps"))
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    prepare_process()
    project, kept, cells = Project(options.work, SETTINGS), Rows(options.work), []
    for size, method in RUNS:
        found = kept.get(f"{size}, {method}", partial(measure, project, size, method))
        memory = [
            f"{found[key] / 1e9:.1f}" for key in ("peak_gpu_memory_bytes", "peak_memory_bytes")
        ]
        cells.append(
            [
                size,
                method,
                f"{found['trained'] / 1e6:,.0f}",
                f"{found['step_seconds']:.2f}",
                *memory,
            ]
        )
    header = ["Model", "Method", "Trained weights, millions", "Seconds a step", "GPU GB", "Host GB"]
    publish("steps", header, cells)


if __name__ == "__main__":
    main()

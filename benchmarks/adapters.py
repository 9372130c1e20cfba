"""Sylva's masks, random masks and LoRA, on two tasks: python -m benchmarks.adapters"""

import argparse
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.project import Project
from benchmarks.tables import Measurements, publish, source
from benchmarks.trials import SEEDS, spread
from bitfold.data.readers import Reading, read_source
from bitfold.files import write_json_lines
from bitfold.machine import prepare_process
from bitfold.run.resolve.sources import resolve_sources

HELD_OUT, TRAINED_ON = 24, 976
RANKS = {0.95: 17, 0.99: 4}  # for each sparsity, the LoRA with about as many weights
HEADER = [
    "Task",
    "Sparsity",
    "Original",
    "Sylva's masks",
    "Random masks",
    "LoRA",
    "Weights, millions",
]


def methods(sparsity: float) -> dict[str, dict[str, Any]]:
    sparse = {"train.method": "sparse", "calibrate.sparsity": sparsity}
    return {
        "Sylva": sparse,
        "random": sparse | {"calibrate.importance": "random"},
        "LoRA": {"train.method": "lora", "train.rank": RANKS[sparsity]},
    }


def each_seed(
    project: Project, kept: Measurements, name: str, settings: dict[str, Any]
) -> list[dict[str, Any]]:
    def measure(seed: int) -> dict[str, Any]:
        return dict(project.run(settings | {"seed": seed}, "train").metrics("train"))

    return [kept.get(f"{name}, {seed}", partial(measure, seed)) for seed in SEEDS]


def split(entry: str, folder: Path) -> dict[str, Any]:
    """Every seed validates on the same rows: the first ones, which none trains on."""
    workspace = Project(folder, {}).workspace
    (found,) = resolve_sources(entry, "--data", "train", workspace)
    held_out = folder.resolve() / "validation.jsonl"
    write_json_lines(
        held_out, (row.values for row in islice(read_source(found, Reading()), HELD_OUT))
    )
    rows = list(range(HELD_OUT, HELD_OUT + TRAINED_ON))
    return {"train": entry, "validation": str(held_out), "rows": rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="hub:databricks/databricks-dolly-15k")
    parser.add_argument("--work", type=Path, default=Path("runs/adapters"))
    options = parser.parse_args()
    prepare_process()
    rows = []
    for task, entry in {"last letters": "builtin:last-letters", "Dolly": options.data}.items():
        folder = options.work / task.replace(" ", "-")
        settings = {
            "data": split(source(entry), folder),
            "train": {"steps": 12, "validate_every": 12, "validation_rows": None},
            "calibrate.samples": 16,
        }
        project, kept = Project(folder, settings), Measurements(folder)
        for sparsity in RANKS:
            found = [
                each_seed(project, kept, f"{name}, {sparsity}", own)
                for name, own in methods(sparsity).items()
            ]
            sizes = " / ".join(f"{runs[0]['trainable_parameters'] / 1e6:.1f}" for runs in found[1:])
            start = f"{found[0][0]['initial_loss']:.3f}"
            losses = (spread(runs, "loss") for runs in found)
            rows.append([task, f"{sparsity:.0%}", start, *losses, sizes])
    publish("adapters", HEADER, rows)


if __name__ == "__main__":
    main()

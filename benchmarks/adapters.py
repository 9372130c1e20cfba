"""Sylva's masks, random masks and LoRA on Dolly: python -m benchmarks.adapters"""

import argparse
import statistics
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.project import Project
from benchmarks.tables import Measurements, publish, source
from bitfold.data.readers import Reading, read_source
from bitfold.files import write_json_lines
from bitfold.machine import prepare_process
from bitfold.run.resolve.sources import resolve_sources

SEEDS = (0, 1, 2)
HELD_OUT, TRAINED_ON = 24, 976
METHODS = {
    "Sylva masks, 95%": {"train.method": "sparse"},
    "random masks, 95%": {"train.method": "sparse", "calibrate.importance": "random"},
    "LoRA, rank 17": {"train.method": "lora", "train.rank": 17},
}


def measure(project: Project, settings: dict[str, Any]) -> dict[str, Any]:
    return dict(project.run(settings, "train").metrics("train"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="hub:databricks/databricks-dolly-15k")
    parser.add_argument("--work", type=Path, default=Path("runs/adapters"))
    options = parser.parse_args()
    prepare_process()
    # Every seed validates on the same rows: the first ones, which none trains on.
    held_out = options.work.resolve() / "validation.jsonl"
    workspace = Project(options.work, {}).workspace
    (dolly,) = resolve_sources(source(options.data), "--data", "train", workspace)
    write_json_lines(
        held_out, (row.values for row in islice(read_source(dolly, Reading()), HELD_OUT))
    )
    rows = list(range(HELD_OUT, HELD_OUT + TRAINED_ON))
    settings = {
        "data": {"train": source(options.data), "validation": str(held_out), "rows": rows},
        "train": {"steps": 12, "validate_every": 12, "validation_rows": None},
        "calibrate.samples": 16,
    }
    project, kept, cells = Project(options.work, settings), Measurements(options.work), []
    for name, method in METHODS.items():
        runs = [
            kept.get(f"{name}, {s}", partial(measure, project, method | {"seed": s})) for s in SEEDS
        ]
        losses = [run["loss"] for run in runs]
        spread = f"{statistics.mean(losses):.3f} ± {statistics.stdev(losses):.3f}"
        cells.append([name, f"{runs[0]['trainable_parameters']:,}", spread])
    cells.insert(0, ["original", "", f"{runs[0]['initial_loss']:.3f}"])
    publish("adapters", ["Method", "Trained weights", "Validation loss"], cells)


if __name__ == "__main__":
    main()

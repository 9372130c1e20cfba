"""Coin-flip students before and after quantization: python -m benchmarks.students"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.project import ROOT, Project
from benchmarks.tables import Measurements, publish
from bitfold.config.reading import read_yaml
from bitfold.machine import prepare_process

RECIPES = ("coin-flip", "coin-flip-t5")


def measure(work: Path, recipe: str) -> dict[str, Any]:
    project = Project(work / recipe, read_yaml(ROOT / f"recipes/{recipe}.yaml"))
    accuracy = {
        f"{bits}": project.run({"quant.bits": bits}, "answers").metrics("answers")["accuracy"]
        for bits in (16, 4)
    }
    original = project.run(until="export").metrics("baseline")["answers"]["accuracy"]
    return accuracy | {"original": original, "steps": project.metrics("train")["steps"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/students"))
    work = parser.parse_args().work
    prepare_process()
    kept, cells = Measurements(work), []
    for recipe in RECIPES:
        found = kept.get(recipe, partial(measure, work, recipe))
        cells.append(
            [recipe, str(found["steps"]), *(f"{found[k]:.1%}" for k in ("original", "16", "4"))]
        )
    publish("students", ["Recipe", "Steps", "Original", "Trained, float", "Trained, 4 bits"], cells)


if __name__ == "__main__":
    main()

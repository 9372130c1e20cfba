"""Students of the coin-flip task: the recipes, and ways to learn from few rows: make students"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.project import Project
from benchmarks.tables import Measurements, publish
from benchmarks.trials import Trials, recipe, spread
from bitfold.machine import prepare_process

RECIPES = ("coin-flip", "coin-flip-t5")


def measure(work: Path, name: str) -> dict[str, Any]:
    project = Project(work / name, recipe(name))
    accuracy = {
        f"{bits}": project.run({"quant.bits": bits}, "answers").metrics("answers")["accuracy"]
        for bits in (16, 4)
    }
    original = project.run(until="export").metrics("baseline")["answers"]["accuracy"]
    return accuracy | {"original": original, "steps": project.metrics("train")["steps"]}


def recipes(work: Path) -> None:
    kept, cells = Measurements(work), []
    for name in RECIPES:
        found = kept.get(name, partial(measure, work, name))
        cells.append(
            [name, str(found["steps"]), *(f"{found[k]:.1%}" for k in ("original", "16", "4"))]
        )
    publish("students", ["Recipe", "Steps", "Original", "Trained, float", "Trained, 4 bits"], cells)


def few_rows(work: Path) -> None:
    """SAM and noise stability take the learning rate that is best without them."""
    data = {"data.rows": list(range(64)), "data.validation": "builtin:coin-flip"}
    short = {"train.steps": 96, "train.validation_rows": 32, "quant.bits": 16}
    trials, rows = Trials(work / "few-rows", recipe("coin-flip") | data | short), []
    answers = {"data.preset": "answer_only"}
    chains = {"train.lr": trials.best_rate({}, 1.5e-3, "train")}
    ways = {
        "answers only": answers | {"train.lr": trials.best_rate(answers, 1.5e-3, "train")},
        "chains of thought": chains,
        "chains, with SAM": chains | recipe("sam"),
        "chains, with noise stability": chains | recipe("nso"),
    }
    for name, settings in ways.items():
        runs = trials.over_seeds(settings, "answers")
        loss = "" if answers.keys() & settings else spread(runs, "train.loss")
        rows.append(
            [name, f"{settings['train.lr']:g}", spread(runs, "answers.accuracy", ".0%"), loss]
        )
    publish("few rows", ["Training", "Learning rate", "Accuracy", "Validation loss"], rows)


def main() -> None:
    tables = {"recipes": recipes, "few-rows": few_rows}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--work", type=Path, default=Path("runs/students"))
    options = parser.parse_args()
    prepare_process()
    for name in options.tables:
        tables[name](options.work)


if __name__ == "__main__":
    main()

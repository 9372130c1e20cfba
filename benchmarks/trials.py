"""Training runs that are compared: each method at its best learning rate, over several seeds."""

import json
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.project import ROOT, Project, upstream
from benchmarks.tables import Measurements
from bitfold.config.reading import flatten, read_yaml

Settings = dict[str, Any]  # by dotted key
Figures = dict[str, float]

MODEL = "EleutherAI/pythia-70m"
SEEDS = 0, 1, 2
RATE_STEP = 3  # between the learning rates that are tried
ROWS = 400  # of GSM8K
FIGURES = (
    *(f"train.{key}" for key in ("loss", "tokens", "steps", "trainable_parameters")),
    *(f"perplexity.{key}" for key in ("perplexity", "kl", "extra.general.perplexity")),
    *("baseline.perplexity", "fuse.codes_moved", "answers.accuracy"),
)


def recipe(name: str) -> Settings:
    return flatten(read_yaml(ROOT / f"recipes/{name}.yaml"))


def gsm8k(folder: Path | None) -> Settings:
    """Train on the first problems, of which a tenth validate, and test on 64 others."""
    files = {
        f"data.{split}": str(folder.resolve() / f"{split}.jsonl")
        if folder
        else f"hub:openai/gsm8k:main:{split}"
        for split in ("train", "test")
    }
    rows = {"data.rows": list(range(ROWS)), "data.validation_fraction": 0.1}
    return files | rows | {"perplexity.max_windows": 64}


class Trials:
    def __init__(self, folder: Path, settings: Settings) -> None:
        common = {"model.name": MODEL, "lm_eval.tasks": [], "train.validation_rows": 32}
        self.project = Project(folder, common | {"export.formats": []} | settings)
        self._kept = Measurements(folder)

    def run(self, settings: Settings, until: str = "perplexity") -> Figures:
        def measure() -> Figures:
            project, stages = self.project.run(settings, until), upstream(until)[1:]
            found = flatten(project.workspace.read_metrics(*stages))
            seconds = {"train.seconds": project.timing("train")["seconds"]}
            return {key: found[key] for key in FIGURES if key in found} | seconds

        key = json.dumps([self.project.settings | settings, until], sort_keys=True)
        return dict(self._kept.get(key, measure))

    def best_rate(self, settings: Settings, first: float, until: str = "perplexity") -> float:
        """Return a learning rate whose validation loss is lower than both its neighbours'."""

        def rate(power: int) -> float:
            return float(f"{first * RATE_STEP**power:.2g}")

        def loss(power: int) -> float:
            return self.run(settings | {"train.lr": rate(power), "seed": 0}, until)["train.loss"]

        best = 0
        for direction in 1, -1:
            while loss(best + direction) < loss(best):
                best += direction
        return rate(best)

    def over_seeds(self, settings: Settings, until: str = "perplexity") -> list[Figures]:
        return [self.run(settings | {"seed": seed}, until) for seed in SEEDS]


def spread(runs: Iterable[Figures], figure: str, pattern: str = ".3f") -> str:
    """Return the mean and the standard deviation."""
    values = [run[figure] for run in runs]
    return f"{statistics.mean(values):{pattern}} ± {statistics.stdev(values):{pattern}}"

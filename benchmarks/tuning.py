"""Ways to tune a model and quantize it, and Sylva beside LoRA: make tuning"""

import argparse
from pathlib import Path

from benchmarks.tables import publish
from benchmarks.trials import MODEL, ROWS, Figures, Settings, Trials, gsm8k, spread
from bitfold.config.params import ModelParams
from bitfold.machine import prepare_process
from bitfold.run.resolve.sources import resolve_model

STEPS, TIMED_STEPS = 96, 16  # LoRA's, and those that show another method's speed
SECOND_MODEL, SECOND_STEPS = "HuggingFaceTB/SmolLM2-135M", 32  # LR-QAT's, beside 48 of LoRA
BRIEFLY = {"calibrate.tokens": 16384, "ptq.score_tuned": False}
HEADER = ["Way", "Learning rate", "Steps", "Seconds", "GSM8K", "General text"]
SPARSITY = 0.95
LORA, QLORA = {"train.method": "lora"}, {"train.method": "qlora"}
LR_QAT = {"train.method": "lr_qat", "train.loss": "ce"}


def in_equal_time(trials: Trials, method: Settings) -> int:
    """Return how many of its steps take as long as LoRA's do."""

    def seconds(settings: Settings) -> float:
        first, last = (
            trials.run(settings | {"train.steps": steps, "train.validate_every": steps}, "train")
            for steps in (1, 1 + TIMED_STEPS)
        )
        return last["train.seconds"] - first["train.seconds"]

    return round(STEPS * seconds(LORA) / seconds(method))


def tuned_in_float(trials: Trials, settings: Settings) -> tuple[str, Figures]:
    folder, dense = trials.project.folder / "tuned", {"quant.bits": 16, "export.formats": ["dense"]}
    figures = trials.run(settings | dense)
    if not folder.exists():
        trials.project.run(settings | dense, "export").artifact("export/dense").rename(folder)
    return str(folder), figures


def ways(work: Path, data: Settings) -> None:
    trials = Trials(work, data | BRIEFLY)
    lora = LORA | {"train.steps": STEPS}
    lora["train.lr"] = trials.best_rate(lora, 1e-3, "train")
    qlora = lora | QLORA | {"train.steps": in_equal_time(trials, QLORA)}
    qat = LR_QAT | {"train.steps": in_equal_time(trials, LR_QAT)}
    half, first_half = tuned_in_float(trials, lora | {"train.steps": STEPS // 2})
    both = qat | {"model.name": half, "train.steps": qat["train.steps"] // 2}
    both["data.rows"] = list(range(ROWS, 2 * ROWS))  # No way meets a row twice.

    def at_best_rate(settings: Settings) -> Settings:
        """A rate in grid steps suits one width and one start."""
        return settings | {"train.lr": trials.best_rate(settings, 9e-3), "seed": 0}

    rows = []
    for bits in 4, 3, 2:
        size = {"quant.bits": bits}
        compared = {
            "LoRA, then the solver": (lora | size, {}),
            "QLoRA, then the solver": (qlora | size, {}),
            "the solver, then LR-QAT": (at_best_rate(qat | size), {}),
            "LoRA, the solver, then LR-QAT": (at_best_rate(both | size), first_half),
        }
        for name, (settings, earlier) in compared.items():
            parts = [part for part in (earlier, trials.run(settings)) if part]
            rows.append([f"{bits}", name, *cells(settings["train.lr"], parts)])
    publish("tuning", ["Bits", *HEADER], rows)


def second_model(work: Path, data: Settings) -> None:
    """The two best ways again, at 4 bits and in half the steps."""
    trials = Trials(work, data | BRIEFLY | {"model.name": SECOND_MODEL, "quant.bits": 4})
    compared = {
        "LoRA, then the solver": (LORA | {"train.steps": STEPS // 2}, 1e-3),
        "the solver, then LR-QAT": (LR_QAT | {"train.steps": SECOND_STEPS}, 9e-3),
    }
    rows = []
    for name, (settings, first) in compared.items():
        settings = settings | {"train.validate_every": settings["train.steps"], "seed": 0}
        settings["train.lr"] = trials.best_rate(settings, first, "train")
        rows.append([name, *cells(settings["train.lr"], [trials.run(settings)])])
    publish("second model", HEADER, rows)


def cells(rate: float, parts: list[Figures]) -> list[str]:
    """`parts` are runs that follow one another."""
    steps = " + ".join(f"{part['train.steps']}" for part in parts)
    seconds = sum(part["train.seconds"] for part in parts)
    scores = (parts[-1][f"perplexity.{key}perplexity"] for key in ("", "extra.general."))
    return [f"{rate:g}", steps, f"{seconds:.0f}", *(f"{score:.2f}" for score in scores)]


def sylva(work: Path, data: Settings) -> None:
    """LoRA gets the rank that trains as many weights as the masks do."""
    trials = Trials(work, data | {"quant.bits": 16, "train.epochs": 1})
    layers = resolve_model(ModelParams(name=MODEL), trials.project.workspace)[1].layers.values()
    rank = (1 - SPARSITY) * sum(t.size for t in layers) / sum(t.rows + t.columns for t in layers)
    sparse = {"train.method": "sparse", "calibrate.sparsity": SPARSITY}
    methods = {
        "Sylva's masks": sparse,
        "random masks": sparse | {"calibrate.importance": "random"},
        f"LoRA of rank {round(rank)}": {"train.method": "lora", "train.rank": round(rank)},
    }
    rows = []
    for name, settings in methods.items():
        rate = trials.best_rate(settings, 1e-3)
        runs = trials.over_seeds(settings | {"train.lr": rate})
        weights = f"{runs[0]['train.trainable_parameters']:,}"
        rows.append([name, weights, f"{rate:g}", spread(runs, "perplexity.perplexity", ".2f")])
    rows.insert(0, ["the original", "", "", f"{runs[0]['baseline.perplexity']:.2f}"])
    publish("sylva", ["Method", "Trained weights", "Learning rate", "Perplexity"], rows)


def main() -> None:
    tables = {"ways": ways, "second-model": second_model, "sylva": sylva}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--gsm8k", type=Path, help="a folder with train.jsonl and test.jsonl")
    parser.add_argument("--work", type=Path, default=Path("runs/tuning"))
    options = parser.parse_args()
    prepare_process()
    for name in options.tables:
        tables[name](options.work / name, gsm8k(options.gsm8k))


if __name__ == "__main__":
    main()

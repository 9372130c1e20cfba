"""Peak memory on random models of real width, beside its estimate: python -m benchmarks.memory"""

import argparse
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.project import ROOT, Project
from benchmarks.random_models import layout_of, random_model
from benchmarks.tables import Measurements, publish
from bitfold.config.reading import nested, overlay, parse_params, read_yaml
from bitfold.files import write_json
from bitfold.machine import prepare_process
from bitfold.plan.memory import Estimate
from bitfold.plan.schemes import make_plan

Settings = dict[str, Any]

BRIEFLY = {
    "data.seq_len": 256,
    "calibrate.samples": 4,  # one whole batch
    # The second step is the first with the optimizer's state in memory.
    "train": {"steps": 2, "validation_rows": 1, "validate_every": 2},
    "perplexity": {"seq_len": 64, "max_windows": 1},
    "lm_eval.tasks": [],
}
BEST = read_yaml(ROOT / "recipes/best.yaml")
STAGES = "calibrate", "train", "fuse", "export"
SHAPES = ("1.1B", 2), ("1.1B", 4), ("1.1B", 24), ("7B", 1), ("7B", 3)
TUNED = {"lora": 24, "sparse": 24, "full": 4}  # the blocks of each method's 1.1B model
TUNING = {"data.seq_len": 32, "quant.bits": 16, "train.batch_size": 2, "train.precision": "float32"}
PAPER = {
    "data.seq_len": 1024,
    "quant.group_size": 128,
    "train": {"batch_size": 2, "gradient_checkpointing": True},
}


def merged(*settings: Settings) -> Settings:
    values: Settings = {}
    for more in settings:
        overlay(values, nested(more))
    return values


def needs(size: str, on_gpu: bool, *settings: Settings, depth: int | None = None) -> Estimate:
    params, layout = parse_params(merged(*settings)), layout_of(size, depth)
    return Estimate(params, layout, make_plan(params, layout, False), on_gpu)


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


def measure_best(work: Path, size: str, depth: int) -> dict[str, int]:
    model = {"model.name": str(random_model(size, work, depth))}
    project = Project(work / "project", merged(BEST, BRIEFLY, model))
    with watching_disk(project.folder) as sizes:
        project.run(until="export", alone=(*STAGES, "baseline", "perplexity"))
    found = {stage: project.timing(stage)["peak_memory_bytes"] for stage in STAGES}
    shutil.rmtree(project.folder)
    return found | {"disk": max(sizes)}


def measure_scoring(work: Path) -> int:
    """The larger of `baseline` and `perplexity`, which would use more if they were allowed it."""
    settings = {"model.name": str(random_model("1.1B", work, 24)), "resources.memory_gb": 4}
    rounded = {"train.method": "none", "ptq.method": "rtn", "perplexity.seq_len": 512}
    project, stages = (
        Project(work / "project", merged(BRIEFLY, settings, rounded)),
        ("baseline", "perplexity"),
    )
    project.run(until="perplexity", alone=stages)
    found = max(project.timing(stage)["peak_memory_bytes"] for stage in stages)
    shutil.rmtree(project.folder)
    return int(found)


def tabulate_best(work: Path, kept: Measurements) -> None:
    def row(label: list[str], found: dict[str, float], estimate: Estimate) -> list[str]:
        expected = [*map(estimate.host, STAGES), estimate.disk(cached=False)]
        pairs = zip(found.values(), expected, strict=True)
        return [*label, *(f"{ours / 1e9:.2f} ({own / 1e9:.2f})" for ours, own in pairs)]

    cells, found = [], []
    for size, depth in SHAPES:
        found.append(kept.get(f"best, {size}, {depth}", partial(measure_best, work, size, depth)))
        cells.append(
            row([size, str(depth)], found[-1], needs(size, False, BEST, BRIEFLY, depth=depth))
        )
    for size in ("1.1B", "7B"):  # with all the recipe's samples and steps
        whole = needs(size, False, BEST)
        amounts = (*map(whole.host, STAGES), whole.disk(cached=False))
        cells.append([size, "all, not run", *(f"({amount / 1e9:.2f})" for amount in amounts)])
    publish("memory", ["Widths", "Blocks", *STAGES, "Disk"], cells)


def measure_tuning(work: Path, method: str, more: Settings) -> int:
    model = {"model.name": str(random_model("1.1B", work, TUNED[method]))}
    method_keys = {"train.method": method, "calibrate.importance": "random", "train.loss": "ce"}
    project = Project(work / "project", merged(BRIEFLY, TUNING, model, method_keys, more))
    timing = project.run(until="train", alone=["train"]).timing("train")
    shutil.rmtree(project.folder)
    return int(timing.get("worker_peak_memory_bytes", timing["peak_memory_bytes"]))


def tabulate_tuning(work: Path, kept: Measurements) -> None:
    write_json(work / "fsdp.yaml", {"distributed_type": "FSDP", "num_processes": 2})
    worlds = {"one": {}, "two": {"train.accelerate_config": str(work / "fsdp.yaml")}}
    cells = []
    for method, depth in TUNED.items():
        one, two = (
            kept.get(f"{method}, {name}", partial(measure_tuning, work, method, more))
            for name, more in worlds.items()
        )
        cells.append(
            [method, str(depth), f"{one / 1e9:.2f}", f"{two / 1e9:.2f}", f"{two / one:.2f}"]
        )
    publish(
        "sharding", ["Method", "Blocks", "One process, GB", "The larger of two", "Ratio"], cells
    )


def predictions(sharded: Path) -> list[list[str]]:
    write_json(sharded, {"distributed_type": "FSDP", "num_processes": 8})
    eight = {"train": {"accelerate_config": str(sharded), "batch_size": 16}}
    cells = []
    for size, method, gpus in (
        *(("7B", method, 1) for method in ("lr_qat", "lora", "qlora", "qat")),
        ("7B", "qat", 8),
        *(("70B", "lr_qat", gpus) for gpus in (1, 8)),
    ):
        found = needs(size, True, PAPER, {"train.method": method}, eight if gpus > 1 else {})
        stages = found.stages()
        solving = stages.get("calibrate") or stages["ptq"]
        amounts = solving.device, stages["train"].device, max(map(found.host, stages)), found.disk()
        cells.append([size, method, str(gpus), *(f"{amount / 1e9:,.0f}" for amount in amounts)])
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/memory"))
    work = parser.parse_args().work.resolve()
    prepare_process(weights=10**9)
    kept = Measurements(work)
    tabulate_best(work, kept)
    scoring = kept.get("scoring", partial(measure_scoring, work))
    publish(
        "allowed",
        ["Widths", "Blocks", "Allowed, GB", "Peak"],
        [["1.1B", "24", "4", f"{scoring / 1e9:.2f}"]],
    )
    tabulate_tuning(work, kept)
    with tempfile.TemporaryDirectory() as folder:
        header = ["Model", "Method", "GPUs", "GPTQ, GPU GB", "Training, GB a GPU", "Host GB"]
        publish("predictions", [*header, "Disk GB"], predictions(Path(folder) / "fsdp.yaml"))


if __name__ == "__main__":
    main()

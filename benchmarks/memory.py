"""Peak memory on a random 1.1B model, beside its estimate: python -m benchmarks.memory"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.project import Project
from benchmarks.random_models import layout_of, random_model
from benchmarks.tables import Measurements, publish
from bitfold.config.reading import nested, overlay, parse_params
from bitfold.files import write_json
from bitfold.machine import prepare_process
from bitfold.run.resolve.memory import Estimate
from bitfold.run.resolve.plan import make_plan

Settings = dict[str, Any]

SETTINGS = {
    "data.seq_len": 256,
    "calibrate.samples": 2,
    # The second step is the first with the optimizer's state in memory.
    "train": {"steps": 2, "batch_size": 1, "validation_rows": 1, "validate_every": 2},
    "perplexity": {"seq_len": 64, "max_windows": 1},
    "lm_eval.tasks": [],
}
STAGES = {stage: {} for stage in ("calibrate", "train", "fuse", "export")}
STAGES["ptq"] = {"train.method": "none"}
PAPER = {
    "data.seq_len": 1024,
    "quant.group_size": 128,
    "train": {"batch_size": 2, "gradient_checkpointing": True},
}


def needs(size: str, on_gpu: bool, *settings: Settings) -> Estimate:
    values: Settings = {}
    for more in settings:
        overlay(values, nested(more))
    params, layout = parse_params(values), layout_of(size)
    return Estimate(
        params, layout, make_plan(params.quant, layout, False, params.train.method), on_gpu
    )


def measure(project: Project, stage: str) -> int:
    return int(project.run(STAGES[stage], stage, alone=[stage]).timing(stage)["peak_memory_bytes"])


def predictions(sharded: Path) -> list[list[str]]:
    write_json(sharded, {"distributed_type": "FSDP", "num_processes": 8})
    eight = {"train": {"accelerate_config": str(sharded), "batch_size": 16}}
    cells = []
    for size, method, gpus in (
        *(("7B", method, 1) for method in ("lr_qat", "qlora", "qat")),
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
    prepare_process()
    project = Project(work, SETTINGS | {"model.name": str(random_model("1.1B", work))})
    kept, cells = Measurements(work), []
    for stage, changes in STAGES.items():
        peak = kept.get(stage, partial(measure, project, stage))
        estimate = needs("1.1B", False, SETTINGS, changes).host(stage)
        cells.append([stage, f"{peak / 1e9:.2f}", f"{estimate / 1e9:.2f}"])
    publish("memory", ["Stage", "Measured GB", "Estimated GB"], cells)
    with tempfile.TemporaryDirectory() as folder:
        header = ["Model", "Method", "GPUs", "GPTQ, GPU GB", "Training, GB a GPU", "Host GB"]
        publish("predictions", [*header, "Disk GB"], predictions(Path(folder) / "fsdp.yaml"))


if __name__ == "__main__":
    main()

"""The table of stages, and what surrounds each run of one."""

import math
import sys
import time
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from bitfold.config import jobs
from bitfold.config.reading import read_params
from bitfold.errors import BitfoldError
from bitfold.files import (
    ARTIFACTS,
    METRICS,
    explaining_full_disk,
    read_json,
    whole_folder,
    write_json,
)
from bitfold.machine import peak_memory, prepare_process
from bitfold.resuming import forget_finished


@dataclass(frozen=True)
class Stage:
    module: str  # has run(job, folder) -> metrics
    job: type[jobs.Job]


STAGES = {
    "resolve": Stage("bitfold.resolve.stage", jobs.Job),
    "tokenize": Stage("bitfold.data.stage", jobs.TokenizeJob),
    "baseline": Stage("bitfold.evaluate.baseline_stage", jobs.BaselineJob),
    "calibrate": Stage("bitfold.calibrate.stage", jobs.CalibrateJob),
    "train": Stage("bitfold.train.stage", jobs.TrainJob),
    "fuse": Stage("bitfold.fuse.stage", jobs.ModelJob),
    "ptq": Stage("bitfold.ptq.stage", jobs.PtqJob),
    "perplexity": Stage("bitfold.evaluate.perplexity_stage", jobs.PerplexityJob),
    "lm_eval": Stage("bitfold.evaluate.lm_eval_stage", jobs.LmEvalJob),
    "answers": Stage("bitfold.evaluate.answers_stage", jobs.AnswersJob),
    "export": Stage("bitfold.export.stage", jobs.ExportJob),
    "report": Stage("bitfold.report.stage", jobs.ReportJob),
}
RESOLVED = ARTIFACTS / "resolve"
# By the time that one of these ends, dvc has recorded the stage before it.
AFTER_RESUMABLE = ("fuse", "perplexity", "export")


def main(name: str) -> None:
    """Run a stage as a program, in the project's folder."""
    try:
        job = _read_job(name)
        prepare_process(job.model.weights if isinstance(job, jobs.ModelJob) else 0)
        run_stage(name)
    except BitfoldError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(f"error: {name} was interrupted. Run `dvc repro` to go on.")


def run_stage(name: str) -> None:
    """Outputs and metrics appear only if the whole stage succeeds."""
    started = time.perf_counter()
    ARTIFACTS.mkdir(exist_ok=True)
    try:
        # Killing dvc leaves its child running.
        with FileLock(ARTIFACTS / f".{name}.lock", timeout=0), explaining_full_disk(name):
            job = _read_job(name)
            with whole_folder(ARTIFACTS / name) as folder:
                metrics = import_module(STAGES[name].module).run(job, folder)
                timing = metrics.pop("timing", {}) if metrics else {}
                figures = _publishable(metrics, name)
                _check_params_unchanged(folder if name == "resolve" else RESOLVED)
            if figures is not None:
                write_json(METRICS / f"{name}.json", figures)
            if name in AFTER_RESUMABLE:
                forget_finished()
    except Timeout:
        raise BitfoldError(f"another process is running {name} here. Wait, or end it.") from None
    timing |= {"seconds": time.perf_counter() - started, "peak_memory_bytes": peak_memory()}
    write_json(ARTIFACTS / "timings" / f"{name}.json", timing)


def _read_job(name: str) -> jobs.Job:
    if name == "resolve":
        return jobs.Job()
    path = RESOLVED / f"{name}.json"
    if not path.exists():
        raise BitfoldError(f"{path} is missing. Run `dvc repro {name}`.")
    _check_params_unchanged(RESOLVED)
    return STAGES[name].job.model_validate_json(path.read_bytes())


def _check_params_unchanged(resolved: Path) -> None:
    """DVC labels a result with whatever params.yaml holds when the run ends."""
    if read_json(resolved / "params.json") != read_params().model_dump(mode="json"):
        raise BitfoldError(
            "params.yaml has changed since resolve read it. Run `dvc repro`: calibration and "
            "training that the change does not reach go on where they stopped."
        )


def _publishable(value: Any, key: str) -> Any:
    """Round away the digits that only dirty a diff, and refuse what JSON cannot say."""
    if isinstance(value, dict):
        return {name: _publishable(inner, f"{key}.{name}") for name, inner in value.items()}
    if isinstance(value, float):
        if not math.isfinite(value):
            raise BitfoldError(f"{key} came out as {value}: the model's outputs are not finite")
        return float(f"{value:.6g}")
    return value

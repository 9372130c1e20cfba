"""The table of stages, and what surrounds each run of one."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from pathlib import Path

from filelock import FileLock, Timeout

from bitfold.config import jobs
from bitfold.config.reading import read_params, read_yaml
from bitfold.console import WholeRun, notice, showing
from bitfold.devices import take_gpu_peak, using
from bitfold.errors import BitfoldError, explaining_limits
from bitfold.files import (
    atomic_folder,
    hash_values,
    publishable,
    read_json,
    visible_files,
    write_json,
)
from bitfold.machine import collect_garbage, peak_memory
from bitfold.run.workspace import EARLIER_SIZES, EXPECTED, LATER_SIZES, TEMPLATE, Workspace


@dataclass(frozen=True)
class Stage:
    job: type[jobs.Job]
    doing: str


# Each is the module of its name in stages/.
STAGES = {
    "resolve": Stage(jobs.Job, "checking the settings, the model and the data"),
    "tokenize": Stage(jobs.TokenizeJob, "reading the text"),
    "baseline": Stage(jobs.BaselineJob, "scoring the original"),
    "calibrate": Stage(jobs.CalibrateJob, "measuring the model"),
    "train": Stage(jobs.TrainJob, "training"),
    "fuse": Stage(jobs.ModelJob, "folding what trained into the weights"),
    "ptq": Stage(jobs.PtqJob, "rounding what is still float"),
    "perplexity": Stage(jobs.PerplexityJob, "scoring the result"),
    "lm_eval": Stage(jobs.LmEvalJob, "running the tasks"),
    "answers": Stage(jobs.AnswersJob, "grading answers"),
    "export": Stage(jobs.ExportJob, "writing the model, and loading it back"),
    "report": Stage(jobs.ReportJob, "drawing the report"),
}
# By the time that one of these ends, dvc has recorded the stage before it.
AFTER_RESUMABLE = ("fuse", "perplexity", "export")
PRIOR_SHARE, QUICKEST_SHARE = 0.2, 0.25  # of the estimated time
READ_TRAINING_ROWS = ("calibrate", "train", "ptq")


def stage_module(name: str) -> str:
    return f"{__package__}.stages.{name}"


def run_stage(name: str, workspace: Workspace) -> None:
    """Run a stage. Its outputs and metrics appear only if all of it succeeds."""
    started = time.perf_counter()
    workspace.artifacts.mkdir(exist_ok=True)
    # Killing dvc leaves its child running.
    lock = FileLock(workspace.artifacts / f".{name}.lock", timeout=0)
    try:
        with lock, explaining_limits(name, workspace.rerun):
            job = read_job(name, workspace)
            if name in READ_TRAINING_ROWS:
                _check_rows(name, workspace)
            resources = read_params(workspace.params_file).resources
            with (
                using(resources.device, resources.gpu_gb),
                showing(whole_run(name, workspace)),
                workspace.reading_inputs(job),
                atomic_folder(workspace.folder(name)) as draft,
            ):
                metrics = import_module(stage_module(name)).run(
                    job, replace(workspace, draft=draft)
                )
                timing = metrics.pop("timing", {}) if metrics else {}
                figures = publishable(metrics, name)
                _check_params_unchanged(workspace, draft if name == "resolve" else None)
            if figures is not None:
                write_json(workspace.metrics_file(name), figures)
            if name in AFTER_RESUMABLE:
                workspace.forget_finished()
    except Timeout:
        raise BitfoldError(f"another process is running {name} here. Wait, or end it.") from None
    timing |= {"seconds": time.perf_counter() - started, "peak_memory_bytes": peak_memory()}
    if peak := take_gpu_peak():  # Training in other processes has reported its own.
        timing.setdefault("peak_gpu_memory_bytes", peak)
    write_json(workspace.timing_file(name), timing)


def whole_run(name: str, workspace: Workspace) -> WholeRun | None:
    """Return resolve's estimate, corrected by how long the stages since then have really taken."""
    if name == "resolve" or not (plan := workspace.timing_file(EXPECTED)).is_file():
        return None
    expected, names = read_json(plan), list(STAGES)
    earlier, later = names[: names.index(name)], names[names.index(name) + 1 :]
    files = {stage: workspace.timing_file(stage) for stage in earlier if stage in expected}
    took = {
        stage: read_json(file)["seconds"]
        for stage, file in files.items()
        if file.is_file() and file.stat().st_mtime_ns >= plan.stat().st_mtime_ns
    }
    # A stage that found its work done says nothing of the pace. The estimate counts as evidence
    # too, or one short stage would set it.
    telling = [stage for stage in took if took[stage] > QUICKEST_SHARE * expected[stage]]
    prior = PRIOR_SHARE * sum(expected.values())
    pace = (prior + sum(map(took.__getitem__, telling))) / (prior + sum(map(expected.get, telling)))
    return WholeRun(
        before=sum(took.get(stage, expected[stage]) for stage in files)
        + expected.get(EARLIER_SIZES, 0),
        stage=pace * expected.get(name, 0),
        after=pace * sum(expected.get(stage, 0) for stage in (*later, LATER_SIZES)),
    )


def read_job(name: str, workspace: Workspace) -> jobs.Job:
    if name == "resolve":
        return jobs.Job()
    path = workspace.job_file(name)
    if not path.exists():
        raise BitfoldError(f"{path} is missing. Run {workspace.rerun}.")
    _check_params_unchanged(workspace)
    return STAGES[name].job.model_validate_json(path.read_bytes())


def _check_rows(stage: str, workspace: Workspace) -> None:
    """Compare the training rows with the plan, which resolve made without reading them."""
    rows = workspace.read_metrics("tokenize")["tokenize"]["train"]
    longest, fits = rows.get("longest_row", 0), workspace.read_limits().row_len
    if longest > (fits or longest):
        raise BitfoldError(
            f"data.train has rows of {longest} tokens, and with these settings this machine has "
            f"room for {fits}. Set data.seq_len: {fits} to cut them, or say what there is under "
            "`resources`."
        )
    asked = read_params(workspace.params_file).calibrate.samples
    if stage == "calibrate" and asked != "auto" and rows["rows"] < asked:
        notice(f"calibrate.samples is {asked}, but data.train has only {rows['rows']} rows")


def _check_params_unchanged(workspace: Workspace, resolved: Path | None = None) -> None:
    """DVC labels a result with whatever params.yaml holds when the run ends."""
    read = read_json((resolved or workspace.folder("resolve")) / "params.json")
    if read != read_params(workspace.params_file).model_dump(mode="json"):
        raise BitfoldError(
            f"params.yaml has changed since resolve read it. Run {workspace.rerun}: calibration "
            "and training that the change does not reach go on where they stopped."
        )


@cache
def stage_files() -> dict[str, tuple[list[str], list[str]]]:
    """Return each stage's inputs and outputs, as dvc.yaml has them."""
    files = {}
    for name, stage in read_yaml(TEMPLATE / "dvc.yaml")["stages"].items():
        uncached = [path for key in ("metrics", "plots") for e in stage.get(key, []) for path in e]
        files[name] = stage.get("deps", []), stage["outs"] + uncached
    return files


def run_once(name: str, workspace: Workspace, run: Callable[[], None]) -> None:
    """Call `run`, unless the stage has made its present outputs from its present inputs."""

    def hashes(paths: list[str]) -> list[str]:
        roots = [workspace.root / path for path in paths]
        files = [file for root in roots for file in (*visible_files(root), root) if file.is_file()]
        return list(map(workspace.hash, files))

    def make() -> list[str]:
        run()
        collect_garbage()
        return hashes(outputs)

    inputs, outputs = stage_files()[name]
    store, key = workspace.memo("stages"), hash_values(name, hashes(inputs))
    if store.get(key, make) != hashes(outputs):
        store.put(key, make())

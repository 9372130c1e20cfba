"""The table of stages, what surrounds each run of one, and running several without DVC."""

import gc
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from pathlib import Path

from filelock import FileLock, Timeout

from bitfold.config import jobs
from bitfold.config.params import CalibrateParams
from bitfold.config.reading import read_params, read_yaml
from bitfold.console import notice
from bitfold.errors import BitfoldError, explaining_limits
from bitfold.files import (
    atomic_folder,
    hash_values,
    publishable,
    read_json,
    visible_files,
    write_json,
    write_text,
)
from bitfold.machine import peak_memory
from bitfold.run.workspace import TEMPLATE, Workspace


@dataclass(frozen=True)
class Stage:
    job: type[jobs.Job]
    doing: str


# Each is the module of its name in stages/.
STAGES = {
    "resolve": Stage(jobs.Job, "checking the settings, the model and the data"),
    "tokenize": Stage(jobs.TokenizeJob, "reading the text"),
    "baseline": Stage(jobs.BaselineJob, "scoring the original"),
    "calibrate": Stage(jobs.CalibrateJob, "finding where training starts"),
    "train": Stage(jobs.TrainJob, "training"),
    "fuse": Stage(jobs.ModelJob, "folding what trained into the weights"),
    "ptq": Stage(jobs.PtqJob, "quantizing what is still float"),
    "perplexity": Stage(jobs.PerplexityJob, "scoring the result"),
    "lm_eval": Stage(jobs.LmEvalJob, "running the tasks"),
    "answers": Stage(jobs.AnswersJob, "grading answers"),
    "export": Stage(jobs.ExportJob, "writing the model, and loading it back"),
    "report": Stage(jobs.ReportJob, "drawing the report"),
}
# By the time that one of these ends, dvc has recorded the stage before it.
AFTER_RESUMABLE = ("fuse", "perplexity", "export")
READ_TRAINING_ROWS = ("calibrate", "train", "ptq")


def stage_module(name: str) -> str:
    return f"{__package__}.stages.{name}"


def run_stage(name: str, workspace: Workspace) -> None:
    """Outputs and metrics appear only if the whole stage succeeds."""
    started = time.perf_counter()
    workspace.artifacts.mkdir(exist_ok=True)
    # Killing dvc leaves its child running.
    lock = FileLock(workspace.artifacts / f".{name}.lock", timeout=0)
    try:
        with lock, explaining_limits(name, workspace.rerun):
            job = read_job(name, workspace)
            if name in READ_TRAINING_ROWS:
                _check_rows(name, workspace)
            with workspace.reading_inputs(job), atomic_folder(workspace.folder(name)) as draft:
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
    write_json(workspace.artifacts / "timings" / f"{name}.json", timing)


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
    is_users = asked not in ("auto", CalibrateParams().samples)
    if stage == "calibrate" and is_users and rows["rows"] < int(asked):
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
def _graph() -> dict[str, tuple[list[str], list[str]]]:
    """Each stage's inputs and outputs, as dvc.yaml has them."""
    graph = {}
    for name, stage in read_yaml(TEMPLATE / "dvc.yaml")["stages"].items():
        uncached = [path for key in ("metrics", "plots") for e in stage.get(key, []) for path in e]
        graph[name] = stage.get("deps", []), stage["outs"] + uncached
    return graph


def upstream(target: str) -> list[str]:
    """A stage, after those that it depends on."""
    needed = [target]
    for name in reversed(_graph()):
        inputs = [Path(path) for later in needed for path in _graph()[later][0]]
        if any(path.is_relative_to(output) for path in inputs for output in _graph()[name][1]):
            needed.append(name)
    return needed[::-1]


def stamp_file(name: str, workspace: Workspace) -> Path:
    return workspace.state_folder("done") / name


def run_stale(
    names: Iterable[str], workspace: Workspace, run: Callable[[str, Workspace], None] = run_stage
) -> list[str]:
    """DVC's rule: run each stage whose inputs or outputs have changed. Returns those that ran."""

    def fingerprint(name: str) -> str:
        paths = [workspace.root / path for side in _graph()[name] for path in side]
        files = [file for path in paths for file in (*visible_files(path), path) if file.is_file()]
        return hash_values(list(map(workspace.hash, files)))

    ran = []
    for name in names:
        stamp = stamp_file(name, workspace)
        done = stamp.read_bytes() if stamp.exists() else b""
        if name == "resolve" or not done or done != fingerprint(name).encode():
            stamp.unlink(missing_ok=True)
            run(name, workspace)
            write_text(stamp, fingerprint(name))
            ran.append(name)
            gc.collect(1)  # Hooks tie a model into cycles.
    return ran

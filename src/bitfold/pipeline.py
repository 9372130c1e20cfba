"""The table of stages, and what surrounds each run of one."""

import ctypes
import errno
import math
import os
import platform
import re
import sys
import time
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from bitfold.config import jobs
from bitfold.errors import BitfoldError
from bitfold.files import ARTIFACTS, METRICS, whole_folder, write_json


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


def main(name: str) -> None:
    """Run a stage as a program, in the project's folder."""
    prepare_process()
    try:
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
        with FileLock(ARTIFACTS / f".{name}.lock", timeout=0):
            with whole_folder(ARTIFACTS / name) as folder:
                metrics = import_module(STAGES[name].module).run(_read_job(name), folder)
                timing = metrics.pop("timing", {}) if metrics else {}
                figures = _publishable(metrics, name)
            if figures is not None:
                write_json(METRICS / f"{name}.json", figures)
    except Timeout:
        raise BitfoldError(f"another process is running {name} here. Wait, or end it.") from None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise BitfoldError(f"the disk filled up during {name}. Free space and rerun.") from None
    timing |= {"seconds": time.perf_counter() - started, "peak_memory_bytes": peak_memory()}
    write_json(ARTIFACTS / "timings" / f"{name}.json", timing)


def _read_job(name: str) -> jobs.Job:
    if name == "resolve":
        return jobs.Job()
    path = ARTIFACTS / "resolve" / f"{name}.json"
    if not path.exists():
        raise BitfoldError(f"{path} is missing. Run `dvc repro {name}`.")
    return STAGES[name].job.model_validate_json(path.read_bytes())


def _publishable(value: Any, key: str) -> Any:
    """Round away the digits that only dirty a diff, and refuse what JSON cannot say."""
    if isinstance(value, dict):
        return {name: _publishable(inner, f"{key}.{name}") for name, inner in value.items()}
    if isinstance(value, float):
        if not math.isfinite(value):
            raise BitfoldError(f"{key} came out as {value}: the model's outputs are not finite")
        return float(f"{value:.6g}")
    return value


def prepare_process() -> None:
    """Settings for a process that is ours alone. The library changes none on import."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    if platform.libc_ver()[0] == "glibc":
        # By default glibc returns each large tensor to the kernel, and faults it in again.
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 1 << 28)
        libc.mallopt(trim_threshold, 1 << 30)


def peak_memory() -> int | None:
    """From /proc where there is one: getrusage would include the peak of the parent process."""
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return 1024 * int(found[1]) if found else None

"""Where a run keeps things: each stage's folder and metrics, and its unfinished work."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from bitfold.config.jobs import Job, Limits, ModelJob
from bitfold.console import notice
from bitfold.errors import BitfoldError
from bitfold.files import (
    Metrics,
    changed_inputs,
    file_stamp,
    hash_file,
    hash_values,
    read_json,
    watching,
    write_text,
)
from bitfold.models.hub import model_files
from bitfold.store import JsonStore, Store

_PACKAGE = Path(__file__).resolve().parents[1]
# dvc.yaml, params.yaml, stages/ and recipes/: inside a wheel's package, or at a checkout's top.
TEMPLATE = _PACKAGE / "template" if (_PACKAGE / "template").is_dir() else _PACKAGE.parents[1]
FINISHED = "finished"
LIMITS = "limits"  # beside the jobs
EXPECTED = "expected"  # beside the timings: the seconds that each stage should take
EARLIER_SIZES, LATER_SIZES = "earlier sizes", "later sizes"  # in that file, for a ladder
QUICKLY_HASHED = 1 << 18  # bytes, which take less time than looking up their hash


@dataclass(frozen=True)
class Workspace:
    """The paths that users give, of models and data, are relative to the current folder."""

    root: Path
    state: Path  # what only saves time, and outlives DVC's outputs and temporary workspaces
    rerun: str = "`dvc repro`"  # for messages: what to run to go on
    models: dict[str, Any] | None = None  # when the stages share a process, what it has loaded
    draft: Path | None = None
    weightless: bool = False  # whether to plan from the model's config and tokenizer alone

    @classmethod
    def of_project(cls) -> "Workspace":
        """The DVC project in the current folder."""
        return cls(Path(), Path(os.environ.get("DVC_ROOT", ".")) / ".bitfold")

    @property
    def params_file(self) -> Path:
        return self.root / "params.yaml"

    @property
    def artifacts(self) -> Path:
        return self.root / "artifacts"

    @property
    def metrics_folder(self) -> Path:
        return self.root / "metrics"

    @property
    def report_file(self) -> Path:
        return self.folder("report") / "index.html"

    @property
    def public_report_file(self) -> Path:
        """The report without the user's text and paths, which may ship with an export."""
        return self.folder("report") / "public.html"

    @property
    def output(self) -> Path:
        """The folder of the stage that is running, which gets its name if the stage succeeds."""
        assert self.draft, "no stage is running"
        return self.draft

    def folder(self, stage: str) -> Path:
        return self.artifacts / stage

    def job_file(self, stage: str) -> Path:
        return self.folder("resolve") / f"{stage}.json"

    def read_limits(self) -> Limits:
        return Limits.model_validate_json(self.job_file(LIMITS).read_bytes())

    def metrics_file(self, stage: str) -> Path:
        return self.metrics_folder / f"{stage}.json"

    def timing_file(self, stage: str) -> Path:
        return self.artifacts / "timings" / f"{stage}.json"

    def curve_file(self, split: str) -> Path:
        return self.metrics_folder / f"{split}_loss.csv"

    def read_metrics(self, *stages: str) -> dict[str, Metrics]:
        for path in map(self.metrics_file, stages):
            if not path.is_file():
                raise BitfoldError(f"{path} does not exist. Run {self.rerun} first.")
        return {stage: read_json(self.metrics_file(stage)) for stage in stages}

    def check_outside(self, path: Path, key: str) -> None:
        if path.resolve().is_relative_to(self.artifacts.resolve()):
            raise BitfoldError(
                f"{key}: {path} is inside artifacts/, which a run replaces. Copy it out."
            )

    def state_folder(self, *parts: str) -> Path:
        folder = self.state.joinpath(*parts)
        folder.mkdir(parents=True, exist_ok=True)
        if not (self.state / ".gitignore").exists():
            write_text(self.state / ".gitignore", "*\n")
        return folder

    def memo(self, name: str) -> JsonStore:
        """Return a store for small answers, which are kept for good."""
        return JsonStore(self.state_folder(name))

    def hash(self, path: Path) -> str:
        """Return a file's SHA-256. A large one is read again only when it has been touched."""
        if path.stat().st_size < QUICKLY_HASHED:
            return hash_file(path)
        key = hash_values(str(path.resolve()), *file_stamp(path))
        return self.memo("hashes").get(key, partial(hash_file, path))

    @contextmanager
    def reading_inputs(self, job: Job) -> Iterator[None]:
        """Fail unless the user's files are, and stay, those that resolve made the job from."""

        def files() -> set[Path]:
            if isinstance(job, ModelJob) and not job.model.revision:
                return {*map(Path, job.inputs), *model_files(job.model.name)}
            return set(map(Path, job.inputs))

        with watching(files):
            hashes = {str(file): self.hash(file) for file in files() if file.is_file()}
            if changed := {path for path, _ in hashes.items() ^ job.inputs.items()}:
                raise changed_inputs(changed)
            yield

    def run_key(self, job: Job, *inputs: Path) -> str:
        """Hash all that a stage's result depends on. Its job has the hashes of model and code."""
        return hash_values(job.model_dump(), list(map(self.hash, inputs)))[:24]

    @contextmanager
    def statistics(self, key: str, tuned: bool) -> Iterator[Store]:
        """Open the store for a model's statistics, which outlast the run to serve other sizes.

        They are large, so new ones replace all others, except that those of a tuned model leave
        the source's alone.
        """
        prefix = "tuned-" if tuned else ""
        folder = self.state_folder("statistics") / f"{prefix}{key}"
        lock = _lock(folder)
        try:
            lock.acquire()
        except Timeout:
            notice("waiting for another run that uses the same statistics")
            lock.acquire(timeout=-1)
        try:
            for other in [] if folder.exists() else list(folder.parent.glob(f"{prefix}*/")):
                with suppress(Timeout), _lock(other):
                    shutil.rmtree(other)
            yield _cleaned(folder)
        finally:
            lock.release()

    @contextmanager
    def resuming(self, key: str) -> Iterator[Store]:
        """Open a store for this run alone. It outlives the stage, which DVC may fail to record."""
        folder = self.state_folder("resume") / key
        try:
            with _lock(folder):
                (folder / FINISHED).unlink(missing_ok=True)
                self.forget_finished()
                yield _cleaned(folder)
                (folder / FINISHED).touch()
        except Timeout:
            raise BitfoldError(
                "another process is running this very experiment. Wait for it, or end it."
            ) from None

    def forget_finished(self) -> None:
        for mark in self.state_folder("resume").glob(f"*/{FINISHED}"):
            with suppress(Timeout), _lock(mark.parent):
                if mark.exists():
                    shutil.rmtree(mark.parent)


def _lock(folder: Path) -> FileLock:
    return FileLock(folder.with_suffix(".lock"), timeout=0)


def _cleaned(folder: Path) -> Store:
    """Return the store in a locked folder, without the drafts that a killed run left."""
    folder.mkdir(exist_ok=True)
    for draft in list(folder.rglob(".*.partial")):
        if draft.is_dir():
            shutil.rmtree(draft)
        else:
            draft.unlink(missing_ok=True)
    return Store(folder)

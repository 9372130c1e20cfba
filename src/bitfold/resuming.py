"""Where a stage keeps unfinished work, so that a rerun of the same job goes on from it."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from bitfold.config.jobs import Job
from bitfold.errors import BitfoldError
from bitfold.files import hash_large_file, hash_values, state_folder

FINISHED = "finished"


def run_key(job: Job, *inputs: Path) -> str:
    """A job holds its parameters and the hashes of its model and code."""
    return hash_values(job.model_dump(), [hash_large_file(path) for path in inputs])[:24]


def _lock(folder: Path) -> FileLock:
    return FileLock(folder.with_suffix(".lock"), timeout=0)


@contextmanager
def resume_folder(key: str) -> Iterator[Path]:
    """A folder for this run alone. It outlives the stage, which dvc may yet fail to record."""
    try:
        with _lock(state_folder("resume") / key):
            folder = state_folder("resume", key)
            (folder / FINISHED).unlink(missing_ok=True)
            forget_finished()
            for leftover in folder.glob(".*.partial"):
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
            yield folder
            (folder / FINISHED).touch()
    except Timeout:
        raise BitfoldError(
            "another process is running this very experiment. Wait for it, or end it."
        ) from None


def forget_finished() -> None:
    for mark in state_folder("resume").glob(f"*/{FINISHED}"):
        with suppress(Timeout), _lock(mark.parent):
            if mark.exists():
                shutil.rmtree(mark.parent)

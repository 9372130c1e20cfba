"""The state from which an interrupted run goes on."""

import pickle
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from bitfold.errors import BitfoldError, first_line
from bitfold.files import state_folder, whole_file

STATE = "state.pt"


@contextmanager
def resume_folder(key: str) -> Iterator[Path]:
    """A folder for this run alone, kept only if the run does not finish."""
    folder = state_folder("resume", key)
    try:
        with FileLock(folder.with_suffix(".lock"), timeout=0):
            for leftover in folder.glob(".*.partial"):
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
            yield folder
            shutil.rmtree(folder)
    except Timeout:
        raise BitfoldError("another process is training this very experiment") from None


def save_state(folder: Path, state: dict[str, Any]) -> None:
    with whole_file(folder / STATE) as draft, draft.open("wb") as stream:
        try:
            torch.save(state, stream)
        except RuntimeError as error:
            raise BitfoldError(
                f"could not write a checkpoint to {folder} ({first_line(error)}). If the disk is "
                "full, free space and rerun: training goes on from the last checkpoint."
            ) from None


def load_state(folder: Path) -> dict[str, Any] | None:
    if not (folder / STATE).exists():
        return None
    try:
        state: dict[str, Any] = torch.load(folder / STATE, map_location="cpu", weights_only=True)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
        raise BitfoldError(
            f"the checkpoint {folder / STATE} is damaged ({first_line(error)}). "
            "Delete it to train from the start."
        ) from None
    return state

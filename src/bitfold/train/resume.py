"""The state from which an interrupted training run goes on."""

import pickle
from pathlib import Path
from typing import Any

import torch

from bitfold.console import notice
from bitfold.errors import BitfoldError, first_line
from bitfold.files import whole_file

STATE, PREVIOUS = "state.pt", "previous.pt"


def save_state(folder: Path, state: dict[str, Any]) -> None:
    with whole_file(folder / STATE, durable=True) as draft:
        with draft.open("wb") as stream:
            torch.save(state, stream)
        if (folder / STATE).exists():
            (folder / STATE).replace(folder / PREVIOUS)


def load_state(folder: Path) -> dict[str, Any] | None:
    """The newest state that is whole."""
    saved = [path for path in (folder / STATE, folder / PREVIOUS) if path.exists()]
    for path in saved:
        try:
            state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
            problem = f"the checkpoint {path} is damaged ({first_line(error)})."
            if path == saved[-1]:
                raise BitfoldError(f"{problem} Delete it to train from the start.") from None
            notice(f"{problem} Going back to the one before it.")
            path.unlink()
        else:
            return state
    return None

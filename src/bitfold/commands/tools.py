"""Running git and dvc, never through a shell."""

import os
import subprocess
import sys
from pathlib import Path

from bitfold.errors import BitfoldError


def _run(command: list[str], label: str, folder: Path | None, show: bool) -> str:
    # The stages call `python`, which must be the one that has bitfold.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    # `dvc init` would report its use before the project's own setting could stop it.
    variables = os.environ | {"PATH": path, "DVC_NO_ANALYTICS": "1"}
    try:
        done = subprocess.run(
            command, cwd=folder, env=variables, capture_output=not show, text=True
        )
    except FileNotFoundError:
        raise BitfoldError(f"{command[0]} is not installed") from None
    if done.returncode:
        raise BitfoldError(f"`{label}` failed. {(done.stderr or '').strip()}".strip())
    return done.stdout or ""


def git(*arguments: str, folder: Path | None = None) -> str:
    return _run(["git", *arguments], f"git {arguments[0]}", folder, show=False)


def dvc(*arguments: str, folder: Path | None = None, show: bool = False) -> str:
    return _run(
        [sys.executable, "-m", "dvc", *arguments], f"dvc {' '.join(arguments[:2])}", folder, show
    )

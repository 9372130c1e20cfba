"""Running git and dvc, never through a shell."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bitfold.config.reading import flatten
from bitfold.errors import BitfoldError


def _run(command: list[str], label: str, folder: Path | None, show: bool) -> str:
    # The stages call `python`, which must be the one that has bitfold.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    try:
        done = subprocess.run(
            command, cwd=folder, env=os.environ | {"PATH": path}, capture_output=not show, text=True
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


@dataclass(frozen=True)
class Experiment:
    name: str
    params: dict[str, Any]  # flat
    metrics: dict[str, Any]  # flat, by keys such as perplexity.kl


def experiments(all_commits: bool = False) -> list[Experiment]:
    """The workspace, the commit and its experiments, as `dvc exp show` lists them."""

    def content(files: dict[str, Any]) -> dict[str, Any]:
        return {Path(path).stem: file.get("data") or {} for path, file in files.items()}

    listing = json.loads(dvc("exp", "show", "--json", *["--all-commits"] * all_commits))
    states = []
    for commit in listing:
        states.append(commit)
        for experiment in commit.get("experiments") or []:
            # A queued or failed experiment only has the metrics of the commit that it is on.
            if (experiment.get("executor") or {}).get("state", "success") == "success":
                states += experiment["revs"][:1]
    return [
        Experiment(
            state.get("name") or state["rev"][:9],
            flatten(content(state["data"]["params"]).get("params", {})),
            flatten(content(state["data"]["metrics"])),
        )
        for state in states
        if state.get("data")
    ]

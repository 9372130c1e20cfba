"""A scratch project, whose stages run in this process as they do under `bitfold quantize`."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import chdir
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from bitfold.checkpoint.changes import Changes
from bitfold.checkpoint.manifest import read_manifest
from bitfold.config.reading import nested, overlay
from bitfold.files import read_json, write_json
from bitfold.models.graph import Weights
from bitfold.models.load import open_model
from bitfold.run.runner import run_once, run_stage, stage_files
from bitfold.run.workspace import Workspace

ROOT = Path(__file__).resolve().parents[1]
Clock = Callable[[], float]


def processor_seconds() -> float:
    """Of the child processes that have ended. Other work on the machine does not count in it."""
    times = os.times()
    return times.children_user + times.children_system


def run_peer(python: Path, folder: Path, program: str, *arguments: object) -> str:
    """A module of `peers`, in the peers' own environment."""
    with (folder / "peers.log").open("a") as log:
        return subprocess.run(
            [python, "-m", f"benchmarks.peers.{program}", *map(str, arguments)],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            check=True,
        ).stdout


def upstream(target: str) -> list[str]:
    """Return a stage, after those that it depends on."""
    needed, files = [target], stage_files()
    for name in reversed(files):
        inputs = [Path(path) for later in needed for path in files[later][0]]
        if any(path.is_relative_to(output) for path in inputs for output in files[name][1]):
            needed.append(name)
    return needed[::-1]


class Project:
    def __init__(
        self, folder: Path, settings: dict[str, Any], clock: Clock = time.perf_counter
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.settings = folder.resolve(), settings
        self.workspace = Workspace(self.folder, self.folder / ".bitfold")
        self.clock = clock
        self.prelude = ""  # code that a stage's own process runs first
        self.ran: list[str] = []
        self._seconds: dict[str, float] = {}

    def run(
        self,
        changes: dict[str, Any] | None = None,
        until: str = "report",
        alone: Collection[str] = (),
    ) -> "Project":
        """Run `until` and what it depends on. The stages `alone` get a process each."""

        workspace, self.ran = replace(self.workspace, models=None if alone else {}), []

        def run(name: str) -> None:
            self.ran.append(name)
            started = self.clock()
            if name in alone:
                program = (
                    f"{self.prelude}\nimport bitfold.pipeline as pipeline; pipeline.main({name!r})"
                )
                subprocess.run([sys.executable, "-c", program], check=True)
            else:
                run_stage(name, workspace)
            self._seconds[name] = self.clock() - started

        write_json(
            self.workspace.params_file, overlay(nested(self.settings), nested(changes or {}))
        )
        with chdir(self.folder):
            resolve, *rest = upstream(until)
            run(resolve)
            for name in rest:
                run_once(name, workspace, partial(run, name))
        return self

    def timed(self, changes: dict[str, Any], stages: Sequence[str]) -> dict[str, float]:
        """Each stage's seconds as a whole process, with nothing kept from an earlier run."""
        for folder in (
            *map(self.workspace.state_folder, ("resume", "statistics")),
            *map(self.artifact, stages),
        ):
            shutil.rmtree(folder, ignore_errors=True)
        self.run(changes, stages[-1], alone=stages)
        return {name: self._seconds[name] for name in stages}

    def final_model(self) -> Any:
        final = self.workspace.folder("ptq")
        return Changes.read(final).apply(open_model(read_manifest(final).model))

    def final_weights(self) -> dict[str, Any]:
        return dict(Weights(self.final_model()))

    def metrics(self, stage: str) -> Any:
        return self.workspace.read_metrics(stage)[stage]

    def timing(self, stage: str) -> Any:
        return read_json(self.artifact(f"timings/{stage}.json"))

    def artifact(self, path: str) -> Path:
        return self.workspace.artifacts / path

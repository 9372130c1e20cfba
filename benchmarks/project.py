"""A scratch project whose stages run in this process: DVC's rule for skipping, less start-up."""

import copy
import gc
import shutil
import subprocess
import sys
import time
from collections.abc import Collection, Sequence
from contextlib import chdir
from pathlib import Path
from typing import Any

import yaml
from accelerate.state import AcceleratorState

from bitfold.config.reading import overlay
from bitfold.files import hash_file, hash_values, read_json, visible_files, write_json
from bitfold.models.checkpoint import open_changed
from bitfold.models.manifest import read_manifest
from bitfold.models.structure import Weights
from bitfold.pipeline import run_stage

ROOT = Path(__file__).resolve().parents[1]
DEPENDENCIES = {
    name: stage.get("deps", [])
    for name, stage in yaml.safe_load((ROOT / "dvc.yaml").read_text())["stages"].items()
}


def nested(settings: dict[str, Any]) -> dict[str, Any]:
    """{'a.b': 1} becomes {'a': {'b': 1}}."""
    result: dict[str, Any] = {}
    for key, value in settings.items():
        for part in reversed(key.split(".")):
            value = {part: value}
        overlay(result, copy.deepcopy(value))
    return result


class Project:
    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.settings = folder.resolve(), settings
        self.ran: list[str] = []
        self._seconds: dict[str, float] = {}

    def run(
        self,
        changes: dict[str, Any] | None = None,
        until: str = "report",
        alone: Collection[str] = (),
    ) -> "Project":
        """Run `until` and what it depends on. The stages `alone` get a process each."""
        params = overlay(nested(self.settings), nested(changes or {}))
        write_json(self.folder / "params.yaml", params)
        self.ran = []
        with chdir(self.folder):
            for name in _upstream(until):
                self._run_if_stale(name, name in alone)
        return self

    def timed(self, changes: dict[str, Any], stages: Sequence[str]) -> dict[str, float]:
        """Each stage's seconds as a whole process, with nothing kept from an earlier run."""
        shutil.rmtree(self.folder / ".bitfold/resume", ignore_errors=True)
        for name in stages:
            (self.folder / ".done" / name).unlink(missing_ok=True)
        self.run(changes, stages[-1], alone=stages)
        return {name: self._seconds[name] for name in stages}

    def final_weights(self) -> dict[str, Any]:
        ref = read_manifest(self.artifact("ptq")).model
        return dict(Weights(open_changed(ref, self.artifact("ptq"))))

    def _run_if_stale(self, name: str, alone: bool) -> None:
        paths = [Path(dependency) for dependency in DEPENDENCIES[name]]
        files = [f for path in paths for f in (visible_files(path) if path.is_dir() else [path])]
        inputs, memo = hash_values([hash_file(file) for file in files]), Path(f".done/{name}")
        if name != "resolve" and memo.exists() and read_json(memo) == inputs:
            return
        memo.unlink(missing_ok=True)
        started = time.perf_counter()
        if alone:
            program = f"import bitfold.pipeline as pipeline; pipeline.main({name!r})"
            subprocess.run([sys.executable, "-c", program], check=True)
        else:
            AcceleratorState._reset_state(reset_partial_state=True)
            run_stage(name)
            gc.collect(0)
        self._seconds[name] = time.perf_counter() - started
        write_json(memo, inputs)
        self.ran.append(name)

    def metrics(self, stage: str) -> Any:
        return read_json(self.folder / "metrics" / f"{stage}.json")

    def timing(self, stage: str) -> Any:
        return read_json(self.artifact(f"timings/{stage}.json"))

    def artifact(self, path: str) -> Path:
        return self.folder / "artifacts" / path


def _upstream(target: str) -> list[str]:
    needed = {target}
    for name in reversed(DEPENDENCIES):
        if name in needed:
            needed |= {Path(Path(dependency).parts[1]).stem for dependency in DEPENDENCIES[name]}
    return [name for name in DEPENDENCIES if name in needed]

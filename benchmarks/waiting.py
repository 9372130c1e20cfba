"""Wall time of whole runs, beside an earlier revision's: python -m benchmarks.waiting REVISION"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.project import ROOT
from benchmarks.tables import Measurements, publish
from bitfold.commands.project import write_recipe
from bitfold.commands.tools import dvc, git
from bitfold.files import hash_file, write_json
from tests.tiny import save_model

WEIGHTS = "artifacts/export/compressed-tensors/model.safetensors"


def seconds(folder: Path, *arguments: str) -> float:
    """The stages run whichever `python` is first on the path, with the checkout's own source."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(folder / "src")}
    started = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=folder,
        env=environment,
        check=True,
        capture_output=True,
    )
    return time.perf_counter() - started


def checkout(revision: str, folder: Path, params: dict[str, Any]) -> Path:
    """With nothing cached, and with `params` also as its recipe `timed`."""
    shutil.rmtree(folder, ignore_errors=True)
    git("archive", "--output", f"{folder}.tar", revision, folder=ROOT)
    shutil.unpack_archive(f"{folder}.tar", folder)
    (folder / "dvc.lock").unlink()
    git("init", folder=folder)
    dvc("init", "--force", folder=folder)
    write_json(folder / "recipes/timed.yaml", params)
    write_recipe(folder / "recipes/timed.yaml", folder / "params.yaml")
    seconds(folder, "compileall", "src")
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision")
    parser.add_argument("--work", type=Path, default=Path("runs/waiting"))
    options = parser.parse_args()
    work, before = options.work.resolve(), options.revision
    tiny = str(save_model(work / "tiny"))
    kept, rows = Measurements(work), []

    def repro(name: str, revision: str, params: dict[str, Any]) -> float:
        def measure() -> float:
            return seconds(checkout(revision, work / "checkout", params), "dvc", "repro")

        return float(kept.get(name, measure))

    def row(name: str, first: float, second: float) -> None:
        rows.append([name, f"{first:.0f}", f"{second:.0f}", f"{second / first:.2f}"])

    def quantize() -> float:
        folder = work / "checkout"
        took = seconds(folder, "bitfold.commands", "quantize", tiny, "-o", "out")
        if hash_file(folder / "out/model.safetensors") != hash_file(folder / WEIGHTS):
            raise SystemExit("bitfold quantize and dvc repro gave different weights")
        return took

    earlier = repro("earlier", before, {})
    row(f"The default run: {before}, then now", earlier, repro("now", "HEAD", {}))
    wide = repro(
        "float32", "HEAD", {key: {"precision": "float32"} for key in ("train", "calibrate")}
    )
    row("The same, all in float32", earlier, wide)
    pipeline = repro("tiny", "HEAD", {"model": {"name": tiny}})
    row("A two-layer model: dvc repro, then bitfold quantize", pipeline, kept.get("one", quantize))
    publish("waiting", ["Runs", "First, seconds", "Second, seconds", "Ratio"], rows)


if __name__ == "__main__":
    main()

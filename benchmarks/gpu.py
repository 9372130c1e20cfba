"""The plain command on a random model of real size, beside a peer: python -m benchmarks.gpu"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.ladder import BITFOLD
from benchmarks.project import ROOT
from benchmarks.random_models import SIZES, layout_of, random_model
from benchmarks.tables import Measurements, publish
from bitfold.config.reading import parse_params
from bitfold.plan.text import wanted_tokens

PARTS = {
    "Writing text": ["tokenize"],
    "Measuring": ["calibrate"],
    "Rounding": ["ptq"],
    "Scoring": ["baseline", "perplexity", "lm_eval"],
    "Export": ["export"],
}
STAGE = re.compile(r"\[\d+/\d+\] (\w+):")


def used_gpu_bytes() -> int:
    free, total = torch.cuda.mem_get_info()
    return total - free


def watched(command: list[Any], work: Path) -> dict[str, Any]:
    """Return a command's seconds, those of any stages that it announces, and its peaks."""
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": path, "HF_ASSETS_CACHE": str(work / "texts")}
    idle, peaks, marks = used_gpu_bytes(), {"host": 0, "gpu": 0}, [("", time.perf_counter())]
    pipe = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = psutil.Popen(list(map(str, command)), env=environment, text=True, **pipe)

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            while process.is_running():
                peaks["host"] = max(peaks["host"], process.memory_info().rss)
                peaks["gpu"] = max(peaks["gpu"], used_gpu_bytes() - idle)
                time.sleep(0.1)

    threading.Thread(target=watch, daemon=True).start()
    for line in process.stdout:
        print(line, end="", file=sys.stderr)
        if stage := STAGE.match(line):
            marks.append((stage[1], time.perf_counter()))
    if process.wait():
        raise SystemExit(f"{command} failed")
    marks.append(("", time.perf_counter()))
    for made in "output", "texts":
        shutil.rmtree(work / made, ignore_errors=True)
    stages = {name: end - start for (name, start), (_, end) in pairwise(marks) if name}
    return peaks | {"seconds": marks[-1][1] - marks[0][1], "stages": stages}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="8B")
    parser.add_argument("--depth", type=int, help="blocks, if not all")
    parser.add_argument("--peer-python", type=Path, default=Path("runs/peers/env/bin/python"))
    parser.add_argument("--work", type=Path, default=Path("runs/gpu"))
    options = parser.parse_args()
    work, depth = options.work.resolve(), options.depth
    model, output = random_model(options.size, work, depth), work / "output"
    tokens = wanted_tokens(parse_params({}), layout_of(options.size, depth), on_gpu=True)
    ours = [*BITFOLD, "quantize", model, "-o", output]
    peer = [options.peer_python.absolute(), "-m", "benchmarks.peers.gptq_on_gpu", model, output]
    if depth:  # A small model's disk would be held to fewer.
        ours += ["-S", f"calibrate.tokens={tokens}"]
    commands = {"bitfold quantize": ours, "llm-compressor's GPTQ": [*peer, tokens]}
    kept, rows = Measurements(work), []
    for name, command in commands.items():
        run = kept.get(f"{name}, {model.name}", partial(watched, command, work))
        parts = [sum(run["stages"].get(stage, 0) for stage in part) for part in PARTS.values()]
        minutes = [f"{seconds / 60:.1f}" if seconds else "" for seconds in (run["seconds"], *parts)]
        rows.append([name, *minutes, *(f"{run[key] / 1e9:.0f}" for key in ("host", "gpu"))])
    publish("gpu", ["", "Minutes", *PARTS, "Host GB", "GPU GB"], rows)


if __name__ == "__main__":
    main()

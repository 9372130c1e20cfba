"""One size and four, as a user types them, beside what `bitfold plan` said: make ladder"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.memory import watching_disk
from benchmarks.tables import Measurements, publish
from bitfold.files import hash_file

BITFOLD = sys.executable, "-m", "bitfold.commands"
ONE = ["--format", "gguf", "--max-mb", "84"]
RUNS = {
    "Four sizes": [*ONE, "--max-mb", "92", "--type", "Q4_K_M", "--type", "Q8_0"],
    "One size": ONE,
}


def measure(model: str, options: list[str], folder: Path) -> dict[str, Any]:
    """Nothing is kept from an earlier run, not even the text that the model wrote."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    plan = subprocess.check_output([*BITFOLD, "plan", model, *options, "--json"])
    environment = os.environ | {"HF_ASSETS_CACHE": str(folder / "samples")}
    started = time.perf_counter()
    with watching_disk(folder) as disk:
        command = [*BITFOLD, "quantize", model, "-o", str(folder / "out"), *options]
        _, status, usage = os.wait4(os.posix_spawn(command[0], command, environment), 0)
    if status:
        raise SystemExit(f"{' '.join(command)} failed")
    return {
        "plan": json.loads(plan),
        "seconds": time.perf_counter() - started,
        "memory_bytes": 1024 * usage.ru_maxrss,
        "disk_bytes": max(disk),
        "files": list(map(hash_file, folder.glob("out/*.gguf"))),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--work", type=Path, default=Path("runs/ladder"))
    options = parser.parse_args()
    kept, work = Measurements(options.work), options.work.resolve()
    found = {
        name: kept.get(name, partial(measure, options.model, typed, work / name))
        for name, typed in RUNS.items()
    }
    if not {*found["One size"]["files"]} < {*found["Four sizes"]["files"]}:
        raise SystemExit("the ladder's file is not the one that is made alone")
    units = {"seconds": 60, "memory_bytes": 1e9, "disk_bytes": 1e9}
    rows = [
        [
            name,
            *(
                f"{run[key] / unit:.1f} ({run['plan'][key] / unit:.1f})"
                for key, unit in units.items()
            ),
        ]
        for name, run in reversed(found.items())
    ]
    publish("ladder", ["Run", "Minutes", "Memory, GB", "Disk, GB"], rows)


if __name__ == "__main__":
    main()

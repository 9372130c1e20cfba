"""Time and memory of tokenize on 100 MB and 1 GB of text: python -m benchmarks.tokenizing"""

import argparse
import json
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

from benchmarks.project import Project
from benchmarks.tables import Measurements, publish
from bitfold.data.builtin import builtin_rows
from bitfold.machine import prepare_process

MEGABYTES = (100, 1000)


def measure(project: Project, megabytes: int) -> dict[str, Any]:
    path = project.folder / "corpus.jsonl"
    rows = cycle(json.dumps(row) + "\n" for row in builtin_rows("builtin:python-docs", "train"))
    with path.open("wb") as corpus:
        while corpus.tell() < megabytes * 10**6:
            corpus.write(next(rows).encode())
    project.run({"data.train": str(path)}, "tokenize", alone=["tokenize"])
    path.unlink()
    return project.timing("tokenize") | project.metrics("tokenize")["train"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/tokenizing"))
    work = parser.parse_args().work
    prepare_process()
    project, kept, cells = Project(work, {}), Measurements(work), []
    for megabytes in MEGABYTES:
        found = kept.get(f"{megabytes} MB", partial(measure, project, megabytes))
        peak = f"{found['peak_memory_bytes'] / 1e6:,.0f}"
        cells.append([f"{megabytes:,}", f"{found['tokens']:,}", f"{found['seconds']:.0f}", peak])
    publish("tokenizing", ["Text, MB", "Tokens", "Seconds", "Peak memory, MB"], cells)


if __name__ == "__main__":
    main()

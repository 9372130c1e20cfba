"""How tokenize grows when its input is ten times as large: python -m benchmarks.growth"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.project import Project, processor_seconds
from benchmarks.tables import Measurements, publish
from bitfold.data.builtin import builtin_rows
from bitfold.machine import prepare_process

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = 20


def text(megabytes: int) -> str:
    own = "\n".join(row["text"] for row in builtin_rows("builtin:python-docs", "train"))
    return (own * (megabytes * 10**6 // len(own) + 1))[: megabytes * 10**6]


def one_line(megabytes: int) -> str:
    return text(megabytes).replace("\n", " ")


def chats(turns: int) -> str:
    def chat(number: int) -> str:
        roles = ("user", "assistant") * (turns // 2)
        said = [{"role": role, "content": f"{number} and {at}"} for at, role in enumerate(roles)]
        return json.dumps({"messages": said}) + "\n"

    return "".join(map(chat, range(CHATS)))


# What is read, as which split and file, and its two sizes.
CASES: dict[str, tuple[Callable[[int], str], str, str, int]] = {
    "Test text, MB": (text, "test", "a.txt", 3),
    "Test text on one line, MB": (one_line, "test", "a.txt", 3),
    "Training text on one line, MB": (one_line, "train", "a.txt", 3),
    f"Turns in each of {CHATS} chats": (chats, "train", "a.jsonl", 50),
}


def measure(project: Project, content: str, split: str, name: str) -> dict[str, Any]:
    (path := project.folder / name).write_text(content, encoding="utf-8")
    started = processor_seconds()
    project.run({f"data.{split}": str(path)}, "tokenize", alone=["tokenize"])
    path.unlink()
    if project.metrics("tokenize")[split]["rows_truncated"]:
        raise SystemExit("rows were cut, so the time is not that of all their turns")
    return dict(project.timing("tokenize")) | {"seconds": processor_seconds() - started}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/growth"))
    work = parser.parse_args().work
    prepare_process()
    settings = {"model.name": MODEL, "data.seq_len": 8192, "resources.memory_gb": 1000}
    project, kept, rows = Project(work, settings | {"train.method": "none"}), Measurements(work), []
    for label, (make, split, name, size) in CASES.items():
        sizes = size, 10 * size
        both = [
            kept.get(f"{label} {n}", partial(measure, project, make(n), split, name)) for n in sizes
        ]
        seconds = (f"{own['seconds']:.1f}" for own in both)
        peaks = (f"{own['peak_memory_bytes'] / 1e6:.0f}" for own in both)
        rows.append([label, *(" → ".join(own) for own in (map(str, sizes), seconds, peaks))])
    publish("growth", ["Input", "Size", "Seconds", "Peak memory, MB"], rows)


if __name__ == "__main__":
    main()

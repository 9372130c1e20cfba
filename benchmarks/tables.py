"""Keeping measured rows, and writing them into docs/results.md."""

import argparse
import math
import re
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

from bitfold.files import read_json, write_json, write_text
from bitfold.report.text import Table, markdown_table

RESULTS = Path(__file__).resolve().parents[1] / "docs/results.md"
C4 = "hub:allenai/c4:en:train"
WIKITEXT = "hub:Salesforce/wikitext:wikitext-2-raw-v1:test"


class Measurements:
    """Results by name in the work folder, so that an interrupted benchmark goes on."""

    def __init__(self, folder: Path) -> None:
        self._path = folder.resolve() / "rows.json"
        self._rows = read_json(self._path) if self._path.exists() else {}

    def __getitem__(self, name: str) -> Any:
        return self._rows[name]

    def get(self, name: str, measure: Callable[[], Any]) -> Any:
        if name not in self._rows:
            self._rows[name] = measure()
            write_json(self._path, self._rows)
            print(name, self._rows[name], flush=True)
        return self._rows[name]


def publish(name: str, header: list[str], rows: Table, page: Path = RESULTS) -> None:
    """Replace the table between the two comments that carry `name`."""
    table, marker = markdown_table(header, rows), f"<!-- {name} -->"
    pattern = re.compile(f"{marker}.*?{marker}", re.DOTALL)
    text, found = pattern.subn(lambda _: f"{marker}\n{table}\n{marker}", page.read_text("utf-8"))
    print(table)
    if not found:
        raise SystemExit(f"{page} has no place marked {marker}")
    write_text(page, text)


def best_at_size(files: list[tuple[float, float]], mb: float) -> float:
    """Return the least KL on a line between any two of these (MB, KL), on a log scale."""
    points = [(size, math.log(kl)) for size, kl in files]
    # llama-quantize adds a few hundred bytes about its importance matrix.
    found = [kl for size, kl in points if size <= mb + 0.005]
    for (left, low), (right, high) in product(points, points):
        if left < mb < right:
            found.append(low + (high - low) * (mb - left) / (right - left))
    return math.exp(min(found))


def source(entry: str) -> str:
    """The benchmarks work in another folder, so a local path must be absolute."""
    return entry if entry.startswith(("hub:", "builtin:")) else str(Path(entry).resolve())


def standard_parser(description: str | None, work: str) -> argparse.ArgumentParser:
    """With the two texts of the standard protocol, and the work folder."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--train", default=C4)
    parser.add_argument("--test", default=WIKITEXT)
    parser.add_argument("--work", type=Path, default=Path(work))
    return parser


def standard_protocol(train: str, test: str) -> dict[str, Any]:
    return {
        "data": {
            "train": source(train),
            "test": source(test),
            "seq_len": 256,
            # About the first 1,000 rows of C4.
            "max_tokens": 500_000 if train == C4 else None,
        },
        "calibrate.samples": 64,
        "perplexity": {"seq_len": 512, "max_windows": 16},
        "lm_eval.tasks": [],
    }

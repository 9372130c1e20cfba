"""bitfold seeds"""

import json
import re
import secrets
import statistics
from pathlib import Path
from typing import Any

from bitfold.commands.template import find_recipe
from bitfold.commands.tools import dvc, experiments
from bitfold.config.reading import PARAMS, flatten, overlay, parse_params, read_yaml
from bitfold.errors import BitfoldError
from bitfold.files import write_text
from bitfold.report.gate import direction, is_number
from bitfold.report.text import csv_table, plain_table


def run(recipe: str | None, seeds: list[int], csv: Path) -> None:
    if len(set(seeds)) < max(len(seeds), 2):
        raise BitfoldError("--seeds: a deviation needs two or more different seeds")
    changes = read_yaml(find_recipe(recipe)) if recipe else {}
    for seed in seeds:
        parse_params(overlay(overlay(read_yaml(PARAMS), changes), {"seed": seed}))
    # DVC refuses a name twice. A repeated run comes from its run cache all the same.
    label = f"{re.sub(r'[^A-Za-z0-9-]', '-', recipe or 'params')}-{secrets.token_hex(2)}"

    names = [f"{label}-seed{seed}" for seed in seeds]
    for name, seed in zip(names, seeds, strict=True):
        settings = flatten(changes) | {"seed": seed}
        overrides = [f"--set-param=++{key}={override(value)}" for key, value in settings.items()]
        dvc("exp", "run", "--temp", "--name", name, *overrides, show=True)

    results = {found.name: found.metrics for found in experiments()}
    if absent := [name for name in names if name not in results]:
        raise BitfoldError(f"DVC lists no result for {', '.join(absent)}; see its output above")
    rows: list[list[Any]] = []
    for key in results[names[0]]:
        values: list[Any] = [results[name].get(key) for name in names]
        if direction(key) and not key.startswith("fuse.") and all(map(is_number, values)):
            rows.append([key, statistics.mean(values), statistics.stdev(values), *values])
    write_text(csv, csv_table(["metric", "mean", "deviation", *(f"seed_{s}" for s in seeds)], rows))
    cells = [[key, f"{mean:.6g} ± {deviation:.3g}"] for key, mean, deviation, *_ in rows]
    print(f"{plain_table(['Metric', f'Over {len(seeds)} seeds'], cells)}\n\nTable: {csv}")


def override(value: Any) -> str:
    """A value in the grammar of `dvc exp run -S`, which is Hydra's."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{override(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(override, value))}]"
    return json.dumps(value, ensure_ascii=False)

"""bitfold compare and bitfold seeds, which work on DVC's experiments."""

import json
import re
import secrets
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bitfold.commands.project import find_recipe
from bitfold.commands.tools import dvc
from bitfold.config.reading import flatten, overlay, override, parse_params, read_yaml
from bitfold.console import notice
from bitfold.errors import BitfoldError, some, suggest
from bitfold.files import write_text
from bitfold.report.charts import trade_off
from bitfold.report.gate import direction, is_number
from bitfold.report.pages import Section, page
from bitfold.report.text import csv_table, plain_table
from bitfold.run.workspace import Workspace


@dataclass(frozen=True)
class Experiment:
    name: str
    params: dict[str, Any]  # flat
    metrics: dict[str, Any]  # flat, by keys such as perplexity.kl


def experiments(all_commits: bool = False) -> list[Experiment]:
    """Return the workspace, the commit and its experiments, as `dvc exp show` lists them."""

    def content(files: dict[str, Any]) -> dict[str, Any]:
        return {Path(path).stem: file.get("data") or {} for path, file in files.items()}

    # dvc.api.exp_show would drop the file from every metric's name that only one file has.
    options = ["--all-commits"] if all_commits else []
    listing = json.loads(dvc("exp", "show", "--json", *options))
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


def compare(metric: str, all_commits: bool) -> None:
    runs = _comparable(experiments(all_commits), metric)
    sign = direction(metric)
    if sign is None:
        raise BitfoldError(f"--metric: it is not known whether more {metric} is better or worse")
    runs.sort(key=lambda run: (real_bytes(run), -sign * run.metrics[metric]))
    sizes = [real_bytes(run) for run in runs]
    values = [run.metrics[metric] for run in runs]
    front = pareto_front(sizes, [sign * value for value in values])
    keys = dict.fromkeys(key for run in runs for key in run.params)
    varied = [key for key in keys if len({json.dumps(run.params.get(key)) for run in runs}) > 1]

    header = ["#", "Experiment", "Bytes", metric, "Front", "Parameters"]
    rows = [
        [number, run.name, size, value, "yes" if best else "", _settings(run, varied)]
        for number, (run, size, value, best) in enumerate(
            zip(runs, sizes, values, front, strict=True), 1
        )
    ]
    cells = [[str(cell) for cell in row] for row in rows]
    section = Section(
        f"{metric} against size",
        "No other run is both as small as one on the front and better.",
        trade_off(list(zip(sizes, values, front, strict=True)), metric),
        [header, *cells],
    )
    folder = Workspace.of_project().artifacts / "compare"
    write_text(folder / "index.html", page("bitfold: experiments", [section]))
    write_text(folder / "experiments.csv", csv_table(header, rows))
    print(f"{plain_table(header, cells)}\n\nChart: {folder / 'index.html'}")


def _settings(run: Experiment, keys: list[str]) -> str:
    return ", ".join(f"{key}={run.params.get(key)}" for key in keys)


def real_bytes(run: Experiment) -> int:
    """Return the size of the smallest exported model, or of the checkpoint if there is none."""
    exported = [
        size
        for key, size in run.metrics.items()
        if key.startswith("export.") and key.endswith(".bytes") and key != "export.peft.bytes"
    ]
    return int(min(exported, default=run.metrics["ptq.bytes"]))


def pareto_front(sizes: list[int], merits: list[float]) -> list[bool]:
    """Return, for each run, whether no other is as good in size and merit and better in one."""
    points = list(zip(sizes, merits, strict=True))
    return [
        not any(
            other != point and other[0] <= point[0] and other[1] >= point[1] for other in points
        )
        for point in points
    ]


def _comparable(all_runs: list[Experiment], metric: str) -> list[Experiment]:
    """Return the runs that have the metric under the same protocol as the first such run.

    Of runs with equal parameters and metrics the last stays, which is the named one.
    """
    runs = [
        run for run in all_runs if is_number(run.metrics.get(metric)) and "ptq.bytes" in run.metrics
    ]
    if not runs:
        known = {key for run in all_runs for key in run.metrics}
        raise BitfoldError(
            f"no experiment has {metric}.{suggest(metric, known) or ' Run `dvc exp run`.'}"
        )

    def protocol(run: Experiment) -> dict[str, Any]:
        prefix = f"{metric.rpartition('.')[0]}.protocol."
        return {key: value for key, value in run.metrics.items() if key.startswith(prefix)}

    if others := [run.name for run in runs if protocol(run) != protocol(runs[0])]:
        notice(f"left out, as measured under another protocol than {runs[0].name}: {some(others)}")
    alike = (run for run in runs if protocol(run) == protocol(runs[0]))
    return list(
        {json.dumps([run.params, run.metrics], sort_keys=True): run for run in alike}.values()
    )


def seeds(recipe: str | None, seeds: list[int], csv: Path, overwrite: bool) -> None:
    is_ours = csv.resolve().is_relative_to(Workspace.of_project().artifacts.resolve())
    if csv.exists() and not (overwrite or is_ours):
        raise BitfoldError(f"--csv: {csv} exists. Name another file, or add --overwrite.")
    if len(set(seeds)) < max(len(seeds), 2):
        raise BitfoldError("--seeds: a deviation needs two or more different seeds")
    changes = read_yaml(find_recipe(recipe)) if recipe else {}
    for seed in seeds:
        parse_params(
            overlay(overlay(read_yaml(Workspace.of_project().params_file), changes), {"seed": seed})
        )
    # DVC refuses a name twice. A repeated run comes from its run cache all the same.
    label = f"{re.sub(r'[^A-Za-z0-9-]', '-', recipe or 'params')}-{secrets.token_hex(2)}"

    names = [f"{label}-seed{seed}" for seed in seeds]
    for name, seed in zip(names, seeds, strict=True):
        settings = flatten(changes) | {"seed": seed}
        overrides = [f"--set-param=++{key}={override(value)}" for key, value in settings.items()]
        dvc("exp", "run", "--temp", "--name", name, *overrides, show=True)

    results = {run.name: run.metrics for run in experiments()}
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

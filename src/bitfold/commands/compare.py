"""bitfold compare"""

import json
from typing import Any

from bitfold.commands.tools import Experiment, experiments
from bitfold.console import notice
from bitfold.errors import BitfoldError, some, suggest
from bitfold.files import ARTIFACTS, write_text
from bitfold.report.charts import trade_off
from bitfold.report.gate import direction, is_number
from bitfold.report.pages import Section, page
from bitfold.report.text import csv_table, plain_table

OUTPUT = ARTIFACTS / "compare"


def run(metric: str, all_commits: bool) -> None:
    runs = _comparable(experiments(all_commits), metric)
    sign = direction(metric)
    if sign is None:
        raise BitfoldError(f"--metric: it is not known whether more {metric} is better or worse")
    runs.sort(key=lambda run: (real_bytes(run), -sign * run.metrics[metric]))
    sizes, values = [real_bytes(run) for run in runs], [run.metrics[metric] for run in runs]
    front = pareto_front(sizes, [sign * value for value in values])
    keys = dict.fromkeys(key for run in runs for key in run.params)
    varied = [key for key in keys if len({json.dumps(run.params.get(key)) for run in runs}) > 1]

    header = ["#", "Experiment", "Bytes", metric, "Front", "Parameters"]
    rows = [
        [number, run.name, size, value, "yes" * best, _settings(run, varied)]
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
    write_text(OUTPUT / "index.html", page("bitfold: experiments", [section]))
    write_text(OUTPUT / "experiments.csv", csv_table(header, rows))
    print(f"{plain_table(header, cells)}\n\nChart: {OUTPUT / 'index.html'}")


def _settings(run: Experiment, keys: list[str]) -> str:
    return ", ".join(f"{key}={run.params.get(key)}" for key in keys)


def real_bytes(run: Experiment) -> int:
    """The smallest exported model, or the checkpoint's size if none was exported."""
    exported = [
        size
        for key, size in run.metrics.items()
        if key.startswith("export.") and key.endswith(".bytes") and key != "export.peft.bytes"
    ]
    return int(min(exported, default=run.metrics["ptq.bytes"]))


def pareto_front(sizes: list[int], merits: list[float]) -> list[bool]:
    points = list(zip(sizes, merits, strict=True))
    return [
        not any(
            other != point and other[0] <= point[0] and other[1] >= point[1] for other in points
        )
        for point in points
    ]


def _comparable(found: list[Experiment], metric: str) -> list[Experiment]:
    """Runs with the metric under the first one's protocol. Of equal ones the named one stays."""
    runs = [
        run for run in found if is_number(run.metrics.get(metric)) and "ptq.bytes" in run.metrics
    ]
    if not runs:
        known = {key for run in found for key in run.metrics}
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

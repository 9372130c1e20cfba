"""The report stage."""

import csv
import json
from collections.abc import Iterator
from typing import Any

from safetensors import safe_open

from bitfold.checkpoint.manifest import SEPARATOR, TENSORS, layer_entries, read_chain, read_manifest
from bitfold.config.jobs import ReportJob
from bitfold.config.reading import flatten
from bitfold.files import read_json_lines, write_text
from bitfold.report import charts
from bitfold.report.matrices import kinds_table, matrices_table, routes_table
from bitfold.report.pages import Section, page
from bitfold.report.summary import SUMMARIZED, summary
from bitfold.run.evaluating import COMPLETIONS, SAMPLES
from bitfold.run.workspace import Workspace

SHOWN = 4


def run(job: ReportJob, workspace: Workspace) -> None:
    sections = list(_sections(job, workspace))
    write_text(
        workspace.output / workspace.report_file.name, page(f"bitfold: {job.model.name}", sections)
    )


def _sections(job: ReportJob, workspace: Workspace) -> Iterator[Section]:
    metrics = workspace.read_metrics("train", *SUMMARIZED)
    figures = summary(metrics)
    yield Section(
        "Original against final",
        "Error bars and ± are one standard error.",
        charts.bars([figure for figure in figures if figure.original]),
        [["", "Original", "Final"], *(figure.cells() for figure in figures)],
    )
    if (train := metrics["train"])["steps"]:
        yield Section(
            "Training",
            f"{train['trainable_parameters']:,} parameters on {train['tokens']:,} tokens, "
            f"with the {train['objective']} loss.",
            charts.curves(
                _curve(workspace, "train"), _curve(workspace, "validation"), train["best_step"]
            ),
        )
    if entries := layer_entries(workspace.folder("ptq")):
        explanation = "Bytes are those of codes and scales."
        if any(entry.cost for entry in entries.values()):
            explanation += " A share is of the KL that the budget expected, before any training."
        yield Section("Types and bytes", explanation, table=kinds_table(entries, job.targets))
        yield Section("Every matrix", table=matrices_table(entries, job.targets), folded=True)
        floats = [[kind, f"{size:,}"] for kind, size in job.floats.items()]
        explanation = "Bytes are those in the source's files."
        yield Section("Left in float", explanation, table=[["Tensors", "Bytes"], *floats])
    if routes := {
        k: v for _, own in read_chain(workspace.folder("ptq")) for k, v in own.routes.items()
    }:
        explanation = (
            "The calibration tokens that each expert got. One with fewer than its rows are long "
            "was also calibrated on tokens that went to others."
        )
        yield Section("Experts", explanation, table=routes_table(routes), prose=True, folded=True)
    if errors := {name: entry.error for name, entry in entries.items() if entry.error is not None}:
        explanation = "How far each quantized matrix is from the float one: ‖Ŵ − W‖ / ‖W‖."
        yield Section("Error by layer", explanation, charts.layer_errors(errors, job.targets))
    if masks := _masks(workspace):
        explanation = (
            "Dark squares trained. Each tile is one matrix, the first block's at the left."
        )
        yield Section("Masks", explanation, charts.masks(masks, job.targets))
    if samples := _samples(workspace):
        table = [["Prompt", "Original", "Final"], *samples]
        yield Section("Samples", "Greedy decoding.", table=table, prose=True)
    protocols = {
        k: v for k, v in flatten(metrics).items() if ".protocol." in k and "baseline" not in k
    }
    for title, values in (("Protocols", protocols), ("Parameters", flatten(job.params))):
        rows = [[key, json.dumps(value, ensure_ascii=False)] for key, value in values.items()]
        yield Section(title, table=[["Key", "Value"], *rows], prose=True, folded=True)


def _curve(workspace: Workspace, split: str) -> dict[int, float]:
    with workspace.curve_file(split).open() as rows:
        return {int(row["step"]): float(row["loss"]) for row in csv.DictReader(rows)}


def _masks(workspace: Workspace) -> dict[str, Any]:
    folder, ending = workspace.folder("calibrate"), f"{SEPARATOR}mask"
    if not read_manifest(folder).block_size:
        return {}
    with safe_open(folder / TENSORS, "np") as tensors:
        keys = [key for key in tensors.keys() if key.endswith(ending)]  # noqa: SIM118
        return {key.removesuffix(ending): tensors.get_tensor(key) for key in keys}


def _samples(workspace: Workspace) -> list[list[str]]:
    """Answers if the test data has questions, and otherwise continued passages."""
    stage, file = "answers", COMPLETIONS
    if not read_json_lines(workspace.folder(stage) / file):
        stage, file = "perplexity", SAMPLES
    original, final = (read_json_lines(workspace.folder(s) / file) for s in ("baseline", stage))
    return [
        [
            after.get("prompt") or f"{after['question']}\n\nAnswer: {after['answer']}",
            before["completion"],
            after["completion"],
        ]
        for before, after in zip(original, final[:SHOWN], strict=False)
    ]

"""The report stage."""

import csv
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import safe_open

from bitfold.checkpoint.manifest import (
    SEPARATOR,
    TENSORS,
    damaged,
    layer_entries,
    read_chain,
    read_manifest,
)
from bitfold.config.jobs import ReportJob
from bitfold.config.reading import flatten
from bitfold.console import say
from bitfold.data.store import TokenFiles
from bitfold.files import Metrics, hash_file, read_json, read_json_lines, write_text
from bitfold.report import charts
from bitfold.report.matrices import kinds_table, matrices_table, routes_table
from bitfold.report.pages import Section, page
from bitfold.report.public import public_data, public_metrics, public_params
from bitfold.report.summary import COLUMNS, SUMMARIZED, data_table, has_learnt, summary, table
from bitfold.report.text import printable
from bitfold.report.verdict import conclusion, verdict
from bitfold.run.evaluating import COMPLETIONS, SAMPLES, TUNED
from bitfold.run.workspace import Workspace

SHOWN = 4
SERVED = "The compressed-tensors file passes vLLM's rules for loading. This run did not try it."
NOT_SERVED = "vLLM will not load the compressed-tensors file. Its README.md says why."


def run(job: ReportJob, workspace: Workspace) -> None:
    metrics = workspace.read_metrics(*SUMMARIZED)
    if has_learnt(metrics) and workspace.models is None:  # A command prints its own summary.
        say(printable(" ".join(conclusion(metrics))))
    figures = summary(metrics)
    overview = Section(
        "Original against final",
        "Error bars and ± are one standard error. Noise, above, is two of them. A change of "
        "perplexity is known better than either perplexity, as both models read the same text.",
        charts.bars([figure for figure in figures if figure.original]),
        table(figures),
    )
    weights = list(_weight_sections(job, workspace, metrics))

    def write(file: Path, job: ReportJob, metrics: Metrics, quotes_user: bool) -> None:
        texts = _text_sections(job, workspace, metrics, quotes_user)
        sections = [overview, *texts, *weights, *_setting_sections(job, metrics)]
        html = page(f"bitfold: {job.model.name}", sections, _opening(job, metrics))
        write_text(workspace.output / file.name, html)

    write(workspace.report_file, job, metrics, True)
    write(workspace.public_report_file, _public(job), public_metrics(metrics, job.model), False)


def _public(job: ReportJob) -> ReportJob:
    data = public_data(job.data)
    params = public_params(job.params, job.model)
    return job.model_copy(update={"model": job.model.public(), "data": data, "params": params})


def _opening(job: ReportJob, metrics: Metrics) -> list[str]:
    sentences = verdict(metrics)
    passes = metrics["export"].get("compressed_tensors", {}).get("passes_vllm_rules")
    return sentences if passes is None else [*sentences, SERVED if passes else NOT_SERVED]


def _text_sections(
    job: ReportJob, workspace: Workspace, metrics: Metrics, quotes_user: bool
) -> Iterator[Section]:
    shows_train, shows_test = (
        quotes_user or all(source.is_ours for source in job.data[split])
        for split in ("train", "test")
    )
    # A model that was tuned on the user's rows, here or in an earlier run, may recite them.
    earlier = job.params.get("train", {}).get("start_from")
    may_recite = not quotes_user and job.tunes and (earlier or not shows_train)
    if shows_test and not may_recite and (samples := _samples(workspace)):
        yield Section(
            "Samples", "Greedy decoding. … marks a text that was cut.", table=samples, prose=True
        )
    rows = (
        "Below the counts are training rows as the model saw them. The loss covers what is marked."
    )
    yield Section(
        "Data",
        rows if shows_train else "",
        table=data_table(metrics["tokenize"]),
        marked=read_json(TokenFiles(workspace.folder("tokenize")).preview) if shows_train else (),
        folded=metrics["tokenize"]["train"]["format"] == "text",
    )


def _weight_sections(job: ReportJob, workspace: Workspace, metrics: Metrics) -> Iterator[Section]:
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
        explanation = " ".join(["Bytes are those of codes and scales.", *job.notes])
        if any(entry.cost for entry in entries.values()):
            explanation += " A share is of the KL that the budget expected, before any training."
        yield Section("Types and bytes", explanation, table=kinds_table(entries, job.targets))
        yield Section("Every matrix", table=matrices_table(entries, job.targets), folded=True)
        floats = [[kind, f"{size:,}"] for kind, size in job.floats.items()]
        explanation = "Bytes are those in the source's files."
        yield Section("Left in float", explanation, table=[["Tensors", "Bytes"], *floats])
    chain = read_chain(workspace.folder("ptq"))
    if routes := {k: v for _, manifest in chain for k, v in manifest.routes.items()}:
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


def _setting_sections(job: ReportJob, metrics: Metrics) -> Iterator[Section]:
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
    if not (manifest := read_manifest(folder)).block_size:
        return {}
    if hash_file(folder / TENSORS) != manifest.tensors_sha256:
        raise damaged(folder / TENSORS, "it is not the file that its manifest describes")
    with safe_open(folder / TENSORS, "np") as tensors:
        keys = [key for key in tensors.keys() if key.endswith(ending)]  # noqa: SIM118
        return {key.removesuffix(ending): tensors.get_tensor(key) for key in keys}


def _samples(workspace: Workspace) -> list[list[str]]:
    """Return a table of graded answers if the test data has questions, or else of free ones."""
    stage, file = "answers", COMPLETIONS
    if not read_json_lines(workspace.folder(stage) / file):
        stage, file = "perplexity", SAMPLES
    folder = workspace.folder(stage)
    paths = workspace.folder("baseline") / file, folder / f"{TUNED}{file}", folder / file
    said = {
        name: read_json_lines(path)[:SHOWN]
        for name, path in zip(COLUMNS, paths, strict=True)
        if path.exists()
    }
    rows = [
        [
            row[0]["prompt"]
            if file == SAMPLES
            else "{question}\n\nAnswer: {answer}".format(**row[0]),
            *(record["completion"] + ("" if record["stopped"] else " …") for record in row),
        ]
        for row in zip(*said.values(), strict=True)
    ]
    return [["Prompt", *said], *rows] if rows else []

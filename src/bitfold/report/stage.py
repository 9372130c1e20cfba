"""The report stage."""

import csv
import json
from collections.abc import Iterator
from pathlib import Path

from bitfold.config.jobs import ModelRef, ReportJob
from bitfold.config.reading import flatten
from bitfold.data.encoding import Encoder
from bitfold.evaluate.answers import generate
from bitfold.evaluate.answers_stage import COMPLETIONS
from bitfold.files import ARTIFACTS, METRICS, read_json_lines, write_text
from bitfold.models.calibration import Calibration
from bitfold.models.checkpoint import Changes
from bitfold.models.deferred import settle
from bitfold.models.loading import best_device, load_tokenizer
from bitfold.models.opening import open_model
from bitfold.report import charts
from bitfold.report.pages import Section, page
from bitfold.report.summary import SUMMARIZED, read_metrics, summary

SAMPLES = 4
PROMPT_TOKENS = 24
NEW_TOKENS = 24


def run(job: ReportJob, folder: Path) -> None:
    write_text(folder / "index.html", page(f"bitfold: {job.model.name}", list(_sections(job))))


def _sections(job: ReportJob) -> Iterator[Section]:
    metrics = read_metrics("train", *SUMMARIZED)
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
            charts.curves(_curve("train_loss"), _curve("validation_loss"), train["best_step"]),
        )
    changes = Changes.read(ARTIFACTS / "ptq")
    if changes.errors:
        explanation = "How far each quantized matrix is from the float one: ‖Ŵ − W‖ / ‖W‖."
        yield Section("Error by layer", explanation, charts.layer_errors(changes.errors))
    if masks := Calibration.read(ARTIFACTS / "calibrate").masks:
        explanation = (
            "Dark squares trained. Each tile is one matrix, the first block's at the left."
        )
        yield Section("Masks", explanation, charts.masks({n: m.numpy() for n, m in masks.items()}))
    if samples := _answers() or _continuations(job.model, changes):
        table = [["Prompt", "Original", "Final"], *samples]
        yield Section("Samples", "Greedy decoding.", table=table, prose=True)
    protocols = {
        k: v for k, v in flatten(metrics).items() if ".protocol." in k and "baseline" not in k
    }
    for title, values in (("Protocols", protocols), ("Parameters", flatten(job.params))):
        rows = [[key, json.dumps(value, ensure_ascii=False)] for key, value in values.items()]
        yield Section(title, table=[["Key", "Value"], *rows], prose=True, folded=True)


def _curve(name: str) -> dict[int, float]:
    with (METRICS / f"{name}.csv").open() as rows:
        return {int(row["step"]): float(row["loss"]) for row in csv.DictReader(rows)}


def _answers() -> list[list[str]]:
    final = read_json_lines(ARTIFACTS / "answers" / COMPLETIONS)[:SAMPLES]
    original = read_json_lines(ARTIFACTS / "baseline" / COMPLETIONS) if final else []
    return [
        [
            f"{after['question']}\n\nAnswer: {after['answer']}",
            before["completion"],
            after["completion"],
        ]
        for before, after in zip(original, final, strict=False)
    ]


def _continuations(ref: ModelRef, changes: Changes) -> list[list[str]]:
    passages = read_json_lines(ARTIFACTS / "tokenize/test/last_word.jsonl")
    chosen = passages[:: max(1, len(passages) // SAMPLES)][:SAMPLES]
    if not chosen:
        return []
    model, tokenizer = settle(open_model(ref), best_device()), load_tokenizer(ref)
    encoder = Encoder(tokenizer, ref.add_bos, model.config.is_encoder_decoder)
    starts = encoder.plain([passage["context"] for passage in chosen])
    texts = [tokenizer.decode(ids[:PROMPT_TOKENS]) for ids in starts]
    prompts = [encoder.prompt(text) for text in texts]
    original = generate(model, tokenizer, prompts, NEW_TOKENS)
    final = generate(changes.apply(model).to(best_device()), tokenizer, prompts, NEW_TOKENS)
    return [[text, a[0], b[0]] for text, a, b in zip(texts, original, final, strict=True)]

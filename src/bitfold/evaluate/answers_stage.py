"""The answers stage."""

from pathlib import Path
from typing import Any

from bitfold.config.jobs import AnswersJob, ModelRef
from bitfold.config.params import AnswersParams
from bitfold.files import ARTIFACTS, Metrics, hash_values, read_json_lines, write_json_lines

COMPLETIONS = "completions.jsonl"


def read_questions(settings: AnswersParams) -> list[dict[str, Any]]:
    return read_json_lines(ARTIFACTS / "tokenize/test/questions.jsonl")[: settings.limit]


def run(job: AnswersJob, folder: Path) -> Metrics:
    if not read_questions(job.answers):
        write_json_lines(folder / COMPLETIONS, [])
        return {"accuracy": None, "questions": 0}

    from bitfold.evaluate.final import load_final

    return answer_test(load_final(job.model), job.model, job.answers, folder)


def answer_test(model: Any, ref: ModelRef, settings: AnswersParams, folder: Path) -> Metrics:
    from bitfold.evaluate.answers import answer_questions, summarize
    from bitfold.models.loading import load_tokenizer

    questions = read_questions(settings)
    records = answer_questions(model, load_tokenizer(ref), questions, settings)
    write_json_lines(folder / COMPLETIONS, records)
    protocol = {
        "questions_sha256": hash_values(questions)[:16],
        "max_new_tokens": settings.max_new_tokens,
        "kind": settings.kind,
    }
    return summarize(records) | {"protocol": protocol}

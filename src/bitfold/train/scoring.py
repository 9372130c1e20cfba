"""Scores that may choose the best state in place of the loss. They never see a test split."""

from collections.abc import Callable

from bitfold.config.jobs import TrainJob
from bitfold.data.store import TokenFiles
from bitfold.errors import BitfoldError
from bitfold.evaluation.answers import answer_questions, summarize
from bitfold.evaluation.harness import validation_score
from bitfold.files import read_json_lines
from bitfold.models.graph import Model
from bitfold.models.hub import load_tokenizer


def make_scorer(job: TrainJob, files: TokenFiles) -> Callable[[Model], float] | None:
    if job.harness:
        return validation_score(job.harness, job.model, files.last_word)
    if not (settings := job.answers):
        return None
    questions = read_json_lines(files.validation_questions)[: job.train.validation_rows]
    if not questions:
        raise BitfoldError("train.select_by: accuracy needs data with questions and answers")
    tokenizer = load_tokenizer(job.model)

    def accuracy(model: Model) -> float:
        graded = answer_questions(model, tokenizer, questions, settings, quiet=True)
        return float(summarize(graded)["accuracy"])

    return accuracy

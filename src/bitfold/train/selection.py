"""What, other than the loss, may choose the best state. It never sees a test split."""

from collections.abc import Callable

from bitfold.config.jobs import TrainJob
from bitfold.data.store import TOKENS
from bitfold.errors import BitfoldError
from bitfold.evaluate.answers import answer_questions, summarize
from bitfold.evaluate.harness import validation_score
from bitfold.files import read_json_lines
from bitfold.models.loading import load_tokenizer
from bitfold.models.structure import Model


def make_scorer(job: TrainJob) -> Callable[[Model], float] | None:
    if job.harness:
        return validation_score(job.harness, job.model)
    if not (settings := job.answers):
        return None
    questions = read_json_lines(TOKENS / "validation-questions.jsonl")[: job.train.validation_rows]
    if not questions:
        raise BitfoldError("train.select_by: accuracy needs data with questions and answers")
    tokenizer = load_tokenizer(job.model)

    def accuracy(model: Model) -> float:
        graded = answer_questions(model, tokenizer, questions, settings, quiet=True)
        return float(summarize(graded)["accuracy"])

    return accuracy

"""The baseline stage: the untouched model, scored once for every experiment to share."""

import time
from pathlib import Path

from bitfold.config.jobs import BaselineJob
from bitfold.evaluate.answers_stage import answer_test, read_questions
from bitfold.evaluate.harness import evaluate_tasks, load_tasks
from bitfold.evaluate.scoring import TestSet, nest, score, states_file
from bitfold.files import Metrics, write_json
from bitfold.models.deferred import settle
from bitfold.models.loading import best_device
from bitfold.models.opening import open_model


def run(job: BaselineJob, folder: Path) -> Metrics:
    # Whatever can be wrong with the test sets shows before the first forward pass.
    tests = [TestSet(name, windows) for name, windows in job.windows.items()]
    tasks = load_tasks(job.harness) if job.harness.params.tasks else None
    model = settle(open_model(job.model), best_device())

    (folder / "states").mkdir()
    figures, started = {}, time.perf_counter()
    for test in tests:
        with states_file(folder / "states", test.name).open("wb") as record:
            figures[test.name] = score(model, test, record) | {"protocol": test.protocol(job.model)}
    metrics = nest(figures) | {"timing": {"perplexity_seconds": time.perf_counter() - started}}
    scores = evaluate_tasks(model, job.model, job.harness, tasks) if tasks else {}
    write_json(folder / "lm_eval.json", scores)
    if scores:
        metrics["lm_eval"] = scores
    if read_questions(job.answers):
        metrics["answers"] = answer_test(model, job.model, job.answers, folder)
    return metrics

"""The baseline stage: the untouched model, scored once for every experiment to share."""

import time

from bitfold.config.jobs import BaselineJob
from bitfold.data.store import TokenFiles
from bitfold.devices import best_device
from bitfold.evaluation.chat import add_endings, all_tests, original_endings
from bitfold.evaluation.harness import evaluate_tasks, load_tasks
from bitfold.evaluation.scoring import nest, score_recording
from bitfold.files import Metrics, write_json
from bitfold.models.lazy import to_device
from bitfold.models.load import open_model
from bitfold.run.evaluating import (
    STATES,
    TASK_SCORES,
    read_questions,
    write_answers,
    write_samples,
)
from bitfold.run.workspace import Workspace


def run(job: BaselineJob, workspace: Workspace) -> Metrics:
    # Whatever can be wrong with the test sets shows before the first forward pass.
    tokens = TokenFiles(workspace.folder("tokenize"))
    tests = all_tests(tokens, job.windows)
    tasks = load_tasks(job.harness, tokens.last_word) if job.harness.params.tasks else None
    model = to_device(
        open_model(job.model, workspace.models), best_device(), memory_gb=job.memory_gb
    )

    started = time.perf_counter()
    figures = score_recording(model, tests, workspace.output / STATES)
    add_endings(figures, original_endings(tokens))
    for test in tests:
        figures[test.name]["protocol"] = test.protocol(job.model)
    metrics = nest(figures) | {"timing": {"perplexity_seconds": time.perf_counter() - started}}
    scores = evaluate_tasks(model, job.model, job.harness, tasks) if tasks else {}
    write_json(workspace.output / TASK_SCORES, scores)
    if scores:
        metrics["lm_eval"] = scores
    if read_questions(workspace, 1):
        metrics["answers"] = write_answers(model, job.model, job.answers, workspace)
    write_samples(model, job.model, workspace)
    return metrics

"""The lm_eval stage."""

from pathlib import Path

from bitfold.config.jobs import LmEvalJob
from bitfold.console import notice
from bitfold.files import ARTIFACTS, Metrics, read_json, write_json
from bitfold.models.manifest import is_original


def run(job: LmEvalJob, folder: Path) -> Metrics:
    scores: Metrics = {}
    if job.harness.params.tasks and is_original(ARTIFACTS / "ptq"):
        notice("the final model is the original, so it has the baseline's task scores")
        scores = read_json(ARTIFACTS / "baseline/lm_eval.json")
    elif job.harness.params.tasks:
        from bitfold.evaluate.final import load_final
        from bitfold.evaluate.harness import evaluate_tasks, load_tasks

        tasks = load_tasks(job.harness)
        scores = evaluate_tasks(load_final(job.model), job.model, job.harness, tasks)
    write_json(folder / "scores.json", scores)
    return scores

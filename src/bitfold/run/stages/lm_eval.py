"""The lm_eval stage."""

from bitfold.checkpoint.manifest import is_original
from bitfold.config.jobs import LmEvalJob
from bitfold.console import notice
from bitfold.data.store import TokenFiles
from bitfold.files import Metrics, read_json, write_json
from bitfold.run.evaluating import TASK_SCORES, open_final
from bitfold.run.workspace import Workspace


def run(job: LmEvalJob, workspace: Workspace) -> Metrics:
    scores: Metrics = {}
    if job.harness.params.tasks and is_original(workspace.folder("ptq")):
        notice("the final model is the original, so it has the baseline's task scores")
        scores = read_json(workspace.folder("baseline") / TASK_SCORES)
    elif job.harness.params.tasks:
        from bitfold.evaluation.harness import evaluate_tasks, load_tasks

        tasks = load_tasks(job.harness, TokenFiles(workspace.folder("tokenize")).last_word)

        def scored(stage: str) -> Metrics:
            model = open_final(job.model, workspace, job.memory_gb, stage)
            return evaluate_tasks(model, job.model, job.harness, tasks)

        scores = scored("ptq")
        if job.tuned:
            for task, figures in scored("fuse").items():
                scores[task]["tuned"] = {k: v for k, v in figures.items() if isinstance(v, float)}
    write_json(workspace.output / "scores.json", scores)
    return scores

"""The answers stage."""

from bitfold.config.jobs import AnswersJob
from bitfold.files import Metrics, write_json_lines
from bitfold.run.evaluating import COMPLETIONS, TUNED, open_final, read_questions, write_answers
from bitfold.run.workspace import Workspace


def run(job: AnswersJob, workspace: Workspace) -> Metrics:
    if not read_questions(workspace, 1):
        write_json_lines(workspace.output / COMPLETIONS, [])
        return {"accuracy": None, "questions": 0}

    def graded(stage: str, prefix: str) -> Metrics:
        model = open_final(job.model, workspace, job.memory_gb, stage)
        return write_answers(model, job.model, job.answers, workspace, prefix)

    metrics = graded("ptq", "")
    if job.tuned:
        metrics["tuned"] = graded("fuse", TUNED)
        del metrics["tuned"]["protocol"]
    return metrics

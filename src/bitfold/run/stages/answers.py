"""The answers stage."""

from bitfold.config.jobs import AnswersJob
from bitfold.files import Metrics, write_json_lines
from bitfold.run.evaluating import COMPLETIONS, open_final, read_questions, write_answers
from bitfold.run.workspace import Workspace


def run(job: AnswersJob, workspace: Workspace) -> Metrics:
    if not read_questions(workspace):
        write_json_lines(workspace.output / COMPLETIONS, [])
        return {"accuracy": None, "questions": 0}
    return write_answers(
        open_final(job.model, workspace, job.memory_gb), job.model, job.answers, workspace
    )

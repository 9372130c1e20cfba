"""The entry point of every file in a project's stages/."""

import sys

from bitfold.config.jobs import ModelJob, TokenizeJob
from bitfold.errors import BitfoldError
from bitfold.machine import do_without_torch, prepare_process
from bitfold.run.runner import read_job, run_stage
from bitfold.run.workspace import Workspace


def main(name: str) -> None:
    """Run a stage as a program, in the project's folder."""
    workspace = Workspace.of_project()
    try:
        job = read_job(name, workspace)
        prepare_process(job.model.weights if isinstance(job, ModelJob) else 0)
        if isinstance(job, TokenizeJob) and not (job.samples or job.model.trust_remote_code):
            do_without_torch()
        run_stage(name, workspace)
    except BitfoldError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(f"error: {name} was interrupted. Run {workspace.rerun} to go on.")

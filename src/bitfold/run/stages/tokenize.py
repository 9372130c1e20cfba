"""The tokenize stage."""

from bitfold.config.jobs import TokenizeJob
from bitfold.data.store import TokenFiles
from bitfold.data.tokenizing import write_splits
from bitfold.files import Metrics
from bitfold.models.hub import load_tokenizer
from bitfold.run.workspace import Workspace


def run(job: TokenizeJob, workspace: Workspace) -> Metrics:
    if row_len := workspace.read_limits().row_len:
        job = job.model_copy(update={"row_len": row_len})
    tokenizer, files = load_tokenizer(job.model), TokenFiles(workspace.output)
    if not job.self_tokens:
        return write_splits(job, tokenizer, (), files)

    from bitfold.data.sampling import sampled_documents
    from bitfold.models.load import open_model

    model = open_model(job.model, workspace.models)
    return write_splits(job, tokenizer, sampled_documents(model, tokenizer, job), files)

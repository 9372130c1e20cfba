"""The perplexity stage."""

from bitfold.checkpoint.changes import Changes
from bitfold.config.jobs import PerplexityJob
from bitfold.data.store import TokenFiles
from bitfold.evaluation.scoring import Reference, TestSet, nest, score
from bitfold.files import Metrics, write_json
from bitfold.models.head import Head
from bitfold.models.lazy import to_device
from bitfold.models.load import best_device, open_model
from bitfold.run.evaluating import states_file, write_samples
from bitfold.run.workspace import Workspace


def run(job: PerplexityJob, workspace: Workspace) -> Metrics:
    model, device = open_model(job.model, workspace.models), best_device()
    original_head = Head.of(model).frozen_copy().to(device)
    to_device(Changes.read(workspace.folder("ptq")).apply(model), device, memory_gb=job.memory_gb)
    figures = {}
    for name, windows in job.windows.items():
        test = TestSet(TokenFiles(workspace.folder("tokenize")), name, windows)
        with states_file(workspace.folder("baseline"), name).open("rb") as states:
            figures[name] = score(model, test, reference=Reference(original_head, states))
        figures[name]["protocol"] = test.protocol(job.model)
    protocols = {name: own["protocol"] for name, own in figures.items()}
    write_json(workspace.output / "protocols.json", protocols)
    write_samples(model, job.model, workspace)
    return nest(figures)

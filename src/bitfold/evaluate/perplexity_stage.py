"""The perplexity stage."""

from pathlib import Path

from bitfold.config.jobs import PerplexityJob
from bitfold.evaluate.scoring import Reference, TestSet, nest, score, states_file
from bitfold.files import ARTIFACTS, Metrics, write_json
from bitfold.models.checkpoint import Changes
from bitfold.models.deferred import settle
from bitfold.models.head import Head
from bitfold.models.loading import best_device
from bitfold.models.opening import open_model


def run(job: PerplexityJob, folder: Path) -> Metrics:
    model, device = open_model(job.model), best_device()
    original_head = Head.of(model).frozen_copy().to(device)
    settle(Changes.read(ARTIFACTS / "ptq").apply(model), device)
    figures = {}
    for name, windows in job.windows.items():
        test = TestSet(name, windows)
        with states_file(ARTIFACTS / "baseline/states", name).open("rb") as states:
            figures[name] = score(model, test, reference=Reference(original_head, states))
        figures[name]["protocol"] = test.protocol(job.model)
    write_json(folder / "protocols.json", {name: own["protocol"] for name, own in figures.items()})
    return nest(figures)

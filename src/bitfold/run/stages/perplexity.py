"""The perplexity stage."""

import shutil

from bitfold.config.jobs import PerplexityJob
from bitfold.data.store import TokenFiles
from bitfold.devices import best_device
from bitfold.evaluation.chat import add_endings, all_tests, endings
from bitfold.evaluation.scoring import nest, score_against, score_recording
from bitfold.files import Metrics, write_json
from bitfold.machine import collect_garbage
from bitfold.models.head import Head
from bitfold.models.hub import load_tokenizer
from bitfold.models.load import open_model
from bitfold.run.evaluating import STATES, TUNED, open_final, write_samples
from bitfold.run.workspace import Workspace


def run(job: PerplexityJob, workspace: Workspace) -> Metrics:
    tokens = TokenFiles(workspace.folder("tokenize"))
    tests = all_tests(tokens, job.windows)
    tokenizer = load_tokenizer(job.model)
    head = Head.of(open_model(job.model, workspace.models)).to(best_device())
    original, scratch = (head, workspace.folder("baseline") / STATES), workspace.output / STATES
    if job.tuned:
        model = open_final(job.model, workspace, job.memory_gb, "fuse")
        tuned = score_against(model, tests, *original)
        add_endings(tuned, endings(tokens, model, tokenizer))
        score_recording(model, tests, scratch)
        write_samples(model, job.model, workspace, TUNED)
        head = Head.of(model)
        del model
        collect_garbage()
    model = open_final(job.model, workspace, job.memory_gb)
    figures = score_against(model, tests, *original)
    add_endings(figures, endings(tokens, model, tokenizer))
    if job.tuned:
        for name, rounding in score_against(model, tests, head, scratch).items():
            figures[name] |= {"tuned": tuned[name], "rounding": rounding}
        shutil.rmtree(scratch)
    protocols = {test.name: test.protocol(job.model) for test in tests}
    write_json(workspace.output / "protocols.json", protocols)
    write_samples(model, job.model, workspace)
    return nest({name: figures[name] | {"protocol": protocols[name]} for name in figures})

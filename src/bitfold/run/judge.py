"""Scoring other files against their original, by the pipeline's protocol."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bitfold.config.params import Params
from bitfold.config.reading import flatten, parse_params
from bitfold.console import say
from bitfold.data.chat_tests import write_chat_tests
from bitfold.data.encoding import Encoder
from bitfold.data.store import TokenFiles
from bitfold.data.tokenizing import write_splits
from bitfold.devices import best_device, using
from bitfold.errors import BitfoldError, explaining_limits, some
from bitfold.evaluation.chat import add_endings, all_tests, endings, original_endings
from bitfold.evaluation.harness import evaluate_tasks, load_tasks
from bitfold.evaluation.scoring import nest, score_against, score_recording
from bitfold.files import Metrics, publishable, watching
from bitfold.models.graph import Model
from bitfold.models.head import Head
from bitfold.models.hub import load_tokenizer, model_files, model_folder, weight_files
from bitfold.models.lazy import to_device
from bitfold.models.load import open_model
from bitfold.run.candidates import find_candidate
from bitfold.run.resolve.data import resolve_inputs, resolve_windows
from bitfold.run.resolve.tasks import resolve_harness
from bitfold.run.workspace import Workspace
from bitfold.run.writing import open_sampler

# The keys, and the sections, that decide a score.
READ = (
    *(f"model.{key}" for key in ("revision", "add_bos", "trust_remote_code")),
    *(f"data.{key}" for key in ("test", "format", "seq_len", "max_tokens", "preset", "columns")),
    *("data.encoding", "data.quoting", "model.chat_template"),
    *("perplexity", "lm_eval", "resources.memory_gb", "resources.device", "export.gguf_from"),
)


@dataclass(frozen=True)
class Judgement:
    original: Metrics
    candidates: list[Metrics]

    def records(self) -> list[Metrics]:
        return [record | {"original": self.original} for record in self.candidates]


def _settings(original: str, given: Mapping[str, Any]) -> Params:
    params, keys = parse_params(dict(given)), flatten(dict(given))
    unused = (
        k for k in keys if keys[k] != {} and not any(f"{k}.".startswith(f"{r}.") for r in READ)
    )
    if listed := some(unused):
        raise BitfoldError(f"{listed}: scoring does not use this. It reads {', '.join(READ)}.")
    tasks = params.lm_eval.tasks if "lm_eval.tasks" in keys else []
    if not tasks and (idle := some(k for k in keys if k.startswith("lm_eval.") and keys[k])):
        raise BitfoldError(f"{idle} needs lm_eval.tasks")
    return params.model_copy(
        update={
            "model": params.model.model_copy(update={"name": original}),
            "lm_eval": params.lm_eval.model_copy(update={"tasks": tasks}),
        }
    )


def judge(original: str, names: Sequence[str], given: Mapping[str, Any]) -> Judgement:
    """Score each candidate. `given` is laid out as params.yaml."""
    params = _settings(original, given)
    with (
        TemporaryDirectory() as scratch,
        explaining_limits("eval", "the command again"),
        using(params.resources.device),
        watching(partial(model_files, original)),
    ):
        return _judge(params, names, Workspace(Path(scratch), Path(scratch, "state"), models={}))


def _judge(params: Params, names: Sequence[str], workspace: Workspace) -> Judgement:
    job, layout = resolve_inputs(params, workspace, trains=False)
    ref, windows = job.model, resolve_windows(params, layout, job.model.add_bos)
    harness = resolve_harness(params.lm_eval, params.lm_eval.tasks, "lm_eval.tasks", workspace)
    candidates = [find_candidate(name, ref, params.export.gguf_from) for name in names]
    files, states = TokenFiles(workspace.root), workspace.root / "states"
    tokenizer = load_tokenizer(ref)
    write_splits(job, tokenizer, (), files)
    if job.chat:
        encoder = Encoder(tokenizer, ref.add_bos, job.seq2seq)
        write_chat_tests(
            job.chat,
            encoder,
            open_sampler(ref, tokenizer, workspace, params.resources.memory_gb),
            files,
        )
    tests = all_tests(files, windows)
    tasks = load_tasks(harness, files.last_word) if harness.params.tasks else None

    def placed(model: Model) -> Model:
        return to_device(model, best_device(), memory_gb=params.resources.memory_gb)

    def record(model: Model, paths: list[Path], figures: dict[str, Metrics]) -> Metrics:
        for test in tests:
            figures[test.name]["protocol"] = test.protocol(ref)
        scores = {"lm_eval": evaluate_tasks(model, ref, harness, tasks)} if tasks else {}
        return {"bytes": sum(path.stat().st_size for path in paths), **nest(figures), **scores}

    say(f"Scoring {ref.name}")
    model = placed(open_model(ref, workspace.models))
    head = Head.of(model).frozen_copy()
    figures = score_recording(model, tests, states)
    add_endings(figures, original_endings(files))
    before = record(model, weight_files(model_folder(ref)), figures)
    found = []
    for candidate in candidates:
        del model
        say(f"Scoring {candidate.name}")
        model = placed(candidate.open())
        figures = score_against(model, tests, head, states)
        add_endings(figures, endings(files, model, tokenizer))
        after = record(model, candidate.files, figures)
        found.append(publishable({"candidate": candidate.name, **after}, candidate.name))
    return Judgement(publishable(before, ref.name), found)

"""The resolve stage."""

from functools import partial
from itertools import chain
from pathlib import Path

from bitfold.checkpoint.manifest import MANIFEST
from bitfold.config import jobs
from bitfold.config.params import Params
from bitfold.config.reading import read_params
from bitfold.console import notice
from bitfold.export.rules import check_formats, check_gguf_is_smaller, note_vllm
from bitfold.files import watching, write_json, write_text
from bitfold.models.hub import model_files
from bitfold.run.resolve.budget import most_bytes
from bitfold.run.resolve.checks import check_combinations, effective
from bitfold.run.resolve.code import code_fingerprint, library_versions
from bitfold.run.resolve.data import resolve_inputs, resolve_windows
from bitfold.run.resolve.fit import check_fit, longest_row
from bitfold.run.resolve.jobs import WeightJobs
from bitfold.run.resolve.probe import model_outline
from bitfold.run.resolve.tasks import resolve_harness
from bitfold.run.runner import stage_module
from bitfold.run.workspace import LIMITS, Workspace

# What tokenize imports only for the source `self`.
SAMPLING = ("bitfold.data.sampling", "bitfold.models.load")


def run(_: jobs.Job, workspace: Workspace) -> None:
    params = read_params(workspace.params_file)
    write_json(workspace.output / "params.json", params.model_dump(mode="json"))
    for name, text in job_files(params, workspace).items():
        write_text(workspace.output / f"{name}.json", text)


def job_files(params: Params, workspace: Workspace, must_fit: bool = True) -> dict[str, str]:
    """By stage. `must_fit` says that they are to run on this machine."""
    with watching(partial(model_files, params.model.name)):
        made, limits = make_jobs(params, workspace, must_fit)
        model = {str(file): workspace.hash(file) for file in model_files(params.model.name)}
    files = {LIMITS: limits.model_dump_json() + "\n"}
    for name, job in made.items():
        unused = SAMPLING if name == "tokenize" and not params.data.samples_itself else ()
        pins = {
            "code": code_fingerprint(stage_module(name), unused),
            "libraries": library_versions(stage_module(name), unused),
            "inputs": model | _other_inputs(job),
        }
        files[name] = job.model_copy(update=pins).model_dump_json(indent=1) + "\n"
    return files


def _other_inputs(job: jobs.Job) -> dict[str, str]:
    """The user's files, besides the model's, that a stage reads. Each has its hash."""
    found: dict[str, str] = {}
    if isinstance(job, jobs.TokenizeJob):
        for source in chain(job.train, job.validation or (), *job.tests.values()):
            found |= source.files
    if harness := getattr(job, "harness", None):
        found |= harness.files
    if earlier := getattr(job, "earlier", None):
        found[str(Path(earlier.state, MANIFEST))] = earlier.fingerprint
    return found


def make_jobs(
    params: Params, workspace: Workspace, must_fit: bool = True
) -> tuple[dict[str, jobs.Job], jobs.Limits]:
    """The quick checks come first."""
    params = effective(params)
    check_combinations(params)
    if params.train.start_from:
        workspace.check_outside(Path(params.train.start_from), "train.start_from")
    tokenize, layout = resolve_inputs(params, workspace)
    ref, windows = tokenize.model, resolve_windows(params, layout, tokenize.model.add_bos)
    # What an export refuses whatever the plan comes first: there would be no file to size.
    check_formats(params.export.formats, params, layout, {}, None)
    first = params.export.formats[:1]
    outline = model_outline(ref, first == ["gguf"], workspace) if params.quant.max_mb else None
    weights = WeightJobs(params, ref, layout, outline)
    check_formats(params.export.formats, params, layout, weights.plan, weights.activations)
    if "compressed-tensors" in params.export.formats:
        note_vllm(layout, weights.plan, weights.activations, weights.budget)
    if "gguf" in params.export.formats and layout.idle_blocks:
        notice("a GGUF file holds only the text model, without the blocks that text never reaches")
    if first == ["gguf"]:
        check_gguf_is_smaller(params, layout, weights.plan)
    limits = jobs.Limits()
    if must_fit:
        check_fit(params, layout, weights.plan, workspace)
    if must_fit and not params.data.seq_len:
        limits = jobs.Limits(
            row_len=longest_row(params, layout, weights.plan, tokenize.row_len, workspace)
        )
    harness = resolve_harness(params.lm_eval, params.lm_eval.tasks, "lm_eval.tasks", workspace)
    training = weights.train()
    if training.train.select_by not in ("loss", "accuracy"):
        judge = resolve_harness(
            params.lm_eval, [params.train.select_by], "train.select_by", workspace
        )
        training = training.model_copy(update={"harness": judge})

    stated, memory = weights.stated(), params.resources.memory_gb
    tuned = weights.rounds_after_tuning and params.ptq.score_tuned
    data = {"train": tokenize.train, "validation": tokenize.validation or [], **tokenize.tests}
    made: dict[str, jobs.Job] = {
        "tokenize": tokenize,
        "baseline": jobs.BaselineJob(
            model=ref, memory_gb=memory, windows=windows, harness=harness, answers=params.answers
        ),
        "calibrate": weights.calibrate(),
        "train": training,
        "fuse": jobs.ModelJob(model=ref),
        "ptq": weights.ptq(),
        "perplexity": jobs.PerplexityJob(model=ref, memory_gb=memory, tuned=tuned, windows=windows),
        "lm_eval": jobs.LmEvalJob(model=ref, memory_gb=memory, tuned=tuned, harness=harness),
        "answers": jobs.AnswersJob(
            model=ref, memory_gb=memory, tuned=tuned, answers=params.answers
        ),
        "export": jobs.ExportJob(
            model=ref,
            layout=layout,
            formats=params.export.formats,
            quantized=bool(weights.plan or weights.activations),
            most_bytes=most_bytes(params),
            params=stated,
            data=data,
        ),
        "report": jobs.ReportJob(
            model=ref,
            tunes=params.train.tunes,
            targets=layout.targets,
            floats=weights.floats,
            params=stated,
            data=data,
        ),
    }
    return made, limits

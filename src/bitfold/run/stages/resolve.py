"""The resolve stage."""

import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

from bitfold.checkpoint.manifest import MANIFEST
from bitfold.config import jobs
from bitfold.config.jobs import Limits
from bitfold.config.layout import Outline
from bitfold.config.params import MIX, Params
from bitfold.config.reading import read_params
from bitfold.console import notice, say
from bitfold.data.builtin import texts_fingerprint
from bitfold.devices import Hardware
from bitfold.errors import BitfoldError
from bitfold.export.exporter import Contents
from bitfold.export.table import check_formats, storages
from bitfold.files import visible_files, watching, write_json, write_text
from bitfold.machine import total_memory
from bitfold.models.hub import model_files, model_folder, quantization_of
from bitfold.plan.budget import needs_outline
from bitfold.plan.checks import check_combinations
from bitfold.plan.defaults import with_method
from bitfold.plan.duration import Speed
from bitfold.plan.fit import GB, Room
from bitfold.plan.forecast import Forecast, forecast
from bitfold.plan.plan import Plan, make_plan
from bitfold.run.resolve.code import code_fingerprint, library_versions
from bitfold.run.resolve.data import resolve_inputs, resolve_windows
from bitfold.run.resolve.probe import export_files, hardware, model_outline, product_speeds
from bitfold.run.resolve.tasks import resolve_harness
from bitfold.run.runner import stage_module
from bitfold.run.workspace import EXPECTED, LIMITS, Workspace

# What tokenize imports only if the model writes text.
SAMPLING = (
    *(f"bitfold.data.{name}" for name in ("sampler", "own_text", "chat_tests")),
    "bitfold.run.writing",
)


@dataclass(frozen=True)
class Resolved:
    params: Params  # as they were given
    jobs: dict[str, jobs.Job]
    plan: Plan
    outline: Outline | None  # if the plan needed it
    inputs: dict[str, str]  # the hashes of a local model's files
    # If the jobs are to run on this machine.
    forecast: Forecast | None
    limits: Limits


def run(_: jobs.Job, workspace: Workspace) -> None:
    resolved = make_jobs(read_params(workspace.params_file), workspace)
    expected = resolved.forecast
    assert expected
    if expected.shortage:
        raise BitfoldError(expected.shortage)
    for sentence in expected.sentences():
        say(sentence)
    workspace.timing_file(EXPECTED).unlink(missing_ok=True)
    if expected.is_timed:
        write_json(workspace.timing_file(EXPECTED), expected.seconds)
    write_jobs(resolved, job_files(resolved), workspace.output)


def write_jobs(resolved: Resolved, files: dict[str, str], folder: Path) -> None:
    write_json(folder / "params.json", resolved.params.model_dump(mode="json"))
    for name, text in files.items():
        write_text(folder / f"{name}.json", text)


def job_files(resolved: Resolved) -> dict[str, str]:
    """Return each stage's job as JSON."""
    files = {LIMITS: resolved.limits.model_dump_json() + "\n"}
    for name, job in resolved.jobs.items():
        unused = _unused(job)
        pins = {
            "code": code_fingerprint(stage_module(name), unused),
            "libraries": library_versions(stage_module(name), unused),
            "inputs": resolved.inputs | _other_inputs(job),
        }
        files[name] = job.model_copy(update=pins).model_dump_json(indent=1) + "\n"
    return files


def _unused(job: jobs.Job) -> tuple[str, ...]:
    """Return the modules that a stage could import but will not. It outlasts their changes."""
    unused: tuple[str, ...] = ()
    if isinstance(job, jobs.TokenizeJob) and not job.samples:
        unused += SAMPLING
    if isinstance(job, jobs.ModelJob) and not isinstance(job, jobs.ExportJob):
        if not job.model.base:
            unused += ("bitfold.models.adapters",)
        if not quantization_of(model_folder(job.model)):
            unused += ("compressed_tensors",)
    return unused


def _other_inputs(job: jobs.Job) -> dict[str, str]:
    """Return the user's files that a stage reads besides the model's, with their hashes."""
    found: dict[str, str] = {}
    if isinstance(job, jobs.TokenizeJob):
        for source in chain(job.train, job.validation or (), *job.tests.values()):
            found |= source.files
    if harness := getattr(job, "harness", None):
        found |= harness.files
    if isinstance(job, jobs.ExportJob):
        found |= job.files
    if earlier := getattr(job, "earlier", None):
        found[str(Path(earlier.state, MANIFEST))] = earlier.fingerprint
    return found


def make_jobs(params: Params, workspace: Workspace, here: bool = True) -> Resolved:
    """Check and plan the run, with the quick checks first. `here`: for this machine."""
    files = partial(model_files, params.model.name)
    with watching(files):
        resolved = _make_jobs(params, workspace, here)
        inputs = {str(file): workspace.hash(file) for file in files() if not workspace.weightless}
    return replace(resolved, inputs=inputs)


def _make_jobs(params: Params, workspace: Workspace, here: bool) -> Resolved:
    given, params = params, with_method(params)
    check_combinations(params)
    if params.train.tunes_in_float and params.data.train == MIX:
        notice(f"this run tunes on {MIX}. For your own data, set data.train (--data).")
    if params.train.start_from:
        workspace.check_outside(Path(params.train.start_from), "train.start_from")
    tokenize, layout = resolve_inputs(params, workspace)
    ref, windows = tokenize.model, resolve_windows(params, layout, tokenize.model.add_bos)
    # What an export refuses whatever the plan comes first: there would be no file to size.
    check_formats(params.export.formats, Contents(params, layout))
    outline = None
    if needs_outline(params):
        outline = model_outline(ref, params.export, workspace)
    plan, expected, limits = make_plan(given, ref, layout, outline), None, Limits()
    params = params.model_copy(update={"quant": plan.params.quant})
    tokenize = tokenize.model_copy(update={"calibration": plan.calibration})
    if tokenize.samples:
        tokenize = tokenize.model_copy(update={"texts": texts_fingerprint()})
    if here:
        speed = Speed(*product_speeds(workspace, params.resources.device))
        expected, limits = forecast(params, layout, plan, tokenize, _room(params, workspace), speed)
    harness = resolve_harness(params.lm_eval, params.lm_eval.tasks, "lm_eval.tasks", workspace)
    training = plan.train
    if training.train.select_by not in ("loss", "accuracy"):
        judge = resolve_harness(
            params.lm_eval, [params.train.select_by], "train.select_by", workspace
        )
        training = training.model_copy(update={"harness": judge})

    stated, memory = plan.stated, params.resources.memory_gb
    tuned = params.train.tunes_in_float and plan.quantizes and params.ptq.score_tuned
    data = {"train": tokenize.train, "validation": tokenize.validation or []}
    data |= {"test": tokenize.train} | tokenize.tests
    made: dict[str, jobs.Job] = {
        "tokenize": tokenize,
        "baseline": jobs.BaselineJob(
            model=ref, memory_gb=memory, windows=windows, harness=harness, answers=params.answers
        ),
        "calibrate": plan.calibrate,
        "train": training,
        "fuse": jobs.ModelJob(model=ref),
        "ptq": plan.ptq,
        "perplexity": jobs.PerplexityJob(model=ref, memory_gb=memory, tuned=tuned, windows=windows),
        "lm_eval": jobs.LmEvalJob(model=ref, memory_gb=memory, tuned=tuned, harness=harness),
        "answers": jobs.AnswersJob(
            model=ref, memory_gb=memory, tuned=tuned, answers=params.answers
        ),
        "export": jobs.ExportJob(
            model=ref,
            layout=layout,
            settings=params.export,
            files=export_files(params.export, workspace),
            quantized=plan.quantizes,
            most_bytes=params.quant.max_bytes,
            # What a model learns from the data may rightly change how long it answers.
            must_end=params.perplexity.chat.must_end and (tuned or not params.train.tunes),
            params=stated,
            data=data,
        ),
        "report": jobs.ReportJob(
            model=ref,
            tunes=params.train.tunes,
            targets=layout.targets,
            floats=plan.floats,
            notes=[note for s in storages(params.export.formats, layout) for note in s.notes],
            params=stated,
            data=data,
        ),
    }
    return Resolved(given, made, plan, outline, {}, expected, limits)


def _room(params: Params, workspace: Workspace) -> Room:
    given = params.resources
    # What an earlier run left will be reused or replaced.
    earlier = 2 * _bytes_in(workspace.artifacts) + _bytes_in(workspace.state / "statistics")
    device = hardware(workspace, given.device)
    if given.gpu_gb and given.device == "cpu":
        raise BitfoldError("resources.gpu_gb has no effect with resources.device: cpu")
    if given.gpu_gb:  # It may plan for another machine.
        device = replace(
            device if device.gpu_bytes else Hardware("cuda", 0, True), gpu_bytes=given.gpu_gb * GB
        )
    return Room(
        given.memory_gb * GB if given.memory_gb else total_memory(),
        device,
        given.disk_gb * GB if given.disk_gb else shutil.disk_usage(workspace.root).free + earlier,
        workspace.models is not None,
    )


def _bytes_in(folder: Path) -> int:
    total = 0
    for file in visible_files(folder):
        with suppress(FileNotFoundError):  # Another run may share the statistics.
            total += file.stat().st_size
    return total

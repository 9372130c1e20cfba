"""The resolve stage."""

from pathlib import Path

from bitfold.config import jobs
from bitfold.config.params import Params
from bitfold.config.reading import read_params
from bitfold.console import notice
from bitfold.export.rules import check_formats, check_gguf_is_smaller, note_vllm
from bitfold.files import write_json, write_text
from bitfold.run.resolve.budget import most_bytes
from bitfold.run.resolve.checks import check_combinations, effective
from bitfold.run.resolve.code import code_fingerprint
from bitfold.run.resolve.data import resolve_inputs, resolve_windows
from bitfold.run.resolve.fit import check_fit
from bitfold.run.resolve.jobs import WeightJobs
from bitfold.run.resolve.probe import model_outline
from bitfold.run.resolve.tasks import resolve_harness
from bitfold.run.runner import stage_module
from bitfold.run.workspace import Workspace

# What tokenize imports only for the source `self`.
SAMPLING = ("bitfold.data.sampling", "bitfold.models.load")


def run(_: jobs.Job, workspace: Workspace) -> None:
    params = read_params(workspace.params_file)
    write_json(workspace.output / "params.json", params.model_dump(mode="json"))
    for name, text in job_files(params, workspace).items():
        write_text(workspace.output / f"{name}.json", text)


def job_files(params: Params, workspace: Workspace, must_fit: bool = True) -> dict[str, str]:
    """By stage. `must_fit` says that they are to run on this machine."""
    files = {}
    for name, job in make_jobs(params, workspace, must_fit).items():
        unused = SAMPLING if name == "tokenize" and not params.data.samples_itself else ()
        stamped = job.model_copy(update={"code": code_fingerprint(stage_module(name), unused)})
        files[name] = stamped.model_dump_json(indent=1) + "\n"
    return files


def make_jobs(params: Params, workspace: Workspace, must_fit: bool = True) -> dict[str, jobs.Job]:
    """The quick checks come first."""
    params = effective(params)
    check_combinations(params)
    if params.train.start_from:
        workspace.check_outside(Path(params.train.start_from), "train.start_from")
    tokenize, layout = resolve_inputs(params, workspace)
    ref, windows = tokenize.model, resolve_windows(params, layout)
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
    if must_fit:
        check_fit(params, layout, weights.plan, workspace)
    harness = resolve_harness(params.lm_eval, params.lm_eval.tasks, "lm_eval.tasks", workspace)
    training = weights.train()
    if training.train.select_by not in ("loss", "accuracy"):
        judge = resolve_harness(
            params.lm_eval, [params.train.select_by], "train.select_by", workspace
        )
        training = training.model_copy(update={"harness": judge})

    stated, memory = weights.stated(), params.resources.memory_gb
    tuned = weights.rounds_after_tuning and params.ptq.score_tuned
    return {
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
            data={
                "train": tokenize.train,
                "validation": tokenize.validation or [],
                **tokenize.tests,
            },
        ),
        "report": jobs.ReportJob(
            model=ref,
            targets=layout.targets,
            floats=weights.floats,
            params=stated,
            test=tokenize.tests["test"],
        ),
    }

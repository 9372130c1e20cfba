"""The resolve stage."""

from pathlib import Path

from bitfold.config import jobs
from bitfold.config.layout import Layout
from bitfold.config.params import Params
from bitfold.config.reading import read_params
from bitfold.console import notice
from bitfold.errors import BitfoldError
from bitfold.export.rules import check_formats, check_gguf_is_smaller
from bitfold.files import write_json, write_text
from bitfold.run.resolve.budget import most_bytes
from bitfold.run.resolve.checks import check_combinations, effective
from bitfold.run.resolve.code import code_fingerprint
from bitfold.run.resolve.fit import check_fit
from bitfold.run.resolve.jobs import WeightJobs
from bitfold.run.resolve.probe import model_outline
from bitfold.run.resolve.sources import resolve_model, resolve_rows, resolve_sources
from bitfold.run.resolve.tasks import resolve_harness
from bitfold.run.runner import stage_module
from bitfold.run.workspace import Workspace

# What tokenize imports only for the source `self`.
SAMPLING = ("bitfold.data.sampling", "bitfold.models.load")


def run(_: jobs.Job, workspace: Workspace) -> None:
    params = read_params(workspace.params_file)
    write_json(workspace.output / "params.json", params.model_dump(mode="json"))
    for name, job in make_jobs(params, workspace).items():
        unused = SAMPLING if name == "tokenize" and not params.data.samples_itself else ()
        stamped = job.model_copy(update={"code": code_fingerprint(stage_module(name), unused)})
        write_text(workspace.output / f"{name}.json", stamped.model_dump_json(indent=1) + "\n")


def make_jobs(params: Params, workspace: Workspace) -> dict[str, jobs.Job]:
    """The quick checks come first."""
    params = effective(params)
    check_combinations(params)
    if params.train.start_from:
        workspace.check_outside(Path(params.train.start_from), "train.start_from")
    data = params.data
    train = resolve_sources(data.train, "data.train", "train", workspace)
    validation = data.validation and resolve_sources(
        data.validation, "data.validation", "validation", workspace
    )
    tests = {"test": resolve_sources(data.test, "data.test", "test", workspace)}
    for extra in params.perplexity.extra:
        if extra.data:
            tests[extra.name] = resolve_sources(
                extra.data, f"perplexity.extra {extra.name}", "test", workspace
            )
    rows = resolve_rows(data.rows)

    ref, layout = resolve_model(params.model, workspace)
    if layout.seq2seq and data.samples_itself:
        raise BitfoldError("data.train: self is for decoder-only models")
    windows = _windows(params, layout)
    _check_length("data.seq_len", data.seq_len, layout)
    if params.model.add_bos and not layout.has_bos:
        raise BitfoldError(
            f"model.add_bos is true, but the tokenizer of {ref.name} has no BOS token"
        )
    # What an export refuses whatever the plan comes first: there would be no file to size.
    check_formats(params.export.formats, params, layout, {}, None)
    first = params.export.formats[:1]
    outline = model_outline(ref, first == ["gguf"], workspace) if params.quant.max_mb else None
    weights = WeightJobs(params, ref, layout, outline)
    check_formats(params.export.formats, params, layout, weights.plan, weights.activations)
    if "gguf" in params.export.formats and layout.idle_blocks:
        notice("a GGUF file holds only the text model, without the blocks that text never reaches")
    if first == ["gguf"]:
        check_gguf_is_smaller(params, layout, weights.plan)
    check_fit(params, layout, weights.plan, workspace)
    harness = resolve_harness(params.lm_eval, params.lm_eval.tasks, "lm_eval.tasks", workspace)
    training = weights.train()
    if training.train.select_by not in ("loss", "accuracy"):
        judge = resolve_harness(
            params.lm_eval, [params.train.select_by], "train.select_by", workspace
        )
        training = training.model_copy(update={"harness": judge})

    stated, memory = weights.stated(), params.resources.memory_gb
    return {
        "tokenize": jobs.TokenizeJob(
            model=ref,
            seed=params.seed,
            seq2seq=layout.seq2seq,
            train=train,
            validation=validation or None,
            tests=tests,
            format=data.format,
            seq_len=data.seq_len,
            validation_fraction=data.validation_fraction,
            max_tokens=data.max_tokens,
            rows=rows,
            preset=data.preset,
            columns=data.columns,
            self_tokens=data.self_tokens if data.samples_itself else 0,
        ),
        "baseline": jobs.BaselineJob(
            model=ref, memory_gb=memory, windows=windows, harness=harness, answers=params.answers
        ),
        "calibrate": weights.calibrate(),
        "train": training,
        "fuse": jobs.ModelJob(model=ref),
        "ptq": weights.ptq(),
        "perplexity": jobs.PerplexityJob(model=ref, memory_gb=memory, windows=windows),
        "lm_eval": jobs.LmEvalJob(model=ref, memory_gb=memory, harness=harness),
        "answers": jobs.AnswersJob(model=ref, memory_gb=memory, answers=params.answers),
        "export": jobs.ExportJob(
            model=ref,
            layout=layout,
            formats=params.export.formats,
            quantized=bool(weights.plan or weights.activations),
            most_bytes=most_bytes(params),
            params=stated,
            data={"train": train, "validation": validation or [], **tests},
        ),
        "report": jobs.ReportJob(
            model=ref, targets=layout.targets, floats=weights.floats, params=stated
        ),
    }


def _windows(params: Params, layout: Layout) -> dict[str, jobs.Windows]:
    main = params.perplexity.model_dump(exclude={"extra"})
    windows = {"test": jobs.Windows(**main)}
    for extra in params.perplexity.extra:
        own = extra.model_dump(include=set(main), exclude_unset=True)
        own["seq_len"] = extra.seq_len or main["seq_len"]
        windows[extra.name] = jobs.Windows(**(main | own))
    for name, cut in windows.items():
        key = "perplexity" if name == "test" else f"perplexity.extra.{name}"
        _check_length(f"{key}.seq_len", cut.seq_len, layout)
        if cut.stride and cut.stride > cut.seq_len:
            raise BitfoldError(f"{key}.stride is more than its seq_len, which would skip text")
        if cut.stride and layout.seq2seq:
            raise BitfoldError(f"{key}.stride is for decoder-only models")
    return windows


def _check_length(key: str, length: int, layout: Layout) -> None:
    if length > (layout.max_positions or length):
        raise BitfoldError(f"{key} is {length}, but the model has {layout.max_positions} positions")

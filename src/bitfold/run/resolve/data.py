"""What is read, and how it is cut. The pipeline, `bitfold eval` and `bitfold data` share this."""

from bitfold.config import jobs
from bitfold.config.layout import Layout
from bitfold.config.params import Params
from bitfold.errors import BitfoldError
from bitfold.run.resolve.checks import check_columns
from bitfold.run.resolve.sources import resolve_model, resolve_rows, resolve_sources
from bitfold.run.workspace import Workspace


def tokenize_job(
    params: Params, ref: jobs.ModelRef, seq2seq: bool, workspace: Workspace, trains: bool = True
) -> jobs.TokenizeJob:
    data, validation = params.data, None
    train = resolve_sources(data.train, "data.train", "train", workspace) if trains else []
    if data.validation:
        validation = resolve_sources(data.validation, "data.validation", "validation", workspace)
    tests = {"test": resolve_sources(data.test, "data.test", "test", workspace)}
    for extra in params.perplexity.extra:
        if extra.data:
            key = f"perplexity.extra {extra.name}"
            tests[extra.name] = resolve_sources(extra.data, key, "test", workspace)
    return jobs.TokenizeJob(
        model=ref,
        seed=params.seed,
        seq2seq=seq2seq,
        train=train,
        validation=validation,
        tests=tests,
        format=data.format,
        seq_len=data.seq_len,
        validation_fraction=data.validation_fraction,
        max_tokens=data.max_tokens,
        rows=resolve_rows(data.rows),
        preset=data.preset,
        columns=data.columns,
        encoding=data.encoding,
        quoting=data.quoting,
        self_tokens=data.self_tokens if data.samples_itself else 0,
    )


def resolve_inputs(
    params: Params, workspace: Workspace, trains: bool = True
) -> tuple[jobs.TokenizeJob, Layout]:
    """The data comes first, since the model may have to be downloaded."""
    check_columns(params)
    unknown = jobs.ModelRef(name=params.model.name, revision=None, fingerprint="")
    job = tokenize_job(params, unknown, False, workspace, trains)
    ref, layout = resolve_model(params.model, workspace)
    if layout.seq2seq and params.data.samples_itself:
        raise BitfoldError("data.train: self is for decoder-only models")
    check_length("data.seq_len", params.data.seq_len, layout)
    if params.model.add_bos and not layout.has_bos:
        raise BitfoldError(
            f"model.add_bos is true, but the tokenizer of {ref.name} has no BOS token"
        )
    return job.model_copy(update={"model": ref, "seq2seq": layout.seq2seq}), layout


def resolve_windows(params: Params, layout: Layout) -> dict[str, jobs.Windows]:
    main = params.perplexity.model_dump(exclude={"extra"})
    windows = {"test": jobs.Windows(**main)}
    for extra in params.perplexity.extra:
        own = extra.model_dump(include=set(main), exclude_unset=True)
        own["seq_len"] = extra.seq_len or main["seq_len"]
        windows[extra.name] = jobs.Windows(**(main | own))
    for name, cut in windows.items():
        key = "perplexity" if name == "test" else f"perplexity.extra.{name}"
        check_length(f"{key}.seq_len", cut.seq_len, layout)
        if cut.stride and cut.stride > cut.seq_len:
            raise BitfoldError(f"{key}.stride is more than its seq_len, which would skip text")
        if cut.stride and layout.seq2seq:
            raise BitfoldError(f"{key}.stride is for decoder-only models")
    return windows


def check_length(key: str, length: int, layout: Layout) -> None:
    if length > (layout.max_positions or length):
        raise BitfoldError(f"{key} is {length}, but the model has {layout.max_positions} positions")

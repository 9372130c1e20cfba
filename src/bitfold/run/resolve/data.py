"""What is read, and how it is cut. The pipeline and `bitfold eval` share this."""

from bitfold.config import jobs
from bitfold.config.layout import Layout
from bitfold.config.params import Params
from bitfold.errors import BitfoldError
from bitfold.run.resolve.sources import resolve_sources
from bitfold.run.workspace import Workspace

Sources = list[jobs.Source]


def resolve_tests(params: Params, workspace: Workspace) -> dict[str, Sources]:
    tests = {"test": resolve_sources(params.data.test, "data.test", "test", workspace)}
    for extra in params.perplexity.extra:
        if extra.data:
            key = f"perplexity.extra {extra.name}"
            tests[extra.name] = resolve_sources(extra.data, key, "test", workspace)
    return tests


def tokenize_job(
    params: Params,
    ref: jobs.ModelRef,
    layout: Layout,
    tests: dict[str, Sources],
    train: Sources,
    validation: Sources | None = None,
    rows: list[int] | None = None,
) -> jobs.TokenizeJob:
    data = params.data
    if layout.seq2seq and data.samples_itself:
        raise BitfoldError("data.train: self is for decoder-only models")
    check_length("data.seq_len", data.seq_len, layout)
    if params.model.add_bos and not layout.has_bos:
        raise BitfoldError(
            f"model.add_bos is true, but the tokenizer of {ref.name} has no BOS token"
        )
    return jobs.TokenizeJob(
        model=ref,
        seed=params.seed,
        seq2seq=layout.seq2seq,
        train=train,
        validation=validation,
        tests=tests,
        format=data.format,
        seq_len=data.seq_len,
        validation_fraction=data.validation_fraction,
        max_tokens=data.max_tokens,
        rows=rows,
        preset=data.preset,
        columns=data.columns,
        self_tokens=data.self_tokens if data.samples_itself else 0,
    )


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

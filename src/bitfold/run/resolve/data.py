"""What is read, and how it is cut. The pipeline, `bitfold eval` and `bitfold data` share this."""

import math
from itertools import chain

from bitfold.config import jobs
from bitfold.config.layout import Layout
from bitfold.config.methods import MOST_DEFAULT_STEPS
from bitfold.config.params import GENERAL_TEXT, Params
from bitfold.errors import BitfoldError
from bitfold.plan.checks import check_columns
from bitfold.plan.text import MOST_TOKENS, chat_tests
from bitfold.run.resolve.sources import resolve_model, resolve_rows, resolve_sources
from bitfold.run.workspace import Workspace

LONGEST_ROW = 4096  # for a model that states no limit
# A hub set is read at least this far, so that the sample is not just its first rows.
FEWEST_ROWS, FEWEST_TOKENS = 1 << 11, 1 << 19


def tokenize_job(params: Params, workspace: Workspace, trains: bool = True) -> jobs.TokenizeJob:
    """Return the job with its data pinned. `for_model` completes it."""
    data, validation = params.data, None
    train = resolve_sources(data.train, "data.train", "train", workspace) if trains else []
    if data.validation:
        validation = resolve_sources(data.validation, "data.validation", "validation", workspace)
    tests = {}
    if not params.holds_out_test:
        tests["test"] = resolve_sources(data.test or GENERAL_TEXT, "data.test", "test", workspace)
    for extra in params.extra_tests:
        if extra.data:
            key = f"perplexity.extra {extra.name}"
            tests[extra.name] = resolve_sources(extra.data, key, "test", workspace)
    sources = chain(train, validation or (), *tests.values())
    return jobs.TokenizeJob(
        model=jobs.ModelRef(name=params.model.name, revision=None, fingerprint=""),
        seed=params.seed,
        seq2seq=False,
        train=train,
        validation=validation,
        tests=tests,
        format=data.format,
        seq_len=data.text_len,
        row_len=data.seq_len or LONGEST_ROW,
        keeps_tail=params.train.tunes,
        enough=_enough(params) if any(s.kind == "hub" for s in sources) else {},
        validation_fraction=data.validation_fraction,
        max_tokens=data.max_tokens,
        rows=resolve_rows(data.rows),
        preset=data.preset,
        columns=data.columns,
        encoding=data.encoding,
        quoting=data.quoting,
        self_tokens=data.self_tokens if data.samples_itself else 0,
    )


def _enough(params: Params) -> dict[str, jobs.Enough]:
    """Return how far to read each split. It goes in doublings, so that steps seldom change it."""
    data, train, perplexity = params.data, params.train, params.perplexity

    def at_least(rows: float, tokens: float) -> jobs.Enough:
        rows, tokens = (2 ** math.ceil(math.log2(count)) for count in (rows, tokens))
        return jobs.Enough(rows=max(rows, FEWEST_ROWS), tokens=max(tokens, FEWEST_TOKENS))

    found = {}
    if not (data.rows or train.epochs or (train.tunes and train.steps is None)):
        trained = (train.steps or MOST_DEFAULT_STEPS) * train.batch_size * train.grad_accum
        samples = params.calibrate.samples
        if samples == "auto":
            samples = (params.calibrate.tokens or MOST_TOKENS) // data.text_len
        rows = max(samples, trained) / (1 - data.validation_fraction)
        found["train"] = at_least(rows, rows * data.text_len)
    if train.validation_rows:
        found["validation"] = at_least(train.validation_rows, train.validation_rows * data.text_len)
    cuts = [
        perplexity.model_dump() | extra.model_dump(exclude_unset=True) for extra in perplexity.extra
    ]
    counts = [perplexity.max_windows, *(cut["max_windows"] for cut in cuts)]
    counts += [params.answers.limit, params.lm_eval.limit]
    if all(counts):
        most = max(count or 0 for count in counts)
        longest = max([perplexity.seq_len, *(cut["seq_len"] or 0 for cut in cuts)])
        found["test"] = at_least(most, most * longest)
    return {} if data.max_tokens else found


def for_model(
    job: jobs.TokenizeJob,
    params: Params,
    ref: jobs.ModelRef,
    seq2seq: bool,
    positions: int | None,
    vocabulary: int | None,
) -> jobs.TokenizeJob:
    known: dict[str, object] = {"model": ref, "seq2seq": seq2seq, "vocabulary": vocabulary}
    if positions and not params.data.seq_len:
        known |= {"seq_len": min(job.seq_len, positions), "row_len": positions}
    return job.model_copy(update=known)


def resolve_inputs(
    params: Params, workspace: Workspace, trains: bool = True
) -> tuple[jobs.TokenizeJob, Layout]:
    """Pin the data and then the model, which may have to be downloaded."""
    check_columns(params)
    job = tokenize_job(params, workspace, trains)
    ref, layout = resolve_model(params.model, workspace, params.export)
    if layout.seq2seq and params.data.samples_itself:
        raise BitfoldError("data.train: self is for decoder-only models")
    check_model_fits(params, layout)
    shape = layout.seq2seq, layout.max_positions, layout.embeddings.rows
    job = for_model(job, params, ref, *shape)
    return job.model_copy(update={"chat": chat_tests(params, layout)}), layout


def check_model_fits(params: Params, layout: Layout) -> None:
    check_length("data.seq_len", params.data.seq_len or 1, layout)
    if params.model.add_bos and not layout.has_bos:
        raise BitfoldError("model.add_bos is true, but the model's tokenizer has no BOS token")


def resolve_windows(params: Params, layout: Layout, add_bos: bool) -> dict[str, jobs.Windows]:
    main = params.perplexity.model_dump(exclude={"extra", "chat"}) | {"add_bos": add_bos}
    windows = {"test": jobs.Windows(**main)}
    if params.holds_out_test:
        windows["test"] = windows["test"].model_copy(update={"max_windows": None})
    for extra in params.extra_tests:
        stated = extra.model_dump(include=set(main), exclude_unset=True)
        stated["seq_len"] = extra.seq_len or main["seq_len"]
        windows[extra.name] = jobs.Windows(**(main | stated))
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

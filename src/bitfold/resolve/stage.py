"""The resolve stage."""

from pathlib import Path
from typing import Any

from bitfold.config import jobs
from bitfold.config.params import Params
from bitfold.config.reading import read_params
from bitfold.errors import BitfoldError
from bitfold.export.rules import check_formats
from bitfold.files import write_json, write_text
from bitfold.models.layout import Layout
from bitfold.pipeline import STAGES
from bitfold.resolve.checks import check_combinations, effective
from bitfold.resolve.code import code_fingerprint
from bitfold.resolve.fitting import check_fit
from bitfold.resolve.model import resolve_model
from bitfold.resolve.sources import resolve_rows, resolve_sources
from bitfold.resolve.tasks import resolve_harness
from bitfold.resolve.weights import WeightJobs

SECTIONS_THAT_MAKE_WEIGHTS = {"seed", "model", "data", "quant", "calibrate", "train", "ptq"}


def run(_: jobs.Job, folder: Path) -> None:
    params = read_params()
    write_json(folder / "params.json", params.model_dump(mode="json"))
    for name, job in make_jobs(params).items():
        stamped = job.model_copy(update={"code": code_fingerprint(STAGES[name].module)})
        write_text(folder / f"{name}.json", stamped.model_dump_json(indent=1) + "\n")


def make_jobs(params: Params) -> dict[str, jobs.Job]:
    """The quick checks come first."""
    params = effective(params)
    check_combinations(params)
    data = params.data
    train = resolve_sources(data.train, "data.train", "train", data.self_tokens)
    validation = data.validation and resolve_sources(
        data.validation, "data.validation", "validation"
    )
    tests = {"test": resolve_sources(data.test, "data.test", "test")}
    for extra in params.perplexity.extra:
        if extra.data:
            tests[extra.name] = resolve_sources(
                extra.data, f"perplexity.extra {extra.name}", "test"
            )
    rows = resolve_rows(data.rows)

    ref, layout = resolve_model(params.model)
    if layout.seq2seq and data.samples_itself:
        raise BitfoldError("data.train: self is for decoder-only models")
    windows = _windows(params, layout)
    weights = WeightJobs(params, ref, layout)
    check_formats(params, layout, weights.plan, weights.activations)
    check_fit(params, layout, weights.plan)
    harness = resolve_harness(params.lm_eval, params.lm_eval.tasks, "lm_eval.tasks")
    training = weights.train()
    if training.train.select_by not in ("loss", "accuracy"):
        judge = resolve_harness(params.lm_eval, [params.train.select_by], "train.select_by")
        training = training.model_copy(update={"harness": judge})

    stated: dict[str, Any] = params.model_dump(
        include=SECTIONS_THAT_MAKE_WEIGHTS, exclude_unset=True
    )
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
        ),
        "baseline": jobs.BaselineJob(
            model=ref, windows=windows, harness=harness, answers=params.answers
        ),
        "calibrate": weights.calibrate(),
        "train": training,
        "fuse": jobs.ModelJob(model=ref),
        "ptq": weights.ptq(),
        "perplexity": jobs.PerplexityJob(model=ref, windows=windows),
        "lm_eval": jobs.LmEvalJob(model=ref, harness=harness),
        "answers": jobs.AnswersJob(model=ref, answers=params.answers),
        "export": jobs.ExportJob(
            model=ref,
            formats=params.export.formats,
            quantized=bool(weights.plan or weights.activations),
            params=stated,
            data={"train": train, "validation": validation or [], **tests},
        ),
        "report": jobs.ReportJob(model=ref, params=stated),
    }


def _windows(params: Params, layout: Layout) -> dict[str, jobs.Windows]:
    main = params.perplexity.model_dump(exclude={"extra"})
    windows = {"test": jobs.Windows(**main)}
    for extra in params.perplexity.extra:
        own = extra.model_dump(include=set(main), exclude_unset=True)
        own["seq_len"] = extra.seq_len or main["seq_len"]
        windows[extra.name] = jobs.Windows(**(main | own))
    lengths = {"data.seq_len": params.data.seq_len}
    for name, cut in windows.items():
        key = "perplexity" if name == "test" else f"perplexity.extra.{name}"
        lengths[f"{key}.seq_len"] = cut.seq_len
        if cut.stride and cut.stride > cut.seq_len:
            raise BitfoldError(f"{key}.stride is more than its seq_len, which would skip text")
        if cut.stride and layout.seq2seq:
            raise BitfoldError(f"{key}.stride is for decoder-only models")
    for key, length in lengths.items():
        if length > (layout.max_positions or length):
            raise BitfoldError(
                f"{key} is {length}, but the model has {layout.max_positions} positions"
            )
    return windows

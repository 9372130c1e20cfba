"""bitfold eval"""

from json import dumps

from bitfold.commands.quantize import settings_from
from bitfold.files import Metrics
from bitfold.machine import prepare_process
from bitfold.report.summary import Figure, Value, on_text, scores
from bitfold.report.text import plain_table


def eval(
    original: str,
    candidate: list[str],
    data: list[str],
    gguf_from: str | None,
    set_param: list[str],
    json: bool,
) -> None:
    flags = {
        "data.test": data[0] if len(data) == 1 else data or None,
        "export.gguf_from": gguf_from,
    }
    params = settings_from(flags, set_param)
    prepare_process()

    from bitfold.run.judge import judge

    results = judge(original, candidate, params)
    if json:
        print(dumps(results.records(), indent=2))
        return
    rows = [_figures(results.original, metrics) for metrics in results.candidates]
    cells = [[original, *(figure.cell(figure.original) for figure in rows[0])]]
    cells += [
        [name, *(f.cell(f.final) for f in row)] for name, row in zip(candidate, rows, strict=True)
    ]
    print(plain_table(["", *(figure.label for figure in rows[0])], cells))
    print(f"\nOn {results.original['tokens']:,} tokens. ± is one standard error.")


def _figures(original: Metrics, candidate: Metrics) -> list[Figure]:
    size = Figure("MB", Value(original["bytes"] / 1e6), Value(candidate["bytes"] / 1e6), "{:.2f}")
    tasks = scores({"baseline": original, "lm_eval": candidate.get("lm_eval", {})})
    return [size, *on_text(original, candidate), *tasks]

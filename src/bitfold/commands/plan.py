"""bitfold plan"""

import json as json_format
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bitfold.commands.quantize import runs_from
from bitfold.console import in_words, notice, saying_once
from bitfold.machine import prepare_process
from bitfold.plan.budget import fit_context
from bitfold.plan.defaults import expected_steps, expects_drift
from bitfold.plan.fit import GB
from bitfold.plan.forecast import Forecast, together
from bitfold.report.text import plain_table
from bitfold.run.resolve.probe import hardware
from bitfold.run.sizes import Size, all_values, file_stem, labels, resolve_sizes
from bitfold.run.workspace import Workspace


def plan(model: str, output: Path | None, json: bool, overwrite: bool, **options: Any) -> None:
    """`overwrite` is taken so that a whole command of `quantize` can be planned."""
    values = all_values(model, runs_from(model, **options))
    prepare_process()
    place = (output or Path()).expanduser().resolve()
    disk = next(folder for folder in (place, *place.parents) if folder.is_dir())
    with TemporaryDirectory() as state, saying_once():
        # A float file is matched with the model's own values.
        weightless = not values[0]["export"]["gguf_from"]
        workspace = Workspace(disk, Path(state), models={}, weightless=weightless)
        sizes = resolve_sizes(values, workspace)
        whole = together([size.forecast for size in sizes])
        if json:
            asked = sorted(sizes, key=lambda size: values.index(size.values))
            print(json_format.dumps(_record(asked, whole), indent=2))
        else:
            header, *rows = _steps(sizes[0], whole)
            tables = plain_table(header, rows), _files(sizes[::-1]), _needs(whole)
            print("\n\n".join(tables))
    if whole.shortage:
        notice(f"this machine has no room for the run: {whole.shortage}")


def _record(sizes: list[Size], whole: Forecast) -> dict[str, Any]:
    return {
        "bytes": [size.bytes for size in sizes],
        "memory_bytes": round(whole.memory),
        "least_memory_bytes": round(whole.least_memory),
        "gpu_bytes": round(whole.gpu),
        "disk_bytes": round(whole.disk),
        "seconds": round(sum(whole.seconds.values())),
        "calibration_tokens": whole.tokens,
        "running_bytes": [size.running for size in sizes],
        "fits": not whole.shortage,
    }


def _steps(size: Size, whole: Forecast) -> Iterator[list[str]]:
    """Yield what all sizes share."""
    job, plan = size.export, size.resolved.plan
    params, layout = plan.params, job.layout
    active = (
        f", {layout.active_weights / 1e6:,.0f} million of them active" if layout.experts else ""
    )
    yield ["Model", job.model.name]
    weights = f"{layout.weights / 1e6:,.0f} million weights"
    yield ["", f"{layout.model_type}: {weights}{active}, in {layout.dtype}"]
    device = hardware(size.workspace, params.resources.device)
    use_bfloat16 = device.has_bfloat16 and params.calibrate.precision == "auto"
    yield ["Device", f"{device.kind}, measuring in {'bfloat16' if use_bfloat16 else 'float32'}"]
    yours = ", ".join(source.name for source in job.data["train"])
    if text := plan.calibration:
        own = "the model's own " + ("chats" if layout.chats else "text") + ", built-in text"
        kinds = [own] * bool(text.own) + [yours] * text.from_train
        yield ["Calibration", f"up to {whole.tokens:,} tokens: {', '.join(kinds)}"]
    elif isinstance(samples := plan.calibrate.samples or plan.ptq.samples, int) and samples:
        yield ["Calibration", f"{samples} rows of {yours}"]
    tests = [f"perplexity and KL on {', '.join(source.name for source in job.data['test'])}"]
    if layout.chats and (answers := params.perplexity.chat.answers):
        tests.insert(0, f"{answers} chat answers")
    yield ["Scoring", ", ".join([*tests, *params.lm_eval.tasks])]
    yield ["Formats", ", ".join(params.export.formats)]


def _files(sizes: list[Size]) -> str:
    names = ["model.gguf" if sizes[0].is_gguf else sizes[0].export.settings.formats[0]]
    if sizes[1:]:
        stem = file_stem(sizes[0].export.model.public().name)
        names = labels([(size.name, size.bits) for size in sizes], ())
        names = [f"{stem}-{name}.gguf" if sizes[0].is_gguf else name for name in names]
    header = ["File", "MB", "Bits", "Rounding", "Training"] + ["In llama.cpp"] * sizes[0].is_gguf
    return plain_table(header, [[n, *_cells(s)] for n, s in zip(names, sizes, strict=True)])


def _cells(size: Size) -> Iterator[str]:
    plan, layout = size.resolved.plan, size.export.layout
    yield from (f"{size.bytes / 1e6:,.1f}", f"{size.bits:.2f}")
    if rounding := plan.rounding:
        types = " and ".join(sorted({scheme.label for scheme in plan.schemes.values()}))
        drifts = expects_drift(plan.params, layout, plan.schemes)
        types = "types by their cost" if plan.budget else types
        yield f"{rounding.solver.method}{' with drift' * drifts}, {types}"
    else:
        yield "none"
    train, steps = plan.params.train, expected_steps(plan.params, layout, plan.schemes)
    length = f"{steps} steps" if steps is not None else f"{train.epochs or 1} epoch"
    yield f"{train.method}, {length}" if train.trains_anything else "none"
    if size.is_gguf:
        total = (size.bytes + sum(size.running.values())) / GB
        yield f"{total:.2f} GB at {fit_context(plan.params, layout):,} tokens"


def _needs(whole: Forecast) -> str:
    time = in_words(sum(whole.seconds.values())) + ", and the epochs" * (not whole.is_timed)
    rows = [
        ["Memory", f"{whole.memory / GB:.1f} GB, or no less than {whole.least_memory / GB:.1f}"],
        ["GPU memory", f"{whole.gpu / GB:.1f} GB" if whole.gpu else "none"],
        ["Disk", f"{whole.disk / GB:.1f} GB, besides the source"],
    ]
    return plain_table(["Time", f"about {time}"], rows)

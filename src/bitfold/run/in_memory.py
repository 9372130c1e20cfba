"""A model that is already in memory, as the source of a run. The Python API is built on it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from bitfold.checkpoint.changes import Changes
from bitfold.checkpoint.settings import is_sources
from bitfold.checkpoint.standalone import Standalone
from bitfold.config.jobs import ModelRef, PtqJob
from bitfold.config.layout import Layout, StoredDtype
from bitfold.config.params import ExportParams, Params
from bitfold.config.reading import flatten, parse_params
from bitfold.config.solver import Measurement
from bitfold.data.encoding import Encoder
from bitfold.data.store import TokenRow
from bitfold.devices import best_device, traits, using
from bitfold.errors import BitfoldError, explaining_limits, some
from bitfold.export.table import inspect
from bitfold.models.audit import SourceFiles
from bitfold.models.describe import describe
from bitfold.models.experts import split_experts
from bitfold.models.hub import cached_snapshot, weight_files, with_stored_rules
from bitfold.plan.defaults import measurement
from bitfold.plan.text import wanted_tokens
from bitfold.run.resolve.data import check_model_fits
from bitfold.run.resolve.sources import described
from bitfold.run.rounding import Stores, quantize_rest
from bitfold.store import Store


@dataclass(frozen=True)
class Source:
    """A model in memory, in float32 and with its experts split, and its calibration rows."""

    final: Standalone
    layout: Layout  # as it was given, in its own type
    rows: list[TokenRow]
    params: Params


def check_keys(given: dict[str, Any], known: tuple[str, ...]) -> None:
    parse_params(given, "params")
    unused = [
        key
        for key, value in flatten(given).items()
        if value != {} and key not in known and key.partition(".")[0] not in known
    ]
    if unused:
        raise BitfoldError(f"params: {some(unused)} belong to the pipeline and do nothing here")


def open_source(model: Any, tokenizer: Any, texts: Iterable[str], params: Params) -> Source:
    layout = describe(split_experts(model.eval()), tokenizer)
    ref = ModelRef(
        name=model.config.name_or_path or layout.model_type,
        revision=getattr(model.config, "_commit_hash", None),
        fingerprint="",
        # Its code is running already.
        trust_remote_code=type(model).__module__.startswith("transformers_modules."),
    )
    ref = described(ref, layout, params.model)
    check_model_fits(params, layout)
    reader, folder = tokenizer, _source_folder(ref)
    if folder and is_sources(tokenizer, folder, ref.trust_remote_code):
        reader = with_stored_rules(deepcopy(tokenizer), folder)
    length = min(params.data.text_len, layout.max_positions or params.data.text_len)
    encoder = Encoder(reader, ref.add_bos, layout.seq2seq)
    count = params.calibrate.samples
    if count == "auto":
        with using(params.resources.device):
            count = -(-wanted_tokens(params, layout, traits(best_device()).is_gpu) // length)
    rows = _windows(texts, encoder, length, count)
    changes = Changes()
    if folder and weight_files(folder):
        changes.carried = SourceFiles(folder, ref.trust_remote_code).carried()
    model.config.dtype = torch.float32
    model.to("cpu", torch.float32).requires_grad_(False)
    return Source(Standalone(ref, model, changes, tokenizer, folder), layout, rows, params)


def measurement_of(source: Source) -> Measurement:
    """Every layer that text reaches is measured, since any may be quantized later."""
    layout = source.layout
    targets = {n: t for n, t in layout.targets.items() if t.block not in layout.idle_blocks}
    if layout.tied:
        del targets[layout.head.name]
    return measurement(source.params, layout, "guided", targets)


def layout_of(final: Standalone, dtype: StoredDtype | None = None) -> Layout:
    carried = {key: (list(t.shape), t.dtype.itemsize) for key, t in final.changes.carried.items()}
    layout = describe(final.model, final.tokenizer, dtype)
    return layout.model_copy(update={"storage": inspect(final, ExportParams()), "carried": carried})


@contextmanager
def temporary_stores() -> Iterator[Stores]:
    with TemporaryDirectory(prefix="bitfold-") as folder, explaining_limits("solving", "it again"):
        yield Stores.inside(Store(Path(folder)))


def finish(
    source: Source, model: Any, changes: Changes, job: PtqJob, stores: Stores, params: Params
) -> Standalone:
    changes = source.final.changes.then(changes)
    with using(params.resources.device, params.resources.gpu_gb):
        changes = changes.then(quantize_rest(model, job, source.rows, stores)[0])
    return replace(source.final, model=model, changes=replace(changes, floats={}).in_memory())


def _source_folder(ref: ModelRef) -> Path | None:
    """Return the folder that a model in memory was loaded from, if it is still there."""
    if Path(ref.name, "config.json").is_file():
        return Path(ref.name)
    return cached_snapshot(ref.name, ref.revision) if ref.revision else None


def _windows(texts: Iterable[str], encoder: Encoder, length: int, count: int) -> list[TokenRow]:
    if isinstance(texts, str):
        raise BitfoldError("texts should be a list of strings, not one string")
    stream, rows = list[int](), list[TokenRow]()
    for piece in (piece for text in texts for piece in encoder.pieces([text])):
        stream += next(encoder.tokens([piece], closes=True))
        while len(stream) >= length:
            rows.append((encoder.take_row(stream, length), None))
            if len(rows) == count:
                return rows
    if not rows:
        raise BitfoldError(f"texts hold {len(stream)} tokens, fewer than data.seq_len ({length})")
    return rows

"""bitfold in one call, on a model in memory, or in your own training loop. See docs/python.md."""

import shutil
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from bitfold.checkpoint.calibration import Calibration
from bitfold.checkpoint.changes import Changes
from bitfold.checkpoint.settings import is_sources
from bitfold.checkpoint.standalone import Standalone, assemble
from bitfold.config.jobs import CalibrateJob, ModelRef, PtqJob
from bitfold.config.layout import Layout, StoredDtype
from bitfold.config.params import EXPORTS, ExportParams, Params
from bitfold.config.reading import flatten, overlay, parse_params
from bitfold.config.solver import Measurement
from bitfold.data.encoding import Encoder
from bitfold.data.store import TokenRow
from bitfold.devices import best_device, traits, using
from bitfold.errors import BitfoldError, explaining_limits, some
from bitfold.export.card import Origin, model_card
from bitfold.export.checked import export
from bitfold.export.exporter import Contents, ExportInput, SizedExporter
from bitfold.export.table import check_formats, exporter, obstacles
from bitfold.files import atomic_folder, write_text
from bitfold.methods.prepared import Prepared
from bitfold.methods.prepared import prepare as prepare_method
from bitfold.methods.setup import Setup
from bitfold.models.audit import SourceFiles
from bitfold.models.describe import describe
from bitfold.models.experts import join_experts, split_experts
from bitfold.models.graph import distinct_tensors, is_tied
from bitfold.models.hub import cached_snapshot, weight_files, with_stored_rules
from bitfold.models.lazy import materialize
from bitfold.plan.budget import takes_default_size
from bitfold.plan.checks import check_combinations
from bitfold.plan.defaults import measurement, with_method
from bitfold.plan.plan import make_plan
from bitfold.plan.text import wanted_tokens
from bitfold.report.public import public_params
from bitfold.run import quantize as one_process
from bitfold.run.judge import judge
from bitfold.run.resolve.data import check_model_fits
from bitfold.run.resolve.sources import described
from bitfold.run.rounding import Stores, calibrate, quantize_rest
from bitfold.store import Store
from bitfold.tensorfile import AnyTensor
from bitfold.train.lr import Rates, choose_rates, parameter_groups

MEASURE_KEYS = (
    *("seed", "data.seq_len", "model.add_bos", "resources.device"),
    *(f"calibrate.{key}" for key in ("samples", "tokens", "damping", "drift", "precision")),
)
PREPARE_KEYS = (
    *("seed", "quant", "calibrate", "ptq", "data.seq_len", "model.add_bos", "resources.device"),
    *(f"train.{key}" for key in ("method", "also", "targets", "rank", "alpha", "adapter_init")),
    *(f"train.{key}" for key in ("dropout", "bias", "scales", "centring")),
    *(f"train.{key}" for key in ("lr", "scale_lr", "also_lr", "weight_decay", "scale_decay")),
)


class FinalModel:
    """A model whose weights will not change again. Get one from `Trainable.fuse` or `load`."""

    def __init__(self, final: Standalone, params: Params) -> None:
        self._final, self._params = final, params
        join_experts(final.model)

    @property
    def model(self) -> PreTrainedModel:
        """Stock layers that hold the final weights in float32."""
        return self._final.model

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self._final.tokenizer

    def save(self, folder: str | PathLike[str]) -> None:
        """Write a new folder that `load` opens."""
        self.export(folder, "bitfold")

    def export(self, folder: str | PathLike[str], format: str = "compressed-tensors") -> None:
        """Write a new folder, load it back with the format's own reader, and compare."""
        path, final = Path(folder).expanduser().resolve(), self._final
        offered = [name for name in EXPORTS if not exporter(name).is_adapter]
        if format not in offered:
            raise BitfoldError(f"format is {format!r}, but should be one of {', '.join(offered)}")
        if path.is_file() or (path.is_dir() and any(path.iterdir())):
            raise BitfoldError(f"{folder} is not empty")
        device = self.model.device
        try:
            split_experts(final.model.cpu())
            layout = _layout(final)
            schemes = {name: weight.scheme for name, weight in final.changes.layers.items()}
            contents = Contents(self._params, layout, schemes, final.changes.activations)
            check_formats([format], contents)
            path.parent.mkdir(parents=True, exist_ok=True)
            with (
                explaining_limits("export", "it again"),
                TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as scratch,
                atomic_folder(path, Path(scratch, "draft")) as draft,
            ):
                _, remarks = export(ExportInput(final, layout), format, draft)
                stated = self._params.model_dump(exclude_unset=True)
                origin = Origin(public_params(stated, final.ref), self._params.train.tunes)
                write_text(draft / "README.md", model_card(format, final, draft, remarks, origin))
        finally:
            join_experts(final.model).to(device)


class Statistics:
    """What `measure` found. It serves every size and format, and lives in a temporary folder."""

    def __init__(self, source: "_Source") -> None:
        self._source, self._store = source, Store(Path(mkdtemp(prefix="bitfold-")))
        weakref.finalize(self, shutil.rmtree, self._store.folder, ignore_errors=True)

    def solve(self, format: str = "compressed-tensors", **quant: Any) -> FinalModel:
        """Allocate and round, for an export in `format`. `quant` holds keys of that section."""
        source, changes = self._source, {"quant": quant, "export": {"formats": [format]}}
        given = overlay(source.params.model_dump(exclude_unset=True), changes)
        params = parse_params(given, "solve")
        check_combinations(params)
        layout, sized = _layout(source.final, source.layout.dtype), exporter(format)
        check_formats([format], Contents(params, layout))
        outline = None
        if (params.quant.max_mb or takes_default_size(params)) and isinstance(sized, SizedExporter):
            outline = sized.outline(source.final)
        job = make_plan(params, source.final.ref, layout, outline).ptq
        if job.rounding:  # The statistics may cover more layers than this run rounds.
            measured = {"measurement": _measurement(source)}
            job = job.model_copy(update={"rounding": job.rounding.model_copy(update=measured)})
        with _temporary_stores() as stores:
            stores = replace(stores, statistics=self._store, costs=self._store)
            return _finish(source, deepcopy(source.final.model), Changes(), job, stores, params)


class Trainable:
    """A model that is ready to train. Get one from `prepare`."""

    def __init__(self, prepared: Prepared, source: "_Source", rest: PtqJob) -> None:
        self._prepared, self._source, self._rest = prepared, source, rest
        self._rates: Rates = choose_rates(prepared)

    @property
    def model(self) -> PreTrainedModel:
        """The model that was given. Only what the method trains requires a gradient."""
        return self._prepared.model

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return groups for a torch optimizer, with the pipeline's learning rates and decays."""
        return parameter_groups(self._prepared, self._rates)

    def fuse(self) -> FinalModel:
        """Fold what trained into a new model, and quantize what is still float."""
        prepared, source = self._prepared, self._source
        frozen: dict[str, AnyTensor] = {
            name: tensor
            for key, tensor in distinct_tensors(prepared.model).items()
            if (name := key.replace(".base_layer.", ".")) in prepared.stock_names
        }
        changes = Changes(floats=frozen, untied=not is_tied(prepared.model)).then(prepared.fuse())
        config = deepcopy(prepared.model.config)
        config._attn_implementation = None
        model = materialize(assemble(config, changes, source.final.ref.trust_remote_code))
        model.generation_config = deepcopy(prepared.model.generation_config)
        job = self._rest.after({name: w.scheme for name, w in changes.layers.items()})
        with _temporary_stores() as stores:
            return _finish(source, model, changes, job, stores, source.params)


def measure(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    texts: Iterable[str],
    params: Mapping[str, Any] | None = None,
) -> Statistics:
    """Run a float32 copy of `model` over `texts`, for the guided solver.

    `params` is laid out as params.yaml, and may hold the keys that `MEASURE_KEYS` lists.
    """
    given = deepcopy(dict(params or {}))
    _check_keys(given, MEASURE_KEYS)
    settings = parse_params(overlay(given, {"train": {"method": "none"}}), "params")
    source = _open(deepcopy(model), tokenizer, texts, settings)
    statistics, measurement = Statistics(source), _measurement(source)
    job = CalibrateJob(model=source.final.ref, measurement=measurement)
    store = statistics._store
    with using(settings.resources.device):
        calibrate(source.final.model, job, source.rows, Stores(store, store, store))
    return statistics


def prepare(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    texts: Iterable[str],
    params: Mapping[str, Any] | None = None,
) -> Trainable:
    """Calibrate on `texts`, and change `model` in place for a method, in float32 on the CPU.

    `params` is laid out as params.yaml, and may hold the keys that decide the weights.
    """
    given = dict(params or {})
    settings = parse_params(given, "params")
    if settings.train.method == "auto":  # The caller's loop will take steps.
        settings = parse_params(overlay(deepcopy(given), {"train": {"method": "lr_qat"}}))
    settings = with_method(settings)
    _check_keys(given, PREPARE_KEYS)
    if "own_text" in settings.calibrate.model_fields_set:
        raise BitfoldError(
            "params: calibrate.own_text belongs to the pipeline, and does nothing here"
        )
    if settings.quant.max_mb:
        raise BitfoldError("params: quant.max_mb is the size of an export; use bitfold.quantize")
    check_combinations(settings)
    source = _open(model, tokenizer, texts, settings)
    # No export is chosen yet, so none limits the plan. The caller's loop takes the steps.
    train = settings.train.model_copy(
        update={"steps": 1 if settings.train.trains_anything else None}
    )
    unlimited = {"export": ExportParams(formats=["bitfold"]), "train": train}
    plan = make_plan(settings.model_copy(update=unlimited), source.final.ref, source.layout)

    calibration, job, training = Calibration(), plan.calibrate, plan.train
    if job.start or job.masking:
        with _temporary_stores() as stores, using(settings.resources.device):
            # Observing static ranges changes the model that they are observed on.
            observed = deepcopy(model) if job.activations else model
            calibration, _ = calibrate(observed, job, source.rows, stores)
            calibration.starts = dict(calibration.starts)  # to outlive the store
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(settings.seed)
        setup = Setup(training.train, training.targets, calibration, training.activations)
        return Trainable(prepare_method(model, setup), source, plan.ptq)


def quantize(
    model: str | PathLike[str],
    output: str | PathLike[str],
    params: Mapping[str, Any] | None = None,
    *,
    overwrite: bool = False,
) -> dict[str, Any]:
    """As the command `bitfold quantize`. Returns the metrics, by stage.

    `model` is a hub id or a folder, and `params` is laid out as params.yaml.
    """
    if not isinstance(model, str | PathLike):
        raise BitfoldError(
            f"model should be a hub id or a folder, not a {type(model).__name__}. For a model "
            "that is in memory, see bitfold.prepare."
        )
    with torch.random.fork_rng(devices=[]):
        return one_process.quantize(fspath(model), Path(output), params or {}, overwrite=overwrite)


def evaluate(
    original: str | PathLike[str],
    candidate: str | PathLike[str],
    params: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """As the command `bitfold eval --json`, for one candidate.

    `params` is laid out as params.yaml, and may hold the keys that decide a score.
    """
    for given in original, candidate:
        if not isinstance(given, str | PathLike):
            raise BitfoldError(
                f"a model should be a hub id or a path, not a {type(given).__name__}"
            )
    with torch.random.fork_rng(devices=[]):
        return judge(fspath(original), [fspath(candidate)], params or {}).records()[0]


def load(folder: str | PathLike[str], *, trust_remote_code: bool = False) -> FinalModel:
    """Open a folder from `FinalModel.save`, or from the export format `bitfold`."""
    final = Standalone.load(Path(folder), trust_remote_code)
    materialize(final.model)
    return FinalModel(
        replace(final, changes=replace(final.changes, floats={}).in_memory()), Params()
    )


@dataclass(frozen=True)
class _Source:
    """A model in memory, in float32 and with its experts split, and its calibration rows."""

    final: Standalone
    layout: Layout  # as it was given, in its own type
    rows: list[TokenRow]
    params: Params


def _check_keys(given: dict[str, Any], known: tuple[str, ...]) -> None:
    parse_params(given, "params")
    unused = [
        key
        for key, value in flatten(given).items()
        if value != {} and key not in known and key.partition(".")[0] not in known
    ]
    if unused:
        raise BitfoldError(f"params: {some(unused)} belong to the pipeline and do nothing here")


def _open(model: Any, tokenizer: Any, texts: Iterable[str], params: Params) -> _Source:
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
    return _Source(Standalone(ref, model, changes, tokenizer, folder), layout, rows, params)


def _measurement(source: _Source) -> Measurement:
    """Every layer that text reaches is measured, since any may be quantized later."""
    layout = source.layout
    targets = {n: t for n, t in layout.targets.items() if t.block not in layout.idle_blocks}
    if layout.tied:
        del targets[layout.head.name]
    return measurement(source.params, layout, "guided", targets)


def _layout(final: Standalone, dtype: StoredDtype | None = None) -> Layout:
    carried = {key: (list(t.shape), t.dtype.itemsize) for key, t in final.changes.carried.items()}
    layout = describe(final.model, final.tokenizer, dtype)
    return layout.model_copy(update={"obstacles": obstacles(final), "carried": carried})


@contextmanager
def _temporary_stores() -> Iterator[Stores]:
    with TemporaryDirectory(prefix="bitfold-") as folder, explaining_limits("solving", "it again"):
        yield Stores.inside(Store(Path(folder)))


def _finish(
    source: _Source, model: Any, changes: Changes, job: PtqJob, stores: Stores, params: Params
) -> FinalModel:
    changes = source.final.changes.then(changes)
    with using(params.resources.device):
        changes = changes.then(quantize_rest(model, job, source.rows, stores)[0])
    return FinalModel(
        replace(source.final, model=model, changes=replace(changes, floats={}).in_memory()), params
    )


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

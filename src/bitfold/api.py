"""bitfold in one call, on a model in memory, or in your own training loop. See docs/python.md."""

import shutil
import weakref
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from bitfold.checkpoint.calibration import Calibration
from bitfold.checkpoint.changes import Changes
from bitfold.checkpoint.standalone import Standalone, assemble
from bitfold.config.jobs import CalibrateJob, PtqJob
from bitfold.config.params import EXPORTS, FILE_SIZE_KEYS, SIZE_KEYS, ExportParams, Params
from bitfold.config.reading import overlay, parse_params
from bitfold.devices import using
from bitfold.errors import BitfoldError, explaining_limits
from bitfold.export.card import Origin, model_card
from bitfold.export.checked import export
from bitfold.export.exporter import Contents, ExportInput, SizedExporter
from bitfold.export.table import check_formats, exporter
from bitfold.files import atomic_folder, write_text
from bitfold.methods.prepared import Prepared
from bitfold.methods.prepared import prepare as prepare_method
from bitfold.methods.setup import Setup
from bitfold.models.experts import join_experts, split_experts
from bitfold.models.graph import distinct_tensors, is_tied
from bitfold.models.lazy import materialize
from bitfold.plan.budget import needs_outline
from bitfold.plan.checks import check_combinations
from bitfold.plan.defaults import with_method
from bitfold.plan.plan import make_plan
from bitfold.report.public import public_params
from bitfold.run import quantize as one_process
from bitfold.run.in_memory import (
    Source,
    check_keys,
    finish,
    layout_of,
    measurement_of,
    open_source,
    temporary_stores,
)
from bitfold.run.judge import judge
from bitfold.run.rounding import Stores, calibrate
from bitfold.run.sizes import PER_SIZE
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
            layout = layout_of(final)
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

    def __init__(self, source: "Source") -> None:
        self._source, self._store = source, Store(Path(mkdtemp(prefix="bitfold-")))
        weakref.finalize(self, shutil.rmtree, self._store.folder, ignore_errors=True)

    def solve(self, format: str = "compressed-tensors", **quant: Any) -> FinalModel:
        """Allocate and round, for an export in `format`. `quant` holds keys of that section."""
        source, changes = self._source, {"quant": quant, "export": {"formats": [format]}}
        given = overlay(source.params.model_dump(exclude_unset=True), changes)
        params = parse_params(given, "solve")
        check_combinations(params)
        layout, sized = layout_of(source.final, source.layout.dtype), exporter(format)
        check_formats([format], Contents(params, layout))
        outline = None
        if needs_outline(params) and isinstance(sized, SizedExporter):
            outline = sized.outline(source.final, params.export)
        job = make_plan(params, source.final.ref, layout, outline).ptq
        if job.rounding:  # The statistics may cover more layers than this run rounds.
            measured = {"measurement": measurement_of(source)}
            job = job.model_copy(update={"rounding": job.rounding.model_copy(update=measured)})
        with temporary_stores() as stores:
            stores = replace(stores, statistics=self._store, costs=self._store)
            final = finish(source, deepcopy(source.final.model), Changes(), job, stores, params)
        return FinalModel(final, params)


class Trainable:
    """A model that is ready to train. Get one from `prepare`."""

    def __init__(self, prepared: Prepared, source: "Source", rest: PtqJob) -> None:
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
        with temporary_stores() as stores:
            final = finish(source, model, changes, job, stores, source.params)
        return FinalModel(final, source.params)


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
    check_keys(given, MEASURE_KEYS)
    settings = parse_params(overlay(given, {"train": {"method": "none"}}), "params")
    source = open_source(deepcopy(model), tokenizer, texts, settings)
    statistics, measurement = Statistics(source), measurement_of(source)
    job = CalibrateJob(model=source.final.ref, measurement=measurement)
    store = statistics._store
    with using(settings.resources.device, settings.resources.gpu_gb):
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
    check_keys(given, PREPARE_KEYS)
    if "own_text" in settings.calibrate.model_fields_set:
        raise BitfoldError(
            "params: calibrate.own_text belongs to the pipeline, and does nothing here"
        )
    for key in FILE_SIZE_KEYS:
        if getattr(settings.quant, key):
            raise BitfoldError(
                f"params: quant.{key} is the size of an export; use bitfold.quantize"
            )
    check_combinations(settings)
    source = open_source(model, tokenizer, texts, settings)
    # No export is chosen yet, so none limits the plan. The caller's loop takes the steps.
    train = settings.train.model_copy(
        update={"steps": 1 if settings.train.trains_anything else None}
    )
    unlimited = {"export": ExportParams(formats=["bitfold"]), "train": train}
    plan = make_plan(settings.model_copy(update=unlimited), source.final.ref, source.layout)

    calibration, job, training = Calibration(), plan.calibrate, plan.train
    if job.start or job.masking:
        resources = settings.resources
        with temporary_stores() as stores, using(resources.device, resources.gpu_gb):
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
    sizes: Iterable[Mapping[str, Any]] = (),
) -> dict[str, Any]:
    """As the command `bitfold quantize`. Returns the metrics, by stage.

    `model` is a hub id or a folder, and `params` is laid out as params.yaml. `sizes` makes a
    ladder: each holds keys of `quant`, such as `max_mb`. The metrics then come by label first.
    """
    if not isinstance(model, str | PathLike):
        raise BitfoldError(
            f"model should be a hub id or a folder, not a {type(model).__name__}. For a model "
            "that is in memory, see bitfold.prepare."
        )
    given, runs = dict(params or {}), []
    for size in sizes:
        check_keys({"quant": dict(size)}, tuple(f"quant.{key}" for key in PER_SIZE))
        runs.append(overlay(deepcopy(given), {"quant": dict.fromkeys(SIZE_KEYS) | dict(size)}))
    with torch.random.fork_rng(devices=[]):
        result = one_process.quantize(fspath(model), Path(output), runs or [given], None, overwrite)
    by_label = {label or "model": metrics for label, metrics in result.metrics.items()}
    return by_label if runs else by_label.popitem()[1]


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

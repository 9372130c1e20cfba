"""bitfold in one call, or in your own training loop. docs/python.md has examples."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from bitfold.checkpoint.changes import Changes
from bitfold.checkpoint.settings import is_sources
from bitfold.checkpoint.standalone import Standalone, assemble
from bitfold.config.jobs import ModelRef, PtqJob
from bitfold.config.layout import Layout
from bitfold.config.params import ExportFormat, ExportParams, Params
from bitfold.config.reading import flatten, parse_params
from bitfold.data.encoding import Encoder
from bitfold.data.store import TokenRow
from bitfold.errors import BitfoldError, explaining_limits, some
from bitfold.export.base import ExportInput
from bitfold.export.card import Origin, model_card
from bitfold.export.exporters import EXPORTERS, export
from bitfold.export.gguf.architectures import obstacle
from bitfold.export.rules import check_formats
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
from bitfold.report.public import public_params
from bitfold.run import quantize as one_process
from bitfold.run.judge import judge
from bitfold.run.resolve.checks import check_combinations, effective
from bitfold.run.resolve.data import check_model_fits
from bitfold.run.resolve.jobs import WeightJobs
from bitfold.run.resolve.sources import described
from bitfold.solve.calibrate import calibrate, quantize_rest
from bitfold.solve.journal import Journal
from bitfold.train.lr import Rates, choose_rates, parameter_groups

_SECTIONS = ("seed", "quant.", "calibrate.", "ptq.", "data.seq_len", "model.add_bos")
_TRAIN_KEYS = (
    *("method", "also", "targets", "rank", "alpha", "adapter_init", "dropout", "bias", "scales"),
    *("lr", "scale_lr", "also_lr", "weight_decay", "scale_decay", "centring"),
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

    def export(
        self, folder: str | PathLike[str], format: ExportFormat = "compressed-tensors"
    ) -> None:
        """Write a new folder, load it back with the format's own reader, and compare."""
        path, final = Path(folder).expanduser().resolve(), self._final
        offered = [name for name in EXPORTERS if name != "peft"]
        if format not in offered:
            raise BitfoldError(f"format is {format!r}, but should be one of {', '.join(offered)}")
        if path.is_file() or (path.is_dir() and any(path.iterdir())):
            raise BitfoldError(f"{folder} is not empty")
        device = self.model.device
        try:
            split_experts(final.model.cpu())
            layout = self._layout(format)
            plan = {name: weight.grid.scheme for name, weight in final.changes.layers.items()}
            check_formats([format], self._params, layout, plan, final.changes.activations)
            path.parent.mkdir(parents=True, exist_ok=True)
            with (
                explaining_limits("export", "it again"),
                TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as scratch,
                atomic_folder(path, Path(scratch, "draft")) as draft,
            ):
                _, remarks = export(ExportInput(final, layout), format, draft)
                stated = self._params.model_dump(exclude_unset=True)
                origin = Origin(public_params(stated, final.ref), self._params.train.tunes)
                write_text(draft / "README.md", model_card(format, final, remarks, origin))
        finally:
            join_experts(final.model).to(device)

    def _layout(self, format: ExportFormat) -> Layout:
        layout = describe(self.model, self.tokenizer)
        found = (
            obstacle(self.model, self.tokenizer, self._final.source) if format == "gguf" else None
        )
        carried = {k: (list(t.shape), t.itemsize) for k, t in self._final.changes.carried.items()}
        return layout.model_copy(update={"gguf_obstacle": found, "carried": carried})


class Trainable:
    """A model that is ready to train. Get one from `prepare`."""

    def __init__(
        self, prepared: Prepared, tokenizer: Any, rest: PtqJob, rows: list[TokenRow], params: Params
    ) -> None:
        self._prepared, self._tokenizer, self._rest = prepared, tokenizer, rest
        self._rows, self._params = rows, params
        self._rates: Rates = choose_rates(prepared)

    @property
    def model(self) -> PreTrainedModel:
        """The model that was given. Only what the method trains requires a gradient."""
        return self._prepared.model

    def parameter_groups(self) -> list[dict[str, Any]]:
        """For a torch optimizer, with the rates and decays that the pipeline would use."""
        return parameter_groups(self._prepared, self._rates)

    def fuse(self) -> FinalModel:
        """Fold what trained into a new model, and quantize what is still float."""
        prepared, ref = self._prepared, self._rest.model
        frozen = {
            name: tensor
            for key, tensor in distinct_tensors(prepared.model).items()
            if (name := key.replace(".base_layer.", ".")) in prepared.stock_names
        }
        changes = Changes(floats=frozen, untied=not is_tied(prepared.model)).then(prepared.fuse())
        config = deepcopy(prepared.model.config)
        config._attn_implementation = None
        model = materialize(assemble(config, changes, ref.trust_remote_code))
        model.generation_config = deepcopy(prepared.model.generation_config)
        done = {name: weight.grid.scheme for name, weight in changes.layers.items()}
        changes = changes.then(
            quantize_rest(model, self._rest.after(done), self._rows, Journal())[0]
        )
        if (source := _source_folder(ref)) and weight_files(source):
            changes.carried = SourceFiles(source, ref.trust_remote_code).carried()
        final = Standalone(ref, model, replace(changes, floats={}), self._tokenizer, source)
        return FinalModel(final, self._params)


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
    settings = effective(parse_params(given, "params"))
    known = (*_SECTIONS, *(f"train.{key}" for key in _TRAIN_KEYS))
    unused = [
        key
        for key, value in flatten(given).items()
        if value != {} and key not in known and f"{key.partition('.')[0]}." not in known
    ]
    if unused:
        raise BitfoldError(f"params: {some(unused)} belong to the pipeline and do nothing here")
    if settings.quant.max_mb:
        raise BitfoldError("params: quant.max_mb is the size of an export; use bitfold.quantize")
    check_combinations(settings)
    layout = describe(split_experts(model.eval()), tokenizer)
    ref = ModelRef(
        name=model.config.name_or_path or layout.model_type,
        revision=getattr(model.config, "_commit_hash", None),
        fingerprint="",
        # Its code is running already.
        trust_remote_code=type(model).__module__.startswith("transformers_modules."),
    )
    ref = described(ref, layout, settings.model)
    check_model_fits(settings, layout)
    # No export is chosen yet, so none limits the plan.
    unlimited = settings.model_copy(update={"export": ExportParams(formats=["bitfold"])})
    jobs = WeightJobs(unlimited, ref, layout)
    reader, source = tokenizer, _source_folder(ref)
    if source and is_sources(tokenizer, source, ref.trust_remote_code):
        reader = with_stored_rules(deepcopy(tokenizer), source)
    length = min(settings.data.text_len, layout.max_positions or settings.data.text_len)
    encoder = Encoder(reader, ref.add_bos, layout.seq2seq)
    rows = _windows(texts, encoder, length, settings.calibrate.rows)

    _to_float32(model).requires_grad_(False)
    job, training = jobs.calibrate(), jobs.train()
    # Observing static ranges changes the model that they are observed on.
    calibration, _ = calibrate(deepcopy(model) if job.activations else model, job, rows, Journal())
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(settings.seed)
        setup = Setup(training.train, training.targets, calibration, training.activations)
        return Trainable(prepare_method(model, setup), tokenizer, jobs.ptq(), rows, settings)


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
    return FinalModel(final, Params())


def _source_folder(ref: ModelRef) -> Path | None:
    """Where a model in memory was loaded from, if that is still there."""
    if Path(ref.name, "config.json").is_file():
        return Path(ref.name)
    return cached_snapshot(ref.name, ref.revision) if ref.revision else None


def _to_float32(model: Any) -> Any:
    model.config.dtype = torch.float32
    return model.to("cpu", torch.float32)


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

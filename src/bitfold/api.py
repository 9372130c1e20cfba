"""bitfold in one call, or in your own training loop. docs/python.md has examples."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from bitfold.checkpoint.changes import Changes
from bitfold.checkpoint.standalone import Standalone, assemble
from bitfold.config.jobs import ModelRef, PtqJob
from bitfold.config.layout import Layout
from bitfold.config.params import ExportFormat, ExportParams, Params
from bitfold.config.reading import flatten, parse_params
from bitfold.console import notice
from bitfold.data.encoding import Encoder
from bitfold.data.store import TokenRow
from bitfold.errors import BitfoldError, some
from bitfold.export.base import ExportInput
from bitfold.export.card import Origin, model_card
from bitfold.export.exporters import EXPORTERS, export
from bitfold.export.gguf.architectures import obstacle
from bitfold.export.rules import check_formats
from bitfold.files import atomic_folder, explaining_full_disk, write_text
from bitfold.methods.prepared import Prepared
from bitfold.methods.prepared import prepare as prepare_method
from bitfold.methods.setup import Setup
from bitfold.models.describe import describe
from bitfold.models.experts import join_experts, split_experts
from bitfold.models.graph import distinct_tensors, is_tied, sample_inputs
from bitfold.models.head import hidden_states
from bitfold.models.hub import cached_snapshot
from bitfold.models.lazy import materialize
from bitfold.run import quantize as one_process
from bitfold.run.judge import judge
from bitfold.run.resolve.checks import check_combinations, effective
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
        path, final = Path(folder).absolute(), self._final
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
            with explaining_full_disk("export", "it again"), atomic_folder(path) as draft:
                _, remarks = export(ExportInput(final, layout), format, draft)
                stated = self._params.model_dump(exclude_unset=True)
                origin = Origin(stated, self._params.train.tunes_in_float)
                write_text(draft / "README.md", model_card(format, final, remarks, origin))
        finally:
            join_experts(final.model).to(device)

    def _layout(self, format: ExportFormat) -> Layout:
        layout = describe(self.model, self.tokenizer)
        found = (
            obstacle(self.model, self.tokenizer, self._final.source) if format == "gguf" else None
        )
        return layout.model_copy(update={"gguf_obstacle": found})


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
        source = Path(ref.name) if Path(ref.name, "config.json").is_file() else None
        if not source and ref.revision:
            source = cached_snapshot(ref.name, ref.revision)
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
    # The pipeline refuses these two. This function has always gone on, and so still does.
    if settings.model.add_bos and not layout.has_bos:
        notice("model.add_bos has no effect: the tokenizer has no BOS token")
    if settings.data.seq_len > (positions := layout.max_positions or settings.data.seq_len):
        _try_length(model, settings.data.seq_len, positions)
    # No export is chosen yet, so none limits the plan.
    unlimited = settings.model_copy(update={"export": ExportParams(formats=["bitfold"])})
    jobs = WeightJobs(unlimited, ref, layout)
    rows = _windows(texts, Encoder(tokenizer, ref.add_bos, layout.seq2seq), settings)

    _to_float32(model).requires_grad_(False)
    job, training = jobs.calibrate(), jobs.train()
    # Observing static ranges changes the model that they are observed on.
    calibration, _ = calibrate(deepcopy(model) if job.activations else model, job, rows, Journal())
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(settings.seed)
        setup = Setup(training.train, training.targets, calibration, training.activations)
        return Trainable(prepare_method(model, setup), tokenizer, jobs.ptq(), rows, settings)


def quantize(
    model: str | PathLike[str], output: str | PathLike[str], params: Mapping[str, Any] | None = None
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
        return one_process.quantize(fspath(model), Path(output), params or {})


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


@torch.no_grad()
def _try_length(model: Any, length: int, positions: int) -> None:
    """Rotary embeddings go on past their last position, and learned ones cannot."""
    tokens = dict.fromkeys(sample_inputs(model), torch.zeros(1, length, dtype=torch.long))
    try:
        hidden_states(model.cpu(), tokens)
    except (IndexError, RuntimeError):
        raise BitfoldError(
            f"data.seq_len is {length}, but the model has {positions} positions"
        ) from None
    notice(f"data.seq_len is more than the model's {positions} positions")


def _to_float32(model: Any) -> Any:
    model.config.dtype = torch.float32
    return model.to("cpu", torch.float32)


def _windows(texts: Iterable[str], encoder: Encoder, params: Params) -> list[TokenRow]:
    if isinstance(texts, str):
        raise BitfoldError("texts should be a list of strings, not one string")
    length, stream = params.data.seq_len, list[int]()
    for text in texts:
        for piece in encoder.pieces([text]):
            if len(stream) < length * params.calibrate.samples:
                stream += next(encoder.tokens([piece], closes=True))
        if len(stream) >= length * params.calibrate.samples:
            break
    count = min(len(stream) // length, params.calibrate.samples)
    if not count:
        raise BitfoldError(f"texts hold {len(stream)} tokens, fewer than data.seq_len ({length})")
    return [(stream[row * length : (row + 1) * length], None) for row in range(count)]

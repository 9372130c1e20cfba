"""What each stage is told.

Resolve writes one job a stage. A stage takes its values from that job
alone, and DVC watches the file, so a stage reruns exactly when what it is told changes.
"""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from bitfold.config.layout import Layout, StoredDtype, Target
from bitfold.config.params import (
    AnswersParams,
    Columns,
    ExportParams,
    LmEvalParams,
    RowFormat,
    TrainParams,
)
from bitfold.config.solver import Budget, Measurement, Schemes, SolverSettings
from bitfold.config.strict import Strict
from bitfold.files import last_part
from bitfold.formats.scheme import Scheme


class ModelRef(Strict):
    name: str
    revision: str | None  # the hub commit; None for a folder
    fingerprint: str
    dtype: StoredDtype = "float32"
    weights: int = 0  # a tied matrix counted once
    add_bos: bool = False
    trust_remote_code: bool = False
    chat_template: str | None = None  # its text, if it takes the place of the model's own
    base: "ModelRef | None" = None  # if this is a peft adapter, which is merged into that
    weightless: bool = Field(default=False, exclude=True)  # Only config and tokenizer may be read.

    @property
    def bytes_per_weight(self) -> int:
        return 4 if self.dtype == "float32" else 2

    def public(self) -> "ModelRef":
        """Return the model as an export may name it: a folder only by its last part."""
        name = self.name if self.revision else last_part(self.name)
        return self.model_copy(update={"name": name, "base": self.base and self.base.public()})


class Source(Strict):
    """One entry of `data.train`, `data.validation` or `data.test`, pinned."""

    kind: Literal["files", "hub", "builtin", "self"]
    name: str
    fingerprint: str
    files: dict[str, str] = {}  # in their order, each with its SHA-256
    config: str | None = None
    split: str | None = None

    @property
    def is_ours(self) -> bool:
        """Whether its text is bitfold's or the model's, and so not the user's."""
        return self.kind in ("builtin", "self")

    def public(self) -> "Source":
        """Return the source as an export may name it: files only by the last part of their path."""
        local = {"name": last_part(self.name), "files": {}}
        return self.model_copy(update=local) if self.kind == "files" else self


class Rounding(Strict):
    """How float layers are put on their grids."""

    measurement: Measurement
    solver: SolverSettings
    schemes: Schemes  # A layer under the budget has its largest here, until it is allocated one.
    budget: Budget | None

    def after(self, done: Mapping[str, Scheme]) -> "Rounding | None":
        """Return the rounding of the layers that are not `done`, if there are any."""
        schemes = {name: scheme for name, scheme in self.schemes.items() if name not in done}
        if not schemes:
            return None
        targets = {n: target for n, target in self.measurement.targets.items() if n not in done}
        budget = self.budget.after(done) if self.budget else None
        return Rounding(
            measurement=self.measurement.model_copy(update={"targets": targets}),
            solver=self.solver,
            schemes=schemes,
            budget=budget if budget and budget.units else None,
        )


class Start(Strict):
    """Where quantization-aware training starts."""

    rounding: Rounding
    storage: str  # of the unrounded positions; see formats/positions.py
    loftq_rank: int | None
    deferred: list[str]  # These train in float, so the budget only sets their share aside.


class Activations(Strict):
    """The bits of each quantized input, by module name."""

    inputs: dict[str, int]
    attention: list[str]
    query_bits: int | None
    kv_bits: int | None
    range: Literal["dynamic", "static", "learned"]
    symmetric: bool = False  # of the inputs that are integers
    types: dict[str, str] = {}  # of the inputs that are floats
    float_cache: bool = False  # whether keys and values are FP8

    @property
    def observes(self) -> bool:
        """Whether some range comes from the calibration text."""
        return self.range != "dynamic" or self.float_cache or "NVFP4" in self.types.values()


class Masking(Strict):
    layers: list[str]
    sparsity: float
    block_size: int
    partitions: int
    importance: Literal["sylva", "magnitude", "random"]


class Earlier(Strict):
    """A copy of an earlier run's artifacts folder."""

    path: str
    state: str  # its train folder, or one epoch's
    fingerprint: str


class Windows(Strict):
    seq_len: int
    max_windows: int | None
    stride: int | None
    add_bos: bool = False  # to the start of each


class Harness(Strict):
    params: LmEvalParams
    fingerprint: str  # of lm-eval, and of the user's task files and their data
    needs_stock_tasks: bool
    files: dict[str, str] = {}  # those task files and data, each with its SHA-256


class Enough(Strict):
    """How much of a hub set a run can use: rows of chats and pairs, or tokens of text."""

    rows: int
    tokens: int


class OwnText(Strict):
    """How to make calibration text from the built-in mix and the model's own writing."""

    seq_len: int
    long_len: int  # of a few windows; 0 for none
    chat_len: int  # of the windows in which the model answers prompts; 0 for none
    use_bfloat16: bool


class CalibrationText(Strict):
    """The text for `calibrate.samples: auto`, which tokenize writes."""

    tokens: int | None  # None: as many as `Limits` says
    from_train: bool  # whether rows of data.train are part of it
    own: OwnText | None
    trains_on_chats: bool = False  # A distillation does. Tuning learns only the user's rows.


ROWS_FOR_MASKS = 32  # under `calibrate.samples: auto`. Each takes a backward pass of its own.
Samples = int | CalibrationText  # or so many rows of data.train


class ChatTests(Strict):
    """What a chat model is scored on, besides data.test."""

    answers: int
    max_new_tokens: int
    long_len: int  # 0 for no long window
    positions: int  # the longest row that the model takes


class Limits(Strict):
    """What this machine allows. No stage depends on it, so machines share their results."""

    row_len: int | None = None  # the longest row that fits in memory, if data.seq_len is null
    calibration_tokens: int | None = None  # if calibrate.tokens is null
    memory_gb: float | None = None  # for the model that writes text


class Job(Strict):
    code: str = ""  # a hash of the source files that the stage can import
    libraries: dict[str, str] = {}  # the version of each that decides the stage's result
    inputs: dict[str, str] = {}  # the SHA-256 of each of the user's files that the stage reads


class ModelJob(Job):
    model: ModelRef


class ScoringJob(ModelJob):
    memory_gb: float | None = None  # The model is held in float32 only if it fits in this.
    tuned: bool = False  # whether to score the tuned model too, as it was before PTQ


class TokenizeJob(ModelJob):
    seed: int
    seq2seq: bool
    train: list[Source]
    validation: list[Source] | None
    tests: dict[str, list[Source]]  # With none named `test`, rows of `train` are held out for it.
    format: Literal["auto"] | RowFormat
    seq_len: int  # of packed text
    row_len: int  # Rows of the other formats are cut at this.
    keeps_tail: bool = False  # whether the text that does not fill a last row is trained on too
    vocabulary: int | None = None  # the tokens that the model has embeddings for
    enough: dict[str, Enough] = {}  # by split. A hub set is read no further.
    validation_fraction: float
    max_tokens: int | None
    rows: list[int] | None
    preset: Literal["chain_of_thought", "answer_only"]
    columns: Columns
    encoding: str | None = None
    quoting: Literal["auto", "csv", "none"] = "auto"
    self_tokens: int  # how many the model samples; 0 without the source `self`
    calibration: CalibrationText | None = None
    chat: ChatTests | None = None
    texts: str = ""  # a hash of the built-in texts and prompts, if the model writes from them

    @property
    def samples(self) -> bool:
        """Whether the model itself writes some of the text."""
        return bool(self.self_tokens or self.chat or (self.calibration and self.calibration.own))


class BaselineJob(ScoringJob):
    windows: dict[str, Windows]
    harness: Harness
    answers: AnswersParams


class CalibrateJob(ModelJob):
    seed: int = 0
    samples: Samples = 0
    measurement: Measurement | None = None  # for the start, or for ptq if nothing trains
    start: Start | None = None
    masking: Masking | None = None
    settings: dict[str, Any] = {}  # the parameters behind those two, by key, for the record
    activations: Activations | None = None  # static ranges to observe
    earlier: Earlier | None = None


class TrainJob(ModelJob):
    seed: int
    train: TrainParams
    targets: list[str]
    longest_row_kept: int = 0  # tokens a row, for `gradient_checkpointing: auto`
    processes: int = 1  # on all machines
    sharded: bool = False
    activations: Activations | None = None
    earlier: Earlier | None = None
    # Only where `train.select_by` needs them.
    harness: Harness | None = None
    answers: AnswersParams | None = None


class PtqJob(ModelJob):
    samples: Samples
    rounding: Rounding | None
    tables: dict[str, Scheme] = {}  # which are too large to solve, and are rounded to nearest
    activations: Activations | None
    weights: int  # more than the source has, if training untied the head
    block_weights: dict[str, int]
    float_type: StoredDtype | None = None  # to round the tensors to that are not quantized
    exempt: list[str] = []  # from that: the quantized weights, and those that must stay wide

    def after(self, done: Mapping[str, Scheme]) -> "PtqJob":
        """Return the job without the layers that are `done`, and their share of the budget."""
        rounding = self.rounding and self.rounding.after(done)
        samples = self.samples if rounding or self.activations else 0
        return self.model_copy(update={"rounding": rounding, "samples": samples})


class PerplexityJob(ScoringJob):
    windows: dict[str, Windows]


class LmEvalJob(ScoringJob):
    harness: Harness


class AnswersJob(ScoringJob):
    answers: AnswersParams


class ExportJob(ModelJob):
    layout: Layout
    settings: ExportParams
    files: dict[str, str] = {}  # that the settings name, with their hashes
    quantized: bool
    most_bytes: int | None = None  # of the first format
    must_end: bool = False  # whether to fail if a chat model's answers have stopped ending
    params: dict[str, Any]
    data: dict[str, list[Source]]


class ReportJob(ModelJob):
    tunes: bool
    targets: dict[str, Target]
    floats: dict[str, int]  # the bytes of each kind of tensor that is not quantized
    notes: list[str] = []  # on the layers that an export cannot hold in every type
    data: dict[str, list[Source]]
    params: dict[str, Any]

"""What each stage is told.

Resolve writes one job a stage to artifacts/resolve/. A stage takes its values from that job
alone, and DVC watches the file, so a stage reruns exactly when what it is told changes.
"""

from typing import Any, Literal

from bitfold.config.params import (
    AnswersParams,
    Columns,
    ExportFormat,
    Format,
    LmEvalParams,
    Solver,
    Strict,
    TrainParams,
)
from bitfold.quant.scheme import Scheme

StoredDtype = Literal["float32", "float16", "bfloat16"]


class ModelRef(Strict):
    name: str
    revision: str | None  # the hub commit; None for a folder
    fingerprint: str
    dtype: StoredDtype = "float32"
    weights: int = 0  # a tied matrix counted once
    add_bos: bool = False
    trust_remote_code: bool = False

    @property
    def bytes_per_weight(self) -> int:
        return 4 if self.dtype == "float32" else 2


class Source(Strict):
    """One entry of `data.train`, `data.validation` or `data.test`, pinned."""

    kind: Literal["files", "hub", "builtin", "self"]
    name: str
    fingerprint: str
    files: list[str] = []
    config: str | None = None
    split: str | None = None
    tokens: int | None = None  # how many the model samples


class Budget(Strict):
    """Layers whose widths in the plan only stand in for those that are yet to be allotted."""

    layers: list[str]
    bits: int  # for all their codes together


class Rounding(Strict):
    """How float layers are put on their grids."""

    plan: dict[str, Scheme]
    solver: Solver
    range: Literal["auto", "minmax", "lp", "signed", "paretoq"]
    range_p: float
    percentile: float
    damping: float
    budget: Budget | None = None


class Activations(Strict):
    """The bits of each quantized input, by module name."""

    inputs: dict[str, int]
    attention: list[str]
    query_bits: int | None
    kv_bits: int | None
    range: Literal["dynamic", "static", "learned"]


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


class Harness(Strict):
    params: LmEvalParams
    fingerprint: str  # of the harness, and of the user's task files and their data
    needs_stock_tasks: bool


class Job(Strict):
    code: str = ""  # a hash of the source files that the stage can import


class ModelJob(Job):
    model: ModelRef


class TokenizeJob(ModelJob):
    seed: int
    seq2seq: bool
    train: list[Source]
    validation: list[Source] | None
    tests: dict[str, list[Source]]
    format: Literal["auto"] | Format
    seq_len: int
    validation_fraction: float
    max_tokens: int | None
    rows: list[int] | None
    preset: Literal["chain_of_thought", "answer_only"]
    columns: Columns


class BaselineJob(ModelJob):
    windows: dict[str, Windows]
    harness: Harness
    answers: AnswersParams


class CalibrateJob(ModelJob):
    seed: int = 0
    samples: int = 0
    rounding: Rounding | None = None
    storage: str = "auto"
    loftq_rank: int | None = None
    masking: Masking | None = None
    activations: Activations | None = None  # static ranges to observe
    earlier: Earlier | None = None


class TrainJob(ModelJob):
    seed: int
    train: TrainParams
    targets: list[str]
    processes: int = 1  # on all machines
    sharded: bool = False
    activations: Activations | None = None
    earlier: Earlier | None = None
    # Only where `train.select_by` needs them.
    harness: Harness | None = None
    answers: AnswersParams | None = None


class PtqJob(ModelJob):
    samples: int
    rounding: Rounding | None
    activations: Activations | None
    weights: int  # more than the source has, if training untied the head
    block_weights: dict[str, int]


class PerplexityJob(ModelJob):
    windows: dict[str, Windows]


class LmEvalJob(ModelJob):
    harness: Harness


class AnswersJob(ModelJob):
    answers: AnswersParams


class ExportJob(ModelJob):
    formats: list[ExportFormat]
    quantized: bool
    params: dict[str, Any]
    data: dict[str, list[Source]]


class ReportJob(ModelJob):
    params: dict[str, Any]

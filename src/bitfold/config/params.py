"""The schema of params.yaml. docs/parameters.md explains each key."""

import math
from collections.abc import Collection
from decimal import Decimal
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeInt

from bitfold.config.methods import METHODS, Method, Part
from bitfold.config.solver import Solver
from bitfold.config.strict import Strict
from bitfold.errors import suggest
from bitfold.formats.scheme import FLOAT_TYPES, PRESET_BITS, TERNARY, TYPES, RangeRule

FLOAT_BITS = 16
FEWEST_ALLOCATED_BITS, MOST_ALLOCATED_BITS = 2, 6  # under quant.target_bits
USUAL_BITS, TEXT_LEN = 4, 256
MIX, GENERAL_TEXT = "builtin:mix", "builtin:python-docs"
GENERAL = "general"  # the test that shows what a tuned model forgot
# Of these keys of `quant`, one says how large the model will be.
FILE_SIZE_KEYS = "max_mb", "preset", "fit_gb"
SIZE_KEYS = "bits", "type", "target_bits", *FILE_SIZE_KEYS
GRID_KEYS = "group_size", "symmetric", "grid", "range"  # A type overrules them.
SELF = "self"  # as a source: text that the model samples
# The values of export.formats, each with its class in the package `export`.
EXPORTS = {
    "compressed-tensors": "compressed.exporter.CompressedTensors",
    "dense": "dense.Dense",
    "gguf": "gguf.exporter.Gguf",
    "mlx": "mlx.exporter.Mlx",
    "peft": "adapter.Adapter",
    "bitfold": "checkpoint.Checkpoint",
}


def _check_bits(bits: float) -> float:
    if bits not in (1, TERNARY, 2, 3, 4, 5, 6, 7, 8, FLOAT_BITS):
        raise ValueError("Input should be 1, 1.58, 2 to 8, or 16 for float")
    return bits


def _check_encoding(name: str) -> str:
    try:
        b"a".decode(name, "ignore")
    except LookupError:
        raise ValueError("Input should be an encoding that Python knows, such as cp1251") from None
    return name


def _check_not_preset(name: str) -> str:
    if name in PRESET_BITS and name not in TYPES:
        raise ValueError("Input is a mix of types. For a GGUF of its size, set quant.preset")
    return name


def _one_of(names: Collection[str]) -> AfterValidator:
    def check(name: str) -> str:
        if name not in names:
            listed = ", ".join(map(repr, names))
            raise ValueError(f"Input should be {listed}.{suggest(name, names)}".removesuffix("."))
        return name

    return AfterValidator(check)


Bits = Annotated[int | float, AfterValidator(_check_bits)]
ActivationBits = Annotated[int, Field(ge=2, le=8)]
Count = Annotated[int, Field(ge=1)]
Length = Annotated[int, Field(ge=2)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[list[Text], Field(min_length=1)]
GroupSize = Count | Literal["tensor"] | None

MethodName = Annotated[str, _one_of(["auto", *METHODS])]
TypeName = Annotated[str, AfterValidator(_check_not_preset), _one_of(TYPES)]
RowFormat = Literal["text", "completion", "chat", "cot"]
ExportFormat = Annotated[str, _one_of(EXPORTS)]


class ModelParams(Strict):
    name: Text = "HuggingFaceTB/SmolLM2-135M"
    revision: Text | None = None
    add_bos: bool | None = None
    trust_remote_code: bool = False
    chat_template: Text | None = None


class Columns(Strict):
    text: Text | None = None
    prompt: Text | None = None
    input: Text | None = None
    completion: Text | None = None
    messages: Text | None = None
    system: Text | None = None
    question: Text | None = None
    rationale: Text | None = None
    answer: Text | None = None
    teacher_answer: Text | None = None


class DataParams(Strict):
    train: Text | Texts = MIX
    validation: Text | Texts | None = None
    test: Text | Texts | None = None
    format: Literal["auto"] | RowFormat = "auto"
    seq_len: Length | None = None
    validation_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.05
    max_tokens: Count | None = None
    self_tokens: Count = 10240
    rows: Annotated[list[NonNegativeInt], Field(min_length=1)] | Text | None = None
    preset: Literal["chain_of_thought", "answer_only"] = "chain_of_thought"
    columns: Columns = Columns()
    encoding: Annotated[Text, AfterValidator(_check_encoding)] | None = None
    quoting: Literal["auto", "csv", "none"] = "auto"

    @property
    def text_len(self) -> int:
        """The length of the rows that text is packed into."""
        return self.seq_len or TEXT_LEN

    @property
    def samples_itself(self) -> bool:
        return SELF in ([self.train] if isinstance(self.train, str) else self.train)


class LayerRule(Strict):
    """Keys that a rule leaves out come from `quant`."""

    match: Text
    type: TypeName | None = None
    bits: Bits | None = None
    group_size: GroupSize = None
    symmetric: bool | None = None


class QuantParams(Strict):
    bits: Bits | None = None
    type: TypeName | None = None
    target_bits: (
        Annotated[float, Field(ge=FEWEST_ALLOCATED_BITS, le=MOST_ALLOCATED_BITS)] | None
    ) = None
    max_mb: Positive | None = None
    preset: Annotated[str, _one_of(PRESET_BITS)] | None = None
    fit_gb: Positive | None = None
    fit_context: Count | None = None
    group_size: GroupSize = 64
    symmetric: bool = True
    grid: Literal["auto", "integer", "midrise"] = "auto"
    range: RangeRule = "auto"
    range_p: Positive = 2.4
    percentile: Annotated[float, Field(gt=50, le=100)] = 100
    layers: list[LayerRule] = []
    act_bits: ActivationBits | None = None
    act_symmetric: bool | Literal["auto"] = "auto"
    kv_bits: ActivationBits | None = None
    kv_type: Literal["FP8"] | None = None
    queries: bool = True
    act_range: Literal["dynamic", "static", "learned"] = "dynamic"

    @property
    def has_budget(self) -> bool:
        return bool(self.target_bits or self.has_size)

    @property
    def has_size(self) -> bool:
        return any(getattr(self, key) for key in FILE_SIZE_KEYS)

    @property
    def max_bytes(self) -> int | None:
        # In decimal, where 91.72 is exact.
        return int(Decimal(str(self.max_mb)) * 10**6) if self.max_mb else None

    @property
    def has_float_cache(self) -> bool:
        return bool(self.kv_type) or (self.kv_bits == 8 and self.type in FLOAT_TYPES)


class CalibrateParams(Strict):
    samples: Count | Literal["auto"] = "auto"
    tokens: Count | None = None
    own_text: bool = True
    init: Solver = "guided"
    damping: NonNegative | None = None
    drift: bool | Literal["auto"] = "auto"
    precision: Literal["auto", "float32"] = "auto"
    storage: Literal["auto", "fixed", "integer", "float32", "float16", "bfloat16"] = "auto"
    sparsity: BelowOne = 0.95
    block_size: Count = 64
    partitions: NonNegativeInt = 8
    importance: Literal["sylva", "magnitude", "random"] = "sylva"


class SamParams(Strict):
    rho: Positive = 0.05
    variant: Literal["plain", "adaptive", "unnormalized"] = "plain"


class NsoParams(Strict):
    sigma: Positive = 0.01
    draws: Count = 1
    clean_weight: BelowOne = 0.5
    two_point: bool = False


class TrainParams(Strict):
    method: MethodName = "auto"
    loss: Literal["auto", "ce", "distill"] = "auto"
    rule: Literal["plain", "sam", "nso"] = "plain"
    also: list[Part] | None = None
    lr: Positive | None = None
    steps: NonNegativeInt | None = None
    epochs: Count | None = None
    batch_size: Count = 2
    grad_accum: Count = 1
    checkpoint_every: Count = 50
    processes: Count = 1
    accelerate_config: Text | None = None

    rank: Count | None = None
    alpha: Positive | None = None
    adapter_init: Literal["normal", "kaiming", "loftq"] = "normal"
    centring: Share | None = None
    dropout: BelowOne = 0.0
    bias: Literal["none", "lora_only", "all"] = "none"
    targets: Texts | None = None
    scales: Literal["log", "linear", "fixed"] = "log"
    scale_lr: Positive | None = None
    scale_decay: NonNegative = 0.0
    also_lr: Positive | None = None

    schedule: Literal["linear", "cosine", "constant"] = "linear"
    warmup: BelowOne = 0.1
    warmup_steps: NonNegativeInt | None = None
    final_lr_fraction: Share = 0.0
    betas: Annotated[list[BelowOne], Field(min_length=2, max_length=2)] = [0.9, 0.95]
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.0
    clip: Positive | None = 1.0
    sam: SamParams = SamParams()
    nso: NsoParams = NsoParams()

    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    gradient_checkpointing: bool | Literal["auto"] = "auto"
    offload_optimizer: bool = False
    teacher: Literal["auto", "cached", "live"] = "auto"

    validate_every: Count | None = None
    validation_rows: Count | None = 8
    select_by: Text = "loss"
    stop_at: float | None = None
    keep_epochs: bool = False
    start_from: Text | None = None
    hessian_draws: NonNegativeInt = 0
    tensorboard: bool = False
    histograms: list[Literal["weights", "scales", "activations"]] = []

    @property
    def traits(self) -> Method:
        # Both methods that `auto` may become train through the quantizer.
        return METHODS["lr_qat" if self.method == "auto" else self.method]

    @property
    def parts(self) -> set[Part]:
        return set(self.traits.also if self.also is None else self.also)

    @property
    def trains_anything(self) -> bool:
        return self.method != "none" or bool(self.also)

    @property
    def tunes_in_float(self) -> bool:
        return self.trains_anything and not self.traits.rounds

    @property
    def tunes(self) -> bool:
        """Whether the model is to learn from the data, and not only to stay like the original."""
        return self.tunes_in_float or (self.traits.rounds and self.loss == "ce")

    @property
    def distils(self) -> bool:
        return self.loss == "distill" or (self.loss == "auto" and self.traits.rounds)

    @property
    def moves_codes(self) -> bool:
        return self.traits.rounds and self.traits.trains is not None

    def steps_per_epoch(self, rows: int) -> int:
        return math.ceil(math.ceil(rows / self.batch_size) / self.grad_accum)

    @property
    def adapter_rank(self) -> int:
        return self.rank or self.traits.rank

    @property
    def adapter_alpha(self) -> float:
        return self.alpha or float(self.adapter_rank)


class PtqParams(Strict):
    method: Solver = "guided"
    score_tuned: bool = True


class ExtraPerplexity(Strict):
    """Keys that an entry leaves out come from `perplexity` and `data.test`."""

    name: Annotated[str, Field(pattern=r"^[a-z0-9_]+$")]
    data: Text | Texts | None = None
    seq_len: Length | None = None
    max_windows: Count | None = None
    stride: Count | None = None


class ChatParams(Strict):
    answers: NonNegativeInt = 32
    max_new_tokens: Count | None = None
    long_len: Annotated[int, Field(ge=16)] | None = 4096
    must_end: bool = True


class PerplexityParams(Strict):
    seq_len: Length = 512
    max_windows: Count | None = 8
    stride: Count | None = None
    extra: list[ExtraPerplexity] = []
    chat: ChatParams = ChatParams()


class LmEvalParams(Strict):
    tasks: list[Text] = ["last_word"]
    include_path: Text | None = None
    limit: Count | None = 100
    num_fewshot: NonNegativeInt | None = None
    batch_size: Count = 8
    files: dict[str, Text] = {}


class AnswersParams(Strict):
    limit: Count | None = 200
    max_new_tokens: Count = 128
    batch_size: Count = 32
    kind: Literal["auto", "number", "choice", "yes_no", "text"] = "auto"


class ExportParams(Strict):
    formats: list[ExportFormat] = ["compressed-tensors"]
    gguf_from: Text | None = None
    mmproj: Text | None = None

    @property
    def files(self) -> dict[str, str]:
        """The user's files that the gguf export reads, by their keys."""
        return self.model_dump(include={"gguf_from", "mmproj"}, exclude_none=True)


class Tolerance(Strict):
    """A figure may worsen by `absolute` plus `relative` times its old value."""

    relative: NonNegative = 0.0
    absolute: NonNegative = 0.0
    better: Literal["lower", "higher"] | None = None  # None: known from the figure's name


class GateParams(Strict):
    tolerances: dict[str, Tolerance] = {
        "perplexity.perplexity": Tolerance(relative=0.03),
        "perplexity.kl": Tolerance(relative=0.1, absolute=1e-6),
        "perplexity.top1_agreement": Tolerance(absolute=0.03),
        "lm_eval.*.acc": Tolerance(absolute=0.08),
        "answers.accuracy": Tolerance(absolute=0.05),
        "ptq.bytes": Tolerance(),
        "export.*.bytes": Tolerance(relative=0.001),
        "export.*.max_weight_error": Tolerance(),
    }
    ignore: list[Text] = []


class ResourceParams(Strict):
    """What the run may use. None: what this machine has."""

    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    memory_gb: Positive | None = None
    gpu_gb: Positive | None = None
    disk_gb: Positive | None = None


class Params(Strict):
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    model: ModelParams = ModelParams()
    data: DataParams = DataParams()
    quant: QuantParams = QuantParams()
    calibrate: CalibrateParams = CalibrateParams()
    train: TrainParams = TrainParams()
    ptq: PtqParams = PtqParams()
    perplexity: PerplexityParams = PerplexityParams()
    lm_eval: LmEvalParams = LmEvalParams()
    answers: AnswersParams = AnswersParams()
    export: ExportParams = ExportParams()
    gate: GateParams = GateParams()
    resources: ResourceParams = ResourceParams()

    @property
    def holds_out_test(self) -> bool:
        """Whether the model is tuned on rows of the user's, and judged on some of those."""
        train = [self.data.train] if isinstance(self.data.train, str) else self.data.train
        return self.train.tunes and self.data.test is None and bool({*train} - {MIX, SELF})

    @property
    def extra_tests(self) -> list[ExtraPerplexity]:
        extra = self.perplexity.extra
        is_other = self.holds_out_test or self.data.test not in (None, GENERAL_TEXT)
        if self.train.tunes and is_other and all(test.name != GENERAL for test in extra):
            return [ExtraPerplexity(name=GENERAL, data=GENERAL_TEXT), *extra]
        return extra

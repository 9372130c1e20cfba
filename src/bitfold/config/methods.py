"""The table of training methods: what is known of each before torch is imported.

The method itself is the file of the same name in methods/.
"""

from dataclasses import dataclass
from typing import Literal

Part = Literal["head", "norms", "embeddings"]

ALL_PARTS: tuple[Part, ...] = ("head", "norms", "embeddings")
PARTS_LR = 1e-4
LOG_SCALE_LR = 2.5e-3
LINEAR_SCALE_LR = 1e-5
LR_QAT_TUNING_LR = 1e-2  # grid steps. Learning a task takes far larger moves than a repair.
STEPS, MOST_DEFAULT_STEPS = 12, 48  # of a distillation
LARGEST_AUTOMATIC_CACHE = 4 << 30  # bytes of a teacher's states


@dataclass(frozen=True)
class Method:
    trains: Literal["weights", "adapter", "blocks"] | None  # of each matrix, besides its scales
    lr: float  # the default learning rate of that
    # That default's unit: the weights' own, their mean magnitude, or a grid step. See train/lr.py.
    lr_unit: Literal["weight", "magnitude", "step"] = "weight"
    reads: tuple[str, ...] = ()  # its own keys of `train`
    rounds: bool = False  # trains through the quantizer
    also: tuple[Part, ...] = ()
    rank: int = 16
    holds: Literal["source", "nf4", "positions", "codes"] | None = "source"  # its frozen weights

    @property
    def masks(self) -> bool:
        return self.trains == "blocks"


_SCALES = ("scales", "scale_lr", "scale_decay")
_CODES = ("centring", *_SCALES)
_LOW_RANK = ("rank", "alpha", "adapter_init", *_CODES)
_LORA = ("rank", "alpha", "dropout", "bias", "targets")
_TARGETS = ("targets",)

METHODS = {
    "none": Method(None, PARTS_LR),
    "full": Method("weights", 1e-4, reads=_TARGETS, also=ALL_PARTS, holds=None),
    "lora": Method("adapter", 1e-3, reads=_LORA),
    "qlora": Method("adapter", 1e-3, reads=_LORA, holds="nf4"),
    "sparse": Method("blocks", 1e-3, reads=_TARGETS),
    "qat": Method("weights", 1e-3, "magnitude", _CODES, True, also=ALL_PARTS, holds=None),
    "lr_qat": Method("adapter", 1.5e-3, "step", _LOW_RANK, True, rank=32, holds="positions"),
    "sparse_qat": Method("blocks", 2e-2, "step", _TARGETS, True, holds="positions"),
    "scales": Method(None, LOG_SCALE_LR, "step", _SCALES, True, holds="codes"),
}

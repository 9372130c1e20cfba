"""What the pipeline must know of each training method before torch is imported."""

from dataclasses import dataclass

from bitfold.config.params import MethodName, Part, TrainParams

ALL_PARTS: tuple[Part, ...] = ("head", "norms", "embeddings")
PARTS_LR = 1e-4
LOG_SCALE_LR = 2.5e-3
LINEAR_SCALE_LR = 1e-5
LARGEST_AUTOMATIC_CACHE = 4 << 30  # bytes of a teacher's states


@dataclass(frozen=True)
class Traits:
    lr: float  # the default rate of what the method itself trains; see train/rates.py
    reads: tuple[str, ...] = ()  # its own keys of `train`
    rounds: bool = False  # trains through the quantizer
    masks: bool = False  # trains the blocks that calibrate chooses
    lr_fits_floats: bool = True  # False: the rate is in grid steps or in log-scale
    also: tuple[Part, ...] = ()
    rank: int = 16


_SCALES = ("scales", "scale_lr", "scale_decay")
_LOW_RANK = ("rank", "alpha", "adapter_init", *_SCALES)
_LORA = ("rank", "alpha", "dropout", "bias", "targets")

TRAITS: dict[MethodName, Traits] = {
    "none": Traits(PARTS_LR),
    "full": Traits(1e-4, ("targets",), also=ALL_PARTS),
    "lora": Traits(1e-3, _LORA),
    "qlora": Traits(1e-3, _LORA),
    "sparse": Traits(1e-3, ("targets",), masks=True),
    # Its default is multiplied by the weights' mean magnitude.
    "qat": Traits(1e-3, _SCALES, rounds=True, also=ALL_PARTS),
    "lr_qat": Traits(1.5e-3, _LOW_RANK, rounds=True, lr_fits_floats=False, rank=32),
    "sparse_qat": Traits(2e-2, ("targets",), rounds=True, masks=True, lr_fits_floats=False),
    "scales": Traits(LOG_SCALE_LR, _SCALES, rounds=True, lr_fits_floats=False),
}


def trained_parts(train: TrainParams) -> set[Part]:
    return set(TRAITS[train.method].also if train.also is None else train.also)


def trains_anything(train: TrainParams) -> bool:
    return train.method != "none" or bool(train.also)


def adapter_rank(train: TrainParams) -> int:
    return train.rank or TRAITS[train.method].rank


def adapter_alpha(train: TrainParams) -> float:
    return train.alpha or float(adapter_rank(train))

"""Shrink and fine-tune language models. The names in __all__ are the whole public Python API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bitfold.errors import BitfoldError

if TYPE_CHECKING:
    from bitfold.api import (
        FinalModel,
        Statistics,
        Trainable,
        evaluate,
        load,
        measure,
        prepare,
        quantize,
    )

__all__ = [
    "BitfoldError",
    "FinalModel",
    "Statistics",
    "Trainable",
    "evaluate",
    "load",
    "measure",
    "prepare",
    "quantize",
]


def __getattr__(name: str) -> Any:
    # On first use, since the command line and several stages do without torch.
    if name in __all__:
        return getattr(import_module("bitfold.api"), name)
    raise AttributeError(f"module 'bitfold' has no attribute {name!r}")

"""lora (Hu et al. 2021), on peft's layers."""

import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bitfold.config.params import TrainParams
from bitfold.methods.setup import Setup
from bitfold.models.adapters import ADAPTER
from bitfold.models.graph import Model, is_transposed, matrix_of
from bitfold.tensorfile import Computed


def lora_config(train: TrainParams, targets: list[str]) -> Any:
    from peft import LoraConfig

    return LoraConfig(
        r=train.adapter_rank,
        lora_alpha=train.adapter_alpha,
        lora_dropout=train.dropout,
        bias=train.bias,
        target_modules=list(targets),
    )


def apply(model: Model, setup: Setup) -> None:
    from peft import inject_adapter_in_model

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it for Conv1D itself
        inject_adapter_in_model(lora_config(setup.train, setup.targets), model, ADAPTER)


def base_matrix(layer: Any) -> Tensor:
    """Return the [out, in] float32 matrix that a stock or an NF4 layer computes with."""
    if getattr(layer.weight, "quant_state", None) is None:
        return matrix_of(layer)
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(layer.weight.data, layer.weight.quant_state).float()


def merged_matrices(model: Model) -> Iterator[tuple[str, Computed]]:
    """Yield each layer's name and its adapter added, in float32, to the base that training saw.

    A matrix is [out, in], and is computed when it is read.
    """
    for name, module in model.named_modules():
        if hasattr(module, "get_delta_weight"):
            yield (
                name,
                Computed(
                    (module.out_features, module.in_features),
                    torch.float32,
                    partial(_merged, module),
                ),
            )


@torch.no_grad()
def _merged(module: Any) -> Tensor:
    base, delta = module.get_base_layer(), module.get_delta_weight(ADAPTER)
    merged: Tensor = base_matrix(base) + (delta.T if is_transposed(base) else delta)
    return merged.cpu()

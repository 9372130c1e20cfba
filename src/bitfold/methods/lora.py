"""lora and qlora, on peft and bitsandbytes."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from bitfold.config.methods import adapter_alpha, adapter_rank
from bitfold.config.params import TrainParams
from bitfold.methods.setup import Setup
from bitfold.models.deferred import materialize
from bitfold.models.structure import Model, is_transposed, matrix_of

ADAPTER = "default"


def lora_config(train: TrainParams, targets: list[str]) -> Any:
    from peft import LoraConfig

    return LoraConfig(
        r=adapter_rank(train),
        lora_alpha=adapter_alpha(train),
        lora_dropout=train.dropout,
        bias=train.bias,
        target_modules=list(targets),
    )


def lora(model: Model, setup: Setup) -> None:
    from peft import inject_adapter_in_model

    materialize(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it for Conv1D itself
        inject_adapter_in_model(lora_config(setup.train, setup.targets), model, ADAPTER)


def qlora(model: Model, setup: Setup) -> None:
    for name in setup.targets:
        model.set_submodule(name, _nf4_layer(model.get_submodule(name)))
    model.is_loaded_in_4bit = True  # how peft knows to expect these layers
    lora(model, setup)
    del model.is_loaded_in_4bit


def _nf4_layer(layer: Any) -> nn.Module:
    from bitsandbytes.nn import Linear4bit, Params4bit

    matrix = matrix_of(layer).contiguous()
    # Packed into float32 words, since T5 casts its activations to the dtype of `wo.weight`.
    nf4: dict[str, Any] = {"quant_type": "nf4", "quant_storage": torch.float32}
    packed: Any = Linear4bit(
        matrix.shape[1], len(matrix), False, torch.float32, device="meta", **nf4
    )
    weight = Params4bit(matrix, False, compress_statistics=True, module=packed, **nf4)
    packed.weight, packed.bias = weight.to("cpu"), layer.bias
    # Its fast path for some CPUs repacks the weight, after which it cannot train.
    packed.support_avx512bf16_for_cpu = False
    return packed


def base_matrix(layer: Any) -> Tensor:
    """The [out, in] float32 matrix that a stock or an NF4 layer computes with."""
    if getattr(layer.weight, "quant_state", None) is None:
        return matrix_of(layer)
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(layer.weight.data, layer.weight.quant_state).float()


def nf4_rounded(layer: Any) -> Tensor:
    return base_matrix(_nf4_layer(layer))


def merged_matrices(model: Model) -> Iterator[tuple[str, Tensor]]:
    """Each adapter added, in float32, to the base that training saw."""
    for name, module in model.named_modules():
        if hasattr(module, "get_delta_weight"):
            base, delta = module.get_base_layer(), module.get_delta_weight(ADAPTER)
            yield name, (base_matrix(base) + (delta.T if is_transposed(base) else delta)).cpu()

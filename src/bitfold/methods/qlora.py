"""qlora (Dettmers et al. 2023): LoRA on a base that bitsandbytes holds in NF4."""

from typing import Any

import torch
from torch import Tensor, nn

from bitfold.methods import lora
from bitfold.methods.setup import Setup
from bitfold.models.graph import Model, is_transposed, matrix_of


def apply(model: Model, setup: Setup) -> None:
    for name in setup.targets:
        layer = model.get_submodule(name)
        model.set_submodule(name, _nf4_layer(matrix_of(layer), layer.bias))
    model.is_loaded_in_4bit = True  # how peft knows to expect these layers
    lora.apply(model, setup)
    del model.is_loaded_in_4bit


def _nf4_layer(matrix: Tensor, bias: Tensor | None) -> nn.Module:
    from bitsandbytes.nn import Linear4bit, Params4bit

    matrix = matrix.contiguous()
    # Packed into float32 words, since T5 casts its activations to the dtype of `wo.weight`.
    nf4: dict[str, Any] = {"quant_type": "nf4", "quant_storage": torch.float32}
    packed: Any = Linear4bit(
        matrix.shape[1], len(matrix), False, torch.float32, device="meta", **nf4
    )
    weight = Params4bit(matrix, False, compress_statistics=True, module=packed, **nf4)
    packed.weight, packed.bias = weight.to("cpu"), bias
    # bitsandbytes' fast path for some CPUs repacks the weight, after which the layer cannot train.
    packed.support_avx512bf16_for_cpu = False
    return packed


def nf4_rounded(layer: nn.Module, weight: Tensor) -> Tensor:
    """Return a weight of `layer` as training saw it."""
    rounded = lora.base_matrix(_nf4_layer(weight.T if is_transposed(layer) else weight, None))
    return rounded.T if is_transposed(layer) else rounded

"""Finding the parts of any transformers model, with no per-family code."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from bitfold.errors import BitfoldError
from bitfold.layers.linear import Linear

# transformers' models are typed too loosely to check: any attribute may be a tensor or a module.
Model = Any

LINEAR_TYPES = (nn.Linear, Conv1D, Linear)


def block_stacks(model: Model) -> dict[str, nn.ModuleList]:
    """The outermost module lists that hold linear layers: one, or an encoder's and a decoder's."""
    stacks: dict[str, nn.ModuleList] = {}
    for name, module in model.named_modules():
        nested = any(name.startswith(f"{outer}.") for outer in stacks)
        outermost = isinstance(module, nn.ModuleList) and not nested
        if outermost and any(isinstance(inner, LINEAR_TYPES) for inner in module.modules()):
            stacks[name] = module
    return stacks


def block_layers(model: Model) -> dict[str, nn.Module]:
    return {
        name: module
        for prefix, stack in block_stacks(model).items()
        for name, module in stack.named_modules(prefix=prefix)
        if isinstance(module, LINEAR_TYPES)
    }


def is_transposed(layer: nn.Module) -> bool:
    return isinstance(layer, Conv1D)


def matrix_of(layer: Any) -> Tensor:
    """A stock layer's weight as [out, in], sharing its memory."""
    weight: Tensor = layer.weight.detach()
    return weight.T if is_transposed(layer) else weight


def name_of(model: Model, module: nn.Module) -> str:
    return str(next(name for name, candidate in model.named_modules() if candidate is module))


def is_tied(model: Model) -> bool:
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


def untie(model: Model) -> None:
    head = model.get_output_embeddings()
    head.weight = nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)
    model.config.tie_word_embeddings = False


def part_parameters(model: Model, part: str) -> list[nn.Parameter]:
    """The parameters that `train.also` means by head, norms or embeddings."""
    if part == "head":
        modules = [model.get_output_embeddings()]
    elif part == "embeddings":
        modules = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    else:
        modules = [module for module in model.modules() if "norm" in type(module).__name__.lower()]
    return [parameter for module in modules for parameter in module.parameters(recurse=False)]


def device_of(model: Model) -> torch.device:
    return torch.device(model.get_input_embeddings().weight.device)


def sample_inputs(model: Model, length: int = 16) -> dict[str, Tensor]:
    """A fixed row of tokens, for comparing two models' outputs."""
    vocabulary = model.get_input_embeddings().num_embeddings
    length = min(length, getattr(model.config, "max_position_embeddings", None) or length)
    tokens = (torch.arange(length, device=device_of(model)) * 7919 + 13)[None] % vocabulary
    if model.config.is_encoder_decoder:
        return {"input_ids": tokens, "decoder_input_ids": tokens}
    return {"input_ids": tokens}


@torch.no_grad()
def sample_logits(model: Model) -> Tensor:
    logits: Tensor = model(**sample_inputs(model), use_cache=False).logits
    return logits.float().cpu()


def logit_error(logits: Tensor, expected: Tensor, subject: str, rounds_activations: bool) -> float:
    """The largest difference, which must be no more than float32 arithmetic explains."""
    error = float((logits - expected).abs().max())
    # Between two devices a last bit can flip an activation's code, and the flips compound.
    tolerance = float(expected.abs().max()) * (1.0 if rounds_activations else 1e-3)
    if not error <= tolerance:
        raise BitfoldError(f"{subject} gives logits that are off by up to {error:.3g}")
    return error


def distinct_tensors(model: Model) -> dict[str, Tensor]:
    """The state dict, with a tied matrix only under its first name."""
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first_names.setdefault(id(tensor), (name, tensor.detach()))
    return dict(first_names.values())

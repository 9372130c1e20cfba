"""Finding the parts of any transformers model, with no per-family code."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from bitfold.errors import BitfoldError
from bitfold.formats.weight import QuantizedWeight
from bitfold.layers.linear import Linear
from bitfold.models.lazy import Lazy, lazy_layers
from bitfold.tensorfile import AnyTensor, Computed

# transformers' models are typed too loosely to check: any attribute may be a tensor or a module.
Model = Any
Call = tuple[tuple[Any, ...], dict[str, Any]]  # args and kwargs

LINEAR_TYPES = (nn.Linear, Conv1D, Linear)


def is_linear(module: nn.Module) -> bool:
    """Return whether a module is a linear layer.

    Some routers derive from `nn.Linear` but do not count, since they return a choice of experts.
    """
    return isinstance(module, LINEAR_TYPES) and "Router" not in type(module).__name__


def block_stacks(model: Model) -> dict[str, nn.ModuleList]:
    """Return the outermost module lists with linear layers: one, or an encoder's and decoder's."""
    stacks: dict[str, nn.ModuleList] = {}
    for name, module in model.named_modules():
        nested = any(name.startswith(f"{outer}.") for outer in stacks)
        outermost = isinstance(module, nn.ModuleList) and not nested
        if outermost and any(map(is_linear, module.modules())):
            stacks[name] = module
    return stacks


def blocks(model: Model) -> dict[str, nn.Module]:
    return {
        f"{prefix}.{index}": block
        for prefix, stack in block_stacks(model).items()
        for index, block in enumerate(stack)
    }


def block_layers(model: Model) -> dict[str, nn.Module]:
    return {
        name: module
        for prefix, stack in block_stacks(model).items()
        for name, module in stack.named_modules(prefix=prefix)
        if is_linear(module)
    }


def token_tables(model: Model) -> dict[str, nn.Module]:
    """Return the embeddings that some families have besides the main ones, for their blocks."""
    main = model.get_input_embeddings()
    return {
        name: layer
        for name, layer in model.named_modules()
        if getattr(layer, "num_embeddings", 0) == main.num_embeddings
        and layer is not main
        and not model.config.is_encoder_decoder
    }


def is_transposed(layer: nn.Module) -> bool:
    return isinstance(layer, Conv1D)


def matrix_of(layer: Any) -> Tensor:
    """Return a stock layer's weight as [out, in], sharing its memory."""
    weight: Tensor = layer.weight.detach()
    return weight.T if is_transposed(layer) else weight


def stored_matrix_of(layer: Any) -> Tensor:
    """Return a layer's weight as [out, in], in the dtype in which it is stored."""
    if not isinstance(layer, Lazy):
        return matrix_of(layer)
    return layer.stored.T if is_transposed(layer) else layer.stored


def shape_of(layer: Any) -> tuple[int, int]:
    """Return a stock layer's [out, in], without reading its weight."""
    if isinstance(layer, nn.Embedding):
        return layer.num_embeddings, layer.embedding_dim
    return (layer.nf, layer.nx) if is_transposed(layer) else (layer.out_features, layer.in_features)


def name_of(model: Model, module: nn.Module) -> str:
    return str(next(name for name, candidate in model.named_modules() if candidate is module))


def is_tied(model: Model) -> bool:
    head = model.get_output_embeddings().weight
    return any(head is parameter for parameter in model.get_input_embeddings().parameters())


def untie(model: Model) -> None:
    head = model.get_output_embeddings()
    head.weight = nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)
    model.config.tie_word_embeddings = False


def norms(model: Model) -> dict[str, nn.Module]:
    return {
        n: module for n, module in model.named_modules() if "norm" in type(module).__name__.lower()
    }


def part_parameters(model: Model, part: str) -> list[nn.Parameter]:
    """Return the parameters that `train.also` means by head, norms or embeddings."""
    if part == "head":
        modules = [model.get_output_embeddings()]
    elif part == "embeddings":
        modules = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    else:
        modules = list(norms(model).values())
    return [parameter for module in modules for parameter in module.parameters(recurse=False)]


def device_of(model: Model) -> torch.device:
    return torch.device(next(model.get_output_embeddings().parameters()).device)


def sample_inputs(model: Model, length: int = 16) -> dict[str, Tensor]:
    """Return a fixed row of tokens, for comparing two models' outputs."""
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


def trace_calls(model: Model, modules: Mapping[str, nn.Module]) -> tuple[dict[str, Call], Tensor]:
    """Run the sample inputs. Return each reached module's first call, in order, and the logits."""
    calls: dict[str, Call] = {}

    def record(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.setdefault(name, (args, kwargs))

    with ExitStack() as hooks:
        for name, module in modules.items():
            hook = partial(record, name)
            hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        return calls, sample_logits(model)


def logit_error(logits: Tensor, expected: Tensor, subject: str) -> float:
    """Return the largest difference of logits. Raise if float32 arithmetic cannot explain it."""
    error = float((logits - expected).abs().max())
    if not error <= 1e-3 * float(expected.abs().max()):
        raise BitfoldError(f"{subject} gives logits that are off by up to {error:.3g}")
    return error


class Weights(Mapping[str, Tensor]):
    """A state dict that reads a lazy matrix only when it is asked for."""

    def __init__(self, model: Model) -> None:
        self._held = model.state_dict()
        self._lazy = {f"{name}.weight": layer for name, layer in lazy_layers(model).items()}

    def __getitem__(self, key: str) -> Tensor:
        return self._lazy[key].weight if key in self._lazy else self._held[key]

    def __iter__(self) -> Iterator[str]:
        return iter([*self._held, *self._lazy])

    def __len__(self) -> int:
        return len(self._held) + len(self._lazy)

    def __contains__(self, key: object) -> bool:
        return key in self._held or key in self._lazy

    def unread(self) -> dict[str, AnyTensor]:
        """Return the tensors in their stored types, with those that are on disk left there."""
        tensors: dict[str, AnyTensor] = {key: t.cpu() for key, t in self._held.items()}
        for key, layer in self._lazy.items():
            if isinstance(layer.source, QuantizedWeight):
                shape = layer.source.shape[::-1] if is_transposed(layer) else layer.source.shape
                tensors[key] = Computed(shape, torch.float32, partial(getattr, layer, "stored"))
            else:
                tensors[key] = layer.source
        return tensors

    def without(self, keys: Collection[str]) -> "Weights":
        """Drop `keys` in place, and return this mapping."""
        self._held = {key: tensor for key, tensor in self._held.items() if key not in keys}
        self._lazy = {key: layer for key, layer in self._lazy.items() if key not in keys}
        return self


def first_names(model: Model) -> set[str]:
    """Return the keys of the state dict, with a tied matrix only under its first."""
    named = model.state_dict(keep_vars=True)
    return set({id(tensor): name for name, tensor in reversed(named.items())}.values())


def distinct_tensors(model: Model) -> Weights:
    return Weights(model).without(model.state_dict(keep_vars=True).keys() - first_names(model))

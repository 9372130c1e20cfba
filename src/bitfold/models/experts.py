"""Mixtures of experts, with a linear layer for each expert and projection.

transformers fuses a block's experts into 3-D parameters, and describes their layout with a few
flags. Split, they are solved and trained as any other layer is.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from bitfold.tensorfile import AnyTensor, Computed, Unread, loaded

T = TypeVar("T", bound=AnyTensor)

PROJECTIONS = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "up_proj": ("up_proj",),
    "down_proj": ("down_proj",),
}

# Llama 4's experts lack the flags, and are called on every token, scaled to 0 if it is not theirs.
# In a compressed-tensors file, transformers reads them as a list of MLPs.
SEQUENTIAL = "Llama4TextExperts"


@dataclass(frozen=True)
class Fused:
    """One parameter that holds a weight or a bias for every expert."""

    module: str
    key: str
    shape: tuple[int, ...]
    transposed: bool
    interleaved: bool

    @property
    def name(self) -> str:
        return f"{self.module}.{self.key}"

    def split(self, tensor: Tensor) -> dict[str, Tensor]:
        """Return a view of `tensor` for each expert and projection, by name in the split model."""
        return {
            key: piece
            for expert, slab in enumerate(tensor)
            for key, piece in self._pieces(expert, slab).items()
        }

    def _pieces(self, expert: int, slab: Tensor) -> dict[str, Tensor]:
        names = PROJECTIONS[self.key.removesuffix("_bias")]
        kind = "bias" if slab.ndim == 1 else "weight"
        rows = slab.T if self.transposed and kind == "weight" else slab
        count = len(names)
        parts = [rows[i::count] for i in range(count)] if self.interleaved else rows.chunk(count)
        named = zip(names, parts, strict=True)
        return {f"{self.module}.{expert}.{name}.{kind}": part for name, part in named}

    def unread_pieces(self, whole: Unread) -> dict[str, Unread]:
        """Split a stored parameter. Reading a piece reads only its expert."""

        def cut(expert: int, key: str, slab: Tensor) -> Tensor:
            piece = self._pieces(expert, slab)[key]
            return piece if piece.nbytes == slab.nbytes else piece.clone()  # to free the rest

        like = torch.empty(self.shape[1:], device="meta")
        return {
            key: Computed(
                tuple(piece.shape), whole.dtype, partial(cut, expert, key), (whole.slab(expert),)
            )
            for expert in range(self.shape[0])
            for key, piece in self._pieces(expert, like).items()
        }

    def piece(self, key: str, tensor: Tensor) -> Tensor:
        expert = int(key.removeprefix(f"{self.module}.").partition(".")[0])
        return self._pieces(expert, tensor[expert])[key]

    def keys(self) -> list[str]:
        names = PROJECTIONS[self.key.removesuffix("_bias")]
        kind = "bias" if len(self.shape) == 2 else "weight"
        return [f"{self.module}.{e}.{name}.{kind}" for e in range(self.shape[0]) for name in names]

    def join(self, pieces: Mapping[str, Tensor]) -> Tensor:
        dtype = torch.float32 if len({t.dtype for t in pieces.values()}) > 1 else None
        tensor = next(iter(pieces.values())).new_empty(self.shape, dtype=dtype)
        for key, view in self.split(tensor).items():
            view.copy_(pieces[key])
        return tensor


def expert_modules(model: nn.Module) -> dict[str, Any]:
    """Return the modules that hold experts, split or not.

    These are the modules of transformers' `use_experts_implementation`, and Llama 4's.
    """
    modules = model.named_modules()
    return {name: m for name, m in modules if hasattr(m, "is_concatenated") or _is_sequential(m)}


def _is_sequential(module: nn.Module) -> bool:
    return type(module).__name__ == SEQUENTIAL


def has_sequential_experts(model: nn.Module) -> bool:
    return any(map(_is_sequential, model.modules()))


def _fused_in(name: str, module: Any) -> list[Fused]:
    if hasattr(module, "fused"):
        return list(module.fused)
    if _is_sequential(module):
        module.is_transposed = module.is_concatenated = True
    return [
        Fused(name, key, tuple(tensor.shape), module.is_transposed, not module.is_concatenated)
        for key, tensor in module.named_parameters(recurse=False)
        if key.removesuffix("_bias") in PROJECTIONS
    ]


def fused_parameters(model: nn.Module) -> dict[str, Fused]:
    modules = expert_modules(model).items()
    return {fused.name: fused for name, module in modules for fused in _fused_in(name, module)}


def split_tensors(model: nn.Module, tensors: Mapping[str, T]) -> dict[str, T | Tensor]:
    """Return a state dict with its fused experts split. Other tensors pass through."""
    fused = fused_parameters(model)
    split: dict[str, T | Tensor] = {}
    for key, tensor in tensors.items():
        split |= fused[key].split(loaded(tensor)) if key in fused else {key: tensor}
    return split


def join_tensors(model: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Undo `split_tensors`, for each fused parameter that has all its pieces in `tensors`."""
    joined = dict(tensors)
    for name, fused in fused_parameters(model).items():
        keys = fused.keys()
        if all(key in joined for key in keys):
            joined[name] = fused.join({key: joined.pop(key) for key in keys})
    return joined


def split_experts(model: Any) -> Any:
    """Split the fused parameters into linear layers that share their memory, in place."""
    for name, module in expert_modules(model).items():
        if hasattr(module, "fused"):
            continue
        module.fused = _fused_in(name, module)
        pieces: dict[str, Tensor] = {}
        for fused in module.fused:
            pieces |= fused.split(getattr(module, fused.key).detach())
            delattr(module, fused.key)
        module.extra_tokens = [0] * module.fused[0].shape[0]
        for index in range(len(module.extra_tokens)):
            module.add_module(str(index), nn.Module())
        for key, weight in pieces.items():
            if key.endswith(".weight"):
                layer_name = key.removesuffix(".weight")
                model.set_submodule(layer_name, _linear(weight, pieces.get(f"{layer_name}.bias")))
        module.forward = partial(_forward_scaled if _is_sequential(module) else _forward, module)
    return model


@torch.no_grad()
def join_experts(model: Any) -> Any:
    """Undo `split_experts` in place. The experts' layers must be stock ones."""
    for name, module in expert_modules(model).items():
        pieces = module.state_dict(prefix=f"{name}.")
        for fused in module.fused:
            setattr(module, fused.key, nn.Parameter(fused.join(pieces), requires_grad=False))
        for index in range(len(module.extra_tokens)):
            delattr(module, str(index))
        del module.fused, module.extra_tokens, module.forward
    return model


def chosen_in(module: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> Tensor:
    """Return the experts that each token goes to, from the arguments of a call of `module`."""
    if _is_sequential(module):
        return _scaled_routes(module, args[0])[1]
    return args[1] if len(args) > 1 else kwargs["top_k_index"]


def _scaled_routes(module: Any, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return which rows of [experts × tokens, width] inputs are not 0, and each one's expert."""
    rows = inputs.any(-1).nonzero()
    return rows[:, 0], rows // (len(inputs) // len(module.extra_tokens))


def _forward_scaled(module: Any, hidden_states: Tensor) -> Tensor:
    rows, experts = _scaled_routes(module, hidden_states)
    outputs = _forward(module, hidden_states[rows], experts, hidden_states.new_ones(experts.shape))
    return torch.zeros_like(hidden_states).index_copy(0, rows, outputs)


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias.clone(), requires_grad=False)
    return layer


def _forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Run the split experts on the tokens that are routed to them.

    An expert's `extra_tokens` also reach it and get a gradient, but add nothing to any result.
    """
    result = torch.zeros_like(hidden_states)
    chosen = top_k_index.flatten()
    counts = chosen.bincount(minlength=len(module.extra_tokens)).tolist()
    picks = chosen.argsort(stable=True).split(counts)
    length = len(hidden_states)
    for index, wanted in enumerate(module.extra_tokens):
        extra = min(wanted, length)
        if not (counts[index] or extra):
            if not torch.is_grad_enabled():
                continue
            extra = 1  # Every process must have a gradient for each parameter, if only of 0.
        tokens = picks[index] // top_k_index.shape[1]
        others = (
            torch.arange(extra, device=chosen.device) * length // max(extra, 1) + index
        ) % length
        inputs = torch.cat([hidden_states[tokens], hidden_states.detach()[others]])
        routed, unrouted = _expert(module, index, inputs).split([len(tokens), extra])
        routed = routed * top_k_weights.flatten()[picks[index], None]
        result.index_add_(0, tokens, routed.to(result.dtype))
        if extra and unrouted.requires_grad:
            gain = top_k_weights.detach().mean() if wanted else 0.0
            result.index_add_(0, others, ((unrouted - unrouted.detach()) * gain).to(result.dtype))
    return result


def _expert(module: Any, index: int, inputs: Tensor) -> Tensor:
    expert = getattr(module, str(index))
    if _is_sequential(module):
        gated = module.act_fn(expert.gate_proj(inputs)) * expert.up_proj(inputs)
        outputs: Tensor = expert.down_proj(gated)
        return outputs
    if module.has_gate:
        both = [expert.gate_proj(inputs), expert.up_proj(inputs)]
        joined = torch.cat(both, -1) if module.is_concatenated else torch.stack(both, -1).flatten(1)
        outputs = expert.down_proj(module._apply_gate(joined))
    else:
        outputs = expert.down_proj(module.act_fn(expert.up_proj(inputs)))
    if module.has_post_expert_norm:
        indices = torch.full((len(inputs),), index, device=inputs.device)
        outputs = module._apply_post_expert_norm(outputs, indices)
    return outputs

"""Putting activation quantizers into a model: on layers' inputs, and inside attention."""

import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from bitfold.config.jobs import Activations
from bitfold.layers.activations import DynamicQuantizer, FloatQuantizer, Quantizer, StaticQuantizer
from bitfold.models.graph import Model, sample_inputs, sample_logits
from bitfold.models.head import hidden_states

PREFIX = "bitfold_"
ATTENTION_QUANTIZERS = ("q_quantizer", "k_quantizer", "v_quantizer")


def attach_quantizers(model: Model, plan: Activations) -> None:
    kind = DynamicQuantizer if plan.range == "dynamic" else StaticQuantizer
    for name, bits in plan.inputs.items():
        layer = model.get_submodule(name)
        if name in plan.types:
            layer.input_quantizer = FloatQuantizer(plan.types[name], plan.range != "dynamic")
        else:
            layer.input_quantizer = kind(bits, plan.symmetric)
        layer.register_forward_pre_hook(_quantize_input)
    attention_bits = (plan.query_bits, plan.kv_bits, plan.kv_bits)
    for name in plan.attention:
        for attribute, qkv_bits in zip(ATTENTION_QUANTIZERS, attention_bits, strict=True):
            if not qkv_bits:
                continue
            quantizer = FloatQuantizer("FP8", static=True) if plan.float_cache else kind(qkv_bits)
            model.get_submodule(name).add_module(attribute, quantizer)
    if plan.attention:
        _route_attention(model)


def quantizers(model: Model) -> dict[str, Quantizer]:
    return {n: m for n, m in model.named_modules() if isinstance(m, Quantizer)}


def static_quantizers(model: Model) -> dict[str, StaticQuantizer]:
    """Return the quantizers whose step can be learned."""
    return {n: m for n, m in model.named_modules() if isinstance(m, StaticQuantizer)}


def range_tensors(model: Model) -> dict[str, Tensor]:
    """Return the quantizers' static ranges, by their names in the state dict."""
    return {
        key: tensor.cpu()
        for name, quantizer in quantizers(model).items()
        for key, tensor in quantizer.state_dict(prefix=f"{name}.").items()
    }


@torch.no_grad()
def observe_ranges(model: Model, batches: Iterable[dict[str, Tensor]]) -> None:
    for quantizer in quantizers(model).values():
        quantizer.observing = True
    for inputs in batches:
        hidden_states(model, inputs)
    for quantizer in quantizers(model).values():
        quantizer.observing = False


@torch.no_grad()
def evidence(model: Model) -> dict[str, Tensor]:
    """Return what two forms of one model must agree on, to float32's precision, on any devices.

    A last bit can flip an activation's code, and the flips compound. So the logits are taken with
    activations in float, and each quantizer that is called shows what it does to fixed values.
    """
    responses: list[Tensor] = []
    values = (torch.arange(-40.0, 57.0) / 16) ** 3

    def bypass(quantizer: nn.Module, args: tuple[Tensor, ...], _: Tensor) -> Tensor:
        whole_groups = pad(values, (0, -len(values) % 32)).to(args[0].device)
        responses.append(quantizer.forward(whole_groups)[: len(values)].cpu())
        return args[0]

    with ExitStack() as hooks:
        for module in quantizers(model).values():
            hooks.enter_context(module.register_forward_hook(bypass))
        logits = sample_logits(model)
    return {"logits": logits} | ({"quantizers": torch.stack(responses)} if responses else {})


@torch.no_grad()
def find_attention(model: Model) -> list[str]:
    """Return the names of the modules whose queries, keys and values can be quantized."""
    callers: set[nn.Module] = set()
    before = model.config._attn_implementation
    if type(model)._supports_attention_backend or type(model)._can_set_attn_implementation():
        _route_attention(model, callers.add)
        hidden_states(model, sample_inputs(model))
        _set_implementation(model, before)
    return [name for name, module in model.named_modules() if module in callers]


def _quantize_input(layer: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return layer.input_quantizer(args[0]), *args[1:]


def _route_attention(model: Model, visit: Callable[[nn.Module], None] | None = None) -> None:
    """Switch the model to an attention function that quantizes queries, keys and values first."""
    inner = model.config._attn_implementation.removeprefix(PREFIX)

    def attend(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if visit:
            visit(module)
        # The cache keeps floats. Each step rounds them alike, as if it kept the codes.
        states = [
            getattr(module, attribute)(tensor) if hasattr(module, attribute) else tensor
            for attribute, tensor in zip(ATTENTION_QUANTIZERS, args, strict=False)
        ]
        if inner == "eager":
            function = sys.modules[type(module).__module__].eager_attention_forward
        else:
            function = ALL_ATTENTION_FUNCTIONS[inner]
        return function(module, *states, *args[3:], **kwargs)

    name = f"{PREFIX}{'trace_' if visit else ''}{inner}"
    AttentionInterface.register(name, attend)
    # Without its mask function, padding would be attended to.
    AttentionMaskInterface.register(name, ALL_MASK_ATTENTION_FUNCTIONS[inner])
    _set_implementation(model, name)


def _set_implementation(model: Model, name: str) -> None:
    for module in model.modules():  # T5's two stacks have configs of their own.
        if hasattr(getattr(module, "config", None), "_attn_implementation"):
            module.config._attn_implementation = name

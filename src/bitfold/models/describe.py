"""A model's layout: its targets and their roles, from its modules and one forward pass."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from bitfold.config.layout import Layout, Role, StoredDtype, Target
from bitfold.errors import BitfoldError
from bitfold.models.activations import find_attention
from bitfold.models.graph import (
    LINEAR_TYPES,
    Call,
    Model,
    block_layers,
    blocks,
    is_tied,
    is_transposed,
    name_of,
    shape_of,
    trace_calls,
)
from bitfold.models.head import Head
from bitfold.models.lazy import lazy_layers
from bitfold.models.load import check_is_float

# How the families end their matrices' names. Any other is quantized all the same.
NAMES: dict[Role, tuple[str, ...]] = {
    "query": ("q_proj", "q", "query"),
    "key": ("k_proj", "k", "key"),
    "value": ("v_proj", "v", "value"),
    "qkv": ("qkv_proj", "c_attn", "query_key_value"),
    "output": ("o_proj", "o", "out_proj", "dense", "attn.c_proj"),
    "gate": ("gate_proj", "wi_0", "w1"),
    "up": ("up_proj", "wi", "wi_1", "w3", "c_fc", "fc1", "dense_h_to_4h"),
    "gate_up": ("gate_up_proj", "shared_mlp.input_linear"),
    "down": (
        "down_proj",
        "wo",
        "w2",
        "mlp.c_proj",
        "fc2",
        "dense_4h_to_h",
        "shared_mlp.output_linear",
    ),
    "router": ("gate", "router"),
}
FUSED_ROLES = (("query", "key", "value"), ("gate", "up"))


def _role(name: str) -> Role:
    found = (role for role, ends in NAMES.items() for end in ends if name.endswith(f".{end}"))
    return next(found, "other")


def _target(name: str, layer: nn.Module, role: Role, **more: Any) -> Target:
    rows, columns = shape_of(layer)
    return Target(
        name=name,
        parameter=f"{name}.weight",
        rows=rows,
        columns=columns,
        transposed=is_transposed(layer),
        role=role,
        **more,
    )


def _linear_targets(
    block: str, layers: dict[str, nn.Module], calls: dict[str, Call]
) -> Iterator[Target]:
    inputs = {name: args[0] for name, (args, _) in calls.items() if name in layers and args}
    for name, layer in layers.items():
        sharing = [other for other in inputs if inputs[other] is inputs.get(name)] or [name]
        together = next((roles for roles in FUSED_ROLES if _role(name) in roles), ())
        fused = [other for other in sharing if _role(other) in together]
        yield _target(name, layer, _role(name), block=block, shares_input=sharing, fused_with=fused)


def _uncovered_targets(block: str, module: nn.Module) -> Iterator[Target]:
    for name, inner in module.named_modules(prefix=block):
        if isinstance(inner, (*LINEAR_TYPES, nn.Embedding)):
            continue
        for key, parameter in inner.named_parameters(prefix=name, recurse=False):
            shape = parameter.squeeze().shape
            if len(shape) < 2:
                continue
            for expert in range(shape[0]) if ".experts." in key and len(shape) == 3 else [None]:
                yield Target(
                    name=name,
                    parameter=key,
                    expert=expert,
                    rows=shape[-2],
                    columns=shape[-1],
                    role=_role(key.removesuffix(".weight")),
                    block=block,
                )


@torch.no_grad()
def _check_head(model: Model, call: Call | None, logits: Tensor) -> None:
    """Refuse a model that does more to its logits than `Head` knows of."""
    if call is None:
        raise BitfoldError(f"{type(model).__name__} never calls its output embeddings")
    # Two libraries that sum in another order differ by tens of epsilons on a real head.
    tolerance = max(4 * torch.finfo(model.dtype).eps, 1e-4)
    if (Head.of(model)(call[0][0]).cpu() - logits).abs().max() > tolerance * logits.abs().max():
        raise BitfoldError(
            f"{type(model).__name__} changes its logits after the head in a way that bitfold "
            "does not know, so its losses would be wrong"
        )


def describe(model: Model, tokenizer: Any, dtype: StoredDtype | None = None) -> Layout:
    """`dtype` is that of the model's files, if it was loaded in another."""
    check_is_float(model.config)
    layers, head = block_layers(model), model.get_output_embeddings()
    if not layers or not isinstance(head, nn.Linear):
        kind = type(model).__name__
        raise BitfoldError(f"model.name: {kind} has no stack of linear layers under a linear head")
    embeddings, head_name, all_blocks = (
        model.get_input_embeddings(),
        name_of(model, head),
        blocks(model),
    )
    if len(tokenizer) > embeddings.num_embeddings:
        raise BitfoldError(
            f"model.name: the tokenizer has {len(tokenizer)} tokens, but the model has "
            f"embeddings for {embeddings.num_embeddings}"
        )
    calls, logits = trace_calls(model, layers | all_blocks | {head_name: head})
    _check_head(model, calls.get(head_name), logits)

    targets: list[Target] = []
    for block in all_blocks:
        own = {name: layer for name, layer in layers.items() if f"{name}.".startswith(f"{block}.")}
        targets += _linear_targets(block, own, calls)
    dtypes: Counter[Any] = Counter()
    for parameter in model.parameters():
        dtypes[str(parameter.dtype).removeprefix("torch.")] += parameter.numel()
    bos = tokenizer.bos_token_id
    return Layout(
        model_type=model.config.model_type,
        seq2seq=bool(model.config.is_encoder_decoder),
        max_positions=getattr(model.config.get_text_config(), "max_position_embeddings", None),
        weights=dtypes.total() + sum(layer.count for layer in lazy_layers(model).values()),
        dtype=dtype or dtypes.most_common(1)[0][0],
        layers={target.name: target for target in targets},
        uncovered=[target for item in all_blocks.items() for target in _uncovered_targets(*item)],
        idle_blocks=[
            block
            for block in all_blocks
            if not any(f"{name}.".startswith(f"{block}.") for name in calls)
        ],
        attention=find_attention(model),
        embeddings=_target(name_of(model, embeddings), embeddings, "embedding"),
        head=_target(head_name, head, "head"),
        tied=is_tied(model),
        has_bos=bos is not None,
        adds_bos=bos is not None and tokenizer("a")["input_ids"][0] == bos,
    )

"""A model's layout: its targets and their roles, from its modules and one forward pass."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from bitfold.config.layout import Layout, Role, StoredDtype, Target
from bitfold.errors import BitfoldError
from bitfold.models.activations import find_attention
from bitfold.models.chat import chats, thinks
from bitfold.models.experts import PROJECTIONS, Fused, chosen_in, expert_modules, fused_parameters
from bitfold.models.graph import (
    Call,
    Model,
    block_layers,
    blocks,
    is_linear,
    is_tied,
    is_transposed,
    name_of,
    shape_of,
    token_tables,
    trace_calls,
)
from bitfold.models.head import Head
from bitfold.models.lazy import lazy_layers
from bitfold.models.load import cast_if_exact, check_is_float
from bitfold.models.stored import expert_names
from bitfold.models.stream import find_block_groups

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
    "router": ("gate", "router", "router.proj", "shared_expert_gate"),
}
FUSED_ROLES = (("query", "key", "value"), ("gate", "up"))


def _role(name: str) -> Role:
    roles = (role for role, ends in NAMES.items() for end in ends if name.endswith(f".{end}"))
    return next(roles, "other")


def _target(name: str, layer: nn.Module, role: Role, **fields: Any) -> Target:
    rows, columns = shape_of(layer)
    return Target(
        name=name,
        parameter=f"{name}.weight",
        rows=rows,
        columns=columns,
        transposed=is_transposed(layer),
        role=role,
        **fields,
    )


def _linear_targets(
    block: str, layers: dict[str, nn.Module], calls: dict[str, Call], fused: dict[str, Fused]
) -> Iterator[Target]:
    """Yield a target for each layer. `fused` has the parameter that an expert was split from."""
    dense = [name for name in layers if name not in fused]
    inputs = {name: calls[name][0][0] for name in dense if name in calls and calls[name][0]}
    has_experts = any(".experts." in name for name in layers)
    for name, layer in layers.items():
        role = _role(name)
        fields: dict[str, Any] = {}
        sharing = [other for other in inputs if inputs[other] is inputs.get(name)] or [name]
        if name in fused:  # The sample tokens reach only some of the experts.
            expert = name.rpartition(".")[0]
            sharing = [f"{expert}.{projection}" for projection in PROJECTIONS[fused[name].key]]
            fields = {"expert": int(expert.rpartition(".")[2]), "stacked_in": fused[name].name}
        together = next((roles for roles in FUSED_ROLES if role in roles), ())
        fields["fused_with"] = [other for other in sharing if _role(other) in together]
        if role == "router" and not has_experts:
            role = "other"
        yield _target(name, layer, role, block=block, shares_input=sharing, **fields)


def _uncovered_targets(block: str, module: nn.Module) -> Iterator[Target]:
    """Yield a target for each matrix of a block that is in no linear layer or embedding."""
    for name, inner in module.named_modules(prefix=block):
        if is_linear(inner) or isinstance(inner, nn.Embedding):
            continue
        for key, parameter in inner.named_parameters(prefix=name, recurse=False):
            if len(shape := parameter.squeeze().shape) > 1:
                role = _role(key.removesuffix(".weight"))
                sides = {"rows": shape[:-1].numel(), "columns": shape[-1]}
                yield Target.model_validate(
                    {"name": name, "parameter": key, "role": role, "block": block} | sides
                )


@torch.no_grad()
def _check_head(model: Model, call: Call, logits: Tensor) -> None:
    """Refuse a model that does more to its logits than `Head` knows of."""
    # Two libraries that sum in another order differ by tens of epsilons on a real head.
    tolerance = max(4 * torch.finfo(model.dtype).eps, 1e-4)
    if (Head.of(model)(call[0][0]).cpu() - logits).abs().max() > tolerance * logits.abs().max():
        raise BitfoldError(
            f"{type(model).__name__} changes its logits after the head in a way that bitfold "
            "does not know, so its losses would be wrong"
        )


def _float32_tensors(model: Model, dtype: torch.dtype) -> list[str]:
    """Name the float tensors that `dtype` cannot hold, or that a runtime keeps in float32."""
    kept = model._keep_in_fp32_modules_strict or ()
    buffers = dict(model.named_buffers())
    lazy = ((f"{name}.weight", layer.stored) for name, layer in lazy_layers(model).items())
    return [
        key
        for key, tensor in chain(model.state_dict().items(), lazy)
        if tensor.is_floating_point()
        and (
            key in buffers
            or any(name in key for name in kept)
            or (tensor.dtype != dtype and cast_if_exact(tensor, dtype).dtype != dtype)
        )
    ]


def adds_bos(model: Model, tokenizer: Any) -> bool:
    """Gemma 4 needs that token though its tokenizer may not add it, and llama.cpp always does."""
    bos, is_gemma4 = tokenizer.bos_token_id, model.config.model_type.startswith("gemma4")
    return bos is not None and (is_gemma4 or tokenizer("a")["input_ids"][0] == bos)


def describe(
    model: Model, tokenizer: Any, dtype: StoredDtype | None = None, weightless: bool = False
) -> Layout:
    """Return the layout of a model whose experts are split.

    `dtype` is the dtype of the model's files, if the model was loaded in another.
    """
    check_is_float(model.config)
    layers = block_layers(model)
    head = model.get_output_embeddings()
    if not layers or not isinstance(head, nn.Linear):
        kind = type(model).__name__
        raise BitfoldError(f"model.name: {kind} has no stack of linear layers under a linear head")
    embeddings = model.get_input_embeddings()
    head_name = name_of(model, head)
    all_blocks = blocks(model)
    # Gemma 3's smallest models have no row for the token of an image. Only text with it fails.
    without_row = range(embeddings.num_embeddings, len(tokenizer))
    if any(token not in tokenizer.added_tokens_decoder for token in without_row):
        raise BitfoldError(
            f"model.name: the tokenizer has {len(tokenizer)} tokens, but the model has "
            f"embeddings for {embeddings.num_embeddings}"
        )
    experts = expert_modules(model)
    calls, logits = trace_calls(model, layers | all_blocks | experts | {head_name: head})
    if head_name not in calls:
        raise BitfoldError(f"{type(model).__name__} never calls its output embeddings")
    if not weightless:
        _check_head(model, calls[head_name], logits)

    fused = {
        key.removesuffix(".weight"): whole
        for whole in fused_parameters(model).values()
        for key in whole.keys()  # noqa: SIM118
    }
    targets: list[Target] = []
    for block, module in all_blocks.items():
        in_block = {n: layer for n, layer in module.named_modules(prefix=block) if n in layers}
        targets += _linear_targets(block, in_block, calls, fused)
    dtypes: Counter[Any] = Counter()
    for parameter in model.parameters():
        dtypes[str(parameter.dtype).removeprefix("torch.")] += parameter.numel()
    experts_per_token = (
        chosen_in(m, *calls[n]).shape[1] / len(m.extra_tokens)
        for n, m in experts.items()
        if n in calls
    )
    bos = tokenizer.bos_token_id
    called = [b for b in all_blocks if any(f"{name}.".startswith(f"{b}.") for name in calls)]
    text_layers = [layers[target.name] for target in targets if target.block in called]
    tables = token_tables(model)
    known = {f"{name}.weight" for name in (*layers, *tables, name_of(model, embeddings), head_name)}
    sizes = {key: tensor.numel() for key, tensor in model.named_parameters()}
    sizes |= {f"{name}.weight": layer.count for name, layer in lazy_layers(model).items()}
    dtype = dtype or dtypes.most_common(1)[0][0]
    return Layout(
        model_type=model.config.model_type,
        seq2seq=bool(model.config.is_encoder_decoder),
        max_positions=getattr(model.config.get_text_config(), "max_position_embeddings", None),
        weights=sum(sizes.values()),
        dtype=dtype,
        wide=_float32_tensors(model, getattr(torch, dtype)),
        layers={target.name: target for target in targets},
        uncovered=[target for item in all_blocks.items() for target in _uncovered_targets(*item)],
        others={key: size for key, size in sizes.items() if key not in known},
        idle_blocks=[block for block in all_blocks if block not in called],
        block_groups=find_block_groups(model, called, calls[head_name][0][0]),
        chosen_experts=max(experts_per_token, default=1.0),
        own_linear=any(
            getattr(layer, "stock", type(layer)) is not nn.Linear for layer in text_layers
        ),
        packs_experts=bool(fused and expert_names(model)),
        attention=find_attention(model),
        embeddings=_target(name_of(model, embeddings), embeddings, "embedding"),
        head=_target(head_name, head, "head"),
        tables=[_target(name, table, "embedding") for name, table in tables.items()],
        tied=is_tied(model),
        has_bos=bos is not None,
        adds_bos=adds_bos(model, tokenizer),
        chats=not model.config.is_encoder_decoder and chats(tokenizer),
        thinks=thinks(tokenizer),
    )

"""Whether vLLM loads a compressed-tensors file, by the rules in the source of vLLM 0.35.

It reads the file's config and tensors as vLLM does, and so is independent of the writer and of
the warnings that bitfold gives before the work.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from bitfold.config.layout import Layout, Target
from bitfold.errors import some
from bitfold.export.compressed.config import FLOAT_FORMATS, INT8, PACKED

Tensors = Mapping[str, Any]  # of one module, by the ends of their names
Shapes = dict[str, tuple[str | None, tuple[int, ...]]]  # a type (None: any float) and a shape

# The other keys that compressed-tensors 0.20.1, vLLM's version, allows in arguments.
UNREAD_KEYS = {"block_structure", "actorder", "scale_dtype", "zp_dtype", "observer"}
UNREAD_KEYS |= {"observer_kwargs"}
CLASSES = {"head": "ParallelLMHead", "embedding": "VocabParallelEmbedding"}


@dataclass(frozen=True)
class Arguments:
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str = "tensor"
    group_size: int | None = None
    dynamic: bool | str = False

    @classmethod
    def of(cls, given: Mapping[str, Any] | None) -> "Arguments | None":
        return cls(**{k: v for k, v in given.items() if k in READ_KEYS}) if given else None

    @property
    def kind(self) -> str:
        return f"{self.type}{self.num_bits}"


READ_KEYS = {own.name for own in fields(Arguments)}


@dataclass(frozen=True)
class Group:
    format: str
    weights: Arguments
    inputs: Arguments | None


@dataclass
class Verdict:
    """Each finding, with the layers that it is about."""

    obstacles: dict[str, list[str]] = field(default_factory=dict)
    cautions: dict[str, list[str]] = field(default_factory=dict)

    def refuse(self, reason: str, *names: str) -> None:
        self.obstacles.setdefault(reason, []).extend(names)

    def sentences(self) -> list[str]:
        if not self.obstacles:
            return [f"In vLLM, {reason}." for reason in self.cautions]
        found = (
            f"{some(dict.fromkeys(names), 2)}: {reason}" if names else reason
            for reason, names in self.obstacles.items()
        )
        return [f"transformers loads this file, but vLLM will not. {'. '.join(found)}."]


def judge(
    config: Mapping[str, Any] | None, layout: Layout, stored: Mapping[str, Tensors] | None = None
) -> Verdict:
    """`stored` has the tensors of each quantized module. Without it, only the config is judged."""
    verdict = Verdict()
    if layout.seq2seq:
        verdict.refuse("It has no encoder-decoders for text")
    if not config:
        return verdict
    cache = Arguments.of(config.get("kv_cache_scheme"))
    if cache and (cache.kind, cache.symmetric, cache.strategy) != ("float8", True, "tensor"):
        verdict.refuse("Its KV cache is FP8 only; set quant.kv_type: FP8")
    by_target = dict(_read_groups(config, verdict))
    targets = list(layout.targets.values())
    groups = {own.name: _resolve(own, by_target, config.get("ignore") or []) for own in targets}
    for router in (own for own in layout.uncovered if own.role == "router"):
        if _resolve(router, by_target, config.get("ignore") or []):
            verdict.refuse(
                "it has a linear layer for each router, so `ignore` must name it", router.name
            )
    for target in targets:
        name, group = target.name, groups[target.name]
        together = _stacked(target, layout) or target.fused_with
        if any(groups[other] != group for other in together):
            verdict.refuse("it fuses these layers, so quant.layers must treat them alike", name)
        if group and (reason := _obstacle(target, group)):
            verdict.refuse(reason, name)
            continue
        for caution in _cautions(group, (stored or {}).get(name)) if group else ():
            verdict.cautions.setdefault(caution, []).append(name)
        if stored is not None:
            for reason in _misfits(target, group, stored):
                verdict.refuse(reason, name)
    return verdict


def _read_groups(config: Mapping[str, Any], verdict: Verdict) -> Iterator[tuple[str, Group]]:
    for group in config["config_groups"].values():
        given = group.get("weights"), group.get("input_activations")
        if unknown := {key for own in given for key in own or ()} - READ_KEYS - UNREAD_KEYS:
            verdict.refuse(f"Its compressed-tensors does not know {some(sorted(unknown))}")
        weights, inputs = map(Arguments.of, given)
        if not weights:
            verdict.refuse("it quantizes inputs only beside weights", *group["targets"])
            continue
        own = Group(group.get("format") or config["format"], weights, inputs)
        yield from ((target, own) for target in group["targets"])


def _resolve(target: Target, groups: dict[str, Group], ignore: list[str]) -> Group | None:
    """As vLLM does: `ignore`, then a name or a pattern, then a part of the name of its class."""

    def names(entry: str) -> bool:
        is_pattern = entry.startswith("re:")
        return bool(re.match(entry[3:], target.name)) if is_pattern else entry == target.name

    if any(map(names, ignore)):
        return None
    kind = CLASSES.get(target.role, "ColumnParallelLinear")
    entry = next(filter(names, groups), None) or next((e for e in groups if e in kind), None)
    return groups[entry] if entry else None


def _stacked(target: Target, layout: Layout) -> list[str]:
    """The projections of a block's first expert, whose scheme vLLM takes for all."""
    if target.expert is None:
        return []
    first = f"{target.name.rsplit('.', 2)[0]}.0"
    return [n for role in ("gate", "up", "down") if (n := f"{first}.{role}_proj") in layout.layers]


def _obstacle(target: Target, group: Group) -> str | None:
    weights, inputs = group.weights, group.inputs
    if target.role == "router":
        return "it reads routers in float"
    if weights.type == "float":
        return _float_obstacle(group)
    if group.format == INT8:
        plain = weights.kind == "int8" and weights.symmetric and not weights.group_size
        takes = inputs and inputs.kind == "int8" and plain
        return None if takes else f"{INT8} is for symmetric 8-bit rows with 8-bit inputs"
    if weights.strategy == "block":
        return "it has no integer scheme for matrices that are stored transposed"
    if group.format != PACKED or weights.strategy not in ("group", "channel"):
        return "it needs a scale for each row or group; set quant.group_size to a number or null"
    if inputs and inputs.kind not in ("int4", "int8"):
        return "its integer inputs have 4 or 8 bits; set quant.act_bits"
    if inputs and not (inputs.symmetric and inputs.dynamic):
        return (
            "beside packed weights it needs quant.act_symmetric: true and quant.act_range: "
            "dynamic. With quant.bits: 8 and quant.group_size: null it takes any 8-bit inputs"
        )
    return None


def _float_type(weights: Arguments) -> str | None:
    types = {
        ("float8", "channel", None): "FP8",
        ("float4", "tensor_group", 16): "NVFP4",
        ("float4", "group", 32): "MXFP4",
    }
    return types.get((weights.kind, weights.strategy, weights.group_size))


def _float_obstacle(group: Group) -> str | None:
    kind, inputs = _float_type(group.weights), group.inputs
    if not kind or group.format != FLOAT_FORMATS[kind]:
        return f"it has no such weights in the format {group.format}"
    if kind == "FP8" and inputs and inputs.kind != "float8":
        return "beside FP8 weights its inputs are FP8"
    if kind == "NVFP4" and inputs and (_float_type(inputs), inputs.dynamic) != (kind, "local"):
        return "beside NVFP4 weights its inputs are NVFP4; set quant.act_bits: 4"
    if kind == "MXFP4" and inputs and not inputs.dynamic:
        return "beside MXFP4 weights its inputs have no stored scale; set quant.act_range: dynamic"
    return None


def _cautions(group: Group, tensors: Tensors | None) -> Iterator[str]:
    weights, inputs = group.weights, group.inputs
    if _float_type(weights) == "MXFP4" and inputs and inputs.kind != "float8":
        yield "the kernel decides whether MXFP4's inputs are rounded, whatever the file says"
    if group.format == PACKED:
        if inputs or weights.num_bits not in (4, 8):
            yield "these widths need CUDA, and have only the Humming kernel"
        elif weights.num_bits != 4:
            yield "8-bit packed weights do not run on a CPU"
        if weights.group_size not in (None, 32, 64, 128):
            yield "the fast Marlin kernel takes only groups of 32, 64 or 128"
    if inputs and weights.type == "int" and tensors and tensors["weight_scale"].min() < 0:
        yield "negative scales beside quantized inputs have given wrong results"


def _expected(target: Target, group: Group) -> Shapes:
    rows, columns, weights, inputs = target.rows, target.columns, group.weights, group.inputs
    groups, kind = (rows, columns // (weights.group_size or columns)), _float_type(weights)
    one: tuple[str, tuple[int, ...]] = "float32", (1,)
    found: Shapes
    if group.format == PACKED:
        found = {
            "weight_packed": ("int32", (rows, math.ceil(columns * weights.num_bits / 32))),
            "weight_scale": (None, groups),
            "weight_shape": ("int64", (2,)),
        }
        words = math.ceil(rows * weights.num_bits / 32)
        zeros: Shapes = {"weight_zero_point": ("int32", (words, groups[1]))}
        return found if weights.symmetric else found | zeros
    if weights.num_bits == 4:
        found = {
            "weight_packed": ("uint8", (rows, columns // 2)),
            "weight_scale": ("uint8", groups),
        }
        if kind == "NVFP4":
            found |= {"weight_scale": ("float8_e4m3fn", groups), "weight_global_scale": one}
            found |= {"input_global_scale": one} if inputs else {}
        return found
    found = {
        "weight": ("float8_e4m3fn" if kind else "int8", (rows, columns)),
        "weight_scale": one if weights.strategy == "tensor" else ("float32", groups),
    }
    if inputs and not inputs.dynamic:
        found["input_scale"] = one
        found |= {} if inputs.symmetric else {"input_zero_point": ("int8", (1,))}
    return found


def _misfits(target: Target, group: Group | None, stored: Mapping[str, Tensors]) -> Iterator[str]:
    """Where the file's tensors are not those that vLLM makes room for."""
    tensors, expected = stored.get(target.name, {}), _expected(target, group) if group else {}
    if strays := sorted(tensors.keys() - expected.keys()):
        yield f"it would have no place for {some(strays)}"
    for key, (dtype, shape) in expected.items():
        if key not in tensors:
            yield f"it would miss {key}"
        elif tuple(tensors[key].shape) != shape or (dtype or "float") not in str(
            tensors[key].dtype
        ):
            yield f"it expects another shape or type for {key}"
        elif key.endswith("global_scale"):
            others = (stored.get(name, {}).get(key, tensors[key]) for name in target.fused_with)
            if any(other != tensors[key] for other in others):
                yield f"it takes one {key} for the layers that it fuses"

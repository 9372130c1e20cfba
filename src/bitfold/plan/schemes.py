"""Which layer gets which scheme, and which activations are quantized."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from bitfold.config.jobs import Activations
from bitfold.config.layout import Layout, Target
from bitfold.config.params import FLOAT_BITS, USUAL_BITS, LayerRule, Params, QuantParams
from bitfold.config.solver import Schemes
from bitfold.errors import BitfoldError, some
from bitfold.export.compressed.config import is_int8
from bitfold.export.exporter import SizedExporter
from bitfold.export.table import exporter, widest_blocks
from bitfold.formats.scheme import GGML_SIZES, MLX_TYPES, TYPES, Scheme, too_large, types_near

SAFE_TYPES = "IQ4_NL", "Q5_0", "Q8_0"  # Their blocks are of 32.


def matches(pattern: str, name: str) -> bool:
    """Return whether a shell-style pattern matches a run of whole dotted parts of a name."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def select(patterns: list[str], names: Iterable[str], key: str) -> list[str]:
    listed = list(names)
    for pattern in patterns:
        if not any(matches(pattern, name) for name in listed):
            raise BitfoldError(
                f"{key}: {pattern!r} matches no layer. They are named like {some(listed)}."
            )
    return [name for name in listed if any(matches(pattern, name) for pattern in patterns)]


def _outer_names(layout: Layout) -> dict[str, str]:
    """Map each name that a rule may use for the embeddings or the head to the layer's."""
    names = {"embeddings": layout.embeddings.name, "head": layout.head.name}
    return names | {name: name for name in names.values()}


def _block_rules(quant: QuantParams, layout: Layout) -> list[LayerRule]:
    return [rule for rule in quant.layers if rule.match not in _outer_names(layout)]


def _takes(rule: LayerRule, target: Target) -> bool:
    return any(matches(rule.match, name) for name in (target.parameter, target.stacked_in or ""))


def _rule_for(name: str, quant: QuantParams, layout: Layout) -> LayerRule | None:
    """Return the first rule that matches a matrix of the blocks."""
    return next((r for r in _block_rules(quant, layout) if _takes(r, layout.layers[name])), None)


def _block_schemes(
    params: Params, layout: Layout, skipped: Collection[str]
) -> dict[str, Scheme | None]:
    """Routers and idle blocks stay in float, unless a rule names nothing else."""
    layers = layout.layers.values()
    aside = {t.name for t in layers if t.role == "router" or t.block in layout.idle_blocks}
    named = set()
    for rule in _block_rules(params.quant, layout):
        taken = {target.name for target in layers if _takes(rule, target)}
        if not taken:
            others = [t.parameter for t in layout.uncovered]
            found = select([rule.match], [*layout.layers, *others], "quant.layers")
            if rule.bits != FLOAT_BITS:
                raise BitfoldError(
                    f"quant.layers: {some(found)} are not linear layers, so they stay in float"
                )
        named |= taken if taken <= aside else set()
        idle = sorted(name for name in taken if layout.layers[name].block in skipped)
        if idle and taken <= aside and rule.bits != FLOAT_BITS:
            raise BitfoldError(
                f"quant.layers: text never reaches {some(idle)}, so only the solver rtn can round "
                "these, and no budget can estimate their cost"
            )
    return {
        t.name: _scheme(params, _rule_for(t.name, params.quant, layout), t.name)
        for t in layers
        if t.name not in aside - named and t.block not in skipped
    }


def choose_schemes(params: Params, layout: Layout, tied: bool) -> Schemes:
    """Return the scheme of each layer that is quantized."""
    quant, outer = params.quant, _outer_names(layout)
    solver = params.calibrate.init if params.train.traits.rounds else params.ptq.method
    # Only rounding to nearest can do without a layer's inputs.
    skipped = layout.idle_blocks if solver != "rtn" or quant.has_budget else []
    schemes = _block_schemes(params, layout, skipped)
    for rule in (rule for rule in quant.layers if rule.match in outer):
        if quant.target_bits and _is_allocated(rule):
            raise BitfoldError(
                f"quant.layers: {rule.match} needs its own bits, since quant.target_bits "
                "covers only the blocks"
            )
        name = layout.embeddings.name if tied else outer[rule.match]
        scheme = _scheme(params, rule, name)
        if schemes.setdefault(name, scheme) != scheme:
            raise BitfoldError(f"quant.layers gives {name} two schemes; a tied head is that matrix")
    if quant.max_mb or always_packs_embeddings(params):
        for target in layout.outside(tied):
            stays_float = target.role == "embedding" and _float_embeddings(params)
            if target.name not in schemes and not stays_float:
                schemes[target.name] = _scheme(params, None, target.name)
    if schemes.get(layout.embeddings.name) and _float_embeddings(params):
        raise BitfoldError(
            "quant.layers: transformers cannot load packed embeddings, or a head that is tied to "
            f"them, from {params.export.formats[0]}. Remove that rule, or put gguf or bitfold "
            "first in export.formats."
        )
    if embeddings := schemes.get(layout.embeddings.name):
        is_free = quant.max_mb and allocated_layers(quant, layout, [layout.embeddings.name])
        for table in layout.tables:
            schemes[table.name] = _table_scheme(params, layout, table) if is_free else embeddings
    for name, block in widest_blocks(params.export.formats, layout).items():
        # A router has a scheme only if a rule names it, and the export refuses that.
        if (scheme := schemes.get(name)) and layout.targets[name].role != "router":
            schemes[name] = _within(scheme, block, layout.targets[name].columns)
    # A runtime loads the scales in the model's type, and a server takes bfloat16 for float32.
    exact = layout.dtype != "float16"
    chosen = {
        name: replace(scheme, bfloat16_scales=exact and not scheme.type)
        for name, scheme in schemes.items()
        if scheme
    }
    if huge := [name for name in layout.huge if name in chosen and not chosen[name].is_float]:
        raise too_large(huge)
    _check_groups(chosen, layout.targets)
    return chosen


def _bits_of(kind: str) -> float:
    named = TYPES.get(kind)
    block, size = (named.block, named.block_bytes) if named else GGML_SIZES[kind]
    return 8 * size / block


def _table_scheme(params: Params, layout: Layout, table: Target) -> Scheme:
    """Return the widest of the usual types that has no more bits than the file's mean."""
    mean = 8 * (params.quant.max_bytes or 0) / layout.weights
    usual = ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_0")
    kinds: Sequence[str] = SAFE_TYPES if table.columns % 256 else usual
    if kinds[0] not in (offered := budget_types(params)) and offered:
        kinds = [kind for kind in offered if table.columns % TYPES[kind].block == 0]
    return Scheme.named([kinds[0], *(kind for kind in kinds if _bits_of(kind) <= mean)][-1])


def _within(scheme: Scheme, widest_block: int, columns: int) -> Scheme | None:
    """Return the scheme if its blocks fit, and else a safe type with as many bits."""
    if not widest_block:
        return None
    kind = scheme.ggml_type(columns)
    if kind not in GGML_SIZES or widest_block % GGML_SIZES[kind][0] == 0:
        return scheme
    return Scheme.named(next(safe for safe in SAFE_TYPES if _bits_of(safe) >= _bits_of(kind)))


def _float_embeddings(params: Params) -> bool:
    return any(not exporter(name).packs_embeddings for name in params.export.formats[:1])


def budget_types(params: Params) -> Sequence[str]:
    """Return the named types among which `quant.max_mb` chooses, if it chooses types."""
    first = exporter(params.export.formats[0]) if params.export.formats else None
    return first.budget_types if params.quant.has_size and isinstance(first, SizedExporter) else ()


def always_packs_embeddings(params: Params) -> bool:
    return any(exporter(name).always_packs_embeddings for name in params.export.formats[:1])


def _is_allocated(rule: LayerRule | None) -> bool:
    return rule is None or (rule.bits is None and rule.type is None)


def allocated_layers(quant: QuantParams, layout: Layout, names: Collection[str]) -> list[str]:
    """Return those of `names` whose scheme no rule decides, so that a budget does."""
    outer = _outer_names(layout)
    fixed = {outer[r.match] for r in quant.layers if r.match in outer and not _is_allocated(r)}
    if layout.tied and layout.head.name in fixed and layout.head.name not in names:
        fixed.add(layout.embeddings.name)
    return [
        name
        for name in names
        if name not in {table.name for table in layout.tables}
        and (name not in fixed if name in outer else _is_allocated(_rule_for(name, quant, layout)))
    ]


def _scheme(params: Params, rule: LayerRule | None, name: str) -> Scheme | None:
    """Return a layer's scheme. Under a budget, that is the largest that it may be allocated."""
    quant, method = params.quant, params.train.method
    usual_type = types[-1] if (types := budget_types(params)) else quant.type
    named = rule.type if rule and not _is_allocated(rule) else usual_type
    if named:
        stated = rule.model_dump(exclude={"match", "type"}, exclude_none=True) if rule else {}
        if rule and stated:
            raise BitfoldError(
                f"quant.layers: the rule for {rule.match} sets {some(stated)}, which a named "
                "type decides. A rule with bits and no type gives a uniform grid."
            )
        return Scheme.named(named)

    def setting(key: str) -> Any:
        is_stated = rule is not None and key in rule.model_fields_set
        if is_stated and (key == "group_size" or getattr(rule, key) is not None):
            return getattr(rule, key)
        return getattr(quant, key)

    bits, symmetric = setting("bits") or USUAL_BITS, setting("symmetric")
    if quant.target_bits and _is_allocated(rule):
        bits = max(math.ceil(quant.target_bits), 3)
    if quant.max_mb and _is_allocated(rule):
        bits = 7 if quant.grid == "midrise" else 8
    if bits == FLOAT_BITS:
        return None
    for first in params.export.formats[:1]:
        if named := exporter(first).type_for(bits, setting("group_size")):
            return Scheme.named(named)
    # ParetoQ's 2-bit grid has no level at 0. No binary grid has.
    usual = symmetric and bits == 2 and method == "qat"
    midrise = bits == 1 or (bits >= 2 and {"auto": usual, "midrise": True}.get(quant.grid, False))
    if not symmetric and (bits < 2 or midrise):
        raise BitfoldError(
            f"{name}: a grid of {bits:g} bits{' with no level at 0' if bits >= 2 else ''} is "
            "always symmetric. Set quant.symmetric: true."
        )
    if midrise and bits == 8:
        raise BitfoldError("quant.grid: midrise goes up to 7 bits, since exports double its codes")
    if not symmetric and quant.range in ("signed", "paretoq"):
        raise BitfoldError(f"quant.range: {quant.range} needs a symmetric grid; use lp or minmax")
    return Scheme(bits, setting("group_size"), symmetric, midrise)


def _check_groups(schemes: Schemes, targets: dict[str, Target]) -> None:
    for scheme in dict.fromkeys(schemes.values()):
        widths = {name: targets[name].columns for name in schemes if schemes[name] == scheme}
        if scheme.type:
            block = TYPES[scheme.type].block
            if unfit := [f"{name} ({width})" for name, width in widths.items() if width % block]:
                common = math.gcd(*widths.values())
                others = ["FP8"] if scheme.is_float else types_near(scheme.bits, common)
                if scheme.type in MLX_TYPES:
                    others = [f"MLX{scheme.bits}_G32"]
                raise BitfoldError(
                    f"quant.type: {scheme.type}'s blocks of {block} do not divide the rows of "
                    f"{some(unfit, 3)}. Give those a rule in quant.layers"
                    + (f", such as with type {' or '.join(others)}." if others else ".")
                )
        elif isinstance(scheme.group_size, int):
            check_divides(scheme.group_size, widths, "quant.group_size", "input width")


def check_divides(size: int, widths: dict[str, int], key: str, what: str) -> None:
    if unfit := [f"{name} ({width})" for name, width in widths.items() if width % size]:
        common = math.gcd(*widths.values())
        sizes = [str(d) for d in range(1, common + 1) if common % d == 0][-8:]
        raise BitfoldError(
            f"{key}: {size} does not divide the {what} of {some(unfit, 3)}. "
            f"Sizes that fit: {', '.join(sizes)}."
        )


def make_activations(params: Params, layout: Layout, schemes: Schemes) -> Activations | None:
    """Inputs are quantized where weights are, or everywhere in the blocks if no weight is."""
    quant = params.quant
    kv_bits = 8 if quant.has_float_cache else quant.kv_bits
    if not (quant.act_bits or kv_bits):
        return None
    if kv_bits and not layout.attention:
        raise BitfoldError(
            f"quant.{'kv_type' if quant.kv_type else 'kv_bits'}: {layout.model_type} does not use "
            "transformers' attention interface, so its keys and values cannot be reached"
        )
    if quant.act_bits and schemes.keys() & layout.experts:
        raise BitfoldError(
            "quant.act_bits: the inputs of experts cannot be quantized. Leave the experts in "
            "float with a rule in quant.layers: {match: experts, bits: 16}."
        )
    layers = [name for name in layout.layers if name in schemes]
    layers = layers or [name for name in layout.layers if name not in layout.experts]
    inputs = dict.fromkeys(layers, quant.act_bits) if quant.act_bits else {}
    types = {
        n: _input_type(quant, schemes[n]) for n in inputs if n in schemes and schemes[n].is_float
    }
    symmetric = quant.act_symmetric
    if symmetric == "auto":  # vLLM takes zero points only beside 8-bit rows.
        integers = [schemes[name] for name in inputs if name in schemes and name not in types]
        symmetric = has_integer_kernels(params) and quant.act_range == "dynamic"
        symmetric &= any(
            quant.has_budget or not is_int8(scheme, quant.act_bits) for scheme in integers
        )
    integer_cache = kv_bits and not quant.has_float_cache
    return Activations(
        inputs=inputs,
        attention=layout.attention if kv_bits else [],
        query_bits=quant.act_bits if integer_cache and quant.queries else None,
        kv_bits=kv_bits,
        range=quant.act_range,
        symmetric=symmetric,
        types=types,
        float_cache=quant.has_float_cache,
    )


def has_integer_kernels(params: Params) -> bool:
    return any(exporter(name).has_integer_kernels(params) for name in params.export.formats)


def _input_type(quant: QuantParams, weights: Scheme) -> str:
    """Beside float weights, the inputs are floats too."""
    if quant.act_bits not in (8, weights.bits):
        widths = " or ".join(map(str, sorted({weights.bits, 8})))
        raise BitfoldError(f"quant.act_bits: beside {weights.label} weights it can be {widths}")
    kind = "FP8" if quant.act_bits == 8 else weights.label
    if quant.act_range not in (ranges := ("dynamic", "static") if kind == "FP8" else ("dynamic",)):
        raise BitfoldError(f"quant.act_range: for {kind} inputs it can be {' or '.join(ranges)}")
    return kind


def left_in_float(layout: Layout, schemes: Schemes, tied: bool) -> dict[str, int]:
    """Return the bytes of each kind of tensor that is not quantized, largest first."""
    matrices = [*layout.layers.values(), *layout.outside(tied), *layout.tables]
    sizes = {t.parameter: t.size for t in matrices if t.name not in schemes} | layout.others
    towers, found = {b.rpartition(".")[0] for b in layout.idle_blocks}, Counter[str]()
    for key, size in sizes.items():
        kind = next((t for t in towers if key.startswith(f"{t}.")), key.removesuffix(".weight"))
        if kind not in towers and re.search(r"norm|\bln_|bias$", key):
            kind = "norms and biases"
        found[re.sub(r"\.\d+\b", ".*", kind)] += size * (4 if layout.dtype == "float32" else 2)
    for shape, width in layout.carried.values():
        found["tensors that transformers does not load"] += math.prod(shape) * width
    return dict(found.most_common())

"""Which layer gets which scheme, and which layers a method trains."""

import math
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import Any

from bitfold.config.jobs import Activations, Budget
from bitfold.config.layout import Layout, Target
from bitfold.config.params import FLOAT_BITS, NARROWEST_ALLOTTED, LayerRule, QuantParams
from bitfold.errors import BitfoldError, some
from bitfold.formats.scheme import TYPES, Scheme

Plan = dict[str, Scheme]


def matches(pattern: str, name: str) -> bool:
    """A shell-style pattern, against any run of whole dotted parts of a name."""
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
    """What a rule may call the embeddings and the head."""
    names = {"embeddings": layout.embeddings.name, "head": layout.head.name}
    return names | {name: name for name in names.values()}


def _block_rules(quant: QuantParams, layout: Layout) -> list[LayerRule]:
    return [rule for rule in quant.layers if rule.match not in _outer_names(layout)]


def _rule_for(name: str, quant: QuantParams, layout: Layout) -> LayerRule | None:
    """The first that matches a matrix of the blocks."""
    return next((rule for rule in _block_rules(quant, layout) if matches(rule.match, name)), None)


def make_plan(
    quant: QuantParams, layout: Layout, tied: bool, method: str, skipped: Collection[str] = ()
) -> Plan:
    """Layers that stay in float are left out, and so are the `skipped` blocks."""
    uncovered = {target.parameter: target for target in layout.uncovered}
    patterns = [rule.match for rule in _block_rules(quant, layout)]
    select(patterns, [*layout.layers, *uncovered], "quant.layers")

    def decide(targets: dict[str, Target]) -> dict[str, Scheme | None]:
        names = (name for name, target in targets.items() if target.block not in skipped)
        return {
            name: _scheme(quant, _rule_for(name, quant, layout), method, name) for name in names
        }

    if refused := [name for name, scheme in decide(uncovered).items() if scheme]:
        raise BitfoldError(
            f"{some(refused)} are not linear layers, and bitfold cannot quantize them. To leave "
            "them in float, give them a rule in quant.layers: {match: PATTERN, bits: 16}."
        )
    plan, outer = decide(layout.layers), _outer_names(layout)
    for rule in (rule for rule in quant.layers if rule.match in outer):
        if quant.target_bits and _is_allotted(rule):
            raise BitfoldError(
                f"quant.layers: {rule.match} needs its own bits, since quant.target_bits "
                "covers only the blocks"
            )
        name = layout.embeddings.name if tied else outer[rule.match]
        scheme = _scheme(quant, rule, method, name)
        if plan.setdefault(name, scheme) != scheme:
            raise BitfoldError(f"quant.layers gives {name} two schemes; a tied head is that matrix")
    chosen = {name: scheme for name, scheme in plan.items() if scheme}
    _check_groups(chosen, layout.targets)
    return chosen


def _is_allotted(rule: LayerRule | None) -> bool:
    return rule is None or (rule.bits is None and rule.type is None)


def make_budget(quant: QuantParams, layout: Layout, plan: Plan) -> Budget | None:
    """The mean is over the quantized layers of the blocks, those with a rule's width included."""
    if not quant.target_bits:
        return None
    sizes = {name: target.size for name, target in layout.layers.items() if name in plan}
    free = [name for name in sizes if _is_allotted(_rule_for(name, quant, layout))]
    if not free:
        raise BitfoldError("quant.target_bits has nothing to allot: quant.layers sets every width")
    fixed = sum(plan[name].bits * size for name, size in sizes.items() if name not in free)
    least = (fixed + NARROWEST_ALLOTTED * sum(sizes[name] for name in free)) / sum(sizes.values())
    if least > quant.target_bits:
        raise BitfoldError(
            f"quant.target_bits is {quant.target_bits:g}, but with the widths in quant.layers the "
            f"mean is at least {least:.3f}"
        )
    return Budget(layers=free, bits=math.floor(quant.target_bits * sum(sizes.values()) - fixed))


def _scheme(quant: QuantParams, rule: LayerRule | None, method: str, name: str) -> Scheme | None:
    named = rule.type if rule and not _is_allotted(rule) else quant.type
    if named:
        own = rule.model_dump(exclude={"match", "type"}, exclude_none=True) if rule else {}
        if rule and own:
            raise BitfoldError(
                f"quant.layers: the rule for {rule.match} sets {some(own)}, which the type "
                f"{named} decides. A rule with bits and no type gives a uniform grid."
            )
        return Scheme.named(named)

    def setting(key: str) -> Any:
        stated = rule is not None and key in rule.model_fields_set
        if stated and (key == "group_size" or getattr(rule, key) is not None):
            return getattr(rule, key)
        return getattr(quant, key)

    bits, symmetric = setting("bits"), setting("symmetric")
    if quant.target_bits and _is_allotted(rule):
        bits = max(math.ceil(quant.target_bits), 3)
    if bits == FLOAT_BITS:
        return None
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


def _check_groups(plan: Plan, targets: dict[str, Target]) -> None:
    for scheme in dict.fromkeys(plan.values()):
        widths = {name: targets[name].columns for name in plan if plan[name] == scheme}
        if scheme.type:
            block = TYPES[scheme.type].block
            if unfit := [f"{name} ({width})" for name, width in widths.items() if width % block]:
                raise BitfoldError(
                    f"quant.type: {scheme.type}'s blocks of {block} do not divide the rows of "
                    f"{some(unfit, 3)}. Give those a rule in quant.layers."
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


def make_activations(quant: QuantParams, layout: Layout, plan: Plan) -> Activations | None:
    """Inputs are quantized where weights are, or everywhere in the blocks if no weight is."""
    if not (quant.act_bits or quant.kv_bits):
        return None
    if quant.kv_bits and not layout.attention:
        raise BitfoldError(
            f"quant.kv_bits: {layout.model_type} does not use transformers' attention interface, "
            "so its keys and values cannot be reached"
        )
    layers = [name for name in layout.layers if name in plan] or list(layout.layers)
    return Activations(
        inputs=dict.fromkeys(layers, quant.act_bits) if quant.act_bits else {},
        attention=layout.attention if quant.kv_bits else [],
        query_bits=quant.act_bits if quant.kv_bits and quant.queries else None,
        kv_bits=quant.kv_bits,
        range=quant.act_range,
    )

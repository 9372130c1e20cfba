"""What each format can hold exactly. No torch import, so that resolve refuses before any work."""

import math
from collections.abc import Sequence

from bitfold.config.jobs import Activations, Budget
from bitfold.config.layout import Layout
from bitfold.config.params import ExportFormat, Params
from bitfold.console import notice
from bitfold.errors import BitfoldError, some
from bitfold.export.compressed import vllm
from bitfold.export.compressed.config import quantization_config
from bitfold.formats.scheme import TYPES, Scheme, needs_bfloat16, types_near

GGUF_BLOCK = 32


def check_formats(
    formats: Sequence[ExportFormat],
    params: Params,
    layout: Layout,
    plan: dict[str, Scheme],
    activations: Activations | None,
) -> None:
    """The pipeline asks before any work, and the Python API before it writes."""
    check_stacks(formats, layout, plan)
    for name in formats:
        if name == "peft":
            obstacle = _peft(params)
        elif name == "compressed-tensors":
            obstacle = _types(name, plan) or _compressed_tensors(params, layout, plan, activations)
        elif name != "bitfold" and activations:
            obstacle = (
                "it has no way to say that activations are quantized, so it would not be the "
                "model that was measured. Use compressed-tensors or bitfold."
            )
        elif name == "gguf" and layout.gguf_obstacle:
            obstacle = f"{layout.gguf_obstacle}. Use {_alternatives(layout)}."
        elif name == "gguf" and layout.carried:
            obstacle = f"it has no place for {some(layout.carried)}. Use {_alternatives(layout)}."
        elif name == "gguf":
            obstacle = _types(name, plan) or _gguf(layout, plan)
        else:
            obstacle = None
        if obstacle:
            raise BitfoldError(f"export.formats: cannot write {name}: {obstacle}")


def _alternatives(layout: Layout) -> str:
    packs = layout.packs_experts or not layout.experts
    return f"{'compressed-tensors, ' * packs}dense or bitfold"


def _types(name: str, plan: dict[str, Scheme]) -> str | None:
    for scheme in plan.values():
        if scheme.type and name not in (takers := TYPES[scheme.type].exports):
            return f"it has no type {scheme.type}. Use {', '.join(takers)}, dense or bitfold."
    return None


def note_vllm(
    layout: Layout, plan: dict[str, Scheme], activations: Activations | None, budget: Budget | None
) -> None:
    """Say before the work what vLLM will make of a compressed-tensors file."""
    narrowest = {name: own[0] for name, own in budget.options.items()} if budget else {}
    routers = [own.name for own in layout.uncovered if own.role == "router"]
    linear = [*layout.layers, *routers, layout.head.name]
    for own in plan | narrowest, plan:
        verdict = vllm.judge(quantization_config(layout, own, activations, linear), layout)
        if verdict.obstacles:
            break
    # Cautions about widths must wait until those are allotted.
    for sentence in verdict.sentences() if verdict.obstacles or not budget else ():
        notice(f"compressed-tensors: {sentence}")


def _peft(params: Params) -> str | None:
    if params.train.method not in ("lora", "qlora"):
        return f"it needs train.method lora or qlora, not {params.train.method}"
    if params.train.parts:
        return "an adapter cannot hold what train.also trains. Set train.also: null."
    return None


def _compressed_tensors(
    params: Params, layout: Layout, plan: dict[str, Scheme], activations: Activations | None
) -> str | None:
    instead = "export.formats: [bitfold] holds any setting."
    if layout.experts and (plan or activations):
        scheme = plan.get(next(iter(layout.experts)))
        if not layout.packs_experts:
            others = f"{'' if layout.gguf_obstacle else 'gguf, '}dense or bitfold"
            return f"transformers reads no packed experts for {layout.model_type}. Use {others}."
        if not scheme:
            return f"transformers would expect the experts to be packed too. {instead}"
        if not scheme.symmetric:
            return f"transformers drops the zero points of experts. Set quant.symmetric. {instead}"
    floats = {scheme.label for scheme in plan.values() if scheme.is_float}
    if floats and layout.unpacks_on_load:
        return f"transformers cannot run {some(sorted(floats))} in {layout.model_type}. {instead}"
    if needs_bfloat16(plan.values()) and (rest := sorted(n for n in plan if not plan[n].is_float)):
        return (
            f"beside FP4, transformers would round {some(rest)} to bfloat16. Give those type "
            f"FP8, or 16 bits. {instead}"
        )
    if any(plan[name].type == "NVFP4" for name in plan.keys() & layout.experts):
        return f"transformers drops the global scales of experts in NVFP4. {instead}"
    if params.quant.has_budget and layout.unpacks_on_load:
        budget = "quant.max_mb" if params.quant.max_mb else "quant.target_bits"
        return (
            f"it packs only one width for {layout.model_type}, so the file would break "
            f"{budget}. {instead}"
        )
    if not activations:
        return None
    if layout.unpacks_on_load:
        return f"its reader does not quantize the activations of {layout.model_type}. {instead}"
    if activations.query_bits not in (None, activations.kv_bits):
        return (
            "it gives queries, keys and values one width. Set quant.queries: false, or make "
            f"quant.act_bits and quant.kv_bits equal. {instead}"
        )
    if activations.kv_bits and not activations.float_cache and activations.range != "dynamic":
        return f"its static KV ranges have no zero point. Set quant.act_range: dynamic. {instead}"
    return None


def _gguf(layout: Layout, plan: dict[str, Scheme]) -> str | None:
    targets = layout.targets
    if routers := [name for name in plan if targets[name].role == "router"]:
        return f"llama.cpp reads {some(routers)} in float32"
    if narrow := [name for name in plan if targets[name].columns % GGUF_BLOCK]:
        return (
            f"its blocks of {GGUF_BLOCK} do not divide the rows of {some(narrow)}. "
            "Leave those in float with quant.layers."
        )
    for scheme in (own for own in plan.values() if not own.type):
        if isinstance(scheme.group_size, int) and scheme.group_size % GGUF_BLOCK:
            return f"its blocks are wider. Set quant.group_size to a multiple of {GGUF_BLOCK}."
        if scheme.symmetric_width > 8:
            return "it has no asymmetric 8-bit type. Set quant.symmetric: true."
    return None


def check_gguf_is_smaller(params: Params, layout: Layout, plan: dict[str, Scheme]) -> None:
    """Where GGUF is what ships, fewer bits must not give a worse file of the same size."""
    quant, targets = params.quant, layout.targets
    widened = {
        name: scheme
        for name, scheme in plan.items()
        if not scheme.type
        and (scheme.bits < 4 or quant.target_bits)
        and scheme.ggml_type(targets[name].columns) not in ("Q1_0", "TQ1_0")
    }
    if not widened:
        return
    bits = quant.target_bits or min(scheme.bits for scheme in widened.values())
    fitting = types_near(bits, math.gcd(*(targets[name].columns for name in widened)))
    raise BitfoldError(
        f"export.formats: GGUF would store {bits:g} bits in 4 or more, so the file would be no "
        f"smaller. The nearest types that fit these rows are {', '.join(fitting)}: set quant.type "
        "to one, or set quant.max_mb. For a widened copy, list gguf after another format."
    )


def stacked_with(formats: Sequence[ExportFormat], layout: Layout) -> dict[str, tuple[str, ...]]:
    """For each expert's layer, all that these formats store with the same scheme."""
    groups: dict[object, list[str]] = {}
    for name, target in layout.experts.items():
        if "compressed-tensors" in formats:
            groups.setdefault(None, []).append(name)
        elif "gguf" in formats:
            groups.setdefault((target.stacked_in, target.role), []).append(name)
    return {name: own for own in map(tuple, groups.values()) for name in own}


def check_stacks(formats: Sequence[ExportFormat], layout: Layout, plan: dict[str, Scheme]) -> None:
    for name in formats:
        for names in dict.fromkeys(stacked_with([name], layout).values()):
            if len({plan.get(own) for own in names}) > 1:
                raise BitfoldError(
                    f"export.formats: cannot write {name}: it has one scheme for {some(names, 2)}, "
                    "and quant.layers gives them several"
                )

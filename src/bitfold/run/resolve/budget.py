"""What `quant.target_bits` and `quant.max_mb` leave to allot, and among which schemes."""

import math
from dataclasses import replace
from decimal import Decimal

from bitfold.config.jobs import Activations, Budget, Unit
from bitfold.config.layout import Layout, Outline
from bitfold.config.params import NARROWEST_ALLOTTED, WIDEST_ALLOTTED, Params
from bitfold.console import notice
from bitfold.errors import BitfoldError
from bitfold.export.rules import check_stacks, stacked_with
from bitfold.export.sizes import SAFETENSORS_PREAMBLE, FileSizes
from bitfold.formats.scheme import GGML_TYPES, Scheme
from bitfold.run.resolve.plan import Plan, allotted

Offers = dict[tuple[str, ...], dict[Scheme, int]]  # layers that share a scheme, and each one's size
GGUF_TENSOR_ENTRY = 64  # bytes of the header, for a head that training unties


def _budget(offers: Offers, total: int) -> Budget:
    schemes = list(dict.fromkeys(scheme for own in offers.values() for scheme in own))
    units = [
        Unit(layers=list(names), sizes=[(schemes.index(s), size) for s, size in own.items()])
        for names, own in offers.items()
    ]
    return Budget(schemes=schemes, units=units, total=total)


def _widths(scheme: Scheme, widest: int) -> list[Scheme]:
    return [replace(scheme, bits=bits) for bits in range(NARROWEST_ALLOTTED, widest + 1)]


def _units(
    params: Params, layout: Layout, plan: Plan, free: list[str], fuses: bool
) -> list[tuple[str, ...]]:
    """Layers that get one scheme: a stack of experts, or those that a server `fuses`."""
    check_stacks(params.export.formats, layout, {name: plan[name] for name in free})
    stacks, targets = stacked_with(params.export.formats, layout), layout.targets

    def unit(name: str) -> tuple[str, ...]:
        fused = targets[name].fused_with if fuses else []
        return tuple(n for n in fused or [name] if n in free and plan[n] == plan[name])

    return list(dict.fromkeys(stacks.get(name) or unit(name) for name in free))


def bit_budget(params: Params, layout: Layout, plan: Plan) -> Budget:
    """The mean is over the quantized layers of the blocks, those with a rule's width included."""
    mean = params.quant.target_bits or 0
    sizes = {name: target.size for name, target in layout.layers.items() if name in plan}
    if not (free := allotted(params.quant, layout, sizes)):
        raise BitfoldError("quant.target_bits has nothing to allot: quant.layers sets every width")
    fixed = sum(plan[name].bits * size for name, size in sizes.items() if name not in free)
    least = (fixed + NARROWEST_ALLOTTED * sum(sizes[name] for name in free)) / sum(sizes.values())
    if least > mean:
        raise BitfoldError(
            f"quant.target_bits is {mean:g}, but with the widths in quant.layers the "
            f"mean is at least {least:.3f}"
        )
    # A continued run keeps its widths, and a calibration of format 1 has them layer by layer.
    units = _units(params, layout, plan, free, fuses=not params.train.start_from)
    offers: Offers = {
        names: {
            own: own.width * sum(sizes[name] for name in names)
            for own in _widths(plan[names[0]], WIDEST_ALLOTTED)
        }
        for names in units
    }
    return _budget(offers, math.floor(mean * sum(sizes.values()) - fixed))


def most_bytes(params: Params) -> int | None:
    """In decimal, where 91.72 is exact."""
    return int(Decimal(str(params.quant.max_mb)) * 10**6) if params.quant.max_mb else None


def byte_budget(
    params: Params,
    layout: Layout,
    outline: Outline,
    plan: Plan,
    activations: Activations | None,
    tied: bool,
) -> Budget:
    first, limit = params.export.formats[0], most_bytes(params) or 0
    assert first == "gguf" or first == "compressed-tensors"
    sizes, targets = FileSizes(first, limit, activations), layout.targets
    if not (free := allotted(params.quant, layout, plan)):
        raise BitfoldError("quant.max_mb has nothing to allot: quant.layers sets every layer")

    def schemes(name: str) -> list[Scheme]:
        if first != "gguf":
            return _widths(plan[name], plan[name].width)
        fitting = (
            own for own, kind in GGML_TYPES.items() if not targets[name].columns % kind.block
        )
        moves_codes = params.train.moves_codes and name in layout.layers
        return [s for s in map(Scheme.named, fitting) if not (s.has_codebook and moves_codes)]

    offers: Offers = {
        names: {s: sum(sizes.quantized(targets[n], s) for n in names) for s in schemes(names[0])}
        for names in _units(params, layout, plan, free, fuses=first != "gguf")
    }
    fixed = sum(sizes.quantized(targets[n], scheme) for n, scheme in plan.items() if n not in free)
    fixed += _float_bytes(params, layout, outline, plan, activations, tied, sizes)
    least, most = (fixed + sum(end(own.values()) for own in offers.values()) for end in (min, max))
    if least > limit:
        raise BitfoldError(
            f"quant.max_mb is {params.quant.max_mb:g}, but as {first} this model takes at least "
            f"{math.ceil(least / 1e4) / 100:.2f} MB"
        )
    if most < 0.99 * limit:
        notice(f"quant.max_mb cannot be filled: the widest types take {most / 1e6:.2f} MB")
    return _budget(offers, limit - fixed)


def _float_bytes(
    params: Params,
    layout: Layout,
    outline: Outline,
    plan: Plan,
    activations: Activations | None,
    tied: bool,
    sizes: FileSizes,
) -> int:
    """Those of the header, and of all that is not quantized."""
    shapes, train = dict(outline.shapes), params.train
    total = outline.gguf_header if sizes.format == "gguf" else SAFETENSORS_PREAMBLE
    if layout.tied and not tied:
        shapes[layout.head.parameter] = [layout.head.rows, layout.head.columns]
        total += GGUF_TENSOR_ENTRY
    if activations and activations.observes:
        for name in activations.inputs:
            total += sum(
                sizes.floats(f"{name}.input_{end}", [1], 4) for end in ("scale", "zero_point")
            )
        total += sum(2 * sizes.floats(f"{name}.k_scale", [1], 4) for name in activations.attention)
    total += sum(sizes.floats(key, *stored) for key, stored in layout.carried.items())
    changes_matrices = train.traits.trains and not train.traits.rounds
    routers = {
        t.parameter for t in (*layout.layers.values(), *layout.uncovered) if t.role == "router"
    }
    for key, shape in shapes.items():
        if (name := key.removesuffix(".weight")) not in plan:
            # What training may change is no longer exact in 16 bits.
            wide = (
                train.trains_anything
                if len(shape) < 2
                else changes_matrices and name in layout.layers
            )
            wide = wide or key in layout.wide
            wide = wide or (sizes.format == "gguf" and (len(shape) < 2 or key in routers))
            total += sizes.floats(key, shape, 4 if wide or layout.dtype == "float32" else 2)
    return total

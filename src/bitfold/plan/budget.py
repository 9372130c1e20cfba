"""The budgets of `quant.target_bits` and `quant.max_mb`: their totals, and each layer's choices."""

import math
from dataclasses import replace

from bitfold.config.layout import Layout, Outline
from bitfold.config.params import FEWEST_ALLOCATED_BITS, MOST_ALLOCATED_BITS, Params
from bitfold.config.solver import Budget, Unit
from bitfold.console import notice
from bitfold.errors import BitfoldError, some
from bitfold.export.exporter import Contents, SizedExporter
from bitfold.export.gguf import running
from bitfold.export.table import exporter, shared_schemes, widest_blocks
from bitfold.formats.scheme import TYPES, Scheme
from bitfold.plan.schemes import allocated_layers, choose_schemes

Choices = dict[tuple[str, ...], dict[Scheme, int]]  # layers that share a scheme: their size in each
HEAD_ENTRY = 64  # bytes of the header, for a head that training unties
USUAL_CONTEXT = 8192  # tokens, under quant.fit_gb


def bit_budget(contents: Contents) -> Budget:
    """The mean is over the quantized layers of the blocks, those with a rule's bits included."""
    params, layout, schemes = contents.params, contents.layout, contents.schemes
    mean = params.quant.target_bits or 0
    sizes = {name: target.size for name, target in layout.layers.items() if name in schemes}
    if not (free := allocated_layers(params.quant, layout, sizes)):
        raise BitfoldError("quant.target_bits has nothing to allocate: quant.layers sets all bits")
    fixed = sum(schemes[name].bits * size for name, size in sizes.items() if name not in free)
    least = (fixed + FEWEST_ALLOCATED_BITS * sum(sizes[n] for n in free)) / sum(sizes.values())
    if least > mean:
        raise BitfoldError(
            f"quant.target_bits is {mean:g}, but with the bits in quant.layers the "
            f"mean is at least {least:.3f}"
        )
    # A continued run keeps its bits, and a calibration of format 1 has them layer by layer.
    choices = {
        names: {
            scheme: scheme.width * sum(sizes[name] for name in names)
            for scheme in _up_to(schemes[names[0]], MOST_ALLOCATED_BITS)
        }
        for names in _units(contents, free, fuses=not params.train.start_from)
    }
    return _budget(choices, math.floor(mean * sum(sizes.values()) - fixed))


def needs_outline(params: Params) -> bool:
    return params.quant.has_size or _takes_default_size(params)


def _takes_default_size(params: Params) -> bool:
    """Return whether nothing says how to round, and the first export has a usual size."""
    quant, formats = params.quant, list(map(exporter, params.export.formats))
    if quant.model_dump(exclude_defaults=True).keys() - {"layers"} or not formats:
        return False
    if not all(rule.bits or rule.type for rule in quant.layers):
        return False
    types = formats[0].budget_types if isinstance(formats[0], SizedExporter) else ()
    return bool(types) and all(kind in other.types for kind in types for other in formats)


def with_size(params: Params, layout: Layout, outline: Outline, tied: bool) -> Params:
    """Settle `quant.max_mb`: as given, by the memory to fit, or as a usual mix of types has it."""

    def sized_to(size: float) -> Params:
        quant = params.quant.model_copy(update={"max_mb": math.ceil(size / 100) / 1e4})
        return params.model_copy(update={"quant": quant})

    quant, sized = params.quant, exporter(params.export.formats[0])
    assert isinstance(sized, SizedExporter)
    if quant.max_mb:
        return params
    if quant.fit_gb:
        besides = running_bytes(params, layout, outline)
        return sized_to(max(quant.fit_gb * 1e9 - sum(besides.values()) - 100, 1))
    schemes = choose_schemes(sized_to(1e6), layout, tied)
    if not (free := allocated_layers(quant, layout, schemes)):
        return sized_to(1e6) if quant.preset else params
    free += [table.name for table in layout.tables if layout.embeddings.name in free]
    types = sized.usual_types(params, layout, tied)
    schemes |= {name: Scheme.named(types[name]) for name in free}
    # A header's offsets have as many digits as the file's size.
    contents = Contents(sized_to(4 * layout.weights), layout, schemes)
    total = sum(sized.quantized_bytes(contents, layout.targets[n], s) for n, s in schemes.items())
    return sized_to(total + _unquantized_bytes(sized, contents, outline, tied))


def fit_context(params: Params, layout: Layout) -> int:
    asked, most = params.quant.fit_context, layout.max_positions
    if asked and most and asked > most:
        raise BitfoldError(f"quant.fit_context is {asked}, but the model has {most} positions")
    return asked or min(USUAL_CONTEXT, most or USUAL_CONTEXT)


def running_bytes(params: Params, layout: Layout, outline: Outline) -> dict[str, int]:
    """Return what llama.cpp allocates besides the weights, at the context of `quant.fit_gb`."""
    return running.running_bytes(outline, layout.head.rows, fit_context(params, layout))


def byte_budget(contents: Contents, outline: Outline, tied: bool) -> Budget:
    """The size is that of the weights' file in the first export."""
    params, layout, schemes = contents.params, contents.layout, contents.schemes
    first, limit, targets = params.export.formats[0], params.quant.max_bytes or 0, layout.targets
    sized = exporter(first)
    assert isinstance(sized, SizedExporter)
    if not (free := allocated_layers(params.quant, layout, schemes)):
        raise BitfoldError("quant.max_mb has nothing to allocate: quant.layers sets every layer")

    widths = widest_blocks(params.export.formats, layout)

    def allowed(name: str) -> list[Scheme]:
        if not sized.budget_types:
            return _up_to(schemes[name], schemes[name].width)
        moves_codes = params.train.moves_codes and name in layout.layers
        exact = [kind for kind in [targets[name].source_type] if kind and kind in sized.types]
        return [
            Scheme.named(kind)
            for kind in (*exact, *sized.choices(params, targets[name]))
            if widths.get(name, targets[name].columns) % TYPES[kind].block == 0
            and not (TYPES[kind].codebook and moves_codes)
        ]

    def size(name: str, scheme: Scheme) -> int:
        return sized.quantized_bytes(contents, targets[name], scheme)

    choices = {
        names: {scheme: sum(size(name, scheme) for name in names) for scheme in allowed(names[0])}
        for names in _units(contents, free, sized.fuses_layers)
    }
    fixed = sum(size(name, schemes[name]) for name in schemes.keys() - free)
    fixed += _unquantized_bytes(sized, contents, outline, tied)
    least = fixed + sum(min(sizes.values()) for sizes in choices.values())
    most = fixed + sum(max(sizes.values()) for sizes in choices.values())
    if least > limit:
        raise _too_small(contents, outline, least)
    if most < 0.99 * limit and not params.quant.preset:
        key = "quant.fit_gb" if params.quant.fit_gb else "quant.max_mb"
        notice(f"{key} cannot be filled: the widest types take {most / 1e6:.2f} MB")
    return _budget(choices, limit - fixed)


def file_bytes(contents: Contents, outline: Outline, tied: bool, budget: Budget | None) -> int:
    """Return the size of the first export's weights, as it is expected before the work."""
    params, targets, schemes = contents.params, contents.layout.targets, contents.schemes
    sized, mean = exporter(params.export.formats[0]), params.quant.target_bits
    assert isinstance(sized, SizedExporter)
    if budget and params.quant.max_bytes:
        most = sum(max(size for _, size in unit.sizes) for unit in budget.units)
        return params.quant.max_bytes - max(budget.total - most, 0)
    total = sum(sized.quantized_bytes(contents, targets[name], s) for name, s in schemes.items())
    if mean:
        in_blocks = (name for name in schemes if targets[name].block)
        total -= round(sum((schemes[n].bits - mean) * targets[n].size for n in in_blocks) / 8)
    return total + _unquantized_bytes(sized, contents, outline, tied)


def _too_small(contents: Contents, outline: Outline, least: int) -> BitfoldError:
    params, layout, quant = contents.params, contents.layout, contents.params.quant
    takes = f"as {params.export.formats[0]} this model takes at least"
    takes += f" {math.ceil(least / 1e4) / 100:.2f} MB"
    if quant.fit_gb:
        besides = sum(running_bytes(params, layout, outline).values())
        return BitfoldError(
            f"quant.fit_gb is {quant.fit_gb:g}, but {takes}, and llama.cpp {besides / 1e6:.0f} MB "
            f"more for {fit_context(params, layout)} tokens. Lower quant.fit_context (--context), "
            "or give it more memory."
        )
    if quant.preset:
        return BitfoldError(f"quant.preset {quant.preset} is {quant.max_mb:g} MB, but {takes}")
    return BitfoldError(f"quant.max_mb is {quant.max_mb:g}, but {takes}")


def _unquantized_bytes(
    sized: SizedExporter, contents: Contents, outline: Outline, tied: bool
) -> int:
    layout, train, shapes = contents.layout, contents.params.train, dict(outline.shapes)
    total = outline.header_bytes + sized.activation_bytes(contents)
    total += sized.shard_bytes(contents.params.quant.max_bytes or 0)
    total += sum(sized.float_bytes(contents, k, *stored) for k, stored in layout.carried.items())
    if layout.tied and not tied:
        shapes[layout.head.parameter] = [layout.head.rows, layout.head.columns]
        total += HEAD_ENTRY
    trains_matrices = train.traits.trains and not train.traits.rounds
    for key, shape in shapes.items():
        if (name := key.removesuffix(".weight")) in contents.schemes:
            continue
        # What training may change is no longer exact in 16 bits.
        if len(shape) < 2:
            trains = train.trains_anything
        else:
            trains = bool(trains_matrices) and name in layout.layers
        in_float32 = trains or key in layout.wide or layout.dtype == "float32"
        total += sized.float_bytes(contents, key, shape, 4 if in_float32 else 2)
    return total


def _units(contents: Contents, free: list[str], fuses: bool) -> list[tuple[str, ...]]:
    """Return the sets of layers that get one scheme: those that a file merges, and fused layers."""
    schemes, targets, is_free = contents.schemes, contents.layout.targets, set(free).__contains__
    stacks = shared_schemes(contents.params.export.formats, contents.layout)
    if split := [names for names in stacks if 0 < sum(map(is_free, names)) < len(names)]:
        raise BitfoldError(
            f"export.formats: a file has one scheme for {some(split[0], 2)}, and quant.layers "
            "takes only some of them out of the budget"
        )
    stack_of = {name: names for names in stacks for name in names}

    def unit(name: str) -> tuple[str, ...]:
        fused = targets[name].fused_with if fuses else []
        return tuple(n for n in fused or [name] if is_free(n) and schemes[n] == schemes[name])

    return list(dict.fromkeys(stack_of.get(name) or unit(name) for name in free))


def _up_to(scheme: Scheme, most_bits: int) -> list[Scheme]:
    return [replace(scheme, bits=bits) for bits in range(FEWEST_ALLOCATED_BITS, most_bits + 1)]


def _budget(choices: Choices, total: int) -> Budget:
    schemes = list(dict.fromkeys(scheme for sizes in choices.values() for scheme in sizes))
    units = [
        Unit(layers=list(names), sizes=[(schemes.index(s), size) for s, size in sizes.items()])
        for names, sizes in choices.items()
    ]
    return Budget(schemes=schemes, units=units, total=total)

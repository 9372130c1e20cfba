"""Finding an exporter by its name, and refusing what it cannot hold. No torch import."""

from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING

from bitfold.config.layout import Layout
from bitfold.config.params import EXPORTS
from bitfold.errors import BitfoldError, some
from bitfold.export.exporter import Contents, Exporter

if TYPE_CHECKING:
    from bitfold.checkpoint.standalone import Standalone


def exporter(name: str) -> Exporter:
    module, _, kind = EXPORTS[name].rpartition(".")
    instance: Exporter = getattr(import_module(f"{__package__}.{module}"), kind)()
    return instance


def obstacles(final: "Standalone") -> dict[str, str]:
    """Return, for each export that cannot hold this model in any form, the reason."""
    return {name: reason for name in EXPORTS if (reason := exporter(name).inspect(final))}


def check_formats(formats: Sequence[str], contents: Contents) -> None:
    for name in formats:
        if obstacle := _obstacle(name, contents):
            others = [o for o in EXPORTS if not (exporter(o).is_adapter or _obstacle(o, contents))]
            raise BitfoldError(
                f"export.formats: cannot write {name}: {obstacle}. "
                f"Formats that can hold this run: {', '.join(others)}."
            )


def _obstacle(name: str, contents: Contents) -> str | None:
    chosen, schemes = exporter(name), contents.schemes
    if obstacle := contents.layout.obstacles.get(name):
        return obstacle
    if contents.activations and not (chosen.holds_activations or chosen.is_adapter):
        return (
            "it has no way to say that activations are quantized, so it would not be the model "
            "that was measured"
        )
    for scheme in schemes.values():
        if scheme.type and scheme.type not in chosen.types:
            return f"it has no type {scheme.type}"
    for names in expert_stacks([name], contents.layout):
        if len({schemes.get(layer) for layer in names}) > 1:
            return f"it has one scheme for {some(names, 2)}, and quant.layers gives them several"
    return chosen.obstacle(contents)


def expert_stacks(formats: Sequence[str], layout: Layout) -> list[tuple[str, ...]]:
    """Return the sets of experts' layers that must have one scheme, in the strictest format."""
    by_format = []
    for chosen in map(exporter, formats):
        stacks: dict[object, list[str]] = {}
        for name, target in layout.experts.items():
            if (key := chosen.expert_stack(target)) is not None:
                stacks.setdefault(key, []).append(name)
        if stacks:
            by_format.append(list(map(tuple, stacks.values())))
    return min(by_format, key=len, default=[])

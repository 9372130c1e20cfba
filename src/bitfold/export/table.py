"""Finding an exporter by its name, and refusing what it cannot hold. No torch import."""

from collections.abc import Sequence
from importlib import import_module
from itertools import chain
from typing import TYPE_CHECKING

from bitfold.config.layout import Layout, Storage
from bitfold.config.params import EXPORTS, ExportParams
from bitfold.errors import BitfoldError, some
from bitfold.export.exporter import Contents, Exporter

if TYPE_CHECKING:
    from bitfold.checkpoint.standalone import Standalone


def exporter(name: str) -> Exporter:
    module, _, kind = EXPORTS[name].rpartition(".")
    instance: Exporter = getattr(import_module(f"{__package__}.{module}"), kind)()
    return instance


def inspect(final: "Standalone", settings: ExportParams) -> dict[str, Storage]:
    return {name: exporter(name).inspect(final, settings) for name in EXPORTS}


def storages(formats: Sequence[str], layout: Layout) -> list[Storage]:
    return [layout.storage[name] for name in formats if name in layout.storage]


def widest_blocks(formats: Sequence[str], layout: Layout) -> dict[str, int]:
    """Return the layers that these formats cannot hold in every type. See `Storage`."""
    return {n: block for s in storages(formats, layout) for n, block in s.widest_blocks.items()}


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
    for storage in storages([name], contents.layout):
        if storage.obstacle:
            return storage.obstacle + chosen.way_around(contents.params)
    if contents.activations and not (chosen.holds_activations or chosen.is_adapter):
        return (
            "it has no way to say that activations are quantized, so it would not be the model "
            "that was measured"
        )
    for scheme in schemes.values():
        if scheme.type and scheme.type not in chosen.types:
            return f"it has no type {scheme.type}"
    for names in shared_schemes([name], contents.layout):
        if len({schemes.get(layer) for layer in names}) > 1:
            return f"it has one scheme for {some(names, 2)}, and quant.layers gives them several"
    return chosen.obstacle(contents)


def shared_schemes(formats: Sequence[str], layout: Layout) -> list[tuple[str, ...]]:
    """Return the sets of layers that must have one scheme. Sets that overlap are joined."""
    set_of: dict[str, tuple[str, ...]] = {}
    for names in (names for name in formats for names in exporter(name).shared_schemes(layout)):
        earlier = {id(found): found for name in names if (found := set_of.get(name))}
        joined = tuple(dict.fromkeys(chain(*earlier.values(), names)))
        set_of |= dict.fromkeys(joined, joined)
    return list({id(names): names for names in set_of.values()}.values())

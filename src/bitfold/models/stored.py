"""Where each of a model's tensors is in its files, by transformers' own table of conversions."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from bitfold.files import read_json
from bitfold.models.experts import PROJECTIONS, fused_parameters
from bitfold.models.graph import Model
from bitfold.models.lazy import OnDisk

STACKING = [(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)]


def stored_tensors(folder: Path) -> dict[str, OnDisk]:
    index, files = folder / "model.safetensors.index.json", [folder / "model.safetensors"]
    if not files[0].is_file():
        names = read_json(index)["weight_map"].values() if index.is_file() else ()
        files = [folder / name for name in sorted(set(names))]
    stored: dict[str, OnDisk] = {}
    for file in files:
        with safe_open(file, "pt") as tensors:
            stored |= {key: OnDisk(file.absolute(), key) for key in tensors.keys()}  # noqa: SIM118
    return stored


def _stacked_names(converter: Any) -> dict[str, str]:
    """If it only stacks experts: its pattern for each of their projections."""
    steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
    target = re.search(r"experts\W+(\w+)\W*$", converter.target_patterns[0])
    names = PROJECTIONS.get(target[1], ()) if target and steps in STACKING else ()
    patterns = converter.source_patterns
    return dict(zip(names, patterns, strict=True)) if len(names) == len(patterns) else {}


def expert_names(model: Model) -> dict[str, str]:
    """What the family's files call each projection, if they hold a matrix for each expert."""
    return {
        name: re.findall(r"\w+", pattern)[-2]
        for converter in get_model_conversion_mapping(model)
        if isinstance(converter, WeightConverter)
        for name, pattern in _stacked_names(converter).items()
    }


def locate(outline: Model, stored: dict[str, OnDisk]) -> tuple[dict[str, OnDisk], list[Any]]:
    """The tensors that the files hold as they are used, by their names with the experts split.

    Also returns the conversions that these files need, which saving must reverse.
    """
    conversions = get_model_conversion_mapping(outline)
    renamings = [own for own in conversions if isinstance(own, WeightRenaming)]
    converters = [own for own in conversions if isinstance(own, WeightConverter)]
    stacked = {p: name for own in converters for name, p in _stacked_names(own).items()}
    state, fused, found = outline.state_dict(), fused_parameters(outline), {}
    rename = partial(
        rename_source_key, base_model_prefix=outline.base_model_prefix, meta_state_dict=state
    )
    for key, source in stored.items():
        name, pattern = rename(key, renamings, converters)
        if name not in state:
            name, pattern = rename(key, [], [])
        if name in fused and pattern in stacked:
            expert = re.findall(r"\.(\d+)\.", key)[-1]
            found[f"{fused[name].module}.{expert}.{stacked[pattern]}.weight"] = source
        elif name in fused and not pattern:
            for piece in fused[name].keys():  # noqa: SIM118
                found[piece] = replace(source, part=partial(fused[name].piece, piece))
        elif name in state and not pattern:
            found[name] = source
    return found, [own for own in conversions if own.was_used()]

"""Where each of a model's tensors is in its files, by transformers' own table of conversions."""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from bitfold.errors import BitfoldError, first_line, some
from bitfold.files import read_json
from bitfold.models.experts import PROJECTIONS, fused_parameters, has_sequential_experts
from bitfold.models.graph import Model
from bitfold.models.quantized import decoded
from bitfold.tensorfile import OnDisk, Unread, tensors_in

STACKING = [(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)]


def stored_tensors(folder: Path) -> dict[str, OnDisk]:
    index = folder / "model.safetensors.index.json"
    files = [folder / "model.safetensors"]
    if not files[0].is_file():
        try:
            names = read_json(index)["weight_map"].values() if index.is_file() else ()
        except (ValueError, KeyError) as error:
            raise BitfoldError(f"model.name: {index} is damaged ({first_line(error)})") from None
        files = [folder / name for name in sorted(set(names))]
    stored: dict[str, OnDisk] = {}
    for file in files:
        try:
            tensors = tensors_in(file)
        except (SafetensorError, FileNotFoundError) as error:
            raise BitfoldError(
                f"model.name: {file} is missing, damaged or cut short ({first_line(error)}). "
                "Copy or download it again."
            ) from None
        if twice := sorted(stored.keys() & tensors.keys()):
            raise BitfoldError(f"model.name: {file} and another shard both hold {some(twice)}")
        stored |= tensors
    return stored


def source_tensors(folder: Path) -> dict[str, Unread]:
    """Return the tensors of a source, as floats even if it is stored quantized."""
    return decoded(folder, stored_tensors(folder))


def _stacked_names(converter: Any) -> dict[str, str]:
    """Return a converter's source pattern for each projection, if it only stacks experts."""
    steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
    target = re.search(r"experts\W+(\w+)\W*$", converter.target_patterns[0])
    names = PROJECTIONS.get(target[1], ()) if target and steps in STACKING else ()
    patterns = converter.source_patterns
    return dict(zip(names, patterns, strict=True)) if len(names) == len(patterns) else {}


def expert_names(model: Model) -> dict[str, str]:
    """Return each projection's name in the family's files, if they store experts one by one."""
    if has_sequential_experts(model):
        return {name: name for name in ("gate_proj", "up_proj", "down_proj")}
    return {
        name: re.findall(r"\w+", pattern)[-2]
        for converter in get_model_conversion_mapping(model)
        if isinstance(converter, WeightConverter)
        for name, pattern in _stacked_names(converter).items()
    }


@dataclass(frozen=True)
class Place:
    """Where a stored tensor goes in the model. One expert's matrix has its split name."""

    name: str
    shape: tuple[int, ...] | None  # None if transformers converts it as it loads
    is_float: bool


class StoredNames:
    """Maps the keys in a model's files to their places in the model."""

    def __init__(self, outline: Model) -> None:
        self._conversions = get_model_conversion_mapping(outline)
        self._renamings = [rule for rule in self._conversions if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in self._conversions if isinstance(rule, WeightConverter)]
        self._stacked = {p: n for rule in self._converters for n, p in _stacked_names(rule).items()}
        self._state = outline.state_dict()
        self._fused = fused_parameters(outline)
        self._pieces = {name: fused.split(self._state[name]) for name, fused in self._fused.items()}
        self._prefix = outline.base_model_prefix

    def place(self, key: str) -> Place | None:
        rename = partial(
            rename_source_key, base_model_prefix=self._prefix, meta_state_dict=self._state
        )
        name, pattern = rename(key, self._renamings, self._converters)
        if name not in self._state:
            name, pattern = rename(key, [], [])
        if (slot := self._state.get(name)) is None:
            return None
        if name in self._fused and pattern in self._stacked:
            expert = re.findall(r"\.(\d+)\.", key)[-1]
            piece = f"{self._fused[name].module}.{expert}.{self._stacked[pattern]}.weight"
            slot = self._pieces[name].get(piece)
            return None if slot is None else Place(piece, tuple(slot.shape), True)
        return Place(name, None if pattern else tuple(slot.shape), slot.is_floating_point())

    def used_conversions(self) -> list[Any]:
        """Return the conversions that `place` has needed so far. Saving must reverse them."""
        return [rule for rule in self._conversions if rule.was_used()]


def locate(
    outline: Model, stored: dict[str, Unread]
) -> tuple[dict[str, Unread], dict[str, list[str]], list[Any]]:
    """Return the stored tensors that need no conversion, by their names in the split model.

    Also return the keys that each parameter is stored under, and the conversions that these files
    need, which saving must reverse.
    """
    names = StoredNames(outline)
    fused = fused_parameters(outline)
    located: dict[str, Unread] = {}
    wholes = {piece: name for name, whole in fused.items() for piece in whole.keys()}  # noqa: SIM118
    keys: dict[str, list[str]] = {}
    for key, source in stored.items():
        if not (place := names.place(key)) or place.shape is None:
            continue
        keys.setdefault(wholes.get(place.name, place.name), []).append(key)
        if whole := fused.get(place.name):
            located |= whole.unread_pieces(source)
        else:
            located[place.name] = source
    return located, keys, names.used_conversions()

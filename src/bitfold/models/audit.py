"""Accounting for every tensor in a source's files, before any work.

A tensor is part of the model, or is carried into the export unchanged, or is a constant that every
runtime works out for itself. Any other is refused by name.
"""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from bitfold.config.jobs import ModelRef
from bitfold.errors import BitfoldError, some
from bitfold.models.experts import fused_parameters
from bitfold.models.graph import Model
from bitfold.models.hub import model_folder, weight_files
from bitfold.models.load import model_outline
from bitfold.models.stored import StoredNames, source_tensors
from bitfold.tensorfile import AnyTensor, Computed, loaded

# Older files hold rotary frequencies, positions and causal masks.
CONSTANTS = re.compile(r"(^|\.)(inv_freq|position_ids|masked_bias|(attn|attention)\.bias)$")
# Layers that predict further tokens, for speculative decoding. transformers does not build them.
DRAFT_LAYERS = re.compile(r"(^|\.)mtp[._]")
DRAFT_COUNTS = "num_nextn_predict_layers", "num_mtp_layers"  # of blocks that follow the last one
BOUNDS = re.compile(r"\.(in|out)put_(min|max)$")  # of Gemma 4's clipping. Infinity means none.
FLOAT16_MAX = torch.finfo(torch.float16).max


class SourceFiles:
    """The tensors in a source model's files, each matched with its place in the model."""

    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        self._folder = folder
        self._outline = model_outline(folder, trust_remote_code)
        self._tensors: dict[str, AnyTensor] = dict(source_tensors(folder))
        if not self._tensors:
            for file in weight_files(folder):
                self._tensors |= _read_pickle(file)
        names = StoredNames(self._outline)
        self._places = {key: names.place(key) for key in self._tensors}

    def _unread(self) -> list[str]:
        """Return the keys of the tensors that have no place in the model and are not constants."""
        return [k for k, place in self._places.items() if not place and not CONSTANTS.search(k)]

    def carried(self) -> dict[str, AnyTensor]:
        """Return the tensors that belong to the model though transformers does not load them."""
        carried = {k: self._tensors[k] for k in self._unread() if _is_carried(k, self._outline)}
        for key, tensor in carried.items():
            if isinstance(tensor, Computed):  # No export could say how it was quantized.
                carried[key] = Computed(tensor.shape, torch.bfloat16, Tensor.bfloat16, (tensor,))
        return carried

    def check_names(self) -> None:
        """Refuse files that hold more or other tensors than config.json describes."""
        if strays := [key for key in self._unread() if not _is_carried(key, self._outline)]:
            raise self._refusal(f"holds {some(strays)}, for which its config.json has no place")
        places = {key: place for key, place in self._places.items() if place}
        counts = Counter(place.name for place in places.values() if place.shape)
        if duplicates := [key for key, place in places.items() if counts[place.name] > 1]:
            raise self._refusal(f"holds one weight under several names: {some(duplicates)}")
        for key, place in places.items():
            if place.shape and (shape := tuple(self._tensors[key].shape)) != place.shape:
                raise BitfoldError(
                    f"model.name: {key} is {list(shape)} in {self._folder}, but config.json makes "
                    f"it {list(place.shape)}"
                )
        for fused in fused_parameters(self._outline).values():
            pieces = fused.keys()
            if 0 < len(absent := [name for name in pieces if not counts[name]]) < len(pieces):
                raise self._refusal(f"has no weights for {some(self._as_stored(absent))}")

    def _as_stored(self, pieces: Iterable[str]) -> list[str]:
        """Return the names that missing experts would have in the files, judging by the others."""
        keys = {place.name: key for key, place in self._places.items() if place}
        number = re.compile(r"(?<=experts\.)\d+")
        by_pattern = {number.sub("*", name): key for name, key in keys.items()}
        return [
            number.sub(number.findall(name)[0], by_pattern.get(number.sub("*", name), name))
            for name in pieces
        ]

    def check_values(self) -> bool:
        """Refuse values that float32 cannot hold. Return whether all are in float16's range."""
        largest = 0.0
        for key, place in self._places.items():
            if not place or not place.is_float or not self._tensors[key].numel():
                continue
            tensor = loaded(self._tensors[key])
            kind = str(tensor.dtype).removeprefix("torch.")
            if not tensor.is_floating_point():
                raise self._refusal(f"holds {key} as {kind}, where the model has floats")
            if BOUNDS.search(key) and not tensor.isnan().any():
                continue
            low, high = (tensor.float() if tensor.itemsize == 1 else tensor).aminmax()
            if not (low.isfinite() and high.isfinite()):
                raise self._refusal(f"holds NaN or infinity in {key}")
            if tensor.itemsize > 4 and not tensor.float().to(tensor.dtype).equal(tensor):
                raise self._refusal(f"holds {key} as {kind}, and float32 would round it")
            largest = max(largest, -float(low), float(high))
        return largest <= FLOAT16_MAX

    def _refusal(self, problem: str) -> BitfoldError:
        return BitfoldError(f"model.name: {self._folder} {problem}")


def carried_by(ref: ModelRef) -> dict[str, AnyTensor]:
    """Return `SourceFiles.carried`. Without the files of weights, none are known."""
    return {} if ref.weightless else SourceFiles(model_folder(ref), ref.trust_remote_code).carried()


def _read_pickle(file: Path) -> dict[str, Tensor]:
    try:
        return dict(load_state_dict(str(file), weights_only=True))
    except (OSError, RuntimeError, ValueError, EOFError):
        raise BitfoldError(f"model.name: {file} is damaged or cut short. Copy it again.") from None


def _is_carried(key: str, outline: Model) -> bool:
    config = outline.config.get_text_config()
    drafts = max(getattr(config, name, None) or 0 for name in DRAFT_COUNTS)
    block = re.search(r"(?:^|\.)layers\.(\d+)\.", key)
    if drafts and block and 0 <= int(block[1]) - config.num_hidden_layers < drafts:
        return True
    ignored = outline._keys_to_ignore_on_load_unexpected or ()
    return any(re.search(pattern, key) for pattern in (DRAFT_LAYERS, *ignored))

"""Checking a folder by loading it with stock transformers, a few blocks at a time."""

import contextlib
import io
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bitfold.checkpoint.standalone import Standalone
from bitfold.errors import BitfoldError, first_line, some
from bitfold.export.checked import check_carried, weight_error
from bitfold.export.exporter import WEIGHTS_CHECKED_AT_ONCE
from bitfold.export.transformers_folder import without_ranges
from bitfold.layers.product import stock_products
from bitfold.models.experts import split_tensors
from bitfold.models.graph import (
    Model,
    Weights,
    blocks,
    logit_error,
    name_of,
    sample_logits,
)
from bitfold.models.load import load_folder, load_without
from bitfold.models.stored import stored_tensors


def verify_folder(final: Standalone, folder: Path) -> float:
    """Load the folder in float32, in which no product of a code and its scale is rounded."""
    stock = _StockModel(final, folder)
    # compressed-tensors draws progress bars that cannot be turned off.
    with contextlib.redirect_stderr(io.StringIO()), stock_products():
        try:
            logits = stock.check()
        except (AttributeError, KeyError, RuntimeError, ValueError) as error:
            raise BitfoldError(
                f"stock transformers cannot load the export ({first_line(error)}). The trained "
                "model is safe: choose another of export.formats, and only export runs again."
            ) from error
    check_carried(stored_tensors(folder), final)
    # Rounded activations agree only with the same kernels: one that flips moves all later ones.
    with stock_products():
        logit_error(logits, sample_logits(final.model), "the export")
    return max(stock.errors.values())


class _StockModel:
    """A folder as transformers loads it. A large one's blocks are loaded as they are reached."""

    def __init__(self, final: Standalone, folder: Path) -> None:
        self._folder, self._trust, model = folder, final.ref.trust_remote_code, final.model
        self._expected = without_ranges(Weights(model)).unread()
        self._parts = _parts(model)
        tokens = model.get_input_embeddings().num_embeddings
        tables = (n for n, m in model.named_modules() if getattr(m, "num_embeddings", 0) == tokens)
        self._outside = {*tables, name_of(model, model.get_output_embeddings())}
        self._blocks: dict[str, Any] = {}  # of the part in hand
        self._in_hand = contextlib.ExitStack()
        self.errors: dict[str, float] = {}

    def check(self) -> Tensor:
        """Compare every weight, and return the logits of the sample inputs."""
        if len(self._parts) == 1:
            with self._checking(load_folder(self._folder, self._trust)) as model:
                logits = sample_logits(model)
        else:
            names = [name for part in self._parts for name in part]
            with self._in_hand, self._checking(self._load(names)) as model:
                for name in names:
                    model.get_submodule(name).forward = partial(self._run, name)
                logits = sample_logits(model)
                for first, *_ in self._parts:  # Text never reaches a vision tower.
                    keys = (key for key in self._expected if key.startswith(f"{first}."))
                    if first not in self._blocks and any(key not in self.errors for key in keys):
                        self._block(first)
        if absent := [key for key in self._expected if key not in self.errors]:
            raise BitfoldError(f"the export loads back without {some(absent)}")
        return logits

    def _load(self, absent: Iterable[str]) -> Model:
        return load_without(self._folder, self._trust, list(absent))

    def _block(self, name: str) -> Any:
        if name not in self._blocks:
            self._blocks.clear()
            self._in_hand.close()
            (part,) = (part for part in self._parts if name in part)
            others = (other for rest in self._parts if rest is not part for other in rest)
            model = self._load([*others, *self._outside])
            self._in_hand.enter_context(self._checking(model))
            self._blocks = {block: model.get_submodule(block) for block in part}
        return self._blocks[name]

    def _run(self, name: str, *arguments: Any, **options: Any) -> Any:
        return self._block(name)(*arguments, **options)

    def _compare(self, found: Mapping[str, Tensor]) -> None:
        for key in found.keys() & self._expected.keys() - self.errors.keys():
            self.errors[key] = weight_error(found, {key: self._expected[key]})

    @contextlib.contextmanager
    def _checking(self, model: Model) -> Iterator[Model]:
        """Compare the weights of a model, and free them. It can run meanwhile.

        The reader would unpack all layers at the first forward pass. Have it do one at a time.
        """
        for unpacked in (p for p in model.parameters() if p.dtype == torch.bfloat16):
            unpacked.data = unpacked.data.float()  # FP4 experts, whatever type is asked for
        packed = {}
        if hasattr(model, "ct_decompress_hook"):
            model.ct_decompress_hook.remove()
            packed = {
                f"{n}.weight": m
                for n, m in model.named_modules()
                if "weight_scale" in m._parameters
            }
        for key, layer in packed.items():
            layer.register_forward_pre_hook(partial(self._unpack, key))
            layer.register_forward_hook(_drop_weight)
        yield model
        for key in packed.keys() - self.errors.keys():  # An expert that no token reached.
            self._unpack(key, packed[key])
            _drop_weight(packed[key])
        self._compare(split_tensors(model, model.state_dict()))
        for parameter in model.parameters():  # Hooks tie the model into cycles.
            parameter.data = parameter.new_empty(0)

    def _unpack(self, key: str, layer: Any, *_: Any) -> None:
        from compressed_tensors.compressors import decompress_module

        decompress_module(layer)
        layer.weight.data = layer.weight.float()
        self._compare({key: layer.weight.detach()})


def _drop_weight(layer: Any, *_: Any) -> None:
    layer.weight.data = layer.weight.new_empty(0)


def _parts(model: Model) -> list[list[str]]:
    """Divide the blocks into runs of at most `WEIGHTS_CHECKED_AT_ONCE`, or of one block."""
    parts, room = list[list[str]](), 0
    for name, block in blocks(model).items():
        size = sum(tensor.numel() for tensor in Weights(block).unread().values())
        if size > room:
            parts.append([])
            room = WEIGHTS_CHECKED_AT_ONCE
        parts[-1].append(name)
        room -= size
    return parts

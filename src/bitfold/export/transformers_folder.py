"""What `dense` and `compressed-tensors` share: folders that stock transformers loads."""

import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from bitfold.checkpoint.standalone import Standalone
from bitfold.export.exporter import SHARD_BYTES
from bitfold.files import write_json
from bitfold.models.experts import join_tensors
from bitfold.models.graph import (
    Model,
    Weights,
    distinct_tensors,
)
from bitfold.tensorfile import Computed, bytes_of, loaded, write_safetensors


def without_ranges(weights: Weights) -> Weights:
    """Leave out the ranges of activations, which are no tensors of the stock model."""
    return weights.without({key for key in weights if "_quantizer." in key})


def stock_tensors(model: Model) -> Weights:
    return without_ranges(distinct_tensors(model))


def as_stored(model: Model, tensors: Mapping[str, Tensor], joins: bool = True) -> dict[str, Tensor]:
    """Return the tensors under the names, and in the shapes, that the source's files have."""
    state = {key: tensor.cpu().contiguous() for key, tensor in tensors.items()}
    return dict(revert_weight_conversion(model, join_tensors(model, state) if joins else state))


def write_weights(
    final: Standalone,
    folder: Path,
    keys: Iterable[str],
    encode: Callable[[str], dict[str, Tensor]],
    joins: bool = True,
) -> dict[str, Tensor]:
    """Write the tensors that `encode` makes of each key, and return them on the meta device.

    They are encoded a block at a time, since a file may store several of a block's as one.
    """
    by_block: dict[str, list[str]] = {}
    for key in keys:
        block = re.match(r".*?\.\d+\.", key)
        by_block.setdefault(block[0] if block else key, []).append(key)

    def stored() -> Iterator[tuple[str, Tensor]]:
        for together in by_block.values():
            tensors = {name: tensor for key in together for name, tensor in encode(key).items()}
            yield from as_stored(final.model, tensors, joins).items()
        yield from ((key, loaded(tensor)) for key, tensor in final.changes.carried.items())

    return write_shards(folder, stored())


def write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """Write one file, or shards with their index. Return the tensors on the meta device."""
    written, shards = dict[str, Tensor](), [dict[str, Computed]()]
    # A header comes first and needs every tensor's size, so the data waits in another file.
    with tempfile.TemporaryFile(dir=folder) as spool:
        for key, tensor in tensors:
            if shards[-1] and spool.tell() + tensor.nbytes > SHARD_BYTES:
                write_safetensors(folder / str(len(shards)), shards[-1])
                shards.append({})
                spool.seek(0)
            written[key] = like = tensor.to("meta")
            read = partial(_read_back, spool, spool.tell(), like)
            shards[-1][key] = Computed(tuple(like.shape), like.dtype, read)
            spool.write(bytes_of(tensor))
        write_safetensors(folder / str(len(shards)), shards[-1])
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        part = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        file = (folder / str(number)).rename(folder / f"model{part}.safetensors")
        places |= dict.fromkeys(shard, file.name)
    if len(shards) > 1:
        sizes = {"total_size": sum(tensor.nbytes for tensor in written.values())}
        write_json(
            folder / "model.safetensors.index.json", {"metadata": sizes, "weight_map": places}
        )
    return written


def _read_back(spool: Any, start: int, like: Tensor) -> Tensor:
    tensor = torch.empty(like.shape, dtype=like.dtype)
    spool.seek(start)
    spool.readinto(bytes_of(tensor))
    return tensor

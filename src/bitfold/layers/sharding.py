"""Tensors of which, under FSDP2, each process holds a part. A plain tensor passes through."""

import sys
from typing import Any

from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    # Importing DTensor takes a second, and there can be no DTensor unless it was imported.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def gather(tensor: Any) -> Tensor:
    """Return the whole tensor. Every process must call this together."""
    gathered: Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return gathered


def local(tensor: Any) -> Tensor:
    """Return this process's part of a tensor, sharing its memory."""
    part: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return part


def as_part(part: Tensor, like: Any) -> Tensor:
    """Undo `local`: return a tensor sharded as `like` is, in which this process holds `part`."""
    if not is_sharded(like):
        return part
    whole: Tensor = like.detach().clone()
    local(whole).copy_(part)
    return whole


def own_part(values: Tensor, like: Any) -> Tensor:
    """Shard values that every process holds whole, in the way that `like` is sharded."""
    if not is_sharded(like):
        return values
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(values, like.device_mesh, like.placements, src_data_rank=None)

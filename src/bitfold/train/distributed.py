"""The processes that train one model together. A single process is a world of size 1."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar
from unittest.mock import patch

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import broadcast_object_list, gather_object
from torch import nn

from bitfold.config.cluster import Cluster
from bitfold.config.params import TrainParams
from bitfold.devices import best_device, traits
from bitfold.errors import BitfoldError
from bitfold.layers.linear import WeightModule
from bitfold.methods.prepared import widen
from bitfold.models.graph import Model, block_stacks

T = TypeVar("T")


class _Root(nn.Module):
    """Wraps any work in one forward pass.

    DDP and FSDP2 act around a forward pass, but the loss calls the model and its head separately.
    """

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], T]) -> T:
        return work()


class World:
    def __init__(self, train: TrainParams, cluster: Cluster, logs: Path) -> None:
        self._cluster = cluster
        self.accelerator = _accelerator(train, cluster, logs)
        self.size: int = self.accelerator.num_processes
        self.rank: int = self.accelerator.process_index
        self.writes: bool = self.accelerator.is_local_main_process
        self.sharded = cluster.sharded
        self._root: Any = None

    def adopt(self, model: Model) -> None:
        """Move the model to the device. Sharding gives it new parameters."""
        self._root = _Root(model)
        if self.sharded:
            self._shard(model)
        elif self.size > 1:
            self._root = self.accelerator.prepare_model(self._root)
        else:
            model.to(self.accelerator.device)

    def _shard(self, model: Model) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        # FSDP2 shards frozen parameters but no buffers, so the buffers become parameters.
        for module in model.modules():
            if not isinstance(module, WeightModule):
                continue
            for name, buffer in list(module.named_buffers(recurse=False)):
                delattr(module, name)
                module.register_parameter(name, nn.Parameter(buffer, requires_grad=False))
        mesh = init_device_mesh(self.accelerator.device.type, (self.size,))
        reshard = self._cluster.fsdp_config.fsdp_reshard_after_forward
        for stack in block_stacks(model).values():
            for block in stack:
                widen(block)
                fully_shard(block, mesh=mesh, reshard_after_forward=reshard)
        fully_shard(self._root, mesh=mesh)

    def run(self, work: Callable[[], T]) -> T:
        """Call `work`, which uses the model. All such use goes through here, in every process."""
        if torch.is_grad_enabled() or self.sharded:
            result: T = self._root(work)
        else:
            result = work()
        if self.sharded and not torch.is_grad_enabled():
            for module in self._root.modules():  # No backward pass will reshard them.
                if hasattr(module, "reshard"):
                    module.reshard()
        return result

    @contextmanager
    def accumulating(self, more_to_come: bool) -> Iterator[None]:
        """Put off DDP's exchange of gradients until a step's last batch.

        FSDP2 does not wait, since it would have to keep the gradients whole.
        """
        waits = more_to_come and hasattr(self._root, "no_sync")
        with self._root.no_sync() if waits else nullcontext():
            yield

    def share(self, indices: list[int]) -> list[int]:
        """Return this process's rows of a batch, which may be none."""
        return indices[self.rank :: self.size]

    def gather(self, value: T) -> list[T]:
        return list(gather_object([value]))

    def from_first(self, value: T) -> T:
        """Return the first process's value in every process."""
        shared: T = broadcast_object_list([value])[0]
        return shared


@contextmanager
def join_world(train: TrainParams, cluster: Cluster, logs: Path) -> Iterator[World]:
    """Yield this process's `World`.

    `train.precision` must no longer be `auto`. `logs` is TensorBoard's folder.
    """
    with ExitStack() as stack:
        # accelerate keeps one state per process, which may be the caller's or an earlier run's.
        for state in (AcceleratorState, GradientState, PartialState):
            stack.enter_context(patch.dict(state._shared_state, clear=True))
        world = World(train, cluster, logs)
        yield world
        world.accelerator.wait_for_everyone()
        world.accelerator.end_training()


def _accelerator(train: TrainParams, cluster: Cluster, logs: Path) -> Accelerator:
    on_gpu = traits(best_device()).is_gpu
    local_processes = cluster.num_processes // cluster.num_machines
    if on_gpu and local_processes > (
        count := torch.get_device_module(best_device()).device_count()
    ):
        raise BitfoldError(
            f"train.processes: {local_processes} on this machine need a GPU each, and it has "
            f"{count}"
        )
    return Accelerator(
        cpu=not on_gpu,
        mixed_precision={"float32": "no", "bfloat16": "bf16", "float16": "fp16"}[train.precision],
        log_with="tensorboard" if train.tensorboard else None,
        project_dir=logs,
        # Our buffers are frozen weights, and a head or a bias may train that a batch never uses.
        kwargs_handlers=[
            DistributedDataParallelKwargs(broadcast_buffers=False, find_unused_parameters=True)
        ],
    )

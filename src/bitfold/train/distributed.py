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
    """DDP and FSDP2 act around a forward pass, and our loss calls the model and its head apart."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], T]) -> T:
        return work()


class World:
    def __init__(self, train: TrainParams, cluster: Cluster, logs: Path) -> None:
        self._cluster, self.accelerator = cluster, _accelerator(train, cluster, logs)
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

        # FSDP2 shards parameters, frozen or not, and no buffers.
        for module in model.modules():
            buffers = (
                module.named_buffers(recurse=False) if isinstance(module, WeightModule) else ()
            )
            for name, buffer in list(buffers):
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
        """All use of the model goes through here, in every process alike."""
        if torch.is_grad_enabled() or self.sharded:
            result: T = self._root(work)
        else:
            result = work()
        if self.sharded and not torch.is_grad_enabled():
            for module in self._root.modules():  # No backward pass will do it.
                if hasattr(module, "reshard"):
                    module.reshard()
        return result

    @contextmanager
    def accumulating(self, more_to_come: bool) -> Iterator[None]:
        """DDP need not exchange gradients until the last batch. FSDP2 would keep them whole."""
        waits = more_to_come and hasattr(self._root, "no_sync")
        with self._root.no_sync() if waits else nullcontext():
            yield

    def share(self, indices: list[int]) -> list[int]:
        """This process's rows of a batch, which may be none."""
        return indices[self.rank :: self.size]

    def gather(self, value: T) -> list[T]:
        return list(gather_object([value]))

    def from_first(self, value: T) -> T:
        shared: T = broadcast_object_list([value])[0]
        return shared


@contextmanager
def join_world(train: TrainParams, cluster: Cluster, logs: Path) -> Iterator[World]:
    """`train.precision` has been chosen, and `logs` is TensorBoard's folder."""
    with ExitStack() as stack:
        # accelerate keeps one state a process, which may be the caller's or an earlier run's.
        for state in (AcceleratorState, GradientState, PartialState):
            stack.enter_context(patch.dict(state._shared_state, clear=True))
        world = World(train, cluster, logs)
        yield world
        world.accelerator.wait_for_everyone()
        world.accelerator.end_training()


def _accelerator(train: TrainParams, cluster: Cluster, logs: Path) -> Accelerator:
    on_gpu = traits(best_device()).is_gpu
    local = cluster.num_processes // cluster.num_machines
    if on_gpu and local > torch.cuda.device_count():
        raise BitfoldError(
            f"train.processes: {local} on this machine need a GPU each, and it has "
            f"{torch.cuda.device_count()}"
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

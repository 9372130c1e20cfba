"""Repeating a step of many small kernels as one CUDA graph.

The solvers go through a matrix a column at a time. A GPU runs each of those kernels faster than
Python can ask for the next, so a step is recorded once, and then replayed on other values.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from bitfold.formats.grid import Grid

P = ParamSpec("P")
R = TypeVar("R")

# Graphs share the memory of their temporary tensors, which lasts only while one of them does.
_latest: dict[torch.device, torch.cuda.CUDAGraph] = {}


def replayed(step: Callable[P, R], device: torch.device) -> Callable[P, R]:
    """Return `step`, which takes and returns tensors, grids, or tuples of those.

    It may overwrite its arguments, but its caller must not count on that. It must not wait for the
    device, nor choose its kernels by anything but the arguments' shapes.
    """
    return _Replay(step, device) if device.type == "cuda" else step


class _Replay(Generic[R]):
    def __init__(self, step: Callable[..., R], device: torch.device) -> None:
        self._step, self._device = step, device
        self._shapes: list[torch.Size] | None = None
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *arguments: Any, **_: Any) -> R:
        given = _tensors(arguments)
        shapes = [tensor.shape for tensor in given]
        if shapes != self._shapes:
            # A first run moves the step's constants to the device, which no graph can do.
            self._shapes, self._graph = shapes, None
            return self._step(*arguments)
        if self._graph is None:
            self._graph = self._record(_copied(arguments))
        else:
            for recorded, tensor in zip(self._inputs, given, strict=True):
                recorded.copy_(tensor)
        self._graph.replay()
        result: R = _copied(self._result)
        return result

    def _record(self, arguments: tuple[Any, ...]) -> torch.cuda.CUDAGraph:
        """`torch.cuda.graph` would wait for the device and empty its cache, for every matrix."""
        graph, latest = torch.cuda.CUDAGraph(), _latest.get(self._device)
        with torch.cuda.stream(_recording_stream(self._device)):
            with torch.inference_mode(False):  # It makes tensors that all later graphs use.
                graph.capture_begin(latest.pool() if latest else None, "thread_local")
            try:
                self._inputs, self._result = _tensors(arguments), self._step(*arguments)
            finally:
                graph.capture_end()
        _latest[self._device] = graph
        return graph


@cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    parts = value.fields().values() if isinstance(value, Grid) else value
    return [tensor for part in parts for tensor in _tensors(part)]


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.clone()
    return value.map(Tensor.clone) if isinstance(value, Grid) else tuple(map(_copied, value))

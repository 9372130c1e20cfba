"""What differs between kinds of device. No torch import until a device is asked for."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from bitfold.errors import BitfoldError
from bitfold.machine import free_memory

if TYPE_CHECKING:
    import torch

# For sampling. It is the same on every CPU, since the size of a batch changes its last bits.
KV_CACHE_BYTES = 4e9
# The share of a device's free memory that weights may take. The rest is for activations.
SHARE_FOR_WEIGHTS = 0.7
SPARE_FOR_WRITING = 2e9  # bytes of a GPU, for the activations and the logits of a step
CUDA_CONTEXT_BYTES = 0.8e9  # of a GPU, which a process takes besides its tensors


@dataclass(frozen=True)
class Device:
    """A CPU gets chunks of work that fit its cache, and a GPU gets chunks that keep it busy."""

    is_gpu: bool
    shares_memory: bool  # with the host
    has_float64: bool
    tokens_per_batch: int  # where nothing trains
    logits_per_chunk: int
    rows_per_panel: int  # of a symmetric matrix, of which only a triangle is computed
    numbers_per_batch: int  # in the weights and the Hessians of experts that are solved together
    weights_per_descent: int
    steps_per_wait: int  # of the descent, between two looks at whether it is done
    weights_per_search: int  # counted once for each scale that is tried
    scores_per_search: int  # vectors times the entries of a codebook


CPU = Device(
    is_gpu=False,
    shares_memory=True,
    has_float64=True,
    tokens_per_batch=1024,
    logits_per_chunk=1 << 25,
    rows_per_panel=192,
    numbers_per_batch=1 << 24,
    weights_per_descent=1 << 18,
    steps_per_wait=1,
    weights_per_search=1 << 19,
    scores_per_search=1 << 18,
)
CUDA = Device(
    is_gpu=True,
    shares_memory=False,
    has_float64=True,
    tokens_per_batch=8192,
    logits_per_chunk=1 << 28,
    rows_per_panel=2048,
    numbers_per_batch=1 << 28,
    weights_per_descent=1 << 26,
    steps_per_wait=8,
    weights_per_search=1 << 26,
    scores_per_search=1 << 27,
)
MPS = replace(
    CUDA,
    shares_memory=True,
    has_float64=False,
    tokens_per_batch=2048,
    logits_per_chunk=1 << 26,
    numbers_per_batch=1 << 27,
)
KINDS = {"cuda": CUDA, "mps": MPS, "cpu": CPU}  # by torch's name, the best first


@dataclass(frozen=True)
class Hardware:
    """What a run is planned for."""

    kind: str
    gpu_bytes: float  # 0 for a CPU
    has_bfloat16: bool

    @property
    def traits(self) -> Device:
        return KINDS[self.kind]


_asked: ContextVar[tuple[str, float]] = ContextVar("device", default=("auto", math.inf))


@contextmanager
def using(kind: str, gpu_gb: float | None = None) -> Iterator[None]:
    """Make `best_device` and `free_bytes` follow `resources`."""
    token = _asked.set((kind, gpu_gb * 1e9 if gpu_gb else math.inf))
    try:
        yield
    finally:
        _asked.reset(token)


def traits(device: "torch.device") -> Device:
    return KINDS[device.type]


def best_device() -> "torch.device":
    import torch

    asked, _ = _asked.get()
    available = [kind for kind in KINDS if torch.get_device_module(kind).is_available()]
    if asked not in ("auto", *available):
        raise BitfoldError(
            f"resources.device is {asked}, but torch {torch.__version__} finds no such device "
            f"here. It has {' and '.join(available)}."
        )
    return torch.device(available[0] if asked == "auto" else asked)


def for_float64(tensor: "torch.Tensor") -> "torch.Tensor":
    """Move a tensor to the host if its device lacks float64. Such a one has no SVD or eigh."""
    return tensor if traits(tensor.device).has_float64 else tensor.cpu()


def exact_exp(tensor: "torch.Tensor") -> "torch.Tensor":
    """Return exp in float64. In float32, devices disagree in the last bit."""
    return for_float64(tensor).double().exp()


def has_bfloat16(device: "torch.device") -> bool:
    """Return whether products in bfloat16 are fast. Some CPUs take 60 times as long for them."""
    import torch

    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(False)
    if traits(device).is_gpu:  # torch needs macOS 14, which has it.
        return True
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def gpu_memory(device: "torch.device") -> int:
    """Return the bytes that a GPU can use in all, or 0 for a CPU."""
    import torch

    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return int(torch.mps.recommended_max_memory()) if device.type == "mps" else 0


def free_bytes(device: "torch.device", memory_gb: float | None = None) -> int:
    """Return the device's free memory. `memory_gb` limits that of the host."""
    import torch

    if device.type == "cuda":
        used = torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - used
        return int(min(free, _asked.get()[1] - CUDA_CONTEXT_BYTES - used))
    if device.type == "mps":
        left = gpu_memory(device) - torch.mps.current_allocated_memory()
        return min(left, free_memory(memory_gb))
    return free_memory(memory_gb)


def gpu_cache_bytes(gpu_bytes: float, weights: int) -> float:
    """Return a GPU's KV cache for writing text, which is half of what a 16-bit model leaves.

    It takes about as long for a token of many rows as for one of a few.
    """
    return max(KV_CACHE_BYTES, (gpu_bytes - 2 * weights) / 2)


def cache_bytes(device: "torch.device", weights: int) -> float:
    if traits(device).shares_memory:
        return KV_CACHE_BYTES
    return gpu_cache_bytes(min(gpu_memory(device), _asked.get()[1]), weights)


def take_gpu_peak() -> int | None:
    """Return the most that tensors took of a CUDA GPU since the last call, if torch used one."""
    torch = sys.modules.get("torch")
    if not (torch and torch.cuda.is_initialized()):
        return None
    peak = int(torch.cuda.max_memory_allocated())
    torch.cuda.reset_peak_memory_stats()
    return peak

"""What differs between kinds of device. No torch import until a device is asked for."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

# For sampling. It is the same on every machine, since the size of a batch changes its last bits.
KV_CACHE_BYTES = 4e9


@dataclass(frozen=True)
class Device:
    """A CPU gets chunks of work that fit its cache, and a GPU gets chunks that keep it busy."""

    is_gpu: bool
    tokens_per_batch: int  # where nothing trains
    logits_per_chunk: int
    weights_per_descent: int
    weights_per_search: int  # counted once for each scale that is tried
    scores_per_search: int  # vectors times the entries of a codebook


CPU = Device(False, 1024, 1 << 25, 1 << 18, 1 << 19, 1 << 18)
CUDA = Device(True, 8192, 1 << 28, 1 << 26, 1 << 26, 1 << 27)


def traits(device: "torch.device") -> Device:
    return {"cpu": CPU, "cuda": CUDA}[device.type]


def best_device() -> "torch.device":
    import torch

    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def has_bfloat16(device: "torch.device") -> bool:
    """Return whether products in bfloat16 are fast. Some CPUs take 60 times as long for them."""
    import torch

    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(False)
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_bf16") or features.get("amx_bf16"))

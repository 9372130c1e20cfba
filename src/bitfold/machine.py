"""This machine's memory, and the settings of a process that is ours."""

import atexit
import ctypes
import gc
import os
import platform
import re
import sys
from pathlib import Path

import psutil

LARGE_MODEL = 300_000_000  # weights
MOST_CACHED_BYTES = 5e8  # of an opened model, which stages that share a process keep a copy of
LARGE_PROCESS = 2.5e9  # bytes
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def prepare_process(weights: int = 0) -> None:
    """Tune a process that is ours alone. The library changes no setting on import."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    # torch and transformers make a million objects as they are imported. Collecting among them
    # again and again, and once more on the way out, took a third of a short stage.
    gc.set_threshold(10_000, 10, 1000)
    atexit.register(gc.freeze)
    if platform.libc_ver()[0] != "glibc":
        return
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch's tensors then take fewer faults
    # Keeping freed tensors saves faulting them in again, but the holes between them nearly
    # double a large model's memory.
    large = weights > LARGE_MODEL
    trim_threshold, mmap_threshold = -1, -3
    libc = ctypes.CDLL(None)
    libc.mallopt(mmap_threshold, 1 << (20 if large else 28))
    libc.mallopt(trim_threshold, 1 << (26 if large else 30))


def collect_garbage() -> None:
    """Free models, which hooks tie into cycles. A look at all objects pays only for large ones."""
    gc.collect(2 if psutil.Process().memory_info().rss > LARGE_PROCESS else 1)
    if platform.libc_ver()[0] == "glibc":  # The next stage fits few of the holes that are left.
        ctypes.CDLL(None).malloc_trim(0)


def do_without_torch() -> None:
    """Keep transformers from importing torch, which takes longer than most tokenizing."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def total_memory() -> int:
    limits = [path.read_text().strip() for path in map(Path, CONTAINER_LIMITS) if path.is_file()]
    return min(int(psutil.virtual_memory().total), *map(int, filter(str.isdigit, limits)), 2**63)


def free_memory(allowed_gb: float | None = None) -> int:
    allowed = min(total_memory(), int(allowed_gb * 1e9)) if allowed_gb else total_memory()
    used = psutil.Process().memory_info().rss
    return min(int(psutil.virtual_memory().available), allowed - int(used))


def peak_memory() -> int | None:
    """Return the peak from /proc, since getrusage would include that of the parent process."""
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return 1024 * int(found[1]) if found else None

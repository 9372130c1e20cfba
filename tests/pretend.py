"""A pretend GPU. It computes on the CPU, and notes what a real one would refuse.

It stands on torch's experimental Python backend, which a process cannot take back. So it gets a
process of its own.
"""

from collections import Counter
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path

import torch
import torchgen
import yaml
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map_only

from bitfold import devices

NAME = "pretend"
AUTOCAST = "AutocastPrivateUse1"
aten = torch.ops.aten
COPIES = aten._to_copy, aten.copy_
INDEXING = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_

calls = Counter()  # by operator
faults = set()


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            host.shape,
            host.stride(),
            host.storage_offset(),
            dtype=host.dtype,
            device=f"{NAME}:0",
        )
        tensor.host = host
        return tensor

    def tolist(self):
        return self.cpu().tolist()

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def __repr__(self):
        return f"OnDevice({self.host})"

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, operator, _, args=(), kwargs=None):
        return _run(operator, *args, **kwargs or {})


def _run(operator, *args, **kwargs):
    kind, given = operator.overloadpacket, tree_leaves((args, kwargs))
    tensors = [t for t in given if isinstance(t, torch.Tensor)]
    checked = [args[0], *args[2:3]] if kind in INDEXING else tensors  # Indices may be on the host.
    if kind not in COPIES and any(not isinstance(t, OnDevice) and t.ndim for t in checked):
        faults.add(f"{operator} got tensors of two devices")
    if kind in INDEXING and len(indices := [t for t in args[1] if t is not None]) > 1:
        built = torch.broadcast_shapes(*(index.shape for index in indices)).numel()
        if built >= args[0].numel() > 1024:
            faults.add(f"{operator} would build indices as large as its matrix")
    device = kwargs.get("device")
    leaves = device is not None and device.type != NAME
    leaves = leaves or (kind is aten.copy_ and not isinstance(args[0], OnDevice))
    calls[operator] += 1

    host_args, host_kwargs = tree_map_only(OnDevice, lambda t: t.host, (args, kwargs))
    if device is not None:
        host_kwargs["device"] = torch.device("cpu")
    result = operator(*host_args, **host_kwargs)
    if leaves:
        return result
    for tensor in tree_leaves(result):
        if isinstance(tensor, torch.Tensor) and tensor.dtype in (
            torch.float64,
            torch.float8_e4m3fn,
        ):
            faults.add(f"{operator} made {tensor.dtype} on the device")
    if not any(isinstance(t, OnDevice) for t in tensors):
        return tree_map_only(torch.Tensor, OnDevice, result)
    written = {
        id(t.host): t for t in tensors if isinstance(t, OnDevice) and operator._schema.is_mutable
    }
    for tensor in written.values():
        if tensor.shape != tensor.host.shape or tensor.stride() != tensor.host.stride():
            tensor.data = OnDevice(tensor.host)
    return tree_map_only(
        torch.Tensor, lambda t: written[id(t)] if id(t) in written else OnDevice(t), result
    )


class _Module(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


def _copy(source, target, _=False):
    getattr(target, "host", target).copy_(getattr(source, "host", source))
    return target


def _autocast(operator, *args, **kwargs):
    with torch.autocast(NAME, enabled=False):
        narrow = tree_map_only(
            torch.Tensor, lambda t: t.bfloat16() if t.is_floating_point() else t, (args, kwargs)
        )
        return operator(*narrow[0], **narrow[1])


@cache
def install(traits):
    """Make the pretend device the best one, with these traits."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
    library = torch.library.Library("aten", "IMPL")
    factories = aten.empty.memory_format, aten.empty_strided.default, aten.arange.start_step
    for factory in (*factories, aten.eye.default):
        library.impl(
            factory, lambda *a, factory=factory, **k: _run(factory, *a, **k), "PrivateUse1"
        )
    library.impl("_copy_from", _copy, "PrivateUse1")
    rest = torch.library.Library("_", "IMPL")
    rest.fallback(torch.library.fallthrough_kernel, AUTOCAST)
    for name in "linear", "matmul", "scaled_dot_product_attention":
        library.impl(name, partial(_autocast, getattr(aten, name).default), AUTOCAST)
    others = devices.KINDS.copy()
    devices.KINDS.clear()
    devices.KINDS.update({NAME: traits} | others)
    # What a subclass cannot do as a real device's tensor does.
    torch.__future__.set_swap_module_params_on_conversion(True)
    torch.inference_mode = lambda mode=True: torch.no_grad() if mode else nullcontext()
    load = torch.load
    torch.load = lambda file, device="cpu", **options: tree_map_only(
        torch.Tensor, lambda t: t.to(device), load(file, "cpu", **options)
    )
    return library, rest


def without_kernel(backend):
    """Return the operators that were called and that torch's own table has no kernel for."""
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = {
        e["func"].partition("(")[0]: e for e in yaml.load(table.read_text(), yaml.CSafeLoader)
    }

    def has_kernel(name):
        if not (entry := entries.get(name)):  # Generated from one that is there.
            return True
        if "structured_delegate" in entry and has_kernel(entry["structured_delegate"]):
            return True
        keys = [key.strip() for keys in entry.get("dispatch", ()) for key in keys.split(",")]
        is_composite = not {"dispatch", "structured_delegate", "ufunc_inner_loop"} & entry.keys()
        return is_composite or any(key == backend or key.startswith("Composite") for key in keys)

    names = {operator.name().removeprefix("aten::") for operator in calls}
    return sorted(name for name in names if not has_kernel(name))

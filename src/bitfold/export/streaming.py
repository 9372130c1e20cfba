"""Writing a safetensors file a tensor at a time. The library's writer needs them all at once."""

import json
import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

# The format's names, in the order in which its own writer lays out tensors to keep them aligned.
DTYPES = {
    torch.int64: "I64",
    torch.float64: "F64",
    torch.float32: "F32",
    torch.int32: "I32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int16: "I16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def write_safetensors(path: Path, tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """Return the tensors that were written, on the meta device."""
    written, starts = {}, {}
    # The header comes first and needs every tensor's size, so the data waits in another file.
    with tempfile.TemporaryFile(dir=path.parent) as spool, path.open("wb") as file:
        for key, tensor in tensors:
            written[key], starts[key] = tensor.to("meta"), spool.tell()
            spool.write(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        order = sorted(written, key=lambda key: (list(DTYPES).index(written[key].dtype), key))
        header, end = dict[str, object](__metadata__={"format": "pt"}), 0
        for key in order:
            tensor = written[key]
            offsets, end = [end, end + tensor.nbytes], end + tensor.nbytes
            header[key] = {
                "dtype": DTYPES[tensor.dtype],
                "shape": tensor.shape,
                "data_offsets": offsets,
            }
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        text += b" " * (-len(text) % 8)
        file.write(len(text).to_bytes(8, "little") + text)
        for key in order:
            spool.seek(starts[key])
            file.write(spool.read(written[key].nbytes))
    return written

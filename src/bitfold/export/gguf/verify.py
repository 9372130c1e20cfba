"""Reading a GGUF file back as llama.cpp understands it, with nothing of the writer's but names."""

from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from bitfold.export.base import ExportInput, weight_error
from bitfold.export.gguf.architectures import file_tensors
from bitfold.export.gguf.model import FILE
from bitfold.models.graph import distinct_tensors

# Those for which llama.cpp's `llama_model_rope_type` is LLAMA_ROPE_TYPE_NORM.
ROTATE_NEIGHBOURS = ("llama", "granite", "granitemoe")
ADD_ONE_TO_NORMS = ("gemma3",)  # in transformers, where llama.cpp multiplies by the weight alone


def decode(data: np.ndarray, kind: Type) -> np.ndarray:
    if kind != Type.Q1_0:
        return gguf.quants.dequantize(data, kind)
    # The gguf package names this type but cannot read it. Tests have llama.cpp do so.
    blocks = data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
    scale = blocks[:, :2].copy().view(np.float16).astype(np.float32)
    signs = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little")
    return np.where(signs, scale, -scale).reshape(len(data), -1)


def verify_gguf(given: ExportInput, folder: Path) -> float:
    reader = gguf.GGUFReader(folder / FILE)
    stored = {tensor.name: tensor for tensor in reader.tensors}
    architecture = reader.fields["general.architecture"].contents()
    width = reader.fields[f"{architecture}.rope.dimension_count"].contents()

    def read(name: str) -> Tensor:
        values = torch.tensor(decode(stored[name].data, stored[name].tensor_type))
        if architecture in ROTATE_NEIGHBOURS and name.split(".")[-2] in ("attn_q", "attn_k"):
            # Frequency i turns rows 2i and 2i + 1 of a head there, and i and i + width / 2 here.
            return torch.cat([head[odd::2] for head in values.split(width) for odd in (0, 1)])
        return values

    tensors, errors = distinct_tensors(given.final.model), []
    for name, own in file_tensors(given.final.model).items():
        found = read(name)
        for key, values in zip(own.keys, found if found.ndim == 3 else [found], strict=True):
            offset = architecture in ADD_ONE_TO_NORMS and key.endswith("norm.weight")
            expected = (tensors[key] + offset).chunk(own.parts)[own.part]
            errors.append(weight_error({key: values}, {key: expected}))
    return max(errors)

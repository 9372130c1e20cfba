"""Comparing a GGUF file that we wrote with the model."""

from pathlib import Path

from bitfold.export.base import ExportInput, weight_error
from bitfold.export.gguf.architectures import file_tensors
from bitfold.export.gguf.model import FILE
from bitfold.export.gguf.read import GgufFile
from bitfold.models.graph import distinct_tensors


def verify_gguf(given: ExportInput, folder: Path) -> float:
    file, tensors, errors = GgufFile(folder / FILE), distinct_tensors(given.final.model), []
    for name, own in file_tensors(given.final.model).items():
        for key, values in zip(own.keys, file.matrices(name), strict=True):
            expected = (tensors[key] + file.norm_offset(key)).chunk(own.parts)[own.part]
            errors.append(weight_error({key: values}, {key: expected}))
    return max(errors)

"""Curvatures on disk, so that another size of the same model need not gather them again."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from bitfold.console import notice
from bitfold.files import atomic_file, read_json, write_json
from bitfold.solve.curvature import Curvature

INDEX = "layers.json"


def kept_curvatures(
    folder: Path, gather: Callable[[], list[Curvature]], device: torch.device
) -> list[Curvature]:
    """`folder` is named for all that they depend on. Writing it removes the folders beside it."""
    if (folder / INDEX).exists():
        with suppress(OSError, ValueError, SafetensorError):
            found = [
                Curvature.from_tensors(names, load_file(folder / f"{index}.safetensors"), device)
                for index, names in enumerate(read_json(folder / INDEX))
            ]
            notice("using the statistics of an earlier run")
            return found
        notice(f"the statistics in {folder} are damaged, so they are gathered again")
    curvatures = gather()
    for other in set(folder.parent.iterdir()) - {folder}:
        shutil.rmtree(other, ignore_errors=True)
    for index, curvature in enumerate(curvatures):
        with atomic_file(folder / f"{index}.safetensors") as draft:
            save_file(curvature.tensors(), draft)
    write_json(folder / INDEX, [list(curvature.heights) for curvature in curvatures])
    return curvatures

"""Curvatures on disk. A budget reads them twice, and another size need not gather them again."""

import json
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from safetensors.torch import load_file, save_file
from torch import Tensor

from bitfold.console import notice, progress
from bitfold.files import hash_values, is_intact, read_json, sealed_file
from bitfold.solve.curvature import Curvature
from bitfold.solve.hessians import mirror_

INDEX, COMPLETE = "layers.json", "complete"
ROWS = 256  # Of a symmetric matrix, each band of this many is stored from its diagonal on.

Gather = Callable[[Path], Iterable[list[Curvature]]]  # given a folder for its own state


class Statistics:
    def __init__(self, folder: Path, device: torch.device) -> None:
        self._folder, self._device = folder, device

    def _file(self, names: Iterable[str]) -> Path:
        return self._folder / f"{hash_values(list(names))[:16]}.safetensors"

    def _index(self) -> list[list[dict[str, int]]]:
        """For each block that is done, the heights of each curvature."""
        return list(read_json(self._folder / INDEX)) if (self._folder / INDEX).exists() else []

    def is_whole(self) -> bool:
        if not (self._folder / INDEX).exists():
            return not (self._folder / COMPLETE).exists()
        if not is_intact(self._folder / INDEX):
            return False
        files = (self._file(heights) for block in self._index() for heights in block)
        return all(map(is_intact, files))

    def gather(self, gather: Gather) -> None:
        index = self._index()
        for curvatures in gather(self._folder / "pass"):
            if (block := [own.heights for own in curvatures]) not in index:
                index.append(block)
            while curvatures:
                self._write(curvatures.pop())
            with sealed_file(self._folder / INDEX) as draft:
                draft.write_text(json.dumps(index), encoding="utf-8")
        (self._folder / COMPLETE).touch()

    def _write(self, curvature: Curvature) -> None:
        tensors = {"costs": curvature.costs.cpu()}
        matrices = {
            key: own for key, own in vars(curvature).items() if key in ("inputs", "outputs")
        }
        for key, matrix in matrices.items():
            for start in range(0, 0 if matrix is None else len(matrix), ROWS):
                tensors[f"{key} {start}"] = matrix[start : start + ROWS, start:].cpu().contiguous()
        with sealed_file(self._file(curvature.heights)) as draft:
            save_file(tensors, draft)

    def read(
        self, work: str, wanted: Callable[[Iterable[str]], object], with_outputs: bool
    ) -> Iterator[list[Curvature]]:
        """Each block that has layers which are `wanted`."""
        for block in progress(self._index(), work, "block"):
            if any(map(wanted, block)):
                yield [self._read(heights, with_outputs) for heights in block]

    def of(self, names: Collection[str]) -> list[Curvature]:
        """Those of the block that has these layers."""
        blocks = (own for own in self._index() if any(n in names for h in own for n in h))
        return [self._read(heights, True) for heights in next(blocks, [])]

    def _read(self, heights: dict[str, int], with_outputs: bool) -> Curvature:
        tensors = load_file(self._file(heights))

        def matrix(key: str) -> Tensor:
            width = tensors[f"{key} 0"].shape[1]
            upper = torch.empty(width, width, device=self._device)
            for start in range(0, width, ROWS):
                upper[start : start + ROWS, start:] = tensors[f"{key} {start}"]
            return mirror_(upper)

        outputs = matrix("outputs") if with_outputs and "outputs 0" in tensors else None
        costs = tensors["costs"].to(self._device, copy=True)
        return Curvature(heights, matrix("inputs"), costs, outputs)


@contextmanager
def kept_statistics(folder: Path, gather: Gather, device: torch.device) -> Iterator[Statistics]:
    """`folder` is named for all that they depend on. Writing it removes the idle ones beside it."""
    lock, statistics = _lock(folder), Statistics(folder, device)
    try:
        lock.acquire()
    except Timeout:
        notice("waiting for another run that uses the same statistics")
        lock.acquire(timeout=-1)
    try:
        if not statistics.is_whole():
            notice(f"the statistics in {folder} are damaged, so they are gathered again")
            shutil.rmtree(folder)
        if (folder / COMPLETE).exists():
            notice("using the statistics of an earlier run")
        else:
            for other in {own for own in folder.parent.iterdir() if own.is_dir()} - {folder}:
                with suppress(Timeout), _lock(other):
                    shutil.rmtree(other)
            statistics.gather(gather)
        yield statistics
    finally:
        lock.release()


def _lock(folder: Path) -> FileLock:
    return FileLock(folder.with_suffix(".lock"), timeout=0)

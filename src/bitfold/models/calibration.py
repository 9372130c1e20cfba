"""What calibrate hands to a training method."""

from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from bitfold.config.jobs import ModelRef
from bitfold.models.checkpoint import by_layer, read_tensors, under, write_checkpoint
from bitfold.models.equalization import EQUALIZATION, Equalization
from bitfold.models.manifest import LayerEntry, Manifest, read_manifest
from bitfold.quant.grid import Grid
from bitfold.quant.positions import PositionFormat
from bitfold.quant.weight import grid_from_tensors, grid_tensors


@dataclass(frozen=True)
class LayerStart:
    grid: Grid
    stored: Tensor
    format: PositionFormat
    adapter: tuple[Tensor, Tensor] | None = None  # LoftQ's A and B

    @classmethod
    def from_tensors(cls, own: dict[str, Tensor], stored_as: PositionFormat) -> "LayerStart":
        adapter = (own["a"], own["b"]) if "a" in own else None
        return cls(grid_from_tensors(own, stored_as.scheme), own["positions"], stored_as, adapter)

    def tensors(self) -> dict[str, Tensor]:
        adapter = dict(zip("ab", self.adapter, strict=True)) if self.adapter else {}
        return {"positions": self.stored, **grid_tensors(self.grid), **adapter}

    def positions(self) -> Tensor:
        return self.format.load(self.stored)


@dataclass
class Calibration:
    starts: dict[str, LayerStart] = field(default_factory=dict)
    masks: dict[str, Tensor] = field(default_factory=dict)  # bool, one entry a block
    block_size: int | None = None
    ranges: dict[str, Tensor] = field(default_factory=dict)  # of static activation quantizers
    equalization: Equalization = field(default_factory=Equalization)

    def write(self, folder: Path, ref: ModelRef) -> None:
        tensors, entries = self.ranges | under(EQUALIZATION, self.equalization.tensors), {}
        for name, start in self.starts.items():
            tensors |= under(name, start.tensors())
            entries[name] = LayerEntry(
                scheme=start.grid.scheme, shape=start.format.shape, storage=start.format.storage
            )
        for name, mask in self.masks.items():
            tensors |= under(name, {"mask": mask})
        manifest = Manifest(
            kind="calibration", model=ref, layers=entries, block_size=self.block_size
        )
        write_checkpoint(folder, manifest, tensors)

    @classmethod
    def read(cls, folder: Path) -> "Calibration":
        manifest = read_manifest(folder)
        tensors = by_layer(read_tensors(folder, manifest))
        calibration = cls(block_size=manifest.block_size, ranges=tensors.pop(""))
        calibration.equalization = Equalization(tensors.pop(EQUALIZATION, {}))
        for name, entry in manifest.layers.items():
            stored_as = PositionFormat(entry.storage or "float32", entry.scheme, entry.shape)
            calibration.starts[name] = LayerStart.from_tensors(tensors[name], stored_as)
        calibration.masks = {name: own["mask"] for name, own in tensors.items() if "mask" in own}
        return calibration

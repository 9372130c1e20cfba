"""The calibration checkpoint: where each layer starts training, and which of its blocks train."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from bitfold.checkpoint.manifest import LayerEntry, Manifest, TransformEntry, read_manifest
from bitfold.checkpoint.tensors import by_layer, read_tensors, under, write_checkpoint
from bitfold.config.jobs import ModelRef
from bitfold.config.solver import Solver
from bitfold.core.equalize import Equalization
from bitfold.formats.grid import Grid, format_of, round_to_codes
from bitfold.formats.positions import PositionStorage, loftq
from bitfold.formats.weight import QuantizedWeight
from bitfold.models.graph import matrix_of
from bitfold.tensorfile import AnyTensor, Computed

EQUALIZATION = "<transform 0>"  # the name under which its tensors are stored


@dataclass(frozen=True)
class LayerStart:
    """The grid and the stored positions from which one layer starts training."""

    grid: Grid
    stored: Tensor
    storage: PositionStorage
    adapter: tuple[Tensor, Tensor] | None = None  # LoftQ's A and B

    @classmethod
    def of(
        cls, grid: Grid, positions: Tensor, storage: PositionStorage, loftq_rank: int | None
    ) -> "LayerStart":
        adapter = None
        if loftq_rank:
            a, b = loftq(positions, grid.scheme, loftq_rank)
            positions = positions.clamp(grid.scheme.lo, grid.scheme.hi).to(a.device) - a @ b
            adapter = a.cpu(), b.cpu()
        return cls(grid.to("cpu"), storage.store(positions).cpu(), storage, adapter)

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor], storage: PositionStorage) -> "LayerStart":
        grid = format_of(storage.scheme).from_tensors(tensors, storage.scheme)
        adapter = (tensors["a"], tensors["b"]) if "a" in tensors else None
        return cls(grid, tensors["positions"], storage, adapter)

    def tensors(self) -> dict[str, Tensor]:
        adapter = dict(zip("ab", self.adapter, strict=True)) if self.adapter else {}
        return {"positions": self.stored, **self.grid.tensors(), **adapter}

    def positions(self) -> Tensor:
        return self.storage.load(self.stored)

    def centred(self, share: float | None) -> "LayerStart":
        """Return this start with its positions moved `share` of the way to their codes.

        Training must then move a position further to change its code.
        """
        if not share or self.adapter or self.storage.kind in ("none", "integer"):
            return self
        positions = self.positions()
        positions.lerp_(round_to_codes(positions, self.grid.scheme), share)
        return replace(self, stored=self.storage.store(positions))

    def first_codes(self, source: nn.Module) -> Tensor:
        """Return the codes of training's first forward pass. `source` is the float layer."""
        if self.storage.kind == "none":
            return round_to_codes(self.grid.positions(matrix_of(source)), self.grid.scheme)
        shift = self.adapter[0] @ self.adapter[1] if self.adapter else 0
        return round_to_codes(self.positions() + shift, self.grid.scheme)

    def rounded(self) -> QuantizedWeight:
        """Return the rounded weight. Positions stored as integers are already its packed codes."""
        if self.storage.kind != "integer":
            return QuantizedWeight.from_positions(self.positions(), self.grid)
        return QuantizedWeight.from_packed(self.stored, self.grid, self.storage.shape)


@dataclass
class Calibration:
    starts: Mapping[str, LayerStart] = field(default_factory=dict)
    equalization: Equalization = field(default_factory=Equalization)
    solver: Solver | None = None
    costs: dict[str, float] = field(default_factory=dict)  # each layer's KL, as a budget expects
    routes: dict[str, list[int]] = field(default_factory=dict)  # each expert's tokens
    masks: dict[str, Tensor] = field(default_factory=dict)  # bool, one entry a block
    block_size: int | None = None
    ranges: dict[str, Tensor] = field(default_factory=dict)  # of static activation quantizers

    def write(self, folder: Path, ref: ModelRef, settings: dict[str, Any]) -> None:
        def read(name: str, key: str) -> Tensor:
            return self.starts[name].tensors()[key]

        tensors: dict[str, AnyTensor] = dict(self.ranges)
        layers = {}
        transforms = []
        for name, start in self.starts.items():
            # The starts may be in a store, which has one block's in memory at a time.
            parts = start.tensors().items()
            tensors |= under(
                name, {key: Computed.like(t, partial(read, name, key)) for key, t in parts}
            )
            layers[name] = LayerEntry(
                scheme=start.grid.scheme,
                shape=start.storage.shape,
                storage=start.storage.kind,
                cost=self.costs.get(name),
            )
        for name, mask in self.masks.items():
            tensors |= under(name, {"mask": mask})
        if self.equalization.columns:
            transforms.append(TransformEntry(kind="equalization", tensors=EQUALIZATION))
            for field_name, named in vars(self.equalization).items():
                tensors |= under(EQUALIZATION, {f"{field_name}/{k}": t for k, t in named.items()})
        manifest = Manifest(
            kind="calibration",
            model=ref,
            layers=layers,
            block_size=self.block_size,
            transforms=transforms,
            solver=self.solver,
            routes=self.routes,
            settings=settings,
        )
        write_checkpoint(folder, manifest, tensors)

    @classmethod
    def read(cls, folder: Path) -> "Calibration":
        manifest = read_manifest(folder)
        tensors = by_layer(read_tensors(folder, manifest))
        calibration = cls(
            solver=manifest.solver, block_size=manifest.block_size, ranges=tensors[""]
        )
        starts = calibration.starts = dict[str, LayerStart]()
        for name, entry in manifest.layers.items():
            storage = PositionStorage(entry.storage or "float32", entry.scheme, entry.shape)
            starts[name] = LayerStart.from_tensors(tensors[name], storage)
        calibration.costs = {n: e.cost for n, e in manifest.layers.items() if e.cost is not None}
        calibration.routes = manifest.routes
        calibration.masks = {
            name: stored["mask"] for name, stored in tensors.items() if "mask" in stored
        }
        for path, tensor in tensors.get(EQUALIZATION, {}).items():
            field_name, _, name = path.partition("/")
            getattr(calibration.equalization, field_name)[name] = tensor
        if manifest.version == 1 and "<equalization>" in tensors:
            calibration.equalization = _from_version_1(tensors["<equalization>"])
            calibration.solver = "guided"
        return calibration


def _from_version_1(tensors: dict[str, Tensor]) -> Equalization:
    """Read the equalization of format 1, which told gains from norms by the ends of their keys."""
    equalization = Equalization()
    gains = {"row_gains": equalization.rows, "column_gains": equalization.columns}
    for key, tensor in tensors.items():
        layer, _, end = key.rpartition(".")
        if end in gains:
            gains[end][layer] = tensor
        else:
            equalization.floats[key] = tensor
    return equalization

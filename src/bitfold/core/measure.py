"""Measuring a model on calibration windows. The statistics serve every size and format."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch

from bitfold.config.layout import Target
from bitfold.config.solver import Measurement
from bitfold.core.backward import measure_curvatures
from bitfold.core.curvature import PackedCurvature
from bitfold.core.hessians import Hessians, hessians_step
from bitfold.core.routes import count_routes, with_minimum_tokens
from bitfold.devices import has_bfloat16
from bitfold.models.graph import Model
from bitfold.models.precision import bears_bfloat16
from bitfold.models.stream import Batches, BlockStream
from bitfold.store import Store


@dataclass
class Statistics:
    """What is known of a model's layers, by position.

    A position is the index of a block group. One past the last group holds all other targets,
    which are the embeddings, the head, and any block that text never reaches.
    """

    model: Model
    measurement: Measurement
    stream: BlockStream
    store: Store
    hessians: Callable[[int], Hessians] = lambda _: []
    curvatures: Callable[[int], list[PackedCurvature]] = lambda _: []
    # For each module of experts, the tokens that each expert got.
    routes: dict[str, list[int]] = field(default_factory=dict)
    # For each expert, the share of its calibration tokens that the router sent to it.
    routed_shares: dict[str, float] = field(default_factory=dict)

    @property
    def positions(self) -> range:
        return range(len(self.stream.block_groups) + 1)

    def targets_at(self, position: int) -> dict[str, Target]:
        groups = self.stream.block_groups
        places = {block: index for index, group in enumerate(groups) for block in group}
        return {
            name: target
            for name, target in self.measurement.targets.items()
            if places.get(target.block or "", len(groups)) == position
        }

    def uses_bfloat16(self) -> bool:
        """Return whether passes over the windows run in bfloat16, which takes one trial."""
        stream = self.stream
        if not (self.measurement.use_bfloat16 and has_bfloat16(stream.device)):
            return False

        def trial() -> bool:
            try:
                return bears_bfloat16(
                    self.model.to(stream.device), stream.batches[0], "is calibrated"
                )
            finally:
                self.model.cpu()

        return self.store.get("bfloat16", trial)


def measure(
    model: Model, windows: Batches, measurement: Measurement, device: torch.device, store: Store
) -> Statistics:
    """Gather the statistics a block at a time, into `store`. The model is left as it was."""
    stream = BlockStream(model, measurement.block_groups, windows, device)
    statistics = Statistics(model, measurement, stream, store)
    if not measurement.needs_text:
        return statistics
    if any(target.expert is not None for target in measurement.targets.values()):
        statistics.routes = count_routes(model, stream, store.within("routes"))
    use_bfloat16 = measurement.curvatures and statistics.uses_bfloat16()

    with with_minimum_tokens(model, statistics.routes, len(windows)) as shares, stream:
        statistics.routed_shares = shares
        if measurement.curvatures:
            statistics.curvatures = measure_curvatures(
                model, stream, measurement, use_bfloat16, store
            )
        if measurement.hessians:
            step = partial(hessians_step, model, stream, measurement.targets)
            statistics.hessians = store.within("hessians").scan(
                "Hessians", statistics.positions, step, stream.start, device, stream.can_hold(2)
            )
    return statistics

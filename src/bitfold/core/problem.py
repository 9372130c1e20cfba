"""The problem that the solvers are given: equalized weights, and their damped curvatures."""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor

from bitfold.config.layout import input_groups
from bitfold.config.solver import Schemes, SolverSettings, noise
from bitfold.console import progress
from bitfold.core.curvature import Curvature, PackedCurvature
from bitfold.core.equalize import Equalization, aligned_gains, best_gains
from bitfold.core.folds import find_folds
from bitfold.core.measure import Statistics
from bitfold.errors import BitfoldError
from bitfold.formats.grid import LARGEST_SCALE
from bitfold.formats.scheme import too_large
from bitfold.models.graph import matrix_of
from bitfold.store import Store

# Weighted tokens count as fewer tokens, so this H needs more damping than GPTQ's.
DAMPING_FACTOR = 5
# The H of the embeddings and the head is nearly the same on any text, and needs less.
VOCABULARY_DAMPING_FACTOR = 0.4
OUTPUT_DAMPING = 1.1  # of G, times its noise
# The heads give G of queries, keys and values a strong structure, which stands out of the noise.
ATTENTION_SHARE = 0.4


@dataclass(frozen=True)
class Problem:
    statistics: Statistics
    schemes: Schemes  # A layer under a budget has the largest that it may get.
    settings: SolverSettings
    equalization: Equalization

    def source_weight(self, name: str) -> Tensor:
        layer = self.statistics.model.get_submodule(name)
        return matrix_of(layer).to(self.statistics.stream.device).contiguous()

    def weight(self, name: str, source: Tensor | None = None) -> Tensor:
        """Return the matrix to round: the source's, or `source`, equalized."""
        matrix = self.equalization.apply(
            name, self.source_weight(name) if source is None else source
        )
        if not math.isfinite(largest := float(torch.linalg.vector_norm(matrix, torch.inf))):
            raise BitfoldError(f"{name} holds weights that are not finite")
        if largest > LARGEST_SCALE and not self.schemes[name].is_float:
            raise too_large([name])
        return matrix

    def curvature(
        self, packed: PackedCurvature, names: Container[str], with_outputs: bool = True
    ) -> Curvature:
        """Return the damped curvature of those of the equalized layers that are in `names`."""
        curvature = packed.unpack(self.statistics.stream.device, with_outputs).only(names)
        first = self.statistics.measurement.targets[next(iter(curvature.heights))]
        damping = self.settings.damping_for(len(curvature.inputs), curvature.tokens)
        damping *= DAMPING_FACTOR if first.block else VOCABULARY_DAMPING_FACTOR
        # By each column's own size, since a few huge columns would make the mean swamp the rest.
        diagonal = curvature.inputs.diagonal()
        added = damping * (diagonal + diagonal.median()) / 2
        share = (added / (diagonal + added)).nan_to_num_(0.0)
        diagonal += added
        self.equalization.rescale_(curvature)
        curvature.damping = share * diagonal  # which is now that of the equalized layers
        if curvature.outputs is not None:
            damping = OUTPUT_DAMPING * noise(len(curvature.outputs), curvature.tokens)
            if first.role in ("query", "key", "value", "qkv"):
                damping *= ATTENTION_SHARE
            diagonal = curvature.outputs.diagonal()
            diagonal += damping * (diagonal + (float(diagonal.mean()) or 1.0))
        return curvature

    def curvatures(
        self, position: int, names: Container[str], with_outputs: bool = True
    ) -> Iterator[Curvature]:
        """Yield the curvatures at a position that have a layer in `names`, one at a time."""
        for packed in self.statistics.curvatures(position):
            if any(name in names for name in packed.heights):
                yield self.curvature(packed, names, with_outputs)


def make_problem(
    statistics: Statistics, schemes: Schemes, settings: SolverSettings, store: Store
) -> Problem:
    """For the guided solver, equalize every layer whose gains a norm or a layer can absorb."""
    plain = Problem(statistics, schemes, settings, Equalization())
    # Experts share their input with each other and with the router, so they can have no gains.
    targets = {
        name: target
        for name, target in statistics.measurement.targets.items()
        if name in schemes and target.block and target.expert is None
    }
    if settings.method != "guided" or not targets:
        return plain
    groups = list(map(tuple, input_groups(targets)))
    rescalable = [name for name in targets if schemes[name].group_size != "tensor"]
    fp4 = [name for name in targets if schemes[name].is_float and schemes[name].in_blocks]
    all_folds = cache(partial(find_folds, statistics.model, groups, rescalable))

    def equalize(position: int) -> Equalization:
        equalization, folds = Equalization(), all_folds()
        for curvature in plain.curvatures(position, targets, with_outputs=False):
            if fold := folds.get(names := tuple(curvature.heights)):
                weight = torch.cat([plain.weight(name) for name in names])
                gains = best_gains(curvature, fold, weight)
                if any(name in fp4 for name in names):
                    gains = aligned_gains(gains, curvature.costs, fold, weight)
                dtype = getattr(torch, settings.dtype)
                equalization.add(statistics.model, names, fold, gains, dtype)
        return equalization

    store = store.within("gains", groups, rescalable, fp4, settings.damping, settings.dtype)
    equalization = Equalization()
    for position in progress(statistics.positions[:-1], "Equalizing", "block"):
        equalization |= store.get(position, partial(equalize, position))
    return replace(plain, equalization=equalization)

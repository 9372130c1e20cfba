"""The problem that the solvers are given: equalized weights, and their damped curvatures."""

import math
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor

from bitfold.config.layout import input_groups
from bitfold.config.solver import Schemes, SolverSettings, noise
from bitfold.console import progress
from bitfold.core.curvature import Curvature, PackedCurvature
from bitfold.core.equalize import Equalization, aligned_gains, best_gains
from bitfold.core.folds import Fold, InputGroup, find_folds
from bitfold.core.measure import Statistics
from bitfold.devices import traits
from bitfold.errors import BitfoldError
from bitfold.formats.grid import LARGEST_SCALE
from bitfold.formats.scheme import Search, too_large
from bitfold.models.graph import stored_matrix_of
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
        return stored_matrix_of(layer).to(self.statistics.stream.device).float().contiguous()

    def weights(
        self, names: Iterable[str], change: Callable[[Tensor], Tensor] | None = None
    ) -> tuple[dict[str, Tensor], Search]:
        """Return the matrices to round together: the source's, after any `change`, equalized.

        A server gives layers that share an input one global scale, so they also share a search.
        """
        weights = {}
        for name in names:
            source = self.source_weight(name)
            weights[name] = self.equalization.apply(name, change(source) if change else source)
        ranges = [torch.stack(weight.aminmax()) for weight in weights.values()]
        sizes = torch.stack(ranges).abs().amax(1).tolist()
        for name, largest in zip(weights, sizes, strict=True):
            if not math.isfinite(largest):
                raise BitfoldError(f"{name} holds weights that are not finite")
            if largest > LARGEST_SCALE and not self.schemes[name].is_float:
                raise too_large([name])
        return weights, replace(self.settings.search, largest=max(sizes))

    def batches(self, groups: Iterable[list[str]], schemes: Schemes) -> Iterator[list[list[str]]]:
        """Yield the groups to solve together: experts that are alike, and any other alone."""
        targets, device = self.statistics.measurement.targets, self.statistics.stream.device
        alike: dict[object, list[list[str]]] = {}
        for names in groups:
            kinds = tuple((schemes[n], targets[n].rows, targets[n].columns) for n in names)
            # A scale for all of a matrix cannot be found for several at once.
            is_alone = any(s.group_size == "tensor" or s.type == "NVFP4" for s, *_ in kinds)
            is_alone = is_alone or targets[names[0]].expert is None
            alike.setdefault(names[0] if is_alone else kinds, []).append(names)
        for members in alike.values():
            layers = [targets[name] for name in members[0]]
            numbers = sum(target.size for target in layers) + layers[0].columns ** 2
            count = min(
                len(members), -(-len(members) * numbers // traits(device).numbers_per_batch)
            )
            for part in range(count):
                yield members[part * len(members) // count : (part + 1) * len(members) // count]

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
        for part in curvature.outputs:
            damping = OUTPUT_DAMPING * noise(len(part), curvature.tokens)
            if first.role in ("query", "key", "value", "qkv"):
                damping *= ATTENTION_SHARE
            diagonal = part.diagonal()
            diagonal += damping * (diagonal + (float(diagonal.mean()) or 1.0))
        return curvature

    def curvatures(
        self, position: int, schemes: Schemes, with_outputs: bool = True
    ) -> Iterator[list[Curvature]]:
        """Yield the curvatures of the layers in `schemes` at a position, a batch at a time."""
        packed = {name: p for p in self.statistics.curvatures(position) for name in p.heights}
        for batch in self.batches(self.groups(position, schemes), schemes):
            yield [self.curvature(packed[names[0]], schemes, with_outputs) for names in batch]

    def groups(self, position: int, names: Container[str]) -> list[list[str]]:
        """Return those of `names` that are at a position, grouped by the input that they share."""
        targets = self.statistics.targets_at(position)
        return input_groups({name: target for name, target in targets.items() if name in names})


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
    groups, dense = list(map(tuple, input_groups(targets))), {n: schemes[n] for n in targets}
    rescalable = [name for name in targets if schemes[name].group_size != "tensor"]
    fp4 = [name for name in targets if schemes[name].is_float and schemes[name].in_blocks]
    fixed = sorted({key.rpartition(".")[0] for key in settings.fixed})

    @cache
    def all_folds() -> dict[InputGroup, Fold]:
        try:
            return find_folds(statistics.model.to(statistics.stream.device), groups, rescalable)
        finally:
            statistics.model.cpu()

    def equalize(position: int) -> Equalization:
        equalization, folds = Equalization(), all_folds()
        for (curvature,) in plain.curvatures(position, dense, with_outputs=False):
            fold = folds.get(names := tuple(curvature.heights))
            if fold and fold.producer not in fixed:
                weight = torch.cat(list(plain.weights(names)[0].values()))
                gains = best_gains(curvature, fold, weight)
                if any(name in fp4 for name in names):
                    gains = aligned_gains(gains, curvature.costs, fold, weight)
                dtype = getattr(torch, settings.dtype)
                equalization.add(statistics.model, names, fold, gains, dtype)
        return equalization

    store = store.within("gains", groups, rescalable, fp4, fixed, settings.damping, settings.dtype)
    equalization = Equalization()
    for position in progress(statistics.positions[:-1], "Equalizing", "block"):
        equalization |= store.get(position, partial(equalize, position))
    return replace(plain, equalization=equalization)

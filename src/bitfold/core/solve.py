"""Rounding a model's layers, a block at a time, by one of three solvers."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from bitfold.config.solver import Schemes, mean_block_bits
from bitfold.console import progress
from bitfold.core.batched import batch_of
from bitfold.core.curvature import Curvature
from bitfold.core.drift import Correction, DriftPass, Streams
from bitfold.core.guided import guided
from bitfold.core.problem import Problem
from bitfold.core.rounder import Rounder, Solved, by_rows, gptq
from bitfold.devices import best_device
from bitfold.formats.grid import Grid, quantize, round_to_codes
from bitfold.formats.scheme import Scheme, Search
from bitfold.formats.weight import QuantizedWeight
from bitfold.models.graph import shape_of
from bitfold.models.lazy import LazyEmbedding
from bitfold.store import Add, Store
from bitfold.tensorfile import loaded

# Tied embeddings are also looked up, and plain GPTQ does not know what errors cost there.
TIED_DAMPING = 0.3
TABLE_PART = 1 << 24  # weights

Layer = TypeVar("Layer")
# Makes what is kept of a layer, from its name, its grid and its positions just before rounding.
Keep = Callable[[str, Grid, Tensor], Layer]


@dataclass
class Solution(Generic[Layer]):
    layers: Mapping[str, Layer] = field(default_factory=dict)
    damping_retries: int = 0
    drift_corrected_layers: int = 0

    def add(self, solved: Solved, keep: Keep[Layer], retries: int = 0) -> None:
        self.layers = {
            **self.layers,
            **{name: keep(name, *placed) for name, placed in solved.items()},
        }
        self.damping_retries += retries


class _StoredLayers(Mapping[str, Layer]):
    """The solved layers, of which those of one position at a time are in memory."""

    def __init__(self, store: Store, positions: dict[str, int]) -> None:
        self._read, self._positions = lru_cache(1)(store.read), positions

    def __getitem__(self, name: str) -> Layer:
        layer: Layer = self._read(self._positions[name]).layers[name]
        return layer

    def __iter__(self) -> Iterator[str]:
        return iter(self._positions)

    def __len__(self) -> int:
        return len(self._positions)


def keep_codes(_: str, grid: Grid, positions: Tensor) -> QuantizedWeight:
    return QuantizedWeight.from_positions(positions, grid)


def solve(problem: Problem, schemes: Schemes, keep: Keep[Layer], store: Store) -> Solution[Layer]:
    """Round each layer in `schemes`, into `store`. The model is left as it was."""
    statistics, settings = problem.statistics, problem.settings
    store, remaining = store.within("solved", settings, schemes), statistics.positions
    bits = mean_block_bits(schemes, statistics.measurement.targets)
    if bits is not None and bits < settings.drift_below:
        _solve_with_drift(problem, schemes, keep, store)
        remaining = remaining[-1:]
    solver = SOLVERS[settings.method]
    for position in progress(remaining, "Rounding", "block"):
        store.get(position, partial(solver, problem, schemes, keep, position))

    solution: Solution[Layer] = Solution()
    positions: dict[str, int] = {}
    for position in statistics.positions:
        part = store.read(position)
        positions |= dict.fromkeys(part.layers, position)
        solution.damping_retries += part.damping_retries
        solution.drift_corrected_layers += part.drift_corrected_layers
    solution.layers = _StoredLayers(store, {name: positions[name] for name in schemes})
    return solution


def _by_nearest(
    problem: Problem, schemes: Schemes, keep: Keep[Layer], position: int
) -> Solution[Layer]:
    solution: Solution[Layer] = Solution()
    for names in problem.groups(position, schemes):
        solution.add(_nearest(problem, schemes, names), keep)
    return solution


def _by_gptq(
    problem: Problem, schemes: Schemes, keep: Keep[Layer], position: int
) -> Solution[Layer]:
    statistics = problem.statistics
    solution: Solution[Layer] = Solution()
    hessians = {name: hessian for names, hessian in statistics.hessians(position) for name in names}
    for batch in problem.batches(problem.groups(position, schemes), schemes):
        names = [name for group in batch for name in group]
        if names[0] not in hessians:  # embeddings that are only looked up
            solution.add(_nearest(problem, schemes, names), keep)
            continue
        hessian = batch_of(
            [hessians[first].matrix(statistics.stream.device) for first, *_ in batch]
        )
        damping = problem.settings.damping_for(hessian.shape[-1], statistics.stream.tokens)
        if statistics.measurement.targets[names[0]].role == "embedding":
            damping = max(damping, TIED_DAMPING)
        weights, search = problem.weights(names)
        rounder = Rounder(hessian, damping, search, guided=False)
        solved = gptq(weights, {name: schemes[name] for name in names}, rounder)
        solution.add(solved, keep, rounder.retries)
        del hessian, weights, rounder, solved  # before the next ones are made
    return solution


def _by_guided(
    problem: Problem, schemes: Schemes, keep: Keep[Layer], position: int
) -> Solution[Layer]:
    solution: Solution[Layer] = Solution()
    for batch in problem.curvatures(position, schemes):
        solved, retries = _guided(problem, schemes, batch)
        solution.add(solved, keep, retries)
        del solved  # before the next ones are made
    return solution


SOLVERS: dict[str, Callable[..., Solution[Any]]] = {
    "rtn": _by_nearest,
    "gptq": _by_gptq,
    "guided": _by_guided,
}


def _solve_with_drift(problem: Problem, schemes: Schemes, keep: Keep[Layer], store: Store) -> None:
    """Run the guided solver from the first block to the last, each on the rounded ones' outputs."""
    statistics, equalization = problem.statistics, problem.equalization
    drift = DriftPass(
        statistics.model,
        statistics.stream,
        problem.settings,
        statistics.measurement.seed,
        statistics.uses_bfloat16(),
        store,
    )

    def step(position: int, streams: Streams, add: Add) -> Solution[Layer]:
        solution: Solution[Layer] = Solution()
        packed = {name: p for p in statistics.curvatures(position) for name in p.heights}

        def round_group(names: list[str], correction: Correction) -> dict[str, Tensor]:
            curvature = problem.curvature(packed[names[0]], schemes)
            curvature.inputs = equalization.rescale_hessian_(names[0], correction.hessian)
            solved, retries = _guided(problem, schemes, [curvature], correction.apply)
            solution.add(solved, keep, retries)
            solution.drift_corrected_layers += len(names)
            # On the source's scale, so that the pass need not change the norms.
            return {
                name: equalization.undo(name, grid.decode_(round_to_codes(positions, grid.scheme)))
                for name, (grid, positions) in solved.items()
            }

        drift.through(position, problem.groups(position, schemes), streams, add, round_group)
        return solution

    with drift.stream as stream:
        blocks = statistics.positions[:-1]
        store.scan("Drift", blocks, step, drift.start, stream.device, drift.in_memory)


def round_table(table: nn.Embedding, scheme: Scheme, search: Search) -> QuantizedWeight:
    """Round a table of tokens to nearest, a part at a time. It may be half of the model."""
    rows, columns = shape_of(table)
    look_up = LazyEmbedding.forward if isinstance(table, LazyEmbedding) else nn.Embedding.forward
    # Parts of 40 rows end with a whole byte of any packing.
    step = rows if scheme.group_size == "tensor" else 40 * max(1, TABLE_PART // 40 // columns)
    parts = []
    for indices in progress(torch.arange(rows).split(step), "Rounding a table", "part"):
        grid, positions = quantize(look_up(table, indices).to(best_device()), scheme, search)  # type: ignore[arg-type]
        parts.append(QuantizedWeight.from_positions(positions, grid).stored)
    stored = {key: torch.cat([loaded(part[key]) for part in parts]) for key in parts[0]}
    return QuantizedWeight(scheme, (rows, columns), stored)


def _nearest(problem: Problem, schemes: Schemes, names: list[str]) -> Solved:
    weights, search = problem.weights(names)
    return {
        name: by_rows(weight, schemes[name], partial(quantize, scheme=schemes[name], search=search))
        for name, weight in weights.items()
    }


def _guided(
    problem: Problem,
    schemes: Schemes,
    batch: list[Curvature],
    change: Callable[[Tensor], Tensor] | None = None,
) -> tuple[Solved, int]:
    """Solve the layers of these curvatures. The list is emptied, to free them."""
    weights, search = problem.weights([name for c in batch for name in c.heights], change)
    hessian, outputs = batch_of([curvature.inputs for curvature in batch]), batch[0].outputs
    batch.clear()
    rounder = Rounder(hessian, 0.0, search, guided=True)
    solved = guided(weights, {name: schemes[name] for name in weights}, rounder, outputs)
    return solved, rounder.retries

"""Rounding a model's layers, a block at a time, by one of three solvers."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, TypeVar

from torch import Tensor

from bitfold.config.layout import input_groups
from bitfold.config.solver import Schemes, mean_block_bits
from bitfold.console import progress
from bitfold.core.curvature import Curvature
from bitfold.core.drift import Correction, DriftPass, Streams
from bitfold.core.guided import guided
from bitfold.core.problem import Problem
from bitfold.core.rounder import Rounder, Solved, gptq
from bitfold.formats.blocks import largest_of
from bitfold.formats.grid import Grid, quantize, round_to_codes
from bitfold.formats.scheme import Search
from bitfold.formats.weight import QuantizedWeight
from bitfold.store import Store

# Tied embeddings are also looked up, and plain GPTQ does not know what errors cost there.
TIED_DAMPING = 0.3

Layer = TypeVar("Layer")
# Makes what is kept of a layer, from its name, its grid and its positions just before rounding.
Keep = Callable[[str, Grid, Tensor], Layer]


@dataclass
class Solution(Generic[Layer]):
    layers: dict[str, Layer] = field(default_factory=dict)
    damping_retries: int = 0
    drift_corrected_layers: int = 0

    def add(self, solved: Solved, keep: Keep[Layer], retries: int = 0) -> None:
        self.layers |= {name: keep(name, *result) for name, result in solved.items()}
        self.damping_retries += retries


def keep_codes(_: str, grid: Grid, positions: Tensor) -> QuantizedWeight:
    return QuantizedWeight.from_positions(positions, grid)


def solve(problem: Problem, schemes: Schemes, keep: Keep[Layer], store: Store) -> Solution[Layer]:
    """Round each layer in `schemes`. The model is left as it was."""
    statistics, settings = problem.statistics, problem.settings
    store, positions = store.within("solved", settings, schemes), statistics.positions
    bits = mean_block_bits(schemes, statistics.measurement.targets)
    parts: list[Solution[Layer]] = []
    if bits is not None and bits < settings.drift_below:
        parts, positions = _solve_with_drift(problem, schemes, keep, store), positions[-1:]
    solver = SOLVERS[settings.method]
    for position in progress(positions, "Rounding", "block"):
        parts.append(store.get(position, partial(solver, problem, schemes, keep, position)))

    layers = {name: layer for part in parts for name, layer in part.layers.items()}
    return Solution(
        {name: layers[name] for name in schemes},
        sum(part.damping_retries for part in parts),
        sum(part.drift_corrected_layers for part in parts),
    )


def _by_nearest(
    problem: Problem, schemes: Schemes, keep: Keep[Layer], position: int
) -> Solution[Layer]:
    solution: Solution[Layer] = Solution()
    for names in _groups(problem, schemes, position):
        solution.add(_nearest(problem, schemes, names), keep)
    return solution


def _by_gptq(
    problem: Problem, schemes: Schemes, keep: Keep[Layer], position: int
) -> Solution[Layer]:
    statistics = problem.statistics
    solution: Solution[Layer] = Solution()
    hessians = {name: hessian for names, hessian in statistics.hessians(position) for name in names}
    for names in _groups(problem, schemes, position):
        if names[0] not in hessians:  # embeddings that are only looked up
            solution.add(_nearest(problem, schemes, names), keep)
            continue
        hessian = hessians[names[0]].matrix(statistics.stream.device)
        damping = problem.settings.damping_for(len(hessian), statistics.stream.tokens)
        if statistics.measurement.targets[names[0]].role == "embedding":
            damping = max(damping, TIED_DAMPING)
        weights = {name: problem.weight(name) for name in names}
        rounder = Rounder(hessian, damping, _search(problem, weights), guided=False)
        solved = gptq(weights, {name: schemes[name] for name in names}, rounder)
        solution.add(solved, keep, rounder.retries)
    return solution


def _by_guided(
    problem: Problem, schemes: Schemes, keep: Keep[Layer], position: int
) -> Solution[Layer]:
    solution: Solution[Layer] = Solution()
    for curvature in problem.curvatures(position, schemes):
        weights = {name: problem.weight(name) for name in curvature.heights}
        solved, retries = _guided(problem, schemes, weights, curvature)
        solution.add(solved, keep, retries)
        del curvature, weights, solved  # before the next ones are made
    return solution


SOLVERS: dict[str, Callable[..., Solution[Any]]] = {
    "rtn": _by_nearest,
    "gptq": _by_gptq,
    "guided": _by_guided,
}


def _solve_with_drift(
    problem: Problem, schemes: Schemes, keep: Keep[Layer], store: Store
) -> list[Solution[Layer]]:
    """Run the guided solver from the first block to the last, each on the rounded ones' outputs."""
    statistics, equalization = problem.statistics, problem.equalization
    seed, use_bfloat16 = statistics.measurement.seed, statistics.uses_bfloat16()
    drift = DriftPass(statistics.model, statistics.stream, problem.settings, seed, use_bfloat16)

    def step(position: int, streams: Streams) -> tuple[Solution[Layer], Streams]:
        solution: Solution[Layer] = Solution()
        packed = {name: p for p in statistics.curvatures(position) for name in p.heights}

        def round_group(names: list[str], correction: Correction) -> dict[str, Tensor]:
            curvature = problem.curvature(packed[names[0]], schemes)
            curvature.inputs = equalization.rescale_hessian_(names[0], correction.hessian)
            weights = {
                name: problem.weight(name, correction.apply(problem.source_weight(name)))
                for name in names
            }
            solved, retries = _guided(problem, schemes, weights, curvature)
            solution.add(solved, keep, retries)
            solution.drift_corrected_layers += len(names)
            # On the source's scale, so that the pass need not change the norms.
            return {
                name: equalization.undo(name, grid.decode_(round_to_codes(positions, grid.scheme)))
                for name, (grid, positions) in solved.items()
            }

        groups = _groups(problem, schemes, position)
        return solution, drift.through(position, groups, streams, round_group)

    blocks = statistics.positions[:-1]
    with drift.stream:
        solved = store.scan("Drift", blocks, step, lambda: Streams({}, {}), drift.stream.device)
    return list(map(solved, blocks))


def _groups(problem: Problem, schemes: Schemes, position: int) -> list[list[str]]:
    targets = problem.statistics.targets_at(position)
    return input_groups({name: target for name, target in targets.items() if name in schemes})


def _search(problem: Problem, weights: dict[str, Tensor]) -> Search:
    """A server gives the layers that share an input one global scale, so they search together."""
    search = problem.settings.search
    return replace(search, largest=max(largest_of(weight, search) for weight in weights.values()))


def _nearest(problem: Problem, schemes: Schemes, names: list[str]) -> Solved:
    weights = {name: problem.weight(name) for name in names}
    search = _search(problem, weights)
    return {name: quantize(weight, schemes[name], search) for name, weight in weights.items()}


def _guided(
    problem: Problem, schemes: Schemes, weights: dict[str, Tensor], curvature: Curvature
) -> tuple[Solved, int]:
    rounder = Rounder(curvature.inputs, 0.0, _search(problem, weights), guided=True)
    solved = guided(weights, {name: schemes[name] for name in weights}, rounder, curvature.outputs)
    return solved, rounder.retries

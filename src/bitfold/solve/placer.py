"""Each way of putting layers on their grids, with the results kept in a journal."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from bitfold.config.jobs import Budget, Rounding
from bitfold.console import progress
from bitfold.errors import BitfoldError
from bitfold.models.equalization import EQUALIZATION
from bitfold.models.loading import best_device
from bitfold.models.structure import Model, matrix_of
from bitfold.quant import ranges
from bitfold.quant.gptq import compensate, factorize
from bitfold.quant.grid import Grid
from bitfold.quant.scheme import Scheme
from bitfold.solve.budget import allot, sensitivity
from bitfold.solve.fisher import Curvature
from bitfold.solve.guided import equalize, rescale, solve_guided
from bitfold.solve.journal import Journal, Layers
from bitfold.solve.walk import walk

WIDTHS = "<widths>"  # their entry in the journal

Inputs = list[dict[str, Tensor]]
Keep = Callable[[Grid, Tensor], dict[str, Tensor]]


def choose_grid(
    weight: Tensor, scheme: Scheme, rounding: Rounding, importance: Tensor | None = None
) -> Grid:
    rule = rounding.range
    if rule == "auto" and rounding.solver != "rtn":
        rule = "signed" if scheme.symmetric else "lp"
    elif rule == "auto":
        # Min-max would round nearly every weight to 0, or to the largest one.
        rule = "paretoq" if scheme.midrise or scheme.levels == 3 else "minmax"
    if rule == "signed":
        return ranges.signed_search(weight, scheme, importance)
    if rule == "lp":
        return ranges.lp_search(weight, scheme, rounding.range_p)
    if rule == "paretoq":
        return ranges.paretoq_start(weight, scheme)
    return ranges.min_max(weight, scheme, rounding.percentile if rounding.range == rule else 100)


class Placer:
    def __init__(self, model: Model, rounding: Rounding, keep: Keep, journal: Journal) -> None:
        self._model, self._rounding, self._keep, self._journal = model, rounding, keep, journal
        self.plan, self.device = dict(rounding.plan), best_device()

    def _missing(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name not in self._journal.layers]

    def _by_scheme(self, names: list[str]) -> dict[Scheme, list[str]]:
        schemes = dict.fromkeys(self.plan[name] for name in names)
        return {scheme: [name for name in names if self.plan[name] == scheme] for scheme in schemes}

    def _chooser(self, scheme: Scheme, costs: Tensor) -> Callable[[Tensor], Grid]:
        importance = costs / costs.mean().clamp(min=1e-30) + 1e-6
        return partial(choose_grid, scheme=scheme, rounding=self._rounding, importance=importance)

    def _weight(self, name: str) -> Tensor:
        matrix = matrix_of(self._model.get_submodule(name)).to(self.device).contiguous()
        if not matrix.sum().isfinite():
            raise BitfoldError(f"{name} holds weights that are not finite")
        return self._journal.equalization.rescale(name, matrix)

    def equalize(self, curvatures: list[Curvature], dtype: torch.dtype) -> None:
        if EQUALIZATION not in self._journal.layers:
            found = equalize(self._model, curvatures, self.plan, self._weight, dtype)
            self._journal.add({EQUALIZATION: found.tensors})
        for curvature in curvatures:
            rescale(curvature, self._journal.equalization)

    def allot(self, curvatures: list[Curvature], budget: Budget) -> None:
        if WIDTHS not in self._journal.layers:
            found, sizes = {}, {}
            for curvature in curvatures:
                columns = curvature.inputs.diagonal()
                if self._rounding.solver != "rtn":
                    columns = factorize(curvature.inputs, 0.0).variances
                for name in (name for name in curvature.heights if name in budget.layers):
                    weight, rows = self._weight(name), curvature.costs[curvature.rows(name)]
                    found[name] = sensitivity(weight, self.plan[name], rows, columns)
                    sizes[name] = weight.numel()
            widths = allot(found, sizes, budget.bits)
            self._journal.add({WIDTHS: {name: torch.tensor(bits) for name, bits in widths.items()}})
        for name, bits in self._journal.layers[WIDTHS].items():
            self.plan[name] = replace(self.plan[name], bits=int(bits))

    def guide(self, curvature: Curvature) -> None:
        if not self._missing(curvature.heights):
            return
        feedback = factorize(curvature.inputs, 0.0)
        solved: Layers = {}
        for scheme, alike in self._by_scheme(list(curvature.heights)).items():
            choose = self._chooser(scheme, feedback.variances)
            placed = solve_guided(curvature, feedback, alike, scheme, self._weight, choose)
            solved |= {name: self._keep(*own) for name, own in zip(alike, placed, strict=True)}
        self._journal.add(solved, damping_retries=feedback.retries)

    def round_to_nearest(self) -> None:
        # An embedding's input is an index, so it has no Hessian.
        names = [
            name
            for name in self._missing(self.plan)
            if self._rounding.solver == "rtn"
            or isinstance(self._model.get_submodule(name), nn.Embedding)
        ]
        for name in progress(names, "Rounding", "layer") if names else ():
            matrix = self._weight(name)
            grid = choose_grid(matrix, self.plan[name], self._rounding)
            self._journal.add({name: self._keep(grid, grid.positions(matrix))})

    def gptq(self, inputs: Inputs) -> None:
        names = self._missing(self.plan)
        for shared in walk(self._model, names, inputs, self.device) if names else ():
            solved: Layers = {}
            retries = sum(self._solve(*shared.pop(), solved) for _ in range(len(shared)))
            self._journal.add(solved, damping_retries=retries)

    def _solve(self, names: list[str], hessian: Tensor, solved: Layers) -> int:
        feedback = factorize(hessian, self._rounding.damping)
        for scheme, alike in self._by_scheme(names).items():
            matrices = list(map(self._weight, alike))
            grids = list(map(self._chooser(scheme, hessian.diagonal()), matrices))
            kept = map(self._keep, grids, compensate(matrices, grids, feedback))
            solved.update(zip(alike, kept, strict=True))
        return feedback.retries

"""The one function that rounds a model's layers, for `calibrate` and for `ptq`."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from bitfold.checkpoint.calibration import Calibration, LayerStart
from bitfold.config.jobs import Budget, Rounding
from bitfold.console import progress
from bitfold.errors import BitfoldError
from bitfold.formats.grid import quantize
from bitfold.formats.positions import PositionStorage
from bitfold.models.graph import Model, is_tied, matrix_of
from bitfold.models.load import best_device
from bitfold.solve.budget import Costs, allot, measure_costs
from bitfold.solve.curvature import Curvature, measure_curvature
from bitfold.solve.guided import best_gains, damp, guided, rescale
from bitfold.solve.hessians import Batches, hessians_by_block
from bitfold.solve.journal import Entries, Journal
from bitfold.solve.rounder import Rounder, Solved, gptq
from bitfold.solve.statistics import kept_curvatures
from bitfold.transforms.base import Transform, transformed
from bitfold.transforms.equalize import Equalization, find_folds

EQUALIZATION, ALLOTTED, COSTS = "<equalization>", "<allotted>", "<costs>"  # in the journal
# Tied embeddings are also looked up, and plain GPTQ does not know what errors cost there.
TIED_DAMPING = 0.3


def round_layers(
    model: Model,
    rounding: Rounding,
    batches: Batches,
    dtype: torch.dtype,
    journal: Journal,
    kept: Path | None = None,
) -> Calibration:
    """Work out what the journal lacks. The model is left as it was.

    `dtype` is the source's, and `kept` a folder for the statistics.
    """
    run, budget = _Run(model, rounding, journal), rounding.budget
    guiding, curvatures = rounding.solver == "guided" and bool(run.missing(run.plan)), []
    if guiding or (budget and run.missing([ALLOTTED])):
        options = run.device, rounding.seed, guiding, rounding.may_narrow
        gather = partial(measure_curvature, model, rounding.targets, batches, *options)
        curvatures = kept_curvatures(kept, gather, run.device) if kept else gather()
        for curvature in curvatures:
            in_block = any(rounding.targets[name].block for name in curvature.heights)
            damp(curvature, rounding.damping, in_block)
    if rounding.solver == "guided":
        run.equalize(curvatures, dtype)
    if budget:
        run.allot(budget, curvatures, sum(batch["input_ids"].numel() for batch in batches))
    if guiding:
        run.round_guided(curvatures)
    curvatures.clear()
    run.round_nearest()
    run.round_by_block(batches)
    return run.result()


class _Run:
    """The steps, in their order. Each keeps its results in the journal."""

    def __init__(self, model: Model, rounding: Rounding, journal: Journal) -> None:
        self._model, self._rounding, self._journal = model, rounding, journal
        self.plan, self.device = dict(rounding.plan), best_device()
        self._transforms: list[Transform] = []

    def missing(self, names: Iterable[str]) -> list[str]:
        return [
            n for n in names if n not in self._journal.entries and n not in self._rounding.deferred
        ]

    def _weight(self, name: str) -> Tensor:
        matrix = matrix_of(self._model.get_submodule(name)).to(self.device).contiguous()
        if not matrix.sum().isfinite():
            raise BitfoldError(f"{name} holds weights that are not finite")
        return transformed(name, matrix, self._transforms)

    def _storage(self, name: str) -> PositionStorage:
        """No method moves the codes of the embeddings or the head."""
        target = self._rounding.targets[name]
        kind = self._rounding.storage if target.block else "integer"
        return PositionStorage.choose(kind, self.plan[name], (target.rows, target.columns))

    def _compact(self, solved: Solved) -> Entries:
        ranks = {n: self._rounding.loftq_rank for n in solved if self._rounding.targets[n].block}
        return {
            name: LayerStart.of(*own, self._storage(name), ranks.get(name)).tensors()
            for name, own in solved.items()
        }

    def equalize(self, curvatures: list[Curvature], dtype: torch.dtype) -> None:
        """Wherever a norm or a layer can take up the gains."""
        if self.missing([EQUALIZATION]):
            found, groups = Equalization({}, {}, {}), {tuple(c.heights): c for c in curvatures}
            rescalable = [name for name, own in self.plan.items() if own.group_size != "tensor"]
            for names, fold in find_folds(self._model, list(groups), rescalable).items():
                gains = best_gains(groups[names], fold, torch.cat(list(map(self._weight, names))))
                found.add(self._model, names, fold, gains, dtype)
            self._journal.add({EQUALIZATION: found.tensors()})
        equalization = Equalization.from_tensors(self._journal.entries.get(EQUALIZATION, {}))
        self._transforms += [equalization] * bool(equalization.columns)
        for curvature in curvatures:
            rescale(curvature, equalization)

    def allot(self, budget: Budget, curvatures: list[Curvature], tokens: int) -> None:
        if self.missing([ALLOTTED]):
            costs, options, search = Costs(), budget.options, self._rounding.search
            for curvature in progress(curvatures, "Costs", "input"):
                rounder = Rounder(curvature.inputs, 0.0, search, guided=True)
                for name in curvature.heights:
                    columns = curvature.inputs.diagonal()
                    if self._rounding.solver != "rtn":
                        columns = rounder.feedback(self.plan[name]).variances
                    rows, schemes = (
                        curvature.costs[curvature.rows(name)],
                        options.get(name, [self.plan[name]]),
                    )
                    costs[name] = measure_costs(
                        self._weight(name), rows / tokens, columns, schemes, search
                    )
            chosen = allot(budget, costs)
            self._journal.add(
                {
                    ALLOTTED: {n: torch.tensor(budget.schemes.index(s)) for n, s in chosen.items()},
                    COSTS: {n: torch.tensor(costs[n][s]) for n, s in (self.plan | chosen).items()},
                }
            )
        self.plan |= {n: budget.schemes[at] for n, at in self._journal.entries[ALLOTTED].items()}

    def round_guided(self, curvatures: list[Curvature]) -> None:
        """Frees each curvature once it has served."""
        for _ in progress(range(len(curvatures)), "Guided", "input"):
            curvature = curvatures.pop(0)
            if names := self.missing(curvature.heights):
                rounder = Rounder(curvature.inputs, 0.0, self._rounding.search, guided=True)
                weights, schemes = (
                    {n: self._weight(n) for n in names},
                    {n: self.plan[n] for n in names},
                )
                solved = guided(weights, schemes, rounder, curvature.outputs)
                self._journal.add(self._compact(solved), damping_retries=rounder.retries)

    def round_nearest(self) -> None:
        """This is also GPTQ's answer for embeddings that are only looked up."""
        targets, search = self._rounding.targets, self._rounding.search
        apart = not is_tied(self._model)
        names = [
            name
            for name in self.missing(self.plan)
            if self._rounding.solver == "rtn" or (targets[name].role == "embedding" and apart)
        ]
        for name in progress(names, "Rounding", "layer") if names else ():
            solution = quantize(self._weight(name), self.plan[name], search)
            self._journal.add(self._compact({name: solution}))

    def round_by_block(self, batches: Batches) -> None:
        """Plain GPTQ."""
        rounding = self._rounding
        rest = {name: rounding.targets[name] for name in self.missing(self.plan)}
        stream = hessians_by_block(self._model, rest, rounding.idle_blocks, batches, self.device)
        for hessians in stream if rest else ():
            entries, retries = Entries(), 0
            while hessians:
                names, hessian = hessians.pop()
                damping = max(rounding.damping, TIED_DAMPING * (rest[names[0]].role == "embedding"))
                rounder = Rounder(hessian, damping, rounding.search, guided=False)
                weights, schemes = (
                    {n: self._weight(n) for n in names},
                    {n: self.plan[n] for n in names},
                )
                entries |= self._compact(gptq(weights, schemes, rounder))
                retries += rounder.retries
            self._journal.add(entries, damping_retries=retries)

    def result(self) -> Calibration:
        entries = self._journal.entries
        names = [name for name in self.plan if name not in self._rounding.deferred]
        starts = {
            name: LayerStart.from_tensors(entries[name], self._storage(name)) for name in names
        }
        costs = {name: float(f"{cost:.4g}") for name, cost in entries.get(COSTS, {}).items()}
        return Calibration(starts, self._transforms, self._rounding.solver, costs)

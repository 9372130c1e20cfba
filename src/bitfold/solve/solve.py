"""The one function that rounds a model's layers, for `calibrate` and for `ptq`."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from bitfold.checkpoint.calibration import Calibration, LayerStart
from bitfold.config.jobs import Budget, Rounding, corrects_drift
from bitfold.config.layout import input_groups
from bitfold.console import progress
from bitfold.errors import BitfoldError
from bitfold.formats.blocks import largest_of
from bitfold.formats.grid import LARGEST_SCALE, quantize
from bitfold.formats.positions import PositionStorage
from bitfold.formats.scheme import Scheme, Search, too_large
from bitfold.models.graph import Model, is_tied, matrix_of
from bitfold.models.load import best_device
from bitfold.models.stream import Batches, BlockStream
from bitfold.solve.backward import BackwardPass, is_narrow
from bitfold.solve.budget import Costs, allot, measure_costs
from bitfold.solve.curvature import Curvature
from bitfold.solve.drift import Aim, DriftPass
from bitfold.solve.guided import aligned_gains, best_gains, damp, guided, rescale, stretched
from bitfold.solve.hessians import hessians_by_block
from bitfold.solve.journal import Entries, Journal
from bitfold.solve.rounder import Rounder, Solved, gptq
from bitfold.solve.routes import Routes, count_routes, topped_up
from bitfold.solve.statistics import Statistics, kept_statistics
from bitfold.transforms.base import Transform
from bitfold.transforms.equalize import Equalization, Fold, InputGroup, find_folds

# In the journal. The first two are followed by the name of a layer.
EQUALIZATION, OFFERS, ALLOTTED, ROUTES = "<equalization>", "<offers>", "<allotted>", "<routes>"
# Tied embeddings are also looked up, and plain GPTQ does not know what errors cost there.
TIED_DAMPING = 0.3

Blocks = Iterable[list[Curvature]]


def round_layers(
    model: Model,
    rounding: Rounding,
    batches: Batches,
    dtype: torch.dtype,
    journal: Journal,
    kept: Path | None = None,
) -> Calibration:
    """Work out what the journal lacks, a block at a time. The model is left as it was.

    `dtype` is the source's, and `kept` a folder for a budget's statistics.
    """
    run, budget = _Run(model, rounding, batches, dtype, journal), rounding.budget
    unpriced = bool(budget and run.unpriced(run.plan))
    guiding = rounding.solver == "guided" and bool(unpriced or run.missing(run.plan))
    with ExitStack() as stack:
        scratch = journal.folder or Path(stack.enter_context(TemporaryDirectory()))
        shares = stack.enter_context(topped_up(model, run.routes(), len(batches)))
        if guiding:
            run.find_folds()
        if (guiding or unpriced) and (budget or run.drifts):
            folder = kept or scratch / "statistics/own"
            statistics = stack.enter_context(kept_statistics(folder, run.gather, run.device))
            if budget:
                run.price(statistics.read("Costs", run.unpriced, with_outputs=False), shares)
                run.allot(budget)
            if guiding and run.drifts:
                run.round_drifting(statistics)
            if guiding:
                run.round_guided(statistics.read("Guided", run.missing, with_outputs=True))
        elif budget:
            run.allot(budget)
        else:
            # Twice, if the first pass went on after a block whose result was lost.
            while guiding and run.missing(run.plan):
                run.round_guided(run.gather(scratch / "pass"))
        run.round_nearest()
        run.round_by_block()
    return run.result()


class _Run:
    """The steps, in their order. Each keeps its results in the journal."""

    def __init__(
        self,
        model: Model,
        rounding: Rounding,
        batches: Batches,
        dtype: torch.dtype,
        journal: Journal,
    ) -> None:
        self._model, self._rounding, self._dtype, self._journal = model, rounding, dtype, journal
        self.plan, self.device = dict(rounding.plan), best_device()
        self._stream = BlockStream(model, rounding.spans, batches, self.device)
        self._folds: dict[InputGroup, Fold] = {}
        self._equalization = Equalization({}, {}, {})
        for key, tensors in journal.entries.items():
            if key.startswith(EQUALIZATION):
                self._equalization.update(Equalization.from_tensors(tensors))

    def missing(self, names: Iterable[str]) -> list[str]:
        return [
            n for n in names if n not in self._journal.entries and n not in self._rounding.deferred
        ]

    @property
    def drifts(self) -> bool:
        """Under a budget, ask once that is allotted."""
        return corrects_drift(self._rounding.drift, self.plan, self._rounding.targets)

    def _weight(self, name: str, aim: Aim | None = None) -> Tensor:
        matrix = matrix_of(self._model.get_submodule(name)).to(self.device).contiguous()
        matrix = self._equalization.apply(name, aim.moved(matrix) if aim else matrix)
        if not math.isfinite(largest := float(torch.linalg.vector_norm(matrix, torch.inf))):
            raise BitfoldError(f"{name} holds weights that are not finite")
        if largest > LARGEST_SCALE and not self.plan[name].is_float:
            raise too_large([name])
        return matrix

    def _search(self, weights: dict[str, Tensor]) -> Search:
        """For layers that share an input. A server gives those one global scale."""
        search = self._rounding.search
        return replace(search, largest=max(largest_of(own, search) for own in weights.values()))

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

    def routes(self) -> Routes:
        rounding = self._rounding
        experts = any(target.expert is not None for target in rounding.targets.values())
        if experts and (rounding.solver != "rtn" or rounding.budget) and self.missing([ROUTES]):
            with self._stream:
                self._journal.add({ROUTES: count_routes(self._model, self._stream)})
        return self._journal.entries.get(ROUTES, {})

    def gather(self, folder: Path) -> Blocks:
        rounding = self._rounding
        options = rounding.seed, rounding.solver == "guided", rounding.may_narrow
        return BackwardPass(self._model, rounding.targets, self._stream, folder, *options)

    def find_folds(self) -> None:
        """Experts share their input with each other and the router, so none has gains to itself."""
        targets = {n: t for n, t in self._rounding.targets.items() if t.block and t.expert is None}
        rescalable = [name for name in targets if self.plan[name].group_size != "tensor"]
        self._folds = find_folds(self._model, list(map(tuple, input_groups(targets))), rescalable)

    def _damp_and_equalize(self, curvatures: list[Curvature]) -> Entries:
        """Wherever a norm or a layer can take up the gains. Returns what is new to the journal."""
        groups, entries = {tuple(own.heights): own for own in curvatures}, Entries()
        for names, curvature in groups.items():
            damp(curvature, self._rounding.damping, bool(self._rounding.targets[names[0]].block))
        folded = [names for names in groups if names in self._folds]
        if folded and self.missing([key := EQUALIZATION + folded[0][0]]):
            found = Equalization({}, {}, {})
            for names in folded:
                fold, weight = self._folds[names], torch.cat(list(map(self._weight, names)))
                gains = best_gains(groups[names], fold, weight)
                if any(self.plan[name].is_float and self.plan[name].in_blocks for name in names):
                    gains = aligned_gains(gains, groups[names].costs, fold, weight)
                found.add(self._model, names, fold, gains, self._dtype)
            entries[key] = found.tensors()
            self._equalization.update(found)
        for curvature in curvatures:
            rescale(curvature, self._equalization)
        return entries

    def unpriced(self, names: Iterable[str]) -> list[str]:
        return self.missing(OFFERS + name for name in names)

    def _options(self) -> dict[str, list[Scheme]]:
        budget = self._rounding.budget
        return {n: [s] for n, s in self._rounding.plan.items()} | (budget.options if budget else {})

    def price(self, blocks: Blocks, shares: dict[str, float]) -> None:
        """`shares` are of each expert's tokens, those that were routed to it."""
        options, search = self._options(), self._rounding.search
        tokens = sum(batch["input_ids"].numel() for batch in self._stream.batches)

        def offers(curvature: Curvature) -> Iterator[tuple[str, dict[str, Tensor]]]:
            rounder = Rounder(curvature.inputs, 0.0, search, guided=True)
            for name in curvature.heights:
                columns = curvature.inputs.diagonal()
                if self._rounding.solver != "rtn":
                    columns = rounder.feedback(self.plan[name]).variances
                rows = curvature.costs[curvature.rows(name)] / tokens
                rows *= shares.get(name.rpartition(".")[0], 1.0)
                costs = measure_costs(self._weight(name), rows, columns, options[name], search)
                yield OFFERS + name, {"kl": torch.tensor([*costs.values()], dtype=torch.float64)}

        for curvatures in blocks:
            entries = self._damp_and_equalize(curvatures)
            while curvatures:
                entries.update(offers(curvatures.pop()))
            self._journal.add(entries)

    def _costs(self) -> Costs:
        entries = self._journal.entries
        return {
            name: dict(zip(schemes, entries[OFFERS + name]["kl"].tolist(), strict=True))
            for name, schemes in self._options().items()
        }

    def allot(self, budget: Budget) -> None:
        if self.missing([ALLOTTED]):
            chosen = allot(budget, self._costs()).items()
            self._journal.add(
                {ALLOTTED: {n: torch.tensor(budget.schemes.index(s)) for n, s in chosen}}
            )
        self.plan |= {n: budget.schemes[at] for n, at in self._journal.entries[ALLOTTED].items()}

    def round_guided(self, blocks: Blocks) -> None:
        """Frees each curvature once it has served, and leaves the largest for last."""
        for curvatures in blocks:
            entries, retries = self._damp_and_equalize(curvatures), 0
            curvatures.sort(key=lambda own: -len(own.costs))
            while curvatures:
                solved, more = self._guided(curvatures.pop())
                entries, retries = entries | solved, retries + more
            self._journal.add(entries, damping_retries=retries)

    def round_drifting(self, statistics: Statistics) -> None:
        """From the first block to the last, each on the outputs of the rounded ones."""
        narrow = self._rounding.may_narrow and is_narrow(self._model, self._stream)
        drift = DriftPass(self._model, self._stream, self._rounding, narrow, self._shipped)
        with drift.stream:
            for position, span in enumerate(progress(drift.stream.spans, "Drift", "block")):
                targets = {n: t for n, t in self._rounding.targets.items() if t.block in span}
                curvatures = statistics.of(self.missing(targets))
                self._journal.add(self._damp_and_equalize(curvatures))
                by_layer = {next(iter(own.heights)): own for own in curvatures}
                del curvatures
                for names, aim in drift.through(position, input_groups(targets)):
                    curvature = by_layer.pop(names[0])
                    curvature.inputs = stretched(aim.hessian, names[0], self._equalization)
                    entries, retries = self._guided(curvature, aim)
                    self._journal.add(entries, damping_retries=retries, drifted=len(entries))

    def _start(self, name: str) -> LayerStart:
        return LayerStart.from_tensors(self._journal.entries[name], self._storage(name))

    def _shipped(self, name: str) -> Tensor | None:
        """On the original's scale, so that the norms need not change."""
        if self.missing([name]):
            return None
        start = self._start(name)
        codes = start.first_codes(self._model.get_submodule(name))
        return self._equalization.undo(name, start.grid.decode_(codes).to(self.device))

    def _guided(self, curvature: Curvature, aim: Aim | None = None) -> tuple[Entries, int]:
        if not (names := self.missing(curvature.heights)):
            return {}, 0
        weights = {name: self._weight(name, aim) for name in names}
        schemes = {name: self.plan[name] for name in names}
        rounder = Rounder(curvature.inputs, 0.0, self._search(weights), guided=True)
        return self._compact(guided(weights, schemes, rounder, curvature.outputs)), rounder.retries

    def round_nearest(self) -> None:
        """This is also GPTQ's answer for embeddings that are only looked up."""
        apart = not is_tied(self._model)
        targets = {
            name: target
            for name, target in self._rounding.targets.items()
            if self.missing([name])
            and (self._rounding.solver == "rtn" or (target.role == "embedding" and apart))
        }
        for names in progress(input_groups(targets), "Rounding", "input") if targets else ():
            weights = {name: self._weight(name) for name in names}
            search = self._search(weights)
            solved = {name: quantize(own, self.plan[name], search) for name, own in weights.items()}
            self._journal.add(self._compact(solved))

    def round_by_block(self) -> None:
        """Plain GPTQ."""
        if not (rest := {name: self._rounding.targets[name] for name in self.missing(self.plan)}):
            return
        with self._stream:
            for hessians in hessians_by_block(self._model, rest, self._stream):
                entries, retries = Entries(), 0
                while hessians:
                    solved, more = self._gptq(*hessians.pop())
                    entries, retries = entries | solved, retries + more
                self._journal.add(entries, damping_retries=retries)

    def _gptq(self, names: list[str], hessian: Tensor) -> tuple[Entries, int]:
        tied = self._rounding.targets[names[0]].role == "embedding"
        damping = max(self._rounding.damping, TIED_DAMPING * tied)
        weights, schemes = {n: self._weight(n) for n in names}, {n: self.plan[n] for n in names}
        rounder = Rounder(hessian, damping, self._search(weights), guided=False)
        return self._compact(gptq(weights, schemes, rounder)), rounder.retries

    def result(self) -> Calibration:
        entries, rounding = self._journal.entries, self._rounding
        names = [name for name in self.plan if name not in rounding.deferred]
        starts = {name: self._start(name) for name in names}
        offers = self._costs() if rounding.budget else {}
        costs = {name: float(f"{own[self.plan[name]]:.4g}") for name, own in offers.items()}
        transforms: list[Transform] = [self._equalization] * bool(self._equalization.columns)
        routes = {name: own.tolist() for name, own in sorted(entries.get(ROUTES, {}).items())}
        return Calibration(starts, transforms, rounding.solver, costs, routes=routes)

"""The one function that rounds a model's layers, for `calibrate` and for `ptq`."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from bitfold.checkpoint.calibration import Calibration, LayerStart
from bitfold.config.jobs import Rounding
from bitfold.console import progress
from bitfold.errors import BitfoldError
from bitfold.formats.grid import fit
from bitfold.formats.positions import PositionStorage
from bitfold.formats.scheme import Scheme
from bitfold.models.graph import Model, matrix_of
from bitfold.models.load import best_device
from bitfold.solve.budget import allot, sensitivities
from bitfold.solve.curvature import measure_curvature
from bitfold.solve.gptq import Solved, factorize, gptq
from bitfold.solve.guided import best_gains, damp, guided, rescale
from bitfold.solve.hessians import Batches, hessians_by_block
from bitfold.solve.journal import Entries, Journal
from bitfold.transforms.base import Transform, transformed
from bitfold.transforms.equalize import Equalization, find_folds

EQUALIZATION, WIDTHS = "<equalization>", "<widths>"  # their entries in the journal


def round_layers(
    model: Model, rounding: Rounding, batches: Batches, dtype: torch.dtype, journal: Journal
) -> Calibration:
    """Work out what the journal lacks. `dtype` is the source's. The model is left as it was."""
    plan, targets, device = dict(rounding.plan), rounding.targets, best_device()
    transforms: list[Transform] = []

    def weight(name: str) -> Tensor:
        matrix = matrix_of(model.get_submodule(name)).to(device).contiguous()
        if not matrix.sum().isfinite():
            raise BitfoldError(f"{name} holds weights that are not finite")
        return transformed(name, matrix, transforms)

    def by_scheme(names: Iterable[str]) -> dict[Scheme, dict[str, Tensor]]:
        found: dict[Scheme, dict[str, Tensor]] = {}
        for name in names:
            found.setdefault(plan[name], {})[name] = weight(name)
        return found

    def missing(names: Iterable[str]) -> list[str]:
        return [name for name in names if name not in journal.entries]

    def storage(name: str) -> PositionStorage:
        shape = targets[name].rows, targets[name].columns
        return PositionStorage.choose(rounding.storage, plan[name], shape)

    def compact(solved: Solved) -> Entries:
        return {
            name: LayerStart.of(*own, storage(name), rounding.loftq_rank).tensors()
            for name, own in solved.items()
        }

    # 1. What an error in each layer of the blocks costs in KL.
    in_blocks = {name: target for name, target in targets.items() if target.block}
    guiding, curvatures = rounding.solver == "guided" and bool(missing(in_blocks)), []
    if guiding or (rounding.budget and missing([WIDTHS])):
        curvatures = measure_curvature(model, in_blocks, batches, device, rounding.seed, guiding)
        for curvature in curvatures:
            damp(curvature, rounding.damping)

    # 2. Equalize, wherever a norm or a layer can take up the gains.
    if guiding and missing([EQUALIZATION]):
        found, groups = Equalization({}, {}, {}), {tuple(c.heights): c for c in curvatures}
        rescalable = [name for name, scheme in plan.items() if scheme.group_size != "tensor"]
        for names, fold in find_folds(model, list(groups), rescalable).items():
            gains = best_gains(groups[names], fold, torch.cat(list(map(weight, names))))
            found.add(model, names, fold, gains, dtype)
        journal.add({EQUALIZATION: found.tensors()})
        del groups
    if EQUALIZATION in journal.entries:
        transforms.append(equalization := Equalization.from_tensors(journal.entries[EQUALIZATION]))
        for curvature in curvatures:
            rescale(curvature, equalization)

    # 3. Under a budget, allot each layer its width.
    if rounding.budget:
        if missing([WIDTHS]):
            costs = sensitivities(curvatures, rounding, weight)
            widths = allot(
                costs, {name: targets[name].size for name in costs}, rounding.budget.bits
            )
            journal.add({WIDTHS: {name: torch.tensor(bits) for name, bits in widths.items()}})
        for name, bits in journal.entries[WIDTHS].items():
            plan[name] = replace(plan[name], bits=int(bits))

    # 4. Round: by the guided solver, which frees each curvature once it has served,
    for _ in progress(range(len(curvatures)), "Guided", "input") if guiding else ():
        curvature = curvatures.pop(0)
        entries: Entries = {}
        if missing(curvature.heights):
            feedback = factorize(curvature.inputs, 0.0)
            for scheme, weights in by_scheme(curvature.heights).items():
                entries |= compact(guided(weights, scheme, rounding.search, feedback, curvature))
            journal.add(entries, damping_retries=feedback.retries)
    curvatures.clear()

    # to the nearest level, as for embeddings, whose input is an index and has no Hessian,
    plain = [n for n in missing(plan) if rounding.solver == "rtn" or targets[n].role == "embedding"]
    for name in progress(plain, "Rounding", "layer") if plain else ():
        grid = fit(matrix := weight(name), plan[name], rounding.search)
        journal.add(compact({name: (grid, grid.positions(matrix))}))

    # or by GPTQ, a block at a time.
    rest = {name: targets[name] for name in missing(plan)}
    stream = hessians_by_block(model, rest, rounding.idle_blocks, batches, device)
    for hessians in stream if rest else ():
        entries, retries = {}, 0
        while hessians:
            sharing, hessian = hessians.pop()
            feedback = factorize(hessian, rounding.damping)
            retries += feedback.retries
            for scheme, weights in by_scheme(sharing).items():
                entries |= compact(
                    gptq(weights, scheme, rounding.search, feedback, hessian.diagonal())
                )
        journal.add(entries, damping_retries=retries)

    starts = {name: LayerStart.from_tensors(journal.entries[name], storage(name)) for name in plan}
    return Calibration(starts, transforms, rounding.solver)

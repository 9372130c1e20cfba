"""Putting a plan's layers on their grids, by rounding to nearest or by GPTQ."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from bitfold.config.jobs import Rounding
from bitfold.console import notice, progress
from bitfold.data.batches import inference_batches
from bitfold.data.store import TOKENS, Rows, TokenRow
from bitfold.errors import BitfoldError
from bitfold.models.structure import Model, matrix_of
from bitfold.quant import ranges
from bitfold.quant.gptq import compensate, factorize
from bitfold.quant.grid import Grid
from bitfold.quant.scheme import Scheme
from bitfold.solve.journal import Journal, Layers
from bitfold.solve.walk import walk

Inputs = list[dict[str, Tensor]]


def calibration_rows(samples: int) -> list[TokenRow]:
    """The first rows of the training split, which tokenize has shuffled by the seed."""
    rows = Rows(TOKENS / "train.arrow").first(samples) if samples else []
    if len(rows) < samples:
        notice(f"calibrate.samples is {samples}, but data.train has only {len(rows)} rows")
    return rows


def calibration_inputs(rows: list[TokenRow], model: Model, device: torch.device) -> Inputs:
    return [batch.inputs for batch in inference_batches(rows, model.config, device, padding=False)]


def choose_grid(
    weight: Tensor, scheme: Scheme, rounding: Rounding, importance: Tensor | None = None
) -> Grid:
    rule = rounding.range
    if rule == "auto" and rounding.solver == "gptq":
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


def place_layers(
    model: Model,
    rounding: Rounding,
    inputs: Inputs,
    device: torch.device,
    keep: Callable[[Grid, Tensor], dict[str, Tensor]],
    journal: Journal,
) -> None:
    """Add to the journal what `keep` makes of each missing layer's grid and unrounded positions.

    The model is left as it was.
    """

    def weight(name: str) -> Tensor:
        matrix = matrix_of(model.get_submodule(name)).to(device).contiguous()
        if not matrix.sum().isfinite():
            raise BitfoldError(f"{name} holds weights that are not finite")
        return matrix

    def solve(names: list[str], hessian: Tensor, solved: Layers) -> int:
        feedback = factorize(hessian, rounding.damping)
        importance = hessian.diagonal() / hessian.diagonal().mean().clamp(min=1e-30) + 1e-6
        for scheme in dict.fromkeys(plan[name] for name in names):
            alike = [name for name in names if plan[name] == scheme]
            matrices = [weight(name) for name in alike]
            grids = [choose_grid(m, scheme, rounding, importance) for m in matrices]
            kept = map(keep, grids, compensate(matrices, grids, feedback))
            solved.update(zip(alike, kept, strict=True))
        return feedback.retries

    plan = {name: scheme for name, scheme in rounding.plan.items() if name not in journal.layers}
    # An embedding's input is an index, so it has no Hessian.
    direct = [
        name
        for name in plan
        if rounding.solver == "rtn" or isinstance(model.get_submodule(name), nn.Embedding)
    ]
    for name in progress(direct, "Rounding", "layer") if direct else ():
        matrix = weight(name)
        grid = choose_grid(matrix, plan[name], rounding)
        journal.add({name: keep(grid, grid.positions(matrix))})

    rest = [name for name in plan if name not in direct]
    for shared in walk(model, rest, inputs, device) if rest else ():
        solved: Layers = {}
        retries = sum(solve(*shared.pop(), solved) for _ in range(len(shared)))
        journal.add(solved, damping_retries=retries)

"""Rounding whose errors pass along rows as well as columns, after YAQA (Tseng et al. 2025).

GPTQ lowers tr(E H Eᵀ). This lowers tr(G E H Eᵀ), where G says what errors in the outputs cost.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from bitfold.quant.gptq import Feedback, compensate
from bitfold.quant.grid import Grid, round_to_codes

BANDS = 6
OUTPUT_DAMPING = 0.3


def compensate_both_ways(
    weight: Tensor, outputs: Tensor, feedback: Feedback, choose: Callable[[Tensor], Grid]
) -> tuple[Grid, Tensor]:
    """GPTQ on one band of rows after another, each moved to offset the errors of those before.

    `outputs` is G, and `choose` gives some rows their grid. Returns unrounded positions.
    """
    costs = outputs.diagonal()
    order = (costs * weight.square().mean(1)).argsort(descending=True, stable=True)
    # Back to front, so that G = RRᵀ with R upper.
    backwards = order.flip(0)
    damped = outputs[backwards][:, backwards]
    damped.diagonal().add_(OUTPUT_DAMPING * (costs[backwards] + (float(costs.mean()) or 1.0)))
    root = torch.linalg.cholesky(damped).flip(0, 1)

    rows, grids, positions = weight[order], [], []
    errors, height = torch.empty_like(rows), -(-len(rows) // BANDS)
    for start in range(0, len(rows), height):
        band = slice(start, start + height)
        passed = root[:start, band].T @ errors[:start]
        target = rows[band] + torch.linalg.solve_triangular(root[band, band].T, passed, upper=False)
        grid = choose(target)
        (placed,) = compensate([target], [grid], feedback)
        errors[band] = rows[band] - grid.decode(round_to_codes(placed, grid.scheme))
        grids.append(grid)
        positions.append(placed)
    restored = order.argsort()
    return Grid.stacked(grids).rows(restored), torch.cat(positions)[restored]

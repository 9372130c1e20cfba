"""The guided solver: channels rescaled, and errors fed back both ways, by what they cost in KL.

GPTQ lowers tr(E H Eᵀ). After YAQA (Tseng et al. 2025) this lowers tr(G E H Eᵀ), where G says what
errors in the outputs cost.
"""

import torch
from torch import Tensor

from bitfold.formats.grid import Grid, fit, round_to_codes, stack
from bitfold.formats.scheme import Scheme, Search
from bitfold.solve.curvature import Curvature
from bitfold.solve.gptq import Feedback, Solved, compensate, factorize, gptq, importance
from bitfold.transforms.equalize import Equalization, Fold

# Weighted tokens count as fewer, so H needs more damping than GPTQ's.
DAMPING_FACTOR = 5
OUTPUT_DAMPING = 0.3
LARGEST_GAIN = 64.0
BANDS = 6


def damp(curvature: Curvature, damping: float) -> None:
    """By each column's own size: a few huge ones would make the mean swamp all others."""
    diagonal = curvature.inputs.diagonal()
    diagonal += DAMPING_FACTOR * damping * (diagonal + diagonal.median()) / 2


def best_gains(curvature: Curvature, fold: Fold, weight: Tensor) -> Tensor:
    """Stretch the columns whose errors cost most, so that their grid is finer, as AWQ does.

    The loss is Σ variance / gain² times the squared step, which goes as Σ energy · gain².
    """
    variances = factorize(curvature.inputs, 0.0).variances
    energies = curvature.costs @ weight.square()
    variance, energy = (
        torch.zeros(fold.width, dtype=torch.float64).index_add_(0, fold.channels, t.cpu().double())
        for t in (variances, energies)
    )
    logs = (variance / energy).log() / 4
    known = logs.isfinite()
    logs = (logs - logs[known].mean()).where(known, 0.0)
    return logs.exp().clamp(1 / LARGEST_GAIN, LARGEST_GAIN).float()


def rescale(curvature: Curvature, equalization: Equalization) -> None:
    """Make it that of the equalized layers."""
    device = curvature.inputs.device
    if (columns := equalization.columns.get(next(iter(curvature.heights)))) is not None:
        curvature.inputs /= torch.outer(columns, columns).to(device)
    gains = [equalization.rows.get(name, torch.ones(n)) for name, n in curvature.heights.items()]
    rows = torch.cat(gains).to(device)
    curvature.costs /= rows.square()
    if curvature.outputs is not None:
        curvature.outputs.div_(rows).div_(rows[:, None])


def guided(
    weights: dict[str, Tensor],
    scheme: Scheme,
    search: Search,
    feedback: Feedback,
    curvature: Curvature,
) -> Solved:
    """For those of the curvature's layers that have this scheme."""
    if scheme.group_size == "tensor":  # A band of rows cannot have a scale of its own.
        return gptq(weights, scheme, search, feedback, feedback.variances)
    assert curvature.outputs is not None
    every = torch.arange(len(curvature.costs), device=curvature.costs.device)
    own = torch.cat([every[curvature.rows(name)] for name in weights])
    outputs = curvature.outputs if len(own) == len(every) else curvature.outputs[own][:, own]
    stacked = torch.cat(list(weights.values()))
    grid, positions = compensate_both_ways(stacked, scheme, search, feedback, outputs)
    parts = every[: len(own)].split([len(weight) for weight in weights.values()])
    return {n: (grid.rows(rows), positions[rows]) for n, rows in zip(weights, parts, strict=True)}


def compensate_both_ways(
    weight: Tensor, scheme: Scheme, search: Search, feedback: Feedback, outputs: Tensor
) -> tuple[Grid, Tensor]:
    """GPTQ on one band of rows after another, each moved to offset the errors of those before.

    `outputs` is G. Returns the grid, and the unrounded positions.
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
        grid = fit(target, scheme, search, importance(feedback.variances))
        (placed,) = compensate([target], [grid], feedback)
        errors[band] = rows[band] - grid.decode_(round_to_codes(placed, scheme))
        grids.append(grid)
        positions.append(placed)
    restored = order.argsort()
    return stack(grids, list(map(len, positions))).rows(restored), torch.cat(positions)[restored]

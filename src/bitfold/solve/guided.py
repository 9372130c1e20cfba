"""The guided solver: channels rescaled, and errors fed back both ways, by what they cost in KL.

GPTQ lowers tr(E H Eᵀ). After YAQA (Tseng et al. 2025) this lowers tr(G E H Eᵀ), where G says what
errors in the outputs cost.
"""

import torch
from torch import Tensor

from bitfold.formats.floats import binade
from bitfold.formats.grid import round_to_codes, stack
from bitfold.formats.scheme import Scheme
from bitfold.layers.product import product
from bitfold.solve.curvature import Curvature
from bitfold.solve.gptq import factorize
from bitfold.solve.rounder import Rounder, Solved, by_scheme, gptq, split
from bitfold.transforms.equalize import Equalization, Fold

# Weighted tokens count as fewer, so H needs more damping than GPTQ's.
DAMPING_FACTOR = 5
# That of the embeddings and the head is nearly the same on any text, and so needs less.
VOCABULARY_DAMPING_FACTOR = 0.4
OUTPUT_DAMPING = 0.6
LARGEST_GAIN = 64.0
BANDS = 8
DOMINANT = 0.2  # of a column's energy, in one weight


def damp(curvature: Curvature, damping: float, in_block: bool = True) -> None:
    """By each column's own size: a few huge ones would make the mean swamp all others."""
    diagonal = curvature.inputs.diagonal()
    factor = DAMPING_FACTOR if in_block else VOCABULARY_DAMPING_FACTOR
    diagonal += factor * damping * (diagonal + diagonal.median()) / 2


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


def aligned_gains(gains: Tensor, costs: Tensor, fold: Fold, weight: Tensor) -> Tensor:
    """For FP4, move each gain so that a weight which dominates its column lands on a level.

    Its scales are too coarse for that. Such weights make a first token's huge activations, and
    offsetting their errors would spoil their rows for every other token.
    """
    if len(fold.channels) > fold.width:  # Several columns share each gain.
        return gains
    energies = costs[:, None] * weight.square()
    top, rows = energies.max(0)
    sizes = weight.gather(0, rows[None])[0].abs().cpu() * gains[fold.channels]
    units = binade(sizes) / 2  # A group's largest weight can be at 2, 3 or 4 of these.
    shifts = (sizes / units).round() * units / sizes
    dominant = (top > DOMINANT * energies.sum(0)).cpu()
    return gains.index_put((fold.channels,), gains[fold.channels] * shifts.where(dominant, 1.0))


def stretched(hessian: Tensor, name: str, equalization: Equalization) -> Tensor:
    """In place: the H of a layer, once it is equalized."""
    if (columns := equalization.columns.get(name)) is not None:
        hessian /= torch.outer(columns, columns).to(hessian.device)
    return hessian


def rescale(curvature: Curvature, equalization: Equalization) -> None:
    """Make it that of the equalized layers."""
    device = curvature.inputs.device
    stretched(curvature.inputs, next(iter(curvature.heights)), equalization)
    gains = [equalization.rows.get(name, torch.ones(n)) for name, n in curvature.heights.items()]
    rows = torch.cat(gains).to(device)
    curvature.costs /= rows.square()
    if curvature.outputs is not None:
        curvature.outputs.div_(rows).div_(rows[:, None])


def guided(
    weights: dict[str, Tensor], schemes: dict[str, Scheme], rounder: Rounder, outputs: Tensor | None
) -> Solved:
    """GPTQ on one band of rows after another, each moved to offset the errors of those before.

    `outputs` is G, of the `weights` one below the other. Without it the rows are independent.
    """
    if outputs is None:
        return gptq(weights, schemes, rounder)
    stacked, costs = torch.cat(list(weights.values())), outputs.diagonal()
    plan = _bands(weights, schemes, costs * stacked.square().mean(1))
    # Back to front, so that G = RRᵀ with R upper.
    backwards = torch.cat([band for _, bands in plan for band in bands]).flip(0)
    # Column-major, so that it is factored in place.
    lower = outputs[backwards[:, None], backwards].T
    lower.diagonal().add_(OUTPUT_DAMPING * (costs[backwards] + (float(costs.mean()) or 1.0)))
    torch.linalg.cholesky(lower, out=lower)

    errors, start, solved = torch.empty_like(stacked), 0, Solved()
    for names, bands in plan:
        scheme, grids, positions = schemes[names[0]], [], []
        for band in bands:
            own, rows = slice(start, start + len(band)), stacked[band]
            end = len(lower) - start
            root = lower[end - len(band) :, end - len(band) : end].T.flip(0, 1)  # Rᵀ's rows
            passed = product(root[:, :start], errors[:start])
            target = rows + torch.linalg.solve_triangular(root[:, own], passed, upper=False)
            ((grid, placed),) = rounder.solve([target], scheme)
            errors[own], start = rows - grid.decode_(round_to_codes(placed, scheme)), own.stop
            grids.append(grid)
            positions.append(placed)
        restored = torch.cat(bands).argsort()
        grid = grids[0] if scheme.group_size == "tensor" else stack(grids).rows(restored)
        parts = split(grid, torch.cat(positions)[restored], [len(weights[n]) for n in names])
        solved.update(zip(names, parts, strict=True))
    return solved


def _bands(
    weights: dict[str, Tensor], schemes: dict[str, Scheme], stakes: Tensor
) -> list[tuple[list[str], tuple[Tensor, ...]]]:
    """Layers of one scheme, and their rows in bands. The largest errors come first."""
    every = torch.arange(len(stakes), device=stakes.device).split(list(map(len, weights.values())))
    rows = dict(zip(weights, every, strict=True))
    plan: list[tuple[list[str], tuple[Tensor, ...]]] = []
    for scheme, names in sorted(by_scheme(schemes).items(), key=lambda item: item[0].bits):
        if scheme.group_size == "tensor":  # A band of rows cannot have a scale of its own.
            plan += [([name], (rows[name],)) for name in names]
            continue
        own = torch.cat([rows[name] for name in names])
        order = own[stakes[own].argsort(descending=True, stable=True)]
        count = min(-(-BANDS * len(own) // len(stakes)), len(own))
        plan.append((names, order.tensor_split(count)))
    return plan

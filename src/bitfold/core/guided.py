"""The guided solver, which feeds rounding errors back along both rows and columns.

GPTQ lowers tr(E H Eᵀ). After YAQA (Tseng et al. 2025) this lowers tr(G E H Eᵀ), where G says what
errors in the outputs cost.
"""

import math
from itertools import accumulate

import torch
from torch import Tensor

from bitfold.core.batched import submatrix
from bitfold.core.rounder import Rounder, Solved, by_scheme, gptq, split
from bitfold.formats.grid import round_to_codes, stack
from bitfold.formats.scheme import Scheme
from bitfold.layers.product import product

BANDS = 8
GROWTH = 1.25  # of each band over the one before. The costly rows come first, and gain most.


def guided(
    weights: dict[str, Tensor], schemes: dict[str, Scheme], rounder: Rounder, outputs: list[Tensor]
) -> Solved:
    """`outputs` is G, damped, in parts that each have an equal share of every layer's rows.

    Errors pass only between the rows of a part. With no part, all rows are independent.
    """
    has_one_scale = any(scheme.group_size == "tensor" for scheme in schemes.values())
    if not outputs or (outputs[1:] and has_one_scale):
        return gptq(weights, schemes, rounder)
    shares = zip(*(weight.tensor_split(len(outputs)) for weight in weights.values()), strict=True)
    parts = [
        _in_bands(dict(zip(weights, share, strict=True)), schemes, rounder, part)
        for share, part in zip(shares, outputs, strict=True)
    ]
    if len(parts) == 1:
        return parts[0]
    grids = {name: stack([part[name][0] for part in parts]) for name in weights}
    return {name: (grids[name], torch.cat([p.pop(name)[1] for p in parts])) for name in weights}


def _in_bands(
    weights: dict[str, Tensor], schemes: dict[str, Scheme], rounder: Rounder, outputs: Tensor
) -> Solved:
    """Run GPTQ on one band of rows after another, each moved to offset the errors before it.

    `outputs` is G of the `weights` one below the other.
    """
    stacked, costs = torch.cat(list(weights.values())), outputs.diagonal()
    plan = _bands(weights, schemes, costs * stacked.square().mean(1))
    # Back to front, so that G = RRᵀ with R upper.
    backwards = torch.cat([band for _, bands in plan for band in bands]).flip(0)
    # Column-major, so that it is factored in place.
    lower = submatrix(outputs, backwards).T
    torch.linalg.cholesky(lower, out=lower)

    errors, start, solved = torch.empty_like(stacked), 0, Solved()
    for names, bands in plan:
        scheme, grids, positions = schemes[names[0]], [], []
        for band in bands:
            current, rows = slice(start, start + len(band)), stacked[band]
            end = len(lower) - start
            root = lower[end - len(band) :, end - len(band) : end].T.flip(0, 1)  # Rᵀ's rows
            passed = product(root[:, :start], errors[:start])
            target = rows + torch.linalg.solve_triangular(root[:, current], passed, upper=False)
            ((grid, placed),) = rounder.solve([target], scheme)
            errors[current] = rows - grid.decode_(round_to_codes(placed, scheme))
            start = current.stop
            grids.append(grid)
            positions.append(placed)
        restored = torch.cat(bands).argsort()
        grid = grids[0] if scheme.group_size == "tensor" else stack(grids).rows(restored)
        parts = split(grid, torch.cat(positions)[restored], [len(weights[n]) for n in names])
        solved.update(zip(names, parts, strict=True))
    return solved


def _bands(
    weights: dict[str, Tensor], schemes: dict[str, Scheme], sensitivity: Tensor
) -> list[tuple[list[str], tuple[Tensor, ...]]]:
    """Return the layers of each scheme, with their rows in bands. The largest errors come first."""
    every = torch.arange(len(sensitivity), device=sensitivity.device).split(
        list(map(len, weights.values()))
    )
    rows = dict(zip(weights, every, strict=True))
    plan: list[tuple[list[str], tuple[Tensor, ...]]] = []
    for scheme, names in sorted(by_scheme(schemes).items(), key=lambda item: item[0].bits):
        if scheme.group_size == "tensor":  # A band of rows cannot have a scale of its own.
            plan += [([name], (rows[name],)) for name in names]
            continue
        indices = torch.cat([rows[name] for name in names])
        order = indices[sensitivity[indices].argsort(descending=True, stable=True)]
        count = min(-(-BANDS * len(indices) // len(sensitivity)), len(indices))
        ends = list(accumulate(GROWTH**band for band in range(count)))
        cuts = {math.ceil(len(order) * end / ends[-1]) for end in ends[:-1]} - {len(order)}
        plan.append((names, order.tensor_split(sorted(cuts))))
    return plan

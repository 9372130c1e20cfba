"""Allotting each layer a width, under a mean that may not be passed."""

import heapq
from collections.abc import Callable, Mapping

from torch import Tensor

from bitfold.config.jobs import Rounding
from bitfold.config.params import NARROWEST_ALLOTTED, WIDEST_ALLOTTED
from bitfold.formats.grid import grouped
from bitfold.solve.curvature import Curvature
from bitfold.solve.gptq import factorize

LOSS_PER_BIT = 4.0  # One bit fewer doubles the step.


def sensitivities(
    curvatures: list[Curvature], rounding: Rounding, weight: Callable[[str], Tensor]
) -> dict[str, float]:
    """For each layer of the budget: proportional to the KL that rounding adds, at one width."""
    found, budgeted = {}, rounding.budget.layers if rounding.budget else []
    for curvature in curvatures:
        columns = curvature.inputs.diagonal()
        if rounding.solver != "rtn":
            columns = factorize(curvature.inputs, 0.0).variances
        for name in (name for name in curvature.heights if name in budgeted):
            scheme, rows = rounding.plan[name], curvature.costs[curvature.rows(name)]
            peaks = grouped(weight(name).abs(), scheme).amax(-1).square()
            found[name] = float((peaks * grouped(rows[:, None] * columns, scheme).sum(-1)).sum())
    return found


def allot(
    sensitivities: Mapping[str, float], sizes: Mapping[str, int], bits: int
) -> dict[str, int]:
    """Spend `bits` in all, each time on the layer in which one more saves most for its size."""
    widths = dict.fromkeys(sensitivities, NARROWEST_ALLOTTED)
    left = bits - NARROWEST_ALLOTTED * sum(sizes[name] for name in widths)
    offers = [(-sensitivities[name] / sizes[name], name) for name in widths]
    heapq.heapify(offers)
    while offers:
        saving, name = heapq.heappop(offers)
        if sizes[name] <= left and widths[name] < WIDEST_ALLOTTED:
            widths[name] += 1
            left -= sizes[name]
            heapq.heappush(offers, (saving / LOSS_PER_BIT, name))
    return widths

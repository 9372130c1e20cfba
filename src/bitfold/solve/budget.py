"""Allotting each layer a width, under a mean that may not be passed."""

import heapq
from collections.abc import Mapping

from torch import Tensor

from bitfold.config.params import NARROWEST_ALLOTTED, WIDEST_ALLOTTED
from bitfold.quant.grid import grouped
from bitfold.quant.scheme import Scheme

LOSS_PER_BIT = 4.0  # One bit fewer doubles the step.


def sensitivity(weight: Tensor, scheme: Scheme, row_costs: Tensor, column_costs: Tensor) -> float:
    """Proportional to the KL that rounding adds, among layers of one width."""
    peaks = grouped(weight.abs(), scheme).amax(-1).square()
    return float((peaks * grouped(row_costs[:, None] * column_costs, scheme).sum(-1)).sum())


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

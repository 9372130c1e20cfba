"""Allotting each layer a scheme, for the least KL in a size that may not be passed."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from bitfold.config.jobs import Budget
from bitfold.formats.grid import quantize, round_to_codes
from bitfold.formats.scheme import Scheme, Search
from bitfold.solve.gptq import importance

SAMPLED_WEIGHTS = 1 << 14  # of a matrix, which are rounded to each scheme
FEWEST_SAMPLED_ROWS = 16
STEPS = 1 << 16  # into which the spare size is divided

Costs = dict[str, dict[Scheme, float]]  # the KL that each layer would add in each scheme


def measure_costs(
    weight: Tensor, rows: Tensor, columns: Tensor, schemes: Sequence[Scheme], search: Search
) -> dict[Scheme, float]:
    """½ Σ rows[i]·columns[j]·error[i, j]², from rows drawn by how much is at stake in them."""
    stakes = (rows * (weight.square() @ columns)).double()
    if not (total := float(stakes.sum())):
        return dict.fromkeys(schemes, 0.0)
    count = max(SAMPLED_WEIGHTS // weight.shape[1], FEWEST_SAMPLED_ROWS)
    marks = (torch.arange(count, device=weight.device) + 0.5) * (total / count)
    drawn = torch.searchsorted(stakes.cumsum(0), marks)
    shares, costs = (rows[drawn] / stakes[drawn] * (total / count)).float(), {}
    for scheme in schemes:
        # One scale for the whole matrix cannot be told from a few rows.
        sample, picked = (weight, drawn) if scheme.group_size == "tensor" else (weight[drawn], ...)
        grid, positions = quantize(sample, scheme, search, importance(columns))
        errors = (grid.decode_(round_to_codes(positions, scheme)) - sample)[picked]
        costs[scheme] = float(shares @ errors.square_() @ columns) / 2
    return costs


def allot(budget: Budget, costs: Mapping[str, Mapping[Scheme, float]]) -> dict[str, Scheme]:
    offers = [
        [
            (size, sum(costs[name][budget.schemes[at]] for name in unit.layers))
            for at, size in unit.sizes
        ]
        for unit in budget.units
    ]
    chosen = zip(budget.units, knapsack(offers, budget.total), strict=True)
    return {name: budget.schemes[unit.sizes[at][0]] for unit, at in chosen for name in unit.layers}


def knapsack(offers: list[list[tuple[int, float]]], total: int) -> list[int]:
    """The index of one (size, cost) in each list: the least cost with sizes within `total`."""
    smallest = [min(size for size, _ in own) for own in offers]
    extras = [
        [size - least for size, _ in own] for own, least in zip(offers, smallest, strict=True)
    ]
    spare = min(total - sum(smallest), sum(map(max, extras)))
    step = max(math.gcd(*(extra for own in extras for extra in own)), math.ceil(spare / STEPS), 1)
    steps = [[math.ceil(extra / step) for extra in own] for own in extras]

    best, choices = np.zeros(spare // step + 1), []  # by the steps that may be spent
    for own, needed in zip(offers, steps, strict=True):
        trials = np.full((len(own), len(best)), np.inf)
        for trial, (_, cost), more in zip(trials, own, needed, strict=True):
            trial[more:] = best[: max(len(best) - more, 0)] + cost
        best = trials.min(0)
        choices.append(trials.argmin(0).astype(np.uint8))
    chosen, left = list[int](), len(best) - 1
    for choice, needed in zip(reversed(choices), reversed(steps), strict=True):
        chosen.insert(0, int(choice[left]))
        left -= needed[chosen[0]]

    # Sizes were rounded up to whole steps, so a little may be left to spend.
    while True:
        room = total - sum(own[at][0] for own, at in zip(offers, chosen, strict=True))
        saving, unit, index = max(
            (own[chosen[unit]][1] - cost, unit, index)
            for unit, own in enumerate(offers)
            for index, (size, cost) in enumerate(own)
            if size - own[chosen[unit]][0] <= room
        )
        if saving <= 0:
            return chosen
        chosen[unit] = index

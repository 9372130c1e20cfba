"""Allocating a scheme to each layer, for the least KL within a size."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from bitfold.config.solver import Budget, Schemes
from bitfold.console import progress
from bitfold.core.gptq import importance
from bitfold.core.problem import Problem
from bitfold.core.rounder import Rounder
from bitfold.formats.grid import quantize, round_to_codes
from bitfold.formats.scheme import Scheme, Search
from bitfold.store import Store

SAMPLED_WEIGHTS = 1 << 14  # of a matrix, which are rounded to each scheme
FEWEST_SAMPLED_ROWS = 16
STEPS = 1 << 16  # into which the knapsack divides the spare size
# The true KL over the estimate, which knows neither that G halves the errors of these layers nor
# that a value's error reaches many tokens at once.
ATTENTION_COSTS = {"query": 0.5, "key": 0.55, "value": 1.5, "qkv": 0.75}

Costs = dict[str, dict[Scheme, float]]  # the KL that each layer would add in each scheme


def estimate_costs(problem: Problem, budget: Budget, store: Store) -> Costs:
    """Return the cost of each scheme that a layer may get. It is the same for every total."""
    statistics, settings = problem.statistics, problem.settings
    choices = {name: [scheme] for name, scheme in problem.schemes.items()} | budget.choices

    def costs_at(position: int) -> Costs:
        costs = {}
        for curvature in problem.curvatures(position, choices, with_outputs=False):
            rounder = Rounder(curvature.inputs, 0.0, settings.search, guided=True)
            for name in curvature.heights:
                if settings.method == "rtn":
                    columns = curvature.inputs.diagonal()
                else:
                    columns = rounder.feedback(problem.schemes[name]).variances
                # Damping guides the solver, but is no cost.
                columns = (columns - curvature.damping).clamp(min=0)
                rows = curvature.costs[curvature.rows(name)] / statistics.stream.tokens
                rows *= statistics.routed_shares.get(name.rpartition(".")[0], 1.0)
                if settings.method == "guided":
                    rows *= ATTENTION_COSTS.get(statistics.measurement.targets[name].role, 1.0)
                weight = problem.weight(name)
                costs[name] = sample_costs(weight, rows, columns, choices[name], settings.search)
        return costs

    store, costs = store.within("costs", settings, problem.schemes, choices), Costs()
    for position in progress(statistics.positions, "Costs", "block"):
        costs |= store.get(position, partial(costs_at, position))
    return costs


def sample_costs(
    weight: Tensor, rows: Tensor, columns: Tensor, schemes: Sequence[Scheme], search: Search
) -> dict[Scheme, float]:
    """Estimate ½ Σ rows[i]·columns[j]·error[i, j]² from rows drawn by their sensitivity."""
    sensitivity = (rows * (weight.square() @ columns)).double()
    if not (total := float(sensitivity.sum())):
        return dict.fromkeys(schemes, 0.0)
    count = max(SAMPLED_WEIGHTS // weight.shape[1], FEWEST_SAMPLED_ROWS)
    marks = (torch.arange(count, device=weight.device) + 0.5) * (total / count)
    drawn = torch.searchsorted(sensitivity.cumsum(0), marks)
    shares, costs = (rows[drawn] / sensitivity[drawn] * (total / count)).float(), {}
    for scheme in schemes:
        # One scale for the whole matrix cannot be found from a few rows.
        sample, picked = (weight, drawn) if scheme.group_size == "tensor" else (weight[drawn], ...)
        grid, positions = quantize(sample, scheme, search, importance(columns))
        errors = (grid.decode_(round_to_codes(positions, scheme)) - sample)[picked]
        costs[scheme] = float(shares @ errors.square_() @ columns) / 2
    return costs


def allocate(costs: Costs, budget: Budget) -> Schemes:
    """Return the schemes of the budget's layers that fit it at the least total cost."""
    options = [
        [
            (size, sum(costs[name][budget.schemes[index]] for name in unit.layers))
            for index, size in unit.sizes
        ]
        for unit in budget.units
    ]
    return {
        name: budget.schemes[unit.sizes[choice][0]]
        for unit, choice in zip(budget.units, knapsack(options, budget.total), strict=True)
        for name in unit.layers
    }


def knapsack(units: list[list[tuple[int, float]]], total: int) -> list[int]:
    """Choose one (size, cost) in each list, for the least cost with sizes within `total`."""
    smallest = [min(size for size, _ in options) for options in units]
    extras = [
        [size - least for size, _ in options]
        for options, least in zip(units, smallest, strict=True)
    ]
    spare = min(total - sum(smallest), sum(map(max, extras)))
    step = max(math.gcd(*(extra for row in extras for extra in row)), math.ceil(spare / STEPS), 1)
    steps = [[math.ceil(extra / step) for extra in row] for row in extras]

    best, choices = np.zeros(spare // step + 1), []  # by the steps that may be spent
    for options, needed in zip(units, steps, strict=True):
        trials = np.full((len(options), len(best)), np.inf)
        for trial, (_, cost), more in zip(trials, options, needed, strict=True):
            trial[more:] = best[: max(len(best) - more, 0)] + cost
        best = trials.min(0)
        choices.append(trials.argmin(0).astype(np.uint8))
    chosen, left = list[int](), len(best) - 1
    for choice, needed in zip(reversed(choices), reversed(steps), strict=True):
        chosen.insert(0, int(choice[left]))
        left -= needed[chosen[0]]

    # Sizes were rounded up to whole steps, so a little may be left to spend.
    while True:
        room = total - sum(options[at][0] for options, at in zip(units, chosen, strict=True))
        saving, unit, index = max(
            (options[chosen[unit]][1] - cost, unit, index)
            for unit, options in enumerate(units)
            for index, (size, cost) in enumerate(options)
            if size - options[chosen[unit]][0] <= room
        )
        if saving <= 0:
            return chosen
        chosen[unit] = index

"""Allocating a scheme to each layer, for the least KL within a size."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from bitfold.config.solver import Budget, Schemes
from bitfold.console import progress
from bitfold.core.batched import batch_of, diagonal, sum_rows
from bitfold.core.curvature import Curvature
from bitfold.core.gptq import importance
from bitfold.core.problem import Problem
from bitfold.core.rounder import Rounder
from bitfold.formats.blocks import largest_of
from bitfold.formats.grid import quantize, round_to_codes
from bitfold.formats.scheme import Scheme, Search
from bitfold.store import Store

SAMPLED_WEIGHTS = 1 << 14  # of a matrix, which are rounded to each scheme
FEWEST_SAMPLED_ROWS = 16
MOST_SAMPLED_EXPERTS = 4  # A batch of experts gets the sample of at most this many matrices.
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
        costs = Costs()
        for batch in problem.curvatures(position, problem.schemes, with_outputs=False):
            costs |= _batch_costs(problem, batch, choices)
            del batch  # before the next one is made
        return costs

    store, costs = store.within("costs", settings, problem.schemes, choices), Costs()
    for position in progress(statistics.positions, "Costs", "block"):
        costs |= store.get(position, partial(costs_at, position))
    return costs


def _batch_costs(
    problem: Problem, batch: list[Curvature], choices: dict[str, list[Scheme]]
) -> Costs:
    """Experts are sampled together. They share the cost by the size of their errors."""
    statistics, settings, costs = problem.statistics, problem.settings, Costs()
    hessian = batch_of([curvature.inputs for curvature in batch])
    damping = batch_of([torch.as_tensor(curvature.damping) for curvature in batch])
    rounder = Rounder(hessian, 0.0, settings.search, guided=True)
    for names in zip(*(curvature.heights for curvature in batch), strict=True):
        if settings.method == "rtn":
            columns = diagonal(hessian)
        else:
            columns = rounder.feedback(problem.schemes[names[0]]).variances
        columns = (columns - damping).clamp(min=0)  # Damping guides the solver, but is no cost.
        rows = torch.cat(
            [
                c.costs[c.rows(name)] * statistics.routed_shares.get(name.rpartition(".")[0], 1.0)
                for c, name in zip(batch, names, strict=True)
            ]
        ).div_(statistics.stream.tokens)
        if settings.method == "guided":
            rows *= ATTENTION_COSTS.get(statistics.measurement.targets[names[0]].role, 1.0)
        weight = batch_of(list(problem.weights(names)[0].values())).flatten(0, -2)
        schemes = list(dict.fromkeys(scheme for name in names for scheme in choices[name]))
        together = sample_costs(weight, rows, columns, schemes, settings.search)
        shares = [1.0]
        if names[1:]:
            sums = (rows * weight.square().sum(1)).view(len(names), -1).sum(1) * columns.mean(1)
            shares = (sums / sums.sum()).nan_to_num_().tolist()
        for name, share in zip(names, shares, strict=True):
            costs[name] = {scheme: share * together[scheme] for scheme in choices[name]}
    return costs


def _row_costs(weight: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """Return, on the host, what it would cost to lose each row, and the size of its errors.

    The second is the row's cost, up to a factor, if its errors are alike in all columns.
    """
    squares = weight.square().unflatten(0, (*columns.shape[:-1], -1))
    even = columns.mean(-1, keepdim=True).expand_as(columns)
    lost, sizes = (rows * sum_rows(costs, squares.mT).flatten() for costs in (columns, even))
    return lost.cpu().double(), sizes.cpu().double()


def sample_costs(
    weight: Tensor, rows: Tensor, columns: Tensor, schemes: Sequence[Scheme], search: Search
) -> dict[Scheme, float]:
    """Estimate ½ Σ rows[i]·columns[j]·error[i, j]² from rows drawn by their likely share of it.

    For a batch, `columns` has a vector for each member, and the estimate is of their sum.
    """
    # One huge weight in a costly column can be all that is lost, and yet round without error.
    # So half of the rows are drawn by the size of their errors.
    (lost, sizes), columns = _row_costs(weight, rows, columns), torch.atleast_2d(columns)
    chances = (lost / lost.sum() + sizes / sizes.sum()).nan_to_num_()
    if not (total := float(chances.sum())):
        return dict.fromkeys(schemes, 0.0)
    count = max(SAMPLED_WEIGHTS // weight.shape[1], FEWEST_SAMPLED_ROWS)
    count *= min(len(columns), MOST_SAMPLED_EXPERTS)
    marks = (torch.arange(count, dtype=torch.float64) + 0.5) * (total / count)
    drawn = torch.searchsorted(chances.cumsum(0), marks)
    shares = (total / count / chances[drawn]).to(rows)
    drawn = drawn.to(weight.device)
    costs = (shares * rows[drawn])[:, None] * columns[drawn // (len(weight) // len(columns))]
    sample, errors = weight[drawn], []
    search, for_search = (
        replace(search, largest=largest_of(sample, search)),
        importance(columns).mean(0),
    )
    for scheme in schemes:
        # One scale for the whole matrix cannot be found from a few rows.
        rounded, picked = (weight, drawn) if scheme.group_size == "tensor" else (sample, ...)
        grid, positions = quantize(rounded, scheme, search, for_search)
        error = (grid.decode_(round_to_codes(positions, scheme)) - rounded)[picked]
        errors.append(error.square_().mul_(costs).sum() / 2)
    return dict(zip(schemes, torch.stack(errors).tolist(), strict=True))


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

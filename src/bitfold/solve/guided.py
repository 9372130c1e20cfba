"""The guided solver: channels rescaled, and errors fed back both ways, by what they cost in KL."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from bitfold.models.equalization import COLUMNS, ROWS, Equalization
from bitfold.models.structure import Model
from bitfold.quant.gptq import Feedback, compensate, factorize
from bitfold.quant.grid import Grid
from bitfold.quant.scheme import Scheme
from bitfold.quant.two_sided import compensate_both_ways
from bitfold.solve.fisher import Curvature
from bitfold.solve.folds import Fold, divided_norm, find_folds

# Weighted tokens count as fewer, so H needs more damping than GPTQ's.
DAMPING_FACTOR = 5
LARGEST_GAIN = 64.0

Matrices = Callable[[str], Tensor]  # a layer's [out, in] weights by its name


def damp(curvature: Curvature, damping: float) -> None:
    """By each column's own size: a few huge ones would make the mean swamp all others."""
    diagonal = curvature.inputs.diagonal()
    diagonal += DAMPING_FACTOR * damping * (diagonal + diagonal.median()) / 2


def equalize(
    model: Model,
    curvatures: list[Curvature],
    plan: Mapping[str, Scheme],
    weight: Matrices,
    dtype: torch.dtype,
) -> Equalization:
    """Stretch the columns whose errors cost most, so that their grid is finer, as AWQ does."""
    rescalable = [name for name, scheme in plan.items() if scheme.group_size != "tensor"]
    by_layers = {tuple(curvature.heights): curvature for curvature in curvatures}
    tensors: dict[str, Tensor] = {}
    for layers, fold in find_folds(model, list(by_layers), rescalable).items():
        gains = _best_gains(by_layers[layers], fold, weight)
        producer = model.get_submodule(fold.producer)
        if fold.offset is None:
            tensors[fold.producer + ROWS] = 1 / gains
            floats = {} if producer.bias is None else {"bias": producer.bias / gains}
        else:
            # The norm ships in the source's type, so take the nearest gains that it can hold.
            held = divided_norm(producer, gains, fold.offset)["weight"].to(dtype).float()
            exact = (producer.weight + fold.offset) / (held + fold.offset)
            gains = exact.where(exact.isfinite() & (exact > 0), 1.0)
            floats = divided_norm(producer, gains, fold.offset)
        tensors |= {f"{fold.producer}.{key}": t.to(dtype).float() for key, t in floats.items()}
        tensors |= {name + COLUMNS: gains[fold.channels] for name in layers}
    return Equalization(tensors)


def _best_gains(curvature: Curvature, fold: Fold, weight: Matrices) -> Tensor:
    """The loss is Σ variance / gain² times the squared step, which goes as Σ energy · gain²."""
    variances = factorize(curvature.inputs, 0.0).variances
    energies = curvature.costs @ torch.cat(list(map(weight, curvature.heights))).square_()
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
    found, device = equalization.tensors, curvature.inputs.device
    if (columns := found.get(next(iter(curvature.heights)) + COLUMNS)) is not None:
        curvature.inputs /= torch.outer(columns, columns).to(device)
    gains = [found.get(name + ROWS, torch.ones(n)) for name, n in curvature.heights.items()]
    rows = torch.cat(gains).to(device)
    curvature.costs /= rows.square()
    if curvature.outputs is not None:
        curvature.outputs.div_(rows).div_(rows[:, None])


def solve_guided(
    curvature: Curvature,
    feedback: Feedback,
    names: list[str],
    scheme: Scheme,
    weight: Matrices,
    choose: Callable[[Tensor], Grid],
) -> Iterator[tuple[Grid, Tensor]]:
    """The grid and unrounded positions of each of these layers, which share a scheme."""
    matrices = list(map(weight, names))
    if scheme.group_size == "tensor":  # A band of rows cannot have a scale of its own.
        grids = list(map(choose, matrices))
        yield from zip(grids, compensate(matrices, grids, feedback), strict=True)
        return
    assert curvature.outputs is not None
    every = torch.arange(len(curvature.costs), device=curvature.costs.device)
    own = torch.cat([every[curvature.rows(name)] for name in names])
    outputs = curvature.outputs if len(own) == len(every) else curvature.outputs[own][:, own]
    grid, positions = compensate_both_ways(torch.cat(matrices), outputs, feedback, choose)
    for rows in every[: len(own)].split([len(matrix) for matrix in matrices]):
        yield grid.rows(rows), positions[rows]

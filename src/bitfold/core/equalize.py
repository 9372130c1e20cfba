"""Equalization, as in AWQ (Lin et al. 2023).

The input columns whose errors cost most are stretched, so that their grid is finer. The norm or
layer that feeds them shrinks to match, and the model computes what it did before.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from bitfold.core.curvature import Curvature
from bitfold.core.folds import Fold, InputGroup, divided_norm
from bitfold.core.gptq import factorize
from bitfold.formats.floats import binade
from bitfold.models.graph import Model

LARGEST_GAIN = 64.0
DOMINANT = 0.2  # A weight with this share of its column's energy dominates the column.


@dataclass(frozen=True)
class Equalization:
    floats: dict[str, Tensor] = field(default_factory=dict)  # the norms and biases that it changed
    rows: dict[str, Tensor] = field(default_factory=dict)  # each layer's gains
    columns: dict[str, Tensor] = field(default_factory=dict)

    def __or__(self, other: "Equalization") -> "Equalization":
        return Equalization(
            self.floats | other.floats, self.rows | other.rows, self.columns | other.columns
        )

    def apply(self, name: str, matrix: Tensor) -> Tensor:
        """Return a layer's [out, in] matrix as it is to be rounded."""
        if name in self.columns:
            matrix = matrix * self.columns[name].to(matrix.device)
        if name in self.rows:
            matrix = matrix * self.rows[name].to(matrix.device)[:, None]
        return matrix

    def undo(self, name: str, matrix: Tensor) -> Tensor:
        return matrix / self.apply(name, torch.ones_like(matrix))

    def rescale_hessian_(self, name: str, hessian: Tensor) -> Tensor:
        """Turn a layer's H into that of the equalized layer, in place."""
        if (columns := self.columns.get(name)) is not None:
            columns = columns.to(hessian.device)
            hessian.div_(columns).div_(columns[:, None])
        return hessian

    def rescale_(self, curvature: Curvature) -> Curvature:
        """Turn a curvature into that of the equalized layers, in place."""
        self.rescale_hessian_(next(iter(curvature.heights)), curvature.inputs)
        gains = [self.rows.get(name, torch.ones(n)) for name, n in curvature.heights.items()]
        rows = torch.cat(gains).to(curvature.inputs.device)
        curvature.costs /= rows.square()
        for part, gain in zip(curvature.outputs, curvature.by_part(rows), strict=True):
            part.div_(gain).div_(gain[:, None])
        return curvature

    def add(
        self, model: Model, layers: InputGroup, fold: Fold, gains: Tensor, dtype: torch.dtype
    ) -> None:
        """Stretch these layers by a gain for each output of the fold's producer."""
        producer = model.get_submodule(fold.producer)
        if fold.offset is None:
            self.rows[fold.producer] = 1 / gains
            floats = {} if producer.bias is None else {"bias": producer.bias / gains}
        else:
            # The norm ships in `dtype`, so take the nearest gains that it can hold.
            stored = divided_norm(producer, gains, fold.offset)["weight"].to(dtype).float()
            exact = (producer.weight + fold.offset) / (stored + fold.offset)
            gains = exact.where(exact.isfinite() & (exact > 0), 1.0)
            floats = divided_norm(producer, gains, fold.offset)
        self.floats.update({f"{fold.producer}.{k}": t.to(dtype).float() for k, t in floats.items()})
        for name in layers:
            self.columns[name] = gains[fold.channels]


def best_gains(curvature: Curvature, fold: Fold, weight: Tensor) -> Tensor:
    """Return the gains with the least expected loss, which are (variance / energy)^¼.

    The loss is Σ variance / gain² times the squared step, and that goes as Σ energy · gain².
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

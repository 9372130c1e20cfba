"""GPTQ (Frantar et al. 2022), with the scales fixed beforehand."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bitfold.errors import BitfoldError
from bitfold.quant.grid import Grid, round_to_codes

COLUMNS_PER_BLOCK = 128
PANEL = 384
RETRIES = 8


class Gram:
    """A running XᵀX. Only the upper panels are multiplied; `matrix` mirrors them."""

    def __init__(self, width: int, device: torch.device) -> None:
        self._upper = torch.zeros(width, width, device=device)

    def add(self, inputs: Tensor) -> None:
        rows = inputs.reshape(-1, inputs.shape[-1]).float()
        for start in range(0, rows.shape[1], PANEL):
            panel = slice(start, start + PANEL)
            self._upper[panel, start:].addmm_(rows[:, panel].T, rows[:, start:])

    def matrix(self) -> Tensor:
        return self._upper.triu() + self._upper.triu(1).T


@dataclass(frozen=True)
class Feedback:
    """How one column's rounding error passes to the later ones."""

    order: Tensor  # columns by falling diag(H)
    shares: Tensor  # U / diag(U), where U is the upper Cholesky factor of H⁻¹ in that order
    retries: int  # how often the damping had to be raised


def factorize(hessian: Tensor, damping: float) -> Feedback:
    if not hessian.isfinite().all():
        raise BitfoldError("the calibration inputs are not finite: the model overflows on them")
    order = hessian.diagonal().argsort(descending=True, stable=True)
    # Factoring H back to front gives H = RRᵀ with R upper, and so U = R⁻¹ with no H⁻¹ formed.
    backwards = order.flip(0)
    reordered = hessian[backwards][:, backwards]
    identity = torch.eye(len(order), device=hessian.device)
    level = float(hessian.diagonal().mean()) or 1.0
    for retries in range(RETRIES):
        lower, failed = torch.linalg.cholesky_ex(reordered + damping * level * identity)
        if not failed:
            upper = torch.linalg.solve_triangular(lower.flip(0, 1), identity, upper=True)
            if upper.isfinite().all():
                return Feedback(order, upper / upper.diagonal()[:, None], retries)
        damping = max(10 * damping, 1e-4)
    raise BitfoldError("GPTQ's Hessian cannot be factored at any damping; use rtn instead")


def compensate(weights: list[Tensor], grids: list[Grid], feedback: Feedback) -> list[Tensor]:
    """Return each matrix's error-compensated positions, just before their rounding.

    The matrices share an input and a scheme, so they are solved as one.
    """
    scheme = grids[0].scheme
    heights = [len(weight) for weight in weights]
    pairs = list(zip(grids, heights, strict=True))
    scales = torch.cat([grid.scale.expand(rows, -1) for grid, rows in pairs]).T.contiguous()
    offsets = torch.cat([grid.offset.expand(rows, -1) for grid, rows in pairs]).T.contiguous()
    columns = torch.cat(weights).T[feedback.order].contiguous()
    groups = (feedback.order // (len(columns) // len(scales))).tolist()
    received = feedback.shares.T.contiguous()
    positions = torch.empty_like(columns)

    for start in range(0, len(columns), COLUMNS_PER_BLOCK):
        end = min(start + COLUMNS_PER_BLOCK, len(columns))
        errors = torch.empty_like(columns[start:end])
        for i in range(start, end):
            scale, offset = scales[groups[i]], offsets[groups[i]]
            column = torch.addmv(columns[i], errors[: i - start].T, received[i, start:i], alpha=-1)
            position = torch.addcdiv(offset, column, scale, out=positions[i])
            steps = round_to_codes(position, scheme).sub_(offset)
            torch.addcmul(column, steps, scale, value=-1, out=errors[i - start])
        columns[end:].addmm_(received[end:, start:end], errors, alpha=-1)

    return list(positions[feedback.order.argsort()].T.contiguous().split(heights))

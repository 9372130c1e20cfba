"""GPTQ (Frantar et al. 2022), with the scales fixed beforehand."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bitfold.errors import BitfoldError
from bitfold.quant.grid import Grid, round_to_codes
from bitfold.quant.product import product

COLUMNS_PER_BLOCK = 64
PANEL = 192
RETRIES = 8


class Gram:
    """A running XᵀX. Only the upper panels are multiplied; `matrix` mirrors them."""

    def __init__(self, width: int, device: torch.device) -> None:
        self._upper = torch.zeros(width, width, device=device)

    def add(self, inputs: Tensor) -> None:
        rows = inputs.reshape(-1, inputs.shape[-1]).float()
        if rows.shape[1] <= 4 * PANEL:  # Too narrow to repay a transposed copy.
            for start in range(0, rows.shape[1], PANEL):
                panel = slice(start, start + PANEL)
                self._upper[panel, start:].addmm_(rows[:, panel].T, rows[:, start:])
            return
        columns = rows.T.contiguous()
        for start in range(0, len(columns), 2 * PANEL):
            panel = slice(start, start + 2 * PANEL)
            self._upper[panel, start:] += product(columns[panel], columns[start:].T)

    def matrix(self) -> Tensor:
        return self._upper.triu() + self._upper.triu(1).T


@dataclass(frozen=True)
class Feedback:
    """How one column's rounding error passes to the later ones."""

    order: Tensor  # columns by falling diag(H)
    shares: Tensor  # U / diag(U), where U is the upper Cholesky factor of H⁻¹ in that order
    variances: Tensor  # what a squared error in each column costs, once it is passed on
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
                variances = lower.diagonal().square()[backwards.argsort()]
                return Feedback(order, upper / upper.diagonal()[:, None], variances, retries)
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
    scale_of, offset_of, has_offset = scales.unbind(), offsets.unbind(), grids[0].has_offset

    # The loop is bound by the count of calls, so all views are made beforehand.
    with torch.inference_mode():
        for start in range(0, len(columns), COLUMNS_PER_BLOCK):
            block = slice(start, start + COLUMNS_PER_BLOCK)
            errors = torch.zeros_like(columns[block])
            so_far = errors.T
            views = columns[block], received[block, block], positions[block], errors, groups[block]
            for column, shares, position, error, group in zip(*views, strict=True):
                scale, offset = scale_of[group], offset_of[group]
                column.addmv_(so_far, shares, alpha=-1)
                steps = round_to_codes(torch.addcdiv(offset, column, scale, out=position), scheme)
                steps = steps.sub_(offset) if has_offset else steps
                torch.addcmul(column, steps, scale, value=-1, out=error)
            columns[block.stop :].addmm_(received[block.stop :, block], errors, alpha=-1)

    return list(positions[feedback.order.argsort()].T.contiguous().split(heights))

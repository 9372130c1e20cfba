"""Linear algebra for one Hessian, or for a batch of them: those of several experts.

A batch is a leading axis of H and of all that derives from it. The weights and their grids stay
matrices, with each expert's rows below those of the one before.
"""

from collections.abc import Iterator
from types import EllipsisType

import torch
from torch import Tensor

from bitfold.layers.product import product

Members = EllipsisType | int | slice  # an index of the batch's axis


def diagonal(matrix: Tensor) -> Tensor:
    return matrix.diagonal(dim1=-2, dim2=-1)


def batch_of(members: list[Tensor]) -> Tensor:
    return members[0] if len(members) == 1 else torch.stack(members)


def take_rows(matrix: Tensor, order: Tensor) -> Tensor:
    if order.ndim == 1:
        return matrix[order]
    return matrix[torch.arange(len(order), device=order.device)[:, None], order]


def submatrix(matrix: Tensor, order: Tensor) -> Tensor:
    """Take rows and columns. Indexing both at once would build two indices of the result's size."""
    rows = take_rows(matrix, order)
    return rows.gather(-1, order[..., None, :].expand(*order.shape, order.shape[-1]))


def by_member(members: tuple[int, ...], matrix: Tensor) -> Tensor:
    """View a matrix as [..., columns, the member's rows]. `members` is the batch's shape."""
    return matrix.unflatten(0, (*members, -1)).mT


def columns_in(order: Tensor, weight: Tensor) -> Tensor:
    """Return the weight's columns in each member's order."""
    return take_rows(by_member(order.shape[:-1], weight), order).contiguous()


def from_columns(order: Tensor, columns: Tensor) -> Tensor:
    """Undo `columns_in`."""
    return take_rows(columns, order.argsort()).mT.contiguous().flatten(0, -2)


def for_each_row(values: Tensor, rows: int) -> Tensor:
    """Make a vector of each member broadcast with a matrix of so many rows."""
    return values if values.ndim == 1 else values.repeat_interleave(rows // len(values), 0)


def times(rows: Tensor, matrix: Tensor) -> Tensor:
    """Multiply each row by its member's matrix."""
    if matrix.ndim == 2:
        return product(rows, matrix)
    return (rows.unflatten(0, (len(matrix), -1)) @ matrix).flatten(0, 1)


def add_product_(target: Tensor, left: Tensor, right: Tensor, alpha: float = 1) -> Tensor:
    add_ = target.addmm_ if target.ndim == 2 else target.baddbmm_
    return add_(left, right, alpha=alpha)


def add_rows_(target: Tensor, weights: Tensor, rows: Tensor, alpha: float = 1) -> None:
    """Add a weighted sum of the rows."""
    if target.ndim == 1:
        target.addmv_(rows.T, weights, alpha=alpha)
    else:
        target[:, None].baddbmm_(weights[:, None], rows, alpha=alpha)


def sum_rows(weights: Tensor, rows: Tensor) -> Tensor:
    return weights @ rows if weights.ndim == 1 else (weights[:, None] @ rows)[:, 0]


def chunks(rows: int, hessian: Tensor, most: int) -> Iterator[tuple[slice, Members]]:
    """Divide the rows evenly into at most `most` at a time: whole members, or parts of one."""
    count = len(hessian) if hessian.ndim == 3 else 1
    height = rows // count
    if count > 1 and (together := most // height) > 1:
        for first in range(0, count, together):
            yield slice(first * height, (first + together) * height), slice(first, first + together)
        return
    parts = -(-height // most)
    for member in range(count):
        for part in range(parts):
            start, end = (member * height + at * height // parts for at in (part, part + 1))
            yield slice(start, end), member if hessian.ndim == 3 else ...

"""Sylva's hierarchical form of a second-moment matrix: dense leaves, rank-1 blocks between them."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Level:
    """The rank-1 blocks uvᵀ between sibling halves at one depth, indexed by padded columns."""

    left: Tensor  # [nodes, half]
    right: Tensor


class Hierarchical:
    """An approximation M of XᵀX: halve it repeatedly, and cut each off-diagonal block to rank 1.

    M is computed from the samples X, a level at a time, and no dense XᵀX is formed. Halves
    of unequal width are padded with zero columns, which touch no other entry.
    """

    def __init__(self, samples: Tensor, partitions: int) -> None:
        width = samples.shape[1]
        depth = min(partitions, width.bit_length() - 1)
        self._places, padded_width = _leaf_places(width, depth, samples.device)
        padded = samples.new_zeros(len(samples), padded_width, dtype=torch.float64)
        padded[:, self._places] = samples.double()
        leaves = padded.T.unflatten(0, (1 << depth, -1))
        self._leaves = leaves @ leaves.mT
        # From the smallest siblings up.
        self._levels = [_best_rank_one(padded, 1 << level) for level in reversed(range(depth))]

    def quadratic(self, vectors: Tensor) -> Tensor:
        """Return vᵀMv for each row v."""
        padded = vectors.new_zeros(len(vectors), self._leaves.shape[:2].numel())
        padded[:, self._places] = vectors
        by_leaf = padded.unflatten(1, (len(self._leaves), -1)).transpose(0, 1)
        total = ((by_leaf @ self._leaves.to(padded.dtype)) * by_leaf).sum((0, 2))
        for level in self._levels:
            sides = torch.stack([level.left, level.right], 1).to(padded.dtype)
            projections = torch.linalg.vecdot(padded.view(len(padded), *sides.shape), sides)
            total += 2 * projections.prod(-1).sum(-1)
        return total

    def inverse_diagonal(self, damping: float = 0.01) -> tuple[Tensor, float]:
        """Return diag((M + λI)⁻¹) and λ.

        The rank-1 cuts can make M indefinite, so λ starts at `damping` times the mean diagonal
        and doubles until M + λI is positive definite.
        """
        mean = float(self._leaves.diagonal(dim1=1, dim2=2).sum()) / len(self._places)
        shift = damping * (mean or 1.0)
        while (diagonal := self._woodbury(shift)) is None:
            shift *= 2
        return diagonal[self._places], shift

    def _woodbury(self, shift: float) -> Tensor | None:
        """Return the padded diag((M + shift·I)⁻¹), or None if the shift is too small."""
        size = self._leaves.shape[1]
        inverse = torch.linalg.inv(
            self._leaves + shift * torch.eye(size, device=self._places.device)
        )
        diagonal = inverse.diagonal(dim1=1, dim2=2).flatten()
        if not self._levels:
            return diagonal
        # Each level's vectors, to be multiplied by the inverse of all that lies below them.
        vectors = torch.stack(
            [torch.stack([v.left, v.right], 1).flatten() for v in self._levels], 1
        )
        solved = (inverse @ vectors.view(len(inverse), size, -1)).view_as(vectors)
        for index, level in enumerate(self._levels):
            shape = (len(level.left), 2, -1)
            sides = vectors[:, index].view(shape)
            solved_sides = solved[:, index].view(shape).clone()
            energy = torch.linalg.vecdot(sides, solved_sides)  # [nodes, 2]
            determinant = 1 - energy.prod(-1, keepdim=True)
            if (determinant <= 1e-9).any():
                return None
            same_side = energy.flip(-1) / determinant
            diagonal = diagonal + (solved_sides.square() * same_side[..., None]).flatten()
            solved = solved.view(*shape[:2], -1, len(self._levels))
            reach = (sides[..., None] * solved).sum(2)
            weights = same_side[..., None] * reach - reach.flip(1) / determinant[..., None]
            solved = (solved + solved_sides[..., None] * weights[:, :, None]).view_as(vectors)
        return diagonal


def _leaf_places(width: int, depth: int, device: torch.device) -> tuple[Tensor, int]:
    """Return each column's index when every leaf is padded to the widest, and the total width."""
    sizes = [width]
    for _ in range(depth):
        sizes = [half for size in sizes for half in (size // 2, size - size // 2)]
    places = [leaf * max(sizes) + i for leaf, size in enumerate(sizes) for i in range(size)]
    return torch.tensor(places, device=device), len(sizes) * max(sizes)


def _best_rank_one(samples: Tensor, nodes: int) -> Level:
    """Return the leading singular pair of X₁ᵀX₂ for each pair of siblings."""
    halves = samples.T.unflatten(0, (nodes, 2, -1))
    first, second = halves[:, 0], halves[:, 1]
    basis = None
    if first.shape[1] > first.shape[2]:  # The block's rank is at most the number of samples.
        basis, first = torch.linalg.qr(first)
    block = first @ second.mT
    leading = torch.linalg.eigh(block @ block.mT).eigenvectors[..., -1:]
    left = leading if basis is None else basis @ leading
    return Level(left[..., 0], (block.mT @ leading)[..., 0])

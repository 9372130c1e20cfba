"""Weights of which only some square blocks train: Sylva (Mu et al. 2024), in float or rounded."""

import torch
from torch import Tensor, nn

from bitfold.layers.linear import Gradients, WeightModule
from bitfold.layers.rounded import RoundedWeight, gate
from bitfold.layers.scales import Scales
from bitfold.quant.grid import grouped, round_to_codes


class Blocks(nn.Module):
    """Reads, writes and differentiates the blocks that a mask chooses."""

    rows: Tensor
    columns: Tensor

    def __init__(self, mask: Tensor, size: int) -> None:
        super().__init__()
        self.size = size
        rows, columns = mask.nonzero(as_tuple=True)
        self.register_buffer("rows", rows.contiguous())
        self.register_buffer("columns", columns.contiguous())

    def _tiles(self, matrix: Tensor) -> Tensor:
        return matrix.view(len(matrix) // self.size, self.size, -1, self.size).transpose(1, 2)

    def read(self, matrix: Tensor) -> Tensor:
        return self._tiles(matrix.contiguous())[self.rows, self.columns]

    def write(self, matrix: Tensor, blocks: Tensor) -> Tensor:
        self._tiles(matrix)[self.rows, self.columns] = blocks.detach()
        return matrix

    def gradient(self, grad_outputs: Tensor, inputs: Tensor) -> Tensor:
        """The chosen blocks of grad_outputsᵀ @ inputs, without the rest of that product."""
        outputs = grad_outputs.unflatten(1, (-1, self.size)).index_select(1, self.rows)
        chosen = inputs.unflatten(1, (-1, self.size)).index_select(1, self.columns)
        return torch.bmm(outputs.permute(1, 2, 0), chosen.transpose(0, 1)).float()


class SparseWeight(WeightModule):
    """The blocks live in the dense matrix, so the forward pass is one plain product."""

    dense: Tensor

    def __init__(self, weight: Tensor, blocks: Blocks) -> None:
        super().__init__()
        self.blocks = blocks
        self.register_buffer("dense", weight.clone(memory_format=torch.contiguous_format))
        self.values = nn.Parameter(blocks.read(weight))

    def factors(self) -> tuple[Tensor, ...]:
        return (self.values,)

    def build(self, *factors: Tensor) -> Tensor:
        return self.blocks.write(self.dense, factors[0])

    def differentiate(
        self, grad_outputs: Tensor, inputs: Tensor, *factors: Tensor
    ) -> tuple[Tensor, Gradients]:
        return self.build(*factors), (self.blocks.gradient(grad_outputs, inputs),)

    def fuse(self) -> Tensor:
        return self.build(self.values).to("cpu", copy=True)


class SparseRoundedWeight(RoundedWeight):
    """The blocks are positions, in grid steps. Other codes and all scales are frozen."""

    codes: Tensor
    block_scales: Tensor

    def __init__(self, scales: Scales, positions: Tensor, blocks: Blocks) -> None:
        super().__init__(scales)
        self.blocks = blocks
        self.register_buffer("codes", round_to_codes(positions, self.scheme).to(torch.int8))
        spread = scales.start[..., None].expand_as(grouped(positions, self.scheme))
        self.register_buffer("block_scales", blocks.read(spread.reshape(positions.shape)))
        self.values = nn.Parameter(blocks.read(positions))

    def factors(self) -> tuple[Tensor, ...]:
        return self.scales(), self.values

    def positions(self, *factors: Tensor) -> Tensor:
        return self.blocks.write(self.codes.float(), factors[1])

    def differentiate(
        self, grad_outputs: Tensor, inputs: Tensor, *factors: Tensor
    ) -> tuple[Tensor, Gradients]:
        gradient = self.blocks.gradient(grad_outputs, inputs) * self.block_scales
        inside = gate(gradient, factors[1], self.scheme.lo - 0.5, self.scheme.hi + 0.5)
        return self.build(*factors), (None, inside)

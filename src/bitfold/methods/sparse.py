"""sparse, or Sylva (Mu et al. 2024): only some square blocks of each matrix train."""

import torch
from torch import Tensor, nn

from bitfold.layers.linear import Gradients, WeightModule
from bitfold.methods.setup import Setup, swap_layers
from bitfold.models.graph import Model, stored_matrix_of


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
        """Return the chosen blocks of grad_outputsᵀ @ inputs, without computing the others."""
        outputs = grad_outputs.unflatten(1, (-1, self.size)).index_select(1, self.rows)
        chosen = inputs.unflatten(1, (-1, self.size)).index_select(1, self.columns)
        return torch.bmm(outputs.permute(1, 2, 0), chosen.transpose(0, 1)).float()


class SparseWeight(WeightModule):
    """A dense matrix with trainable blocks written into it, so a forward pass is one product."""

    dense: Tensor

    def __init__(self, weight: Tensor, blocks: Blocks) -> None:
        super().__init__()
        self.blocks = blocks
        # In float32 the blocks are written in place. Any other dtype is converted at each use.
        dense = weight.clone() if weight.dtype == torch.float32 else weight
        self.register_buffer("dense", dense.contiguous())
        self.values = nn.Parameter(blocks.read(weight).float())

    def factors(self) -> tuple[Tensor, ...]:
        return (self.values,)

    def build(self, *factors: Tensor) -> Tensor:
        return self.blocks.write(self.dense.float(), factors[0])

    def differentiate(
        self, grad_outputs: Tensor, inputs: Tensor, *factors: Tensor
    ) -> tuple[Tensor, Gradients]:
        return self.build(*factors), (self.blocks.gradient(grad_outputs, inputs),)

    def fuse(self) -> Tensor:
        return self.build(self.values).to("cpu", copy=True)


def apply(model: Model, setup: Setup) -> None:
    def make(name: str) -> SparseWeight:
        weight = stored_matrix_of(model.get_submodule(name))
        mask = setup.calibration.masks[name]
        return SparseWeight(weight, Blocks(mask, len(weight) // len(mask)))

    swap_layers(model, setup.targets, make)

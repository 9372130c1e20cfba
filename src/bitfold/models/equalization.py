"""A rescaling of channels that leaves the model's function as it was."""

from dataclasses import dataclass, field

from torch import Tensor

EQUALIZATION = "<equalization>"  # its name among the layers of a file
ROWS, COLUMNS = ".row_gains", ".column_gains"


@dataclass(frozen=True)
class Equalization:
    # Each layer's gains, and the norms and biases that offset them, by name in the state dict.
    tensors: dict[str, Tensor] = field(default_factory=dict)

    @property
    def floats(self) -> dict[str, Tensor]:
        return {key: t for key, t in self.tensors.items() if not key.endswith((ROWS, COLUMNS))}

    @property
    def layers(self) -> int:
        return sum(key.endswith(COLUMNS) for key in self.tensors)

    def rescale(self, name: str, matrix: Tensor) -> Tensor:
        """A layer's [out, in] matrix as it is to be rounded."""
        if (columns := self.tensors.get(name + COLUMNS)) is not None:
            matrix = matrix * columns.to(matrix.device)
        if (rows := self.tensors.get(name + ROWS)) is not None:
            matrix = matrix * rows.to(matrix.device)[:, None]
        return matrix

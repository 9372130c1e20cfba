"""The interface of a transform."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import ClassVar, Self

from torch import Tensor


@dataclass(frozen=True)
class Transform(ABC):
    """Each field maps names in the model to tensors."""

    kind: ClassVar[str]  # its name in a checkpoint
    floats: dict[str, Tensor]  # new values of the norms and biases that offset it

    @abstractmethod
    def apply(self, name: str, matrix: Tensor) -> Tensor:
        """A layer's [out, in] matrix, as it is to be rounded."""

    def update(self, other: Self) -> None:
        """Add one of other layers."""
        for key, own in vars(self).items():
            own.update(getattr(other, key))

    def tensors(self) -> dict[str, Tensor]:
        return {f"{key}/{name}": t for key, own in vars(self).items() for name, t in own.items()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> Self:
        found: dict[str, dict[str, Tensor]] = {field.name: {} for field in fields(cls)}
        for path, tensor in tensors.items():
            key, _, name = path.partition("/")
            found[key][name] = tensor
        return cls(**found)


def transformed(name: str, matrix: Tensor, transforms: Iterable[Transform]) -> Tensor:
    for transform in transforms:
        matrix = transform.apply(name, matrix)
    return matrix

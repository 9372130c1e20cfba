"""Second moments, and GPTQ's Hessians: XᵀX over each layer's inputs, a block at a time."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from bitfold.config.layout import Target, input_groups
from bitfold.devices import traits
from bitfold.errors import BitfoldError, some
from bitfold.models.graph import Model, is_tied
from bitfold.models.stream import BlockStream, Carried
from bitfold.store import Add

PANEL = 192  # rows of a symmetric matrix that are packed together
# Each move to or from a GPU is a wait. A wider matrix moves by panels, in half the bytes.
WIDEST_MOVED_WHOLE = 2048
FULL_CORRELATION = torch.iinfo(torch.int16).max


@dataclass(frozen=True)
class Gram:
    """A running XᵀX. Only the upper triangle is computed."""

    upper: Tensor

    @classmethod
    def zeros(cls, width: int, device: torch.device) -> "Gram":
        return cls(torch.zeros(width, width, device=device))

    def add(self, inputs: Tensor) -> None:
        rows = inputs.reshape(-1, inputs.shape[-1])
        panel, width = traits(rows.device).rows_per_panel, rows.shape[1]
        if rows.dtype == torch.float32:
            for top in range(0, width, panel):
                band = slice(top, top + panel)
                self.upper[band, top:].addmm_(rows[:, band].T, rows[:, top:])
            return
        # A product in 16 bits is widened before it is added, so it is made in cached tiles.
        columns = rows.T.contiguous()
        for top in range(0, width, 2 * panel):
            for left in range(top, width, 3 * panel):
                band, across = slice(top, top + 2 * panel), slice(left, left + 3 * panel)
                self.upper[band, across].add_(columns[band] @ columns[across].T)

    def matrix(self) -> Tensor:
        """Return the whole matrix. It is mirrored in place, since at 7B one of them takes 2 GB."""
        upper, height = self.upper, traits(self.upper.device).rows_per_panel
        for start in range(0, len(upper), height):
            panel, later = slice(start, start + height), slice(start + height, None)
            upper[panel, panel] = upper[panel, panel].triu() + upper[panel, panel].triu(1).T
            upper[later, panel] = upper[panel, later].T
        return upper

    def packed(self, in_16_bits: bool = False) -> "Triangle":
        """Return the matrix on the host. It overwrites the sums if it is to be `in_16_bits`.

        It then holds correlations, whose errors are a hundredth of the damping that they will get.
        """
        upper, sizes = self.upper, None
        if in_16_bits:
            sizes = upper.diagonal().sqrt()
            inverse = sizes.reciprocal().nan_to_num_(posinf=0.0)
            upper.mul_(inverse).mul_(inverse[:, None]).clamp_(-1, 1).mul_(FULL_CORRELATION)
            upper, sizes = upper.round_().to(torch.int16), sizes.cpu()
        if len(upper) <= WIDEST_MOVED_WHOLE:
            upper = upper.cpu()
        panels = (upper[at : at + PANEL, at:] for at in range(0, len(upper), PANEL))
        return Triangle([panel.to("cpu", copy=True) for panel in panels], sizes)


@dataclass(frozen=True)
class Triangle:
    """A symmetric matrix, as panels of rows from their diagonal on."""

    panels: list[Tensor]
    sizes: Tensor | None  # the roots of the diagonal, if the panels hold correlations

    @property
    def width(self) -> int:
        return self.panels[0].shape[1]

    def matrix(self, device: torch.device) -> Tensor:
        place = "cpu" if self.width <= WIDEST_MOVED_WHOLE else device
        upper = self.panels[0].new_empty(self.width, self.width, device=place)
        for start, panel in zip(range(0, self.width, PANEL), self.panels, strict=True):
            upper[start : start + PANEL, start:] = panel
        upper = upper.to(device).float()
        if self.sizes is not None:
            sizes = self.sizes.to(device)
            upper.mul_(sizes / FULL_CORRELATION).mul_(sizes[:, None])
        return Gram(upper).matrix()


Hessians = list[tuple[list[str], Triangle]]  # the layers that share an input, and XᵀX over it


@torch.no_grad()
def hessians_step(
    model: Model,
    stream: BlockStream,
    targets: dict[str, Target],
    position: int,
    inputs: Sequence[Carried],
    add: Add,
) -> Hessians:
    """Return the float model's Hessians at a position, and `add` the inputs of the next one."""
    if position == len(stream.block_groups):
        return _head_hessians(model, stream, targets, inputs)
    blocks = stream.block_groups[position]
    groups = input_groups({name: t for name, t in targets.items() if t.block in blocks})
    grams: dict[str, Gram] = {}

    def record(name: str, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        if name not in grams:
            grams[name] = Gram.zeros(args[0].shape[-1], args[0].device)
        grams[name].add(args[0].float())

    with ExitStack() as hooks:
        for first, *_ in groups:
            hook = partial(record, first)
            hooks.enter_context(model.get_submodule(first).register_forward_pre_hook(hook))
        for outputs in stream.advance(position, inputs):
            add(outputs)
    check_reached([names[0] for names in groups], grams)
    return [(names, grams.pop(names[0]).packed()) for names in groups]


def _head_hessians(
    model: Model, stream: BlockStream, targets: dict[str, Target], inputs: Sequence[Carried]
) -> Hessians:
    """Tied embeddings count as the head. Embeddings that are only looked up have no Hessian."""
    roles = ("head", "embedding") if is_tied(model) else ("head",)
    heads = [target for target in targets.values() if target.role in roles]
    if not heads:
        return []
    gram = Gram.zeros(heads[0].columns, stream.device)
    for hidden in stream.advance(len(stream.block_groups), inputs):
        gram.add(hidden.float())
    return [([target.name], gram.packed()) for target in heads]


def check_reached(names: Collection[str], reached: Collection[str]) -> None:
    if silent := [name for name in names if name not in reached]:
        raise BitfoldError(
            f"no calibration input reached {some(silent)}. Calibrate on more text, use rtn, "
            "or leave these layers in float with quant.layers."
        )

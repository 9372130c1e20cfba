"""Drift correction: each layer also undoes what it can of the errors of the layers before it.

The original and the rounded model run side by side, a block at a time. With x̂ a layer's input in
the rounded one, the matrix to round is the ridge regression from x̂ to the original's outputs, as in
Qronos (Zhang et al. 2025). A layer that adds to the residual stream aims at that whole stream.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bitfold.config.jobs import MOST_RECALLED, Rounding
from bitfold.layers.product import affine, product
from bitfold.models.graph import Model
from bitfold.models.head import Head
from bitfold.models.residual import Gains, residual_gains, watching
from bitfold.models.stream import Batches, BlockStream, Outputs
from bitfold.solve.hessians import Gram

TOKENS_PER_OPENING = 32
RANDOM_TOKENS = 0.2
DAMPING_FACTOR = 3
RIDGE = 64.0  # over the root of the count of tokens, as a share of a column's own size
LARGEST_DRIFT = 4.0  # times a batch's median

Run = Callable[[int], Any]  # a block, on the batch of this index


class _Seen(Exception):  # noqa: N818
    """Leaves a block whose remainder is not needed."""


@dataclass(frozen=True)
class Aim:
    """What the layers that share an input should round, and under which H."""

    hessian: Tensor
    shift: Tensor  # of the matrix if it `adds` to the residual stream, and else of its input
    adds: bool

    def moved(self, weight: Tensor) -> Tensor:
        return weight + (self.shift if self.adds else product(weight, self.shift))


class _Regression:
    """Of the drift on a layer's input."""

    def __init__(self, inputs: Tensor, drift: Tensor) -> None:
        self._gram, self._tokens = Gram(inputs.shape[-1], inputs.device), 0
        self._cross = torch.zeros(drift.shape[-1], inputs.shape[-1], device=inputs.device)
        self._sizes = torch.zeros(inputs.shape[-1], device=inputs.device)

    def add(self, inputs: Tensor, drift: Tensor) -> None:
        """Each is [rows, length, width]. The products are in the inputs' type."""
        self._sizes += inputs[:, 1:].float().square().sum((0, 1))
        inputs, drift = inputs.flatten(0, -2), drift.flatten(0, -2)
        # A few tokens drift far, and would be all that is fitted.
        norms = drift.norm(dim=1, keepdim=True)
        drift = drift * (LARGEST_DRIFT * norms.median() / norms.clamp(min=1e-30)).clamp(max=1)
        self._gram.add(inputs)
        self._cross += product(drift.to(inputs.dtype).T, inputs)
        self._tokens += len(inputs)

    def aim(self, gain: float | None, damping: float) -> Aim:
        hessian = self._gram.matrix()
        # First tokens are left out of the sizes, since some of their columns dwarf all others.
        sizes = (self._sizes + self._sizes.median()).clamp(min=1e-12) / 2
        hessian.diagonal().mul_(1 + 1e-4)  # Float32 holds those no closer.
        lower = hessian.clone().T
        lower.diagonal().add_(sizes, alpha=RIDGE / self._tokens**0.5)
        torch.linalg.cholesky(lower, out=lower)
        shift = torch.cholesky_solve(self._cross.T, lower).T / (gain or 1.0)
        hessian.diagonal().add_(sizes, alpha=DAMPING_FACTOR * damping)
        return Aim(hessian, shift, gain is not None)


def widened(batches: Batches, vocabulary: int, seed: int) -> Batches:
    """With some tokens drawn at random, so that the fit holds on other text, and with openings.

    A text's first token draws the attention of later ones, through activations a thousand times
    the usual. Fitted to the windows' few first tokens, a layer would lose that for all others.
    So the commonest tokens each get a row to themselves.
    """
    generator, found = torch.Generator().manual_seed(seed), []
    for batch in batches:
        tokens = batch["input_ids"]
        drawn = torch.randint(vocabulary, tokens.shape, generator=generator).to(tokens)
        kept = torch.rand(tokens.shape, generator=generator).to(tokens.device) >= RANDOM_TOKENS
        found.append(batch | {"input_ids": tokens.where(kept, drawn)})
    counts = Counter(token for batch in batches for token in batch["input_ids"].flatten().tolist())
    most = min(counts.total() // TOKENS_PER_OPENING + 1, batches[0]["input_ids"].numel())
    first = torch.tensor([[token] for token, _ in counts.most_common(most)]).to(tokens)
    rows = {key: own[:1, :1].repeat(len(first), 1) for key, own in batches[0].items()}
    return [*found, rows | {"input_ids": first}]


class DriftPass:
    """`rounded` gives a layer's final matrix on the original's scale, or None if it has none."""

    def __init__(
        self,
        model: Model,
        stream: BlockStream,
        rounding: Rounding,
        narrow: bool,
        rounded: Callable[[str], Tensor | None],
    ) -> None:
        self._model, self._narrow, self._rounded = model, narrow, rounded
        self._damping, vocabulary = rounding.damping, len(Head.of(model).weight)
        batches = widened(stream.batches, vocabulary, rounding.seed)
        self.stream = BlockStream(model, stream.spans, batches, stream.device)
        self._batches = range(len(self.stream.batches))
        self._original: Outputs = {}
        self._drifted: Outputs = {}
        self._batch = self._room = 0

    @torch.no_grad()
    def through(self, position: int, groups: list[list[str]]) -> Iterator[tuple[list[str], Aim]]:
        """Yield each group that is not yet rounded. It must be, before the next is asked for."""
        (name,), layer = self.stream.spans[position], self._model.get_submodule
        block, self._room = layer(name), MOST_RECALLED
        with self.stream.at(position, self._original) as run:
            run = partial(self._run, run)
            gains = residual_gains(block, partial(run, 0))
            wanted, outputs = self._record(block, gains, run, {layer(own[0]) for own in groups})
        self._original = self.stream.following(position, self._original, outputs)
        order = {own: place for place, own in enumerate(wanted)}
        with self.stream.at(position, self._drifted) as run, ExitStack() as undo:
            run = partial(self._run, run)
            for names in sorted(groups, key=lambda names: order[layer(names[0])]):
                first = layer(names[0])
                if self._rounded(names[0]) is None:
                    yield names, self._aim(block, gains, run, first, wanted.pop(first))
                for own in names:
                    weight = self._rounded(own)
                    assert weight is not None
                    layer(own).forward = partial(self._forward, layer(own), weight, {})
                    undo.callback(delattr, layer(own), "forward")
            self._room = 0
            outputs = list(map(run, self._batches))
        self._drifted = self.stream.following(position, self._drifted, outputs)

    def _run(self, run: Run, batch: int) -> Any:
        self._batch = batch
        with torch.autocast(self.stream.device.type, torch.bfloat16, self._narrow):
            return run(batch)

    def _forward(self, layer: Any, weight: Tensor, kept: dict[int, Tensor], x: Tensor) -> Tensor:
        """All before a rounded layer is rounded too, so its outputs are final and can be kept."""
        if self._batch in kept:
            return kept[self._batch].clone()  # Some families add to them in place.
        outputs = affine(x, weight, layer.bias)
        if outputs.nbytes <= self._room:
            kept[self._batch], self._room = outputs.clone(), self._room - outputs.nbytes
        return outputs

    def _record(
        self, block: nn.Module, gains: Gains, run: Run, firsts: set[nn.Module]
    ) -> tuple[dict[nn.Module, list[Tensor]], list[Any]]:
        """What each of `firsts` should keep as it is in the original, and the block's outputs."""
        wanted: dict[nn.Module, list[Tensor]] = {}

        def keep(layer: nn.Module, inputs: Tensor, stream: Tensor | None) -> None:
            if layer in firsts:
                wanted.setdefault(layer, []).append(inputs if stream is None else stream)

        with watching(block, gains, keep):
            return wanted, list(map(run, self._batches))

    def _aim(
        self, block: nn.Module, gains: Gains, run: Run, first: nn.Module, wanted: list[Tensor]
    ) -> Aim:
        seen: list[tuple[Tensor, Tensor]] = []

        def take(layer: nn.Module, inputs: Tensor, stream: Tensor | None) -> None:
            if layer is first:
                seen.append((inputs, inputs if stream is None else stream))
                raise _Seen

        sums = None
        with watching(block, gains, take):
            for batch, original in enumerate(wanted):
                with suppress(_Seen):
                    run(batch)
                inputs, found = seen.pop()
                rows = len(self.stream.batches[batch]["input_ids"])
                inputs = inputs.reshape(rows, -1, inputs.shape[-1])
                sums = sums or _Regression(inputs, found)
                sums.add(inputs.bfloat16() if self._narrow else inputs, original - found)
        assert sums
        return sums.aim(gains.get(first), self._damping)

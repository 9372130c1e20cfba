"""Drift correction: each layer also undoes what it can of the errors of the layers before it.

The original and the rounded model run side by side, a block at a time. With x̂ a layer's input in
the rounded one, the matrix to round is the ridge regression from x̂ to the original's outputs, as in
Qronos (Zhang et al. 2025). A layer that adds to the residual stream is fitted to that whole stream.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bitfold.config.solver import MOST_CACHED_OUTPUTS, SolverSettings, noise
from bitfold.core.hessians import Gram
from bitfold.layers.product import affine, product
from bitfold.models.graph import Model
from bitfold.models.head import Head
from bitfold.models.residual import Gains, residual_gains, watching
from bitfold.models.stream import Batches, BlockStream, Outputs

TOKENS_PER_OPENING = 32
RANDOM_TOKENS = 0.2
DAMPING_FACTOR = 3
RIDGE = 2.0  # times the noise, as a share of a column's own size
LARGEST_DRIFT = 4.0  # times a batch's median

Run = Callable[[int], Any]  # a block, on the batch of this index


class _Seen(Exception):  # noqa: N818
    """Leaves a block whose remainder is not needed."""


@dataclass(frozen=True)
class Correction:
    """How to move the layers that share an input before they are rounded, and their new H."""

    hessian: Tensor
    shift: Tensor  # of the matrix if it `adds` to the residual stream, and else of its input
    adds: bool

    def apply(self, weight: Tensor) -> Tensor:
        return weight + (self.shift if self.adds else product(weight, self.shift))


@dataclass(frozen=True)
class Streams:
    """The inputs of the next block, in both models."""

    original: Outputs
    rounded: Outputs


# Rounds the layers that share an input, and returns their new matrices.
RoundGroup = Callable[[list[str], Correction], dict[str, Tensor]]


class _Regression:
    """The regression of the propagated error on a layer's input."""

    def __init__(self, inputs: Tensor, drift: Tensor) -> None:
        self._gram, self._tokens = Gram.zeros(inputs.shape[-1], inputs.device), 0
        self._cross = torch.zeros(drift.shape[-1], inputs.shape[-1], device=inputs.device)
        self._sizes = torch.zeros(inputs.shape[-1], device=inputs.device)

    def add(self, inputs: Tensor, drift: Tensor) -> None:
        """Add a batch, as [rows, length, width]. The products are in the inputs' type."""
        self._sizes += inputs[:, 1:].float().square().sum((0, 1))
        inputs, drift = inputs.flatten(0, -2), drift.flatten(0, -2)
        # A few tokens drift far, and would be all that is fitted.
        norms = drift.norm(dim=1, keepdim=True)
        drift = drift * (LARGEST_DRIFT * norms.median() / norms.clamp(min=1e-30)).clamp(max=1)
        self._gram.add(inputs)
        self._cross += product(drift.to(inputs.dtype).T, inputs)
        self._tokens += len(inputs)

    def correction(self, gain: float | None, settings: SolverSettings) -> Correction:
        hessian = self._gram.matrix()
        # First tokens are left out of the sizes, since some of their columns dwarf all others.
        sizes = (self._sizes + self._sizes.median()).clamp(min=1e-12) / 2
        hessian.diagonal().mul_(1 + 1e-4)  # Float32 holds those no closer.
        lower = hessian.clone().T
        lower.diagonal().add_(sizes, alpha=RIDGE * noise(len(hessian), self._tokens))
        torch.linalg.cholesky(lower, out=lower)
        shift = torch.cholesky_solve(self._cross.T, lower).T / (gain or 1.0)
        damping = settings.damping_for(len(hessian), self._tokens)
        hessian.diagonal().add_(sizes, alpha=DAMPING_FACTOR * damping)
        return Correction(hessian, shift, gain is not None)


def varied(batches: Batches, vocabulary: int, seed: int) -> Batches:
    """Replace some tokens at random, so that the fit holds on other text, and add openings.

    A text's first token draws the attention of later ones, through activations a thousand times
    the usual. A layer fitted to the windows' few first tokens would lose that for all others.
    So each of the commonest tokens also gets a row to itself.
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
    rows = {key: t[:1, :1].repeat(len(first), 1) for key, t in batches[0].items()}
    return [*found, rows | {"input_ids": first}]


class DriftPass:
    def __init__(
        self,
        model: Model,
        stream: BlockStream,
        settings: SolverSettings,
        seed: int,
        use_bfloat16: bool,
    ) -> None:
        self._model, self._settings, self._use_bfloat16 = model, settings, use_bfloat16
        batches = varied(stream.batches, len(Head.of(model).weight), seed)
        self.stream = BlockStream(model, stream.block_groups, batches, stream.device)
        self._batches = range(len(batches))
        self._batch = 0  # the one that is running
        self._room = 0  # bytes left for cached outputs

    @torch.no_grad()
    def through(
        self, position: int, groups: list[list[str]], streams: Streams, round_group: RoundGroup
    ) -> Streams:
        """Round a block's groups in the order in which it calls them. Return the next inputs."""
        stream, layer = self.stream, self._model.get_submodule
        (block,) = map(layer, stream.block_groups[position])
        with stream.at(position, streams.original) as run:
            run = partial(self._run, run)
            gains = residual_gains(block, partial(run, 0))
            wanted, outputs = self._record(block, gains, run, {layer(names[0]) for names in groups})
        original = stream.following(position, streams.original, outputs)

        order = {module: place for place, module in enumerate(wanted)}
        self._room = MOST_CACHED_OUTPUTS
        with stream.at(position, streams.rounded) as run, ExitStack() as undo:
            run = partial(self._run, run)
            for names in sorted(groups, key=lambda names: order[layer(names[0])]):
                first = layer(names[0])
                correction = self._correction(block, gains, run, first, wanted.pop(first))
                for name, weight in round_group(names, correction).items():
                    layer(name).forward = partial(self._forward, layer(name), weight, {})
                    undo.callback(delattr, layer(name), "forward")
            self._room = 0
            outputs = list(map(run, self._batches))
        return Streams(original, stream.following(position, streams.rounded, outputs))

    def _run(self, run: Run, batch: int) -> Any:
        self._batch = batch
        with torch.autocast(self.stream.device.type, torch.bfloat16, self._use_bfloat16):
            return run(batch)

    def _forward(self, layer: Any, weight: Tensor, kept: dict[int, Tensor], x: Tensor) -> Tensor:
        """Run a rounded layer. All before it is rounded too, so its outputs can be cached."""
        if self._batch in kept:
            return kept[self._batch].clone()  # Some families add to them in place.
        outputs = affine(x, weight, layer.bias)
        if outputs.nbytes <= self._room:
            kept[self._batch], self._room = outputs.clone(), self._room - outputs.nbytes
        return outputs

    def _record(
        self, block: nn.Module, gains: Gains, run: Run, firsts: set[nn.Module]
    ) -> tuple[dict[nn.Module, list[Tensor]], list[Any]]:
        """Return the original's signal at each of `firsts`, and the block's outputs."""
        wanted: dict[nn.Module, list[Tensor]] = {}

        def keep(layer: nn.Module, inputs: Tensor, stream: Tensor | None) -> None:
            if layer in firsts:
                wanted.setdefault(layer, []).append(inputs if stream is None else stream)

        with watching(block, gains, keep):
            return wanted, list(map(run, self._batches))

    def _correction(
        self, block: nn.Module, gains: Gains, run: Run, first: nn.Module, wanted: list[Tensor]
    ) -> Correction:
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
                sums.add(inputs.bfloat16() if self._use_bfloat16 else inputs, original - found)
        assert sums
        return sums.correction(gains.get(first), self._settings)

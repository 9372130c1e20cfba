"""Drift correction: each layer also undoes what it can of the errors of the layers before it.

The original and the rounded model run side by side, a block at a time. With x̂ a layer's input in
the rounded one, the matrix to round is the ridge regression from x̂ to the original's outputs, as in
Qronos (Zhang et al. 2025). A layer that adds to the residual stream is fitted to that whole stream.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bitfold.config.solver import (
    MOST_CACHED_OUTPUTS,
    STATES_OF_DRIFT,
    SolverSettings,
    drift_stride,
    noise,
)
from bitfold.core.hessians import Gram
from bitfold.layers.product import affine, product
from bitfold.models.graph import Model, block_layers, shape_of
from bitfold.models.head import Head
from bitfold.models.residual import Gains, residual_gains, watching
from bitfold.models.stream import Batches, BlockStream, Carried, stack_of
from bitfold.store import Add, Store

TOKENS_PER_OPENING = 32
RANDOM_TOKENS = 0.2
DAMPING_FACTOR = 3
RIDGE = 2.0  # times the noise, as a share of a column's own size
LARGEST_DRIFT = 4.0  # times a batch's median

OUTPUTS = "outputs"  # among the scratch files, beside the names of layers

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


Streams = Sequence[tuple[Carried, Carried]]  # each batch's inputs, in the original and the rounded

# Rounds the layers that share an input, and returns their new matrices.
RoundGroup = Callable[[list[str], Correction], dict[str, Tensor]]


class _Regression:
    """The regression of the propagated error on a layer's input."""

    def __init__(self, inputs: Tensor, drift: Tensor) -> None:
        self._gram, self._tokens = Gram.zeros(inputs.shape[-1], inputs.device), 0
        self._cross = torch.zeros(drift.shape[-1], inputs.shape[-1], device=inputs.device)
        self._sizes = torch.zeros(inputs.shape[-1], device=inputs.device)
        self._limit: Tensor | None = None  # of a token's drift

    def add(self, inputs: Tensor, drift: Tensor) -> None:
        """Add a batch, as [rows, length, width]. Most products are in the inputs' type."""
        self._sizes += inputs[:, 1:].float().square().sum((0, 1))
        drift = drift.reshape(*inputs.shape[:2], drift.shape[-1])
        # A few tokens drift far, and would be all that is fitted.
        norms = drift.norm(dim=-1, keepdim=True)
        if inputs.shape[1] > 1 or self._limit is None:  # Among the openings, all do.
            self._limit = LARGEST_DRIFT * norms.median()
        drift = drift * (self._limit / norms.clamp(min=1e-30)).clamp(max=1)
        # In 16 bits, the errors in the first tokens' products would be larger than the ridge.
        for tokens, dtype in (slice(1), torch.float32), (slice(1, None), inputs.dtype):
            rows, drifts = (t[:, tokens].flatten(0, 1).to(dtype) for t in (inputs, drift))
            self._gram.add(rows)
            self._cross += product(drifts.T, rows)
            self._tokens += len(rows)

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
        scratch: Store,
    ) -> None:
        self._model, self._settings, self._use_bfloat16 = model, settings, use_bfloat16
        weights = sum(math.prod(shape_of(layer)) for layer in block_layers(model).values())
        batches = stream.batches[:: drift_stride(stream.state_bytes, weights)]
        batches = varied(batches, len(Head.of(model).weight), seed)
        self.stream = BlockStream(model, stream.block_groups, batches, stream.device)
        self.in_memory = self.stream.can_hold(STATES_OF_DRIFT)
        self._scratch = scratch.series("signals", self.in_memory)
        self._batch = 0  # the one that is running
        self._room = 0  # bytes left for cached outputs

    @property
    def start(self) -> Streams:
        return [(carried, carried) for carried in self.stream.start]

    @torch.no_grad()
    def through(
        self,
        position: int,
        groups: list[list[str]],
        streams: Streams,
        add: Add,
        round_group: RoundGroup,
    ) -> None:
        """Round a block's groups in the order in which it calls them. `add` the next inputs."""
        layer, read = (
            self._model.get_submodule,
            partial(self._scratch.read, device=self.stream.device),
        )
        (name,) = self.stream.block_groups[position]
        block = layer(name)
        with self.stream.at(position) as run, ExitStack() as undo:
            undo.callback(self._scratch.clear)
            original, rounded = (partial(self._run, run, streams, side) for side in (0, 1))
            gains = residual_gains(block, lambda: original(0)[stack_of(name)])
            called = self._record(block, gains, original, {layer(g[0]): g[0] for g in groups})
            self._room = MOST_CACHED_OUTPUTS
            for names in sorted(groups, key=lambda names: called.index(names[0])):
                correction = self._correction(
                    block, gains, rounded, layer(names[0]), read(names[0])
                )
                self._scratch.discard(names[0])
                for key, weight in round_group(names, correction).items():
                    layer(key).forward = partial(self._forward, layer(key), weight, {})
                    undo.callback(delattr, layer(key), "forward")
                del correction
            self._room = 0
            for batch, outputs in enumerate(read(OUTPUTS)):
                add((outputs, rounded(batch)))

    def _run(
        self, run: Callable[[int, Carried], Any], streams: Streams, side: int, batch: int
    ) -> Any:
        self._batch = batch
        with torch.autocast(self.stream.device.type, torch.bfloat16, self._use_bfloat16):
            return run(batch, streams[batch][side])

    def _forward(self, layer: Any, weight: Tensor, kept: dict[int, Tensor], x: Tensor) -> Tensor:
        """Run a rounded layer. All before it is rounded too, so its outputs can be cached."""
        if self._batch in kept:
            return kept[self._batch].clone()  # Some families add to them in place.
        outputs = affine(x, weight, layer.bias)
        if outputs.nbytes <= self._room:
            kept[self._batch], self._room = outputs.clone(), self._room - outputs.nbytes
        return outputs

    def _record(
        self, block: nn.Module, gains: Gains, run: Run, firsts: dict[nn.Module, str]
    ) -> list[str]:
        """Store the original's outputs, and its signal at each of `firsts`. Return their order."""
        called: dict[str, None] = {}

        def keep(layer: nn.Module, inputs: Tensor, stream: Tensor | None) -> None:
            if name := firsts.get(layer):
                called[name] = None
                add[name](inputs if stream is None else stream)

        with watching(block, gains, keep), ExitStack() as files:
            keys = OUTPUTS, *firsts.values()
            add = {key: files.enter_context(self._scratch.writing(key)) for key in keys}
            for batch in range(len(self.stream.batches)):
                add[OUTPUTS](run(batch))
        return list(called)

    def _correction(
        self, block: nn.Module, gains: Gains, run: Run, first: nn.Module, wanted: Sequence[Tensor]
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

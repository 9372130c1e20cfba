"""The memory model: what each stage of a run will need, in bytes. docs/scale.md explains it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from bitfold.config.cluster import read_cluster
from bitfold.config.jobs import (
    LARGEST_AUTOMATIC_CACHE,
    LOGITS_PER_CHUNK,
    MOST_RECALLED,
    TOKENS_PER_BATCH,
    corrects_drift,
)
from bitfold.config.layout import Layout, Target, input_groups
from bitfold.config.methods import STEPS
from bitfold.config.params import Params
from bitfold.machine import LARGE_MODEL
from bitfold.run.resolve.plan import Plan

PROCESS = 0.6e9  # Python, torch and transformers
LOGIT_COPIES = 4
HOLES = 1.4  # For a small model, freed memory is kept for its speed. See machine.py.
MOST_KEPT_ACTIVATIONS = 1e9  # under `gradient_checkpointing: auto`


def _sides(targets: Iterable[Target], layout: Layout) -> float:
    """The inputs and outputs that a token passes. It goes to only some of the experts."""
    share = layout.chosen_experts
    return sum((t.rows + t.columns) * (1 if t.expert is None else share) for t in targets)


def recomputes_above(params: Params, layout: Layout) -> int:
    """The longest row whose activations `gradient_checkpointing: auto` keeps."""
    per_token = 4 * params.train.batch_size * _sides(layout.layers.values(), layout)
    return int(MOST_KEPT_ACTIVATIONS / per_token)


def recomputes(params: Params, layout: Layout) -> bool:
    if (asked := params.train.gradient_checkpointing) != "auto":
        return asked
    return params.data.text_len > recomputes_above(params, layout)


def position_storage(params: Params, layout: Layout) -> str:
    """A small model keeps fractions that `scales` has no use for, so that methods share a start."""
    only_codes = not params.train.moves_codes and layout.weights > LARGE_MODEL
    return (
        "integer" if only_codes and params.calibrate.storage == "auto" else params.calibrate.storage
    )


def _height(group: list[Target]) -> int:
    return sum(target.rows for target in group)


def _moments(groups: list[list[Target]], solver: str) -> list[tuple[int, int]]:
    """The bytes of each group's H and G."""
    return [
        (
            4 * own[0].columns ** 2,
            4 * _height(own) ** 2 * (solver == "guided" and own[0].expert is None),
        )
        for own in groups
    ]


@dataclass(frozen=True)
class Need:
    host: float
    device: float  # on each GPU; without one, on the host too


class Estimate:
    def __init__(self, params: Params, layout: Layout, plan: Plan, on_gpu: bool) -> None:
        self._params, self._layout, self._on_gpu = params, layout, on_gpu
        self._traits, self._cluster = params.train.traits, read_cluster(params.train)
        matrices = layout.layers.values()
        self._weights = sum(m.size for m in matrices)
        self._outer = layout.weights - self._weights
        # Embeddings that neither train nor serve as the head stay on disk.
        apart = not (layout.tied or layout.seq2seq or "embeddings" in params.train.parts)
        self._held = self._outer - apart * layout.embeddings.size
        self._width = 4 if layout.dtype == "float32" else 2
        self._sides = _sides(matrices, layout)
        by_span = {block: dict[str, Target]() for span in layout.spans for block in span[:1]}
        first = {block: span[0] for span in layout.spans for block in span}
        for target in (own for own in matrices if own.block in first):
            by_span[first[target.block or ""]][target.name] = target
        # In each block, the layers that share an input.
        self._groups = [
            [[own[name] for name in group] for group in input_groups(own)]
            for own in by_span.values()
        ]
        self._outer_solved = max(
            (t.size for t in (layout.embeddings, layout.head) if t.name in plan), default=0
        )
        self._largest = max(m.size for m in matrices)
        self._blocks = len({m.block for m in matrices})
        targets = layout.targets
        shapes = [(s, targets[n].rows, targets[n].columns) for n, s in plan.items()]
        self._packed = sum(scheme.nbytes(*shape) for scheme, *shape in shapes)
        self._scales = sum(math.prod(scheme.scale_shape(*shape)) for scheme, *shape in shapes)
        # A budget may allot widths at which it is.
        asked = params.calibrate.drift
        asked = bool(asked) if params.quant.has_budget else asked
        self._drifts = not layout.drift_obstacle and corrects_drift(asked, plan, targets)
        self._solves_later = bool(plan) and not self._traits.rounds

    @property
    def _trained(self) -> float:
        train, weights = self._params.train, self._weights
        low_rank = train.adapter_rank * sum(
            t.rows + t.columns for t in self._layout.layers.values()
        )
        blocks = (1 - self._params.calibrate.sparsity) * weights
        own = {"weights": weights, "adapter": low_rank, "blocks": blocks, None: 0}
        scales = self._scales * ("scales" in self._traits.reads and train.scales != "fixed")
        outer = self._outer * bool(train.parts - {"norms"})
        return own[self._traits.trains] + scales + outer

    @property
    def _frozen(self) -> float:
        """The blocks as a method holds them, apart from what trains."""
        sizes = {
            "source": self._width * self._weights,
            "nf4": 0.55 * self._weights,
            "positions": self._weights + 4 * self._scales,
            "codes": self._packed + 4 * self._scales,
            None: 0,
        }
        return sizes[self._traits.holds]

    @property
    def _starts(self) -> int:
        if position_storage(self._params, self._layout) == "integer":
            return self._packed
        return self._weights * self._traits.rounds

    @property
    def _states(self) -> int:
        """Those of all calibration tokens, between two blocks."""
        tokens = self._params.calibrate.rows * self._params.data.text_len
        return 4 * tokens * self._layout.head.columns

    @property
    def _merged(self) -> int:
        """The float matrices that fuse writes."""
        floats = not self._traits.rounds and self._traits.trains is not None
        return 4 * self._weights * floats

    def _logits(self, tokens: int) -> int:
        chunk = LOGITS_PER_CHUNK[self._on_gpu]
        return 4 * LOGIT_COPIES * min(tokens * self._layout.head.rows, chunk)

    def _solving(self, solver: str) -> float:
        """The most that any block takes, or the embeddings."""
        backward = solver == "guided" or self._params.quant.has_budget
        if solver == "rtn" and not backward:
            return 20 * max(self._largest, self._outer_solved)
        tokens = max(TOKENS_PER_BATCH[self._on_gpu], self._params.data.text_len)
        peaks: list[float] = [20 * self._outer_solved, self._logits(tokens) * backward]
        for groups in self._groups:
            layers, moments = [t for group in groups for t in group], _moments(groups, solver)
            weights = sum(t.size * (4 if t.expert is None else self._width) for t in layers)
            activations = (10 if backward else 2) * _sides(layers, self._layout) * tokens
            peaks.append(sum(map(sum, moments)) + weights + activations)
            # The tallest group is solved last, when the moments of the others are freed.
            left = sum(map(sum, moments))
            for group, (inputs, outputs) in sorted(
                zip(groups, moments, strict=True), key=lambda pair: _height(pair[0])
            ):
                peaks.append(left + 2 * inputs + outputs + 20 * sum(t.size for t in group))
                left -= inputs + outputs
        states = (3 if backward else 2) * self._states
        if solver == "guided" and self._drifts:
            # Two streams, in and out, and what each group should keep as it is in the original.
            signals = max(map(len, self._groups))
            states = (4 + signals) * self._states + min(MOST_RECALLED, 8 * self._states)
        return max(peaks) + states

    def _solver_disk(self, solver: str) -> float:
        """Each block's outputs, and for a budget or drift a triangle of each of its moments."""
        kept = sum(sum(map(sum, _moments(groups, solver))) for groups in self._groups) / 2
        outputs = (len(self._groups) + 2) * self._states * (solver == "guided")
        return (
            max(kept, outputs, len(self._groups) * self._states)
            if self._params.quant.has_budget or (self._drifts and solver == "guided")
            else outputs
        )

    def _calibrate(self) -> Need:
        settings, work = self._params.calibrate, 0.0
        if self._traits.masks and settings.importance == "sylva":
            work = 8 * self._weights + 6 * self._sides * self._params.data.text_len
        if self._traits.rounds:
            work = max(work, self._solving(settings.init))
        # The starts wait on disk until the work is done.
        starts = self._starts + 4 * self._scales
        return Need(max(0, starts - work * (not self._on_gpu)), 4 * self._held + work)

    def _train(self) -> Need:
        train, cluster = self._params.train, self._cluster
        tokens = math.ceil(train.batch_size / cluster.num_processes) * self._params.data.text_len
        narrow = self._on_gpu and train.precision != "float32"
        activations = (2.7 if narrow else 4) * self._sides * tokens
        if recomputes(self._params, self._layout):
            inputs = 4 * self._blocks * self._layout.head.columns * tokens
            activations = activations / self._blocks + inputs
        # Value, gradient and two moments; a rule adds a shift and a copy.
        copies = 4 + 2 * (train.rule != "plain") - 2 * (train.offload_optimizer and self._on_gpu)
        adapts = self._traits.trains == "adapter"
        if adapts and self._traits.rounds:
            copies += 1  # the snapped factors, kept for backward
        model = self._frozen + 4 * self._held + 4 * copies * self._trained
        if cluster.sharded:
            whole = 4 * self._outer + 2 * (self._frozen + 8 * self._trained) / self._blocks
            model = model / cluster.num_processes + whole
        work = activations + self._logits(2 * tokens) / 2 + 4 * 4 * self._largest
        # The best state; and beside a GPU, the model before it moves and a checkpoint.
        shards = cluster.num_processes if cluster.sharded else 1
        host = 4 * self._trained / shards
        if self._on_gpu:
            host += max(self._frozen + 4 * self._outer, 12 * self._trained) / shards
        if train.distils:
            rows = (train.steps or STEPS) * train.grad_accum
            cache = 4 * rows * tokens * self._layout.head.columns
            host += min(cache, LARGEST_AUTOMATIC_CACHE) if train.teacher == "auto" else 0
            host += cache if train.teacher == "cached" else 0
        return Need(host, model + work)

    def stages(self) -> dict[str, Need]:
        params, outer = self._params, 4 * self._held
        found = {}
        if self._traits.rounds or self._traits.masks:
            found["calibrate"] = self._calibrate()
        if params.train.trains_anything:
            found["train"] = self._train()
            held = self._frozen + 8 * self._trained + self._merged + self._packed
            found["fuse"] = Need(held, outer + 4 * 4 * self._largest)
        if self._solves_later:
            work = self._solving(params.ptq.method)
            found["ptq"] = Need(self._merged + self._packed, outer + work)
        # A model that does not fit in float32 is evaluated from its packed or stored weights.
        scoring = outer * 1.5 + 4 * 4 * self._largest + self._logits(params.perplexity.seq_len)
        found["perplexity"] = Need(self._packed, scoring)
        whole = 8 * self._weights * bool({"dense", "peft"} & {*params.export.formats})
        if "compressed-tensors" in params.export.formats:  # Its reader unpacks all experts at once.
            whole = max(whole, 4 * sum(t.size for t in self._layout.experts.values()))
        work = outer + 4 * self._outer + 2.3 * self._packed + 4 * 8 * self._largest
        found["export"] = Need(work + max(whole, self._merged), 0)
        return found

    def host(self, stage: str, one_process: bool = False) -> float:
        need, cluster = self.stages()[stage], self._cluster
        local = cluster.num_processes // cluster.num_machines if stage == "train" else 1
        kept = 4 * self._held if one_process else 0
        work = need.host + (0 if self._on_gpu else need.device)
        return kept + local * (
            PROCESS + work * (1 if self._layout.weights > LARGE_MODEL else HOLES)
        )

    def disk(self, cached: bool = True) -> float:
        """Outputs count twice if DVC's cache copies them. So do checkpoints: two are kept."""
        params, layout = self._params, self._layout
        source = self._width * (self._outer + self._weights)
        shipped = source - source * self._weights / layout.weights + self._packed
        sizes = {"dense": 4 * layout.weights, "peft": 4 * self._trained}
        usual = shipped if self._packed else max(source, self._merged)
        exports = sum(sizes.get(name, usual) for name in params.export.formats)
        scored = params.perplexity.seq_len * (params.perplexity.max_windows or 0)
        states = 4 * scored * layout.head.columns
        solver = params.calibrate.init if self._traits.rounds else params.ptq.method
        trained = (1 + cached) * (states + self._starts + 4 * self._trained)
        outputs = trained + max(
            32 * self._trained, (1 + cached) * (self._merged + self._packed + exports)
        )
        # Only a budget's statistics outlast their stage.
        solving = self._solver_disk(solver) * bool(self._packed)
        return solving + outputs if params.quant.has_budget else max(solving, outputs)

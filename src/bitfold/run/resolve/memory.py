"""The memory model: what each stage of a run will need, in bytes. docs/scale.md explains it."""

import math
from dataclasses import dataclass

from bitfold.config.cluster import read_cluster
from bitfold.config.jobs import LARGEST_AUTOMATIC_CACHE, LOGITS_PER_CHUNK, TOKENS_PER_BATCH
from bitfold.config.layout import Layout, input_groups
from bitfold.config.params import Params
from bitfold.run.resolve.plan import Plan

PROCESS = 0.6e9  # Python, torch and transformers
LOGIT_COPIES = 4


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
        self._sides = sum(m.rows + m.columns for m in matrices)
        self._largest = max(m.size for m in matrices)
        self._blocks = len({m.block for m in matrices})
        targets = layout.targets
        shapes = [(s, targets[n].rows, targets[n].columns) for n, s in plan.items()]
        self._packed = sum(scheme.nbytes(*shape) for scheme, *shape in shapes)
        self._scales = sum(math.prod(scheme.scale_shape(*shape)) for scheme, *shape in shapes)
        self._solves_later = bool(plan) and not self._traits.rounds

    @property
    def _trained(self) -> float:
        train, weights = self._params.train, self._weights
        low_rank = train.adapter_rank * self._sides
        blocks = (1 - self._params.calibrate.sparsity) * weights
        own = {"weights": weights, "adapter": low_rank, "blocks": blocks, None: 0}
        scales = self._scales * ("scales" in self._traits.reads and train.scales != "fixed")
        outer = self._outer * bool(train.parts - {"norms"})
        return own[self._traits.trains] + scales + outer

    @property
    def _frozen(self) -> float:
        """The blocks as a method holds them, apart from what trains."""
        return self._traits.frozen_bytes * self._weights

    @property
    def _merged(self) -> int:
        """The float matrices that fuse writes."""
        floats = not self._traits.rounds and self._traits.trains is not None
        return 4 * self._weights * floats

    def _logits(self, tokens: int) -> int:
        chunk = LOGITS_PER_CHUNK[self._on_gpu]
        return 4 * LOGIT_COPIES * min(tokens * self._layout.head.rows, chunk)

    def _solving(self, solver: str) -> float:
        if solver != "guided" and not self._params.quant.has_budget:
            return self._block_by_block(solver)
        # A backward pass through the float32 model, and every layer's moments at once.
        tokens = max(TOKENS_PER_BATCH[self._on_gpu], self._params.data.seq_len)
        backward = 4 * self._weights + 7 * self._sides * tokens + self._logits(tokens)
        return self._statistics(solver) + max(backward, self._block_by_block(solver))

    def _statistics(self, solver: str) -> int:
        """Layers that share an input share H and have one G."""
        layers = self._layout.layers
        groups = [[layers[name] for name in group] for group in input_groups(layers)]
        moments = sum(group[0].columns ** 2 for group in groups)
        if solver == "guided":
            moments += sum(sum(m.rows for m in group) ** 2 for group in groups)
        return 4 * moments

    def _block_by_block(self, solver: str) -> float:
        if solver == "rtn":
            return 4 * 5 * self._largest
        widest = max(m.columns for m in self._layout.layers.values())
        tokens = self._params.calibrate.samples * self._params.data.seq_len
        states = tokens * self._layout.head.columns
        return 4 * (6 * widest**2 + 10 * self._largest + self._weights / self._blocks + states)

    def _calibrate(self) -> Need:
        settings, work = self._params.calibrate, 0.0
        if self._traits.masks and settings.importance == "sylva":
            work = 8 * self._weights + 6 * self._sides * self._params.data.seq_len
        if self._traits.rounds:
            work = max(work, self._solving(settings.init))
        # The starts wait on disk until the work is done.
        starts = self._weights * self._traits.rounds
        return Need(max(0, starts - work * (not self._on_gpu)), 4 * self._held + work)

    def _train(self) -> Need:
        train, cluster = self._params.train, self._cluster
        tokens = math.ceil(train.batch_size / cluster.num_processes) * self._params.data.seq_len
        narrow = self._on_gpu and train.precision != "float32"
        activations = (2.7 if narrow else 4) * self._sides * tokens
        if train.gradient_checkpointing:
            inputs = 4 * self._blocks * self._layout.head.columns * tokens
            activations = activations / self._blocks + inputs
        # Value, gradient and two moments; a rule adds a shift and a copy.
        copies = 4 + 2 * (train.rule != "plain") - 2 * (train.offload_optimizer and self._on_gpu)
        adapts = self._traits.trains == "adapter"
        if adapts and self._traits.rounds:
            copies += 1  # the snapped factors, kept for backward
        model = self._frozen + 4 * self._held + 4 * copies * self._trained
        if narrow and adapts and self._traits.frozen_bytes == 4:
            model += 2 * self._weights  # autocast's copy
        if cluster.sharded:
            whole = 4 * self._outer + 2 * (self._frozen + 8 * self._trained) / self._blocks
            model = model / cluster.num_processes + whole
        work = activations + self._logits(tokens) + 4 * 4 * self._largest
        # The best state; and beside a GPU, the model before it moves and a checkpoint.
        host = 4 * self._trained
        if self._on_gpu or cluster.sharded:
            host += max(self._frozen + 4 * self._outer, 12 * self._trained)
        if self._traits.rounds and train.loss != "ce":
            rows = train.steps * train.grad_accum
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
        work = outer + 4 * self._outer + 3 * self._packed + 4 * 8 * self._largest
        found["export"] = Need(work + max(whole, self._merged), 0)
        return found

    def host(self, stage: str, one_process: bool = False) -> float:
        need, cluster = self.stages()[stage], self._cluster
        local = cluster.num_processes // cluster.num_machines if stage == "train" else 1
        kept = 4 * self._held if one_process else 0
        return kept + local * (PROCESS + need.host + (0 if self._on_gpu else need.device))

    def disk(self) -> float:
        """Outputs count twice, since DVC's cache copies them. So do checkpoints: two are kept."""
        params, layout = self._params, self._layout
        source = (4 if layout.dtype == "float32" else 2) * (self._outer + self._weights)
        shipped = source - source * self._weights / layout.weights + self._packed
        sizes = {"dense": 4 * layout.weights, "peft": 4 * self._trained}
        usual = shipped if self._packed else max(source, self._merged)
        exports = sum(sizes.get(name, usual) for name in params.export.formats)
        scored = params.perplexity.seq_len * (params.perplexity.max_windows or 0)
        states = 4 * scored * layout.head.columns
        starts = self._weights * self._traits.rounds
        solver = params.calibrate.init if self._traits.rounds else params.ptq.method
        kept = self._statistics(solver) if params.quant.has_budget else 0
        return kept + 2 * (
            starts + 20 * self._trained + self._merged + self._packed + exports + states
        )

"""An estimate of what each stage will need, in bytes, from the largest terms alone.

docs/scale.md lists the terms.
"""

import math
from dataclasses import dataclass
from functools import cached_property

from bitfold.config.cluster import read_cluster
from bitfold.config.layout import Layout, Target, input_groups
from bitfold.config.methods import LARGEST_AUTOMATIC_CACHE, STEPS
from bitfold.config.params import Params
from bitfold.config.solver import (
    MOST_CACHED_OUTPUTS,
    STATES_OF_DRIFT,
    WIDEST_IN_FLOAT32,
    Schemes,
    checkpoint_stride,
    drift_stride,
    output_parts,
)
from bitfold.devices import (
    CUDA_CONTEXT_BYTES,
    KV_CACHE_BYTES,
    SHARE_FOR_WEIGHTS,
    SPARE_FOR_WRITING,
    Hardware,
    gpu_cache_bytes,
)
from bitfold.export.exporter import SHARD_BYTES
from bitfold.export.table import exporter
from bitfold.machine import LARGE_MODEL, MOST_CACHED_BYTES
from bitfold.plan import defaults, text

PROCESS = 0.6e9  # Python, torch and transformers
HOLES = 1.7  # For a small model, freed memory is kept for its speed. See machine.py.


@dataclass(frozen=True)
class Need:
    host: float
    device: float  # on each GPU; without one, on the host too


@dataclass(frozen=True)
class Moments:
    """The bytes of H and G for some layers that share an input."""

    columns: int
    height: int
    parts: int  # of G
    is_expert: bool

    @property
    def inputs(self) -> float:
        return 4 * self.columns**2

    @property
    def outputs(self) -> float:
        return 4 * self.height**2 / self.parts if self.parts else 0

    @property
    def stored(self) -> float:
        """As the guided solver's triangles, on disk."""
        sides = (self.inputs, self.columns), (self.outputs, self.height / max(self.parts, 1))
        return sum(size / (4 if width > WIDEST_IN_FLOAT32 else 2) for size, width in sides)


class Estimate:
    def __init__(
        self, params: Params, layout: Layout, schemes: Schemes, hardware: Hardware
    ) -> None:
        params, device = defaults.with_method(params), hardware.traits
        self._use_bfloat16 = hardware.has_bfloat16 and params.calibrate.precision == "auto"
        self._params = params = defaults.without_idle_training(params, layout, schemes)
        self._layout, self._schemes, self._device = layout, schemes, device
        self._gpu_bytes = hardware.gpu_bytes
        train, traits, layers = params.train, params.train.traits, layout.layers.values()
        self._cluster, targets = read_cluster(train), layout.targets
        self._solver = params.calibrate.init if traits.rounds else params.ptq.method
        self._drifts = defaults.expects_drift(params, layout, schemes)
        self._weights, self._largest = sum(t.size for t in layers), max(t.size for t in layers)
        self._outside, self._itemsize = (
            layout.weights - self._weights,
            4 if layout.dtype == "float32" else 2,
        )
        # Embeddings that neither train nor serve as the head stay on disk.
        on_disk = not (layout.tied or layout.seq2seq or "embeddings" in train.parts)
        tables = sum(table.size for table in layout.tables)
        tables = 0 if "embeddings" in train.parts else tables
        self._held = 4 * (self._outside - tables - (layout.embeddings.size if on_disk else 0))
        shapes = [(scheme, targets[n].rows, targets[n].columns) for n, scheme in schemes.items()]
        self._packed = sum(scheme.nbytes(*shape) for scheme, *shape in shapes)
        self._packed = min(self._packed, params.quant.max_bytes or self._packed)
        scales = sum(math.prod(scheme.scale_shape(*shape)) for scheme, *shape in shapes)
        samples = text.samples(params, layout)
        self._own = None if isinstance(samples, int) else samples.own
        # The hidden states of all calibration tokens, between two blocks.
        self._states = 4 * text.all_tokens(params, layout, device.is_gpu) * layout.head.columns

        self._frozen = {
            "source": self._itemsize * self._weights,
            "nf4": 0.55 * self._weights,
            "positions": self._weights + 4 * scales,
            "codes": self._packed + 4 * scales,
            None: 0,
        }[traits.holds]
        self._trained = {
            "weights": self._weights,
            "adapter": train.adapter_rank * sum(t.rows + t.columns for t in layers),
            "blocks": (1 - params.calibrate.sparsity) * self._weights,
            None: 0,
        }[traits.trains]
        if "scales" in traits.reads:
            self._trained += scales
        if train.parts - {"norms"}:
            self._trained += self._outside
        self._starts = 0
        if traits.rounds:
            only_codes = defaults.position_storage(params, layout) == "integer"
            self._starts = self._packed if only_codes else self._weights
        self._merged = 4 * self._weights if traits.trains and not traits.rounds else 0

    def _logits(self, tokens: int) -> int:
        return 16 * min(tokens * self._layout.head.rows, self._device.logits_per_chunk)

    def _moments(self, layers: dict[str, Target]) -> list[Moments]:
        moments = []
        for names in input_groups(layers):
            first, height = layers[names[0]], sum(layers[name].rows for name in names)
            parts = output_parts(height) if self._solver == "guided" and first.expert is None else 0
            moments.append(Moments(first.columns, height, parts, first.expert is not None))
        return moments

    @cached_property
    def _blocks(self) -> list[tuple[dict[str, Target], list[Moments]]]:
        """The layers of each block group, and their statistics."""
        groups = self._layout.block_groups
        places = {block: at for at, group in enumerate(groups) for block in group}
        blocks: list[dict[str, Target]] = [{} for _ in groups]
        for name, target in self._layout.layers.items():
            if target.block in places:
                blocks[places[target.block]][name] = target
        return [(layers, self._moments(layers)) for layers in blocks]

    def _measuring(self) -> float:
        """Return the most that any block takes, or the head."""
        params, layout = self._params, self._layout
        longest = max(self._own.seq_len, self._own.long_len, self._own.chat_len) if self._own else 0
        tokens = max(self._device.tokens_per_batch, params.data.text_len, longest)
        itemsize = 2 if self._use_bfloat16 else 4
        peaks: list[float] = [self._logits(tokens) + 3 * layout.head.size * self._use_bfloat16]
        for layers, moments in self._blocks:
            weights = sum(
                t.size * (self._itemsize if t.stacked_in else itemsize) for t in layers.values()
            )
            activations = (2 + 2 * itemsize) * tokens * layout.activations(layers.values())
            sums = sum(m.inputs + m.outputs for m in moments)
            peaks.append(sums + max(weights + activations, sums / 2))
        return max(peaks)

    def _rounding(self) -> float:
        """Return the most that any group of layers takes, or the embeddings."""
        layout, batch = self._layout, self._device.numbers_per_batch
        outside = [t.size for t in (layout.embeddings, layout.head) if t.name in self._schemes]
        peaks: list[float] = [min(20 * size, 11 * size + 1e9) for size in (self._largest, *outside)]
        if self._solver == "rtn" and not self._params.quant.has_budget:
            return max(peaks)
        for layers, moments in self._blocks:
            size = sum(t.size for t in layers.values())
            besides = self._packed * size / self._weights + sum(m.stored for m in moments)
            besides *= self._device.shares_memory
            if self._drifts:
                besides += 8 * size + MOST_CACHED_OUTPUTS
            for m in set(moments):
                work = (
                    4.5 * m.inputs
                    + m.outputs * (1 + 2 / max(m.parts, 1))
                    + 24 * m.height * m.columns
                )
                together = min(batch / (m.columns * (m.height + m.columns)), len(moments))
                peaks.append(besides + work * (max(together, 1) if m.is_expert else 1))
        return max(peaks)

    def _training(self) -> Need:
        params, layout, train = self._params, self._layout, self._params.train
        processes, blocks = (
            self._cluster.num_processes,
            len({t.block for t in layout.layers.values()}),
        )
        shards, on_gpu = processes if self._cluster.sharded else 1, self._device.is_gpu
        tokens = math.ceil(train.batch_size / processes) * params.data.text_len
        itemsize = 2.7 if on_gpu and train.precision != "float32" else 4
        activations = itemsize * tokens * layout.activations(layout.layers.values())
        recomputes = train.gradient_checkpointing
        if recomputes == "auto":
            recomputes = params.data.text_len > defaults.longest_row_kept(params, layout)
        if recomputes:
            activations = activations / blocks + 4 * blocks * layout.head.columns * tokens

        copies = 4  # the value, the gradient and two moments
        if train.rule != "plain":
            copies += 2
        if train.offload_optimizer and on_gpu:
            copies -= 2
        model = (self._frozen + self._held + 4 * copies * self._trained) / shards
        if shards > 1:  # What is outside the blocks, and two blocks, are whole while they are used.
            model += 4 * self._outside + 2 * (self._frozen + 8 * self._trained) / blocks
        host = 4 * self._trained / shards  # the best state
        if on_gpu:  # the model before it moves, or a checkpoint
            host += max(self._frozen + 4 * self._outside, 12 * self._trained) / shards
        if train.distils and train.teacher != "live":
            cache = 4 * (train.steps or STEPS) * train.grad_accum * tokens * layout.head.columns
            host += cache if train.teacher == "cached" else min(cache, LARGEST_AUTOMATIC_CACHE)
        return Need(host, model + activations + self._logits(2 * tokens) / 2 + 16 * self._largest)

    def _cache_bytes(self) -> int:
        """Return the size of a token's keys and values."""
        layers = self._layout.layers.values()
        return 4 * sum(t.rows for t in layers if t.role in ("key", "value", "qkv"))

    def read_again(self) -> float:
        """Return the bytes of weights that a GPU reads again and again while the model writes.

        What it has no room for is read for every token.
        """
        if self._device.shares_memory or not (self._own and self._schemes) or self._layout.seq2seq:
            return 0
        cache = gpu_cache_bytes(self._gpu_bytes, self._layout.weights)
        others = CUDA_CONTEXT_BYTES + SPARE_FOR_WRITING + self._held + 2 * self._layout.head.size
        lacking = self._itemsize * self._weights - max(self._gpu_bytes - cache - others, 0)
        tokens = self._states / (4 * self._layout.head.columns)
        batches = tokens * self._cache_bytes() / (2 if self._use_bfloat16 else 1) / cache
        return max(lacking, 0) * math.ceil(batches) * self._own.seq_len

    def stages(self) -> dict[str, Need]:
        params, train, layout, needs = self._params, self._params.train, self._layout, {}
        quantized = (t.size for t in (layout.embeddings, layout.head) if t.name in self._schemes)
        largest = max([self._largest, *quantized])
        layer: float = self._held + 16 * self._largest  # while one layer is decoded
        if self._own and self._schemes and not layout.seq2seq:
            # The model writes about half of the text, and keeps its keys and values meanwhile.
            cache = self._states / (4 * layout.head.columns) * self._cache_bytes()
            narrow_head = 2 * layout.head.size * self._use_bfloat16
            needs["tokenize"] = Need(0, layer + narrow_head + min(cache / 2, KV_CACHE_BYTES))
        if train.traits.masks and params.calibrate.importance == "sylva":
            activations = 6 * params.data.text_len * layout.activations(layout.layers.values())
            needs["calibrate"] = Need(0, self._held + 8 * self._weights + activations)
        if self._schemes:
            stage = "calibrate" if train.traits.rounds else "ptq"
            measures = self._solver != "rtn" or params.quant.has_budget
            measuring = stage if train.trains_anything else "calibrate"
            for name, work in (
                (measuring, measures and self._measuring()),
                (stage, self._rounding()),
            ):
                work = max(self._held + work, needs.get(name, Need(0, 0)).device)
                host = self._held + 10 * largest  # while the head is packed, and its error taken
                needs[name] = Need(max(0, host - work * self._device.shares_memory), work)
        if train.trains_anything:
            needs["train"] = self._training()
            holds = 0 if train.method == "lora" else self._frozen + (self._merged or self._packed)
            needs["fuse"] = Need(holds + 8 * self._trained + self._held, layer)
        # A model that does not fit in float32 is decoded from its files at each use.
        scoring: float = self._logits(params.perplexity.seq_len) + 4 * layout.head.size
        if chat := text.chat_tests(params, layout):
            scoring += min(chat.answers * chat.max_new_tokens * self._cache_bytes(), KV_CACHE_BYTES)
        decoding = 2 * self._held + 6 * largest  # while the head is decoded
        needs["perplexity"] = Need(
            max(0, decoding - (layer + scoring) * self._device.shares_memory), layer + scoring
        )
        checking = max(
            exporter(n).extra_memory(layout) for n in params.export.formats or ["bitfold"]
        )
        needs["export"] = Need(self._held + max(checking + 8 * self._largest, 10 * largest), 0)
        return needs

    def host(self, stage: str, need: Need, one_process: bool = False) -> float:
        """Return a stage's host memory. One process for all stages keeps the opened model too."""
        cluster = self._cluster
        processes = cluster.num_processes // cluster.num_machines if stage == "train" else 1
        work = need.host + (need.device if self._device.shares_memory else 0)
        if self._layout.weights <= LARGE_MODEL:
            work *= HOLES
        return processes * (PROCESS + work) + (
            self._held if one_process and self._held <= MOST_CACHED_BYTES else 0
        )

    def at_ease(self, memory: float, one_process: bool) -> float:
        """Return the host memory of scoring, which decodes the model if that fits in `memory`."""
        decoded = 4 * self._weights
        room = SHARE_FOR_WEIGHTS * (memory - PROCESS - self._held - min(KV_CACHE_BYTES, decoded))
        if not self._device.shares_memory or decoded > room:
            return 0
        need = self.stages()["perplexity"]
        return self.host("perplexity", Need(0, need.device), one_process) + decoded

    def exports(self) -> float:
        params, layout = self._params, self._layout
        packed = (
            t.size for t in layout.targets.values() if t.name in self._schemes and not t.block
        )
        model = self._itemsize * max(self._outside - sum(packed), 0) + self._packed
        if not self._packed:
            model = max(self._itemsize * layout.weights, self._merged)
        return sum(
            exporter(name).disk_bytes(layout, model, 4 * self._trained)
            for name in params.export.formats
        )

    def disk(self, cached: bool = True, measures: bool = True) -> float:
        """Return the run's disk. An output counts twice if DVC's cache copies it."""
        params, layout, exports = self._params, self._layout, self.exports()
        scored = params.perplexity.seq_len * (params.perplexity.max_windows or 0)
        outputs = 4 * scored * layout.head.columns + self._starts + 4 * self._trained
        # Training keeps two checkpoints. What is solved is copied from a store into its stage's
        # output, and a shard of an export is written twice to put its header first.
        copies, later = 2 if cached else 1, self._merged + self._packed + exports
        ending = copies * later + max(self._packed, min(exports, SHARD_BYTES)) * (not cached)
        if self._schemes and (self._solver != "rtn" or params.quant.has_budget):
            statistics, measuring = self._scratch()
            drifting = 0.0
            if self._drifts:
                drifting = (
                    STATES_OF_DRIFT * self._states / drift_stride(self._states, self._weights)
                )
            ending = max(statistics + max(ending, drifting + self._packed), measuring * measures)
        return copies * outputs + max(32 * self._trained, ending)

    def _scratch(self) -> tuple[float, float]:
        """Return the disk of the statistics, and the most that measuring them takes."""
        sizes = [
            sum(m.inputs / 2 if self._solver == "gptq" else m.stored for m in moments)
            for _, moments in self._blocks
        ]
        if self._solver == "gptq" and not self._params.quant.has_budget:
            return sum(sizes), sum(sizes) + 2 * self._states
        states = self._states / (2 if self._use_bfloat16 else 1)
        stride = checkpoint_stride(len(sizes), states, self._weights)
        # From the last block back, the statistics grow as the inputs and two gradients shrink.
        peaks = (
            sum(sizes[at:]) + (at // stride + at % stride + 2) * states
            for at in range(len(sizes) + 1)
        )
        return sum(sizes), max(peaks)

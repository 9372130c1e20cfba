"""An estimate of what each stage will need, in bytes, from the largest terms alone.

docs/scale.md lists the terms.
"""

import math
from dataclasses import dataclass

from bitfold.config.cluster import read_cluster
from bitfold.config.layout import Layout, Target, input_groups
from bitfold.config.methods import LARGEST_AUTOMATIC_CACHE, STEPS
from bitfold.config.params import Params
from bitfold.config.solver import MOST_CACHED_OUTPUTS, Schemes, mean_block_bits
from bitfold.devices import KV_CACHE_BYTES, Device
from bitfold.export.table import exporter
from bitfold.machine import LARGE_MODEL
from bitfold.plan import defaults, text

PROCESS = 0.6e9  # Python, torch and transformers
HOLES = 1.4  # For a small model, freed memory is kept for its speed. See machine.py.


@dataclass(frozen=True)
class Need:
    host: float
    device: float  # on each GPU; without one, on the host too


class Estimate:
    def __init__(self, params: Params, layout: Layout, schemes: Schemes, device: Device) -> None:
        params = defaults.with_method(params)
        self._params = params = defaults.without_idle_training(params, layout, schemes)
        self._layout, self._schemes, self._device = layout, schemes, device
        train, traits, layers = params.train, params.train.traits, layout.layers.values()
        self._cluster, targets = read_cluster(train), layout.targets
        self._solver = params.calibrate.init if traits.rounds else params.ptq.method
        self._weights, self._largest = sum(t.size for t in layers), max(t.size for t in layers)
        self._outside, self._itemsize = (
            layout.weights - self._weights,
            4 if layout.dtype == "float32" else 2,
        )
        # Embeddings that neither train nor serve as the head stay on disk.
        on_disk = not (layout.tied or layout.seq2seq or "embeddings" in train.parts)
        self._held = 4 * (self._outside - (layout.embeddings.size if on_disk else 0))
        shapes = [(scheme, targets[n].rows, targets[n].columns) for n, scheme in schemes.items()]
        self._packed = sum(scheme.nbytes(*shape) for scheme, *shape in shapes)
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

    def _moments(self, layers: dict[str, Target]) -> list[tuple[int, int, int]]:
        """Return the bytes of H and of G, and the weights, for each set that shares an input."""
        moments = []
        for names in input_groups(layers):
            first, height = layers[names[0]], sum(layers[name].rows for name in names)
            has_outputs = self._solver == "guided" and first.expert is None
            outputs = 4 * height**2 if has_outputs else 0
            moments.append((4 * first.columns**2, outputs, height * first.columns))
        return moments

    def _solving(self) -> float:
        """Return the most that measuring or rounding any block takes."""
        params, layout, has_budget = self._params, self._layout, self._params.quant.has_budget
        outside = [t.size for t in (layout.embeddings, layout.head) if t.name in self._schemes]
        peaks: list[float] = [20 * max([self._largest, *outside])]
        if self._solver == "rtn" and not has_budget:
            return peaks[0]
        longest = max(self._own.seq_len, self._own.long_len, self._own.chat_len) if self._own else 0
        tokens = max(self._device.tokens_per_batch, params.data.text_len, longest)
        for group in layout.block_groups:
            layers = {name: t for name, t in layout.layers.items() if t.block in group}
            moments = self._moments(layers)
            weights = sum(t.size * (self._itemsize if t.stacked_in else 4) for t in layers.values())
            activations = 10 * tokens * layout.activations(layers.values())
            peaks.append(1.5 * sum(h + g for h, g, _ in moments) + weights + activations)
            peaks += [3.5 * h + 2.5 * g + 20 * size for h, g, size in moments]
        # A budget may allocate any bits.
        bits = 0 if has_budget else mean_block_bits(self._schemes, layout.targets) or 0
        drifts = self._solver == "guided" and bits < defaults.drift_below(params, layout)
        states = 8 * self._states + MOST_CACHED_OUTPUTS if drifts else 3 * self._states
        return max(*peaks, self._logits(tokens)) + min(states, 16 * self._states)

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

    def stages(self) -> dict[str, Need]:
        params, train, layout, needs = self._params, self._params.train, self._layout, {}
        layer = self._held + 16 * self._largest  # while one layer is decoded
        if self._own and self._schemes and not layout.seq2seq:
            # The model writes about half of the text, and keeps its keys and values meanwhile.
            keys = (t for t in layout.layers.values() if t.role in ("key", "value", "qkv"))
            cache = self._states / layout.head.columns * sum(t.rows for t in keys)
            needs["tokenize"] = Need(0, layer + min(cache / 2, KV_CACHE_BYTES))
        if train.traits.masks and params.calibrate.importance == "sylva":
            activations = 6 * params.data.text_len * layout.activations(layout.layers.values())
            needs["calibrate"] = Need(0, self._held + 8 * self._weights + activations)
        if self._schemes:
            stage = "calibrate" if train.traits.rounds else "ptq"
            work = max(self._held + self._solving(), needs.get(stage, Need(0, 0)).device)
            # What is solved waits on disk until the work is done.
            result = max(self._starts, self._packed) - (0 if self._device.is_gpu else work)
            needs[stage] = Need(self._merged + max(0, result), work)
        if train.trains_anything:
            needs["train"] = self._training()
            needs["fuse"] = Need(
                self._frozen + 8 * self._trained + self._merged + self._packed, layer
            )
        # A model that does not fit in float32 is evaluated from its packed or stored weights.
        logits = self._logits(params.perplexity.seq_len)
        needs["perplexity"] = Need(self._packed, layer + self._held / 2 + logits)
        checking = max(
            [self._merged, *(exporter(n).extra_memory(layout) for n in params.export.formats)]
        )
        needs["export"] = Need(2 * layer + 2.3 * self._packed + checking, 0)
        return needs

    def host(self, stage: str, need: Need, one_process: bool = False) -> float:
        """Return a stage's host memory. One process for all stages keeps the opened model too."""
        cluster = self._cluster
        processes = cluster.num_processes // cluster.num_machines if stage == "train" else 1
        work = need.host + (0 if self._device.is_gpu else need.device)
        if self._layout.weights <= LARGE_MODEL:
            work *= HOLES
        return processes * (PROCESS + work) + (self._held if one_process else 0)

    def disk(self, cached: bool = True) -> float:
        """Return the run's disk. An output counts twice if DVC's cache copies it."""
        params, layout = self._params, self._layout
        model = self._itemsize * self._outside + self._packed
        if not self._packed:
            model = max(self._itemsize * layout.weights, self._merged)
        exports = sum(
            exporter(name).disk_bytes(layout, model, 4 * self._trained)
            for name in params.export.formats
        )
        scored = params.perplexity.seq_len * (params.perplexity.max_windows or 0)
        outputs = 4 * scored * layout.head.columns + self._starts + 4 * self._trained
        later = self._merged + self._packed + exports
        # Training keeps two checkpoints, and an export is written twice to put its header first.
        copies = 2 if cached else 1
        total = copies * outputs + max(32 * self._trained, copies * later + exports)
        if self._schemes and (self._solver != "rtn" or params.quant.has_budget):
            statistics = sum(h + g for h, g, _ in self._moments(layout.layers)) / 2
            total += max(statistics, (len(layout.block_groups) + 2) * self._states)
        return total

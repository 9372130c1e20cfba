"""The solver on a few recorded blocks, beside ggml's own rounding: make blocks

The calibration text goes through each model once, and the chosen blocks' inputs and gradients are
kept. A trial then gathers their statistics, rounds only those blocks, and scores the whole model.
"""

import argparse
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from benchmarks.ggml import ggml_rounds, library
from benchmarks.importance import summing_inputs
from benchmarks.tables import publish
from bitfold.checkpoint.changes import Changes
from bitfold.config.jobs import ModelRef, OwnText
from bitfold.config.params import ModelParams, Params
from bitfold.config.solver import Measurement
from bitfold.core.backward import BackwardPass
from bitfold.core.curvature import PackedCurvature
from bitfold.core.measure import Statistics
from bitfold.core.problem import make_problem
from bitfold.core.solve import keep_codes, solve
from bitfold.data.batches import Batch, inference_batches
from bitfold.data.chat_tests import labelled
from bitfold.data.encoding import Encoder
from bitfold.data.own_text import own_windows
from bitfold.data.prompts import Prompter
from bitfold.data.sampler import Sampler
from bitfold.data.store import TokenRow
from bitfold.devices import best_device, has_bfloat16
from bitfold.formats.scheme import GGML_TYPES, Scheme
from bitfold.machine import prepare_process
from bitfold.models.graph import Model, matrix_of
from bitfold.models.head import Head
from bitfold.models.hub import load_tokenizer
from bitfold.models.load import open_model
from bitfold.models.stream import BlockStream, map_states
from bitfold.plan import defaults
from bitfold.run.resolve.sources import resolve_model
from bitfold.run.workspace import Workspace
from bitfold.store import JsonStore, SeriesStore, Store

# The smallest model writes the calibration text of both, since they share a tokenizer.
WRITER = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENTRIES = {
    "135M": (WRITER, (15, 19, 23, 27)),
    "1.7B": ("HuggingFaceTB/SmolLM2-1.7B-Instruct", (15, 19)),
}
WINDOW, SCORED_WINDOWS, ANSWERS = 512, 4, 24


class _Keeping(SeriesStore):
    """The backward pass discards the activations that it is done with, and trials need them."""

    def discard(self, key: object) -> None:
        pass


@dataclass(frozen=True)
class Texts:
    calibration: list[TokenRow]
    scored: dict[str, list[TokenRow]]


def read_texts(work: Path, tokens: int, files: dict[str, Path]) -> Texts:
    ref, _ = resolve_model(ModelParams(name=WRITER), Workspace(work, work / "state"))
    tokenizer, model = load_tokenizer(ref), open_model(ref)
    encoder = Encoder(tokenizer, ref.add_bos, False)
    store = JsonStore(work / "texts")
    sampler = Sampler(partial(open_model, ref), tokenizer, model.config, ref.weights, store)
    wanted = OwnText(seq_len=WINDOW, long_len=2048, chat_len=WINDOW, use_bfloat16=True)
    chats, others = own_windows(wanted, tokens, encoder, sampler, seed=0)
    answers = sampler.rows(Prompter(tokenizer, 0).held_out(ANSWERS, 128), 256, False)
    scored = {"Chat": [labelled(row.tokens, row.drawn) for row in answers]}
    for name, file in files.items():
        ids = encoder.plain([file.read_text("utf-8")[: 1 << 17]])[0]
        starts = [at * (len(ids) - WINDOW) // SCORED_WINDOWS for at in range(1, SCORED_WINDOWS + 1)]
        scored[name] = [(ids[start : start + WINDOW], None) for start in starts]
    return Texts([(window, None) for window in chats + others], scored)


class Recording:
    """What the backward pass carries into some blocks, on some rows."""

    def __init__(
        self, model: Model, measurement: Measurement, rows: list[TokenRow], store: Store
    ) -> None:
        device = best_device()
        batches = inference_batches(rows, model.config, device, padding=False)
        self.stream = BlockStream(
            model, measurement.block_groups, [b.inputs for b in batches], device
        )
        self._store = store.within("recording", rows)
        self._activations = _Keeping(self._store.folder / "activations")
        self._gradients = self._store.series("gradients")
        self._pass = partial(
            BackwardPass,
            model,
            self.stream,
            use_bfloat16=has_bfloat16(device),
            activations=self._activations,
        )
        self._measurement = measurement
        blocks = {target.block for target in measurement.targets.values()}
        self.positions = [
            at for at, (name,) in enumerate(measurement.block_groups) if name in blocks
        ]
        with self.stream:
            self._store.get("done", self._record)

    def _record(self) -> bool:
        backward = self._pass(self._measurement.model_copy(update={"targets": {}}))
        gradients, last = self.stream.start, len(self.stream.block_groups)
        for position in range(1, last + 1):
            backward.inputs(position)
        for position in range(last, min(self.positions), -1):
            given, gradients = gradients, []
            backward.step(position, given, gradients.append)
            if position - 1 in self.positions:
                self._gradients.put(position - 1, gradients)
        for position in {*range(last + 1)} - {*self.positions}:
            Store.discard(self._activations, position)
        return True

    def step(self, position: int) -> list[PackedCurvature]:
        gradients = self._gradients.read(position, self.stream.device)
        with self.stream:
            return (
                self._pass(self._measurement).step(position, gradients, lambda _: None).curvatures
            )

    def importance(self, model: Model) -> dict[str, Tensor]:
        with self.stream, summing_inputs(model, self._measurement.targets) as (sums, _):
            for position in self.positions:
                stored = self._activations.read(position, self.stream.device)
                inputs = (map_states(carried, lambda _, t: t.float()) for carried in stored)
                deque(self.stream.advance(position, inputs), maxlen=0)
        return sums


class Trial:
    def __init__(self, name: str, blocks: Sequence[int], texts: Texts, work: Path) -> None:
        self.ref: ModelRef
        self.ref, self.layout = resolve_model(
            ModelParams(name=name), Workspace(work, work / "state")
        )
        self.model, self._texts = open_model(self.ref), texts
        self.store = Store(work).within(name.rpartition("/")[2], blocks)
        chosen = [self.layout.block_groups[position][0] for position in blocks]
        self.targets = {n: t for n, t in self.layout.layers.items() if t.block in chosen}
        self.measurement = defaults.measurement(Params(), self.layout, "guided", self.targets)
        self.recording = Recording(self.model, self.measurement, texts.calibration, self.store)

    def ours(self, kind: str) -> Changes:
        schemes = dict.fromkeys(self.targets, Scheme.named(kind))
        curvatures = {
            position: self.recording.step(position) for position in self.recording.positions
        }
        settings = defaults.solver_settings(Params(), self.layout, "guided", False)
        settings = settings.model_copy(update={"drift_below": 0})  # That needs every block.
        with TemporaryDirectory() as scratch:
            store = Store(Path(scratch))
            statistics = Statistics(self.model, self.measurement, self.recording.stream, store)
            statistics.curvatures = lambda position: curvatures.get(position, [])
            problem = make_problem(statistics, schemes, settings, store)
            layers = solve(problem, schemes, keep_codes, store).layers
            return Changes(dict(layers), dict(problem.equalization.floats))

    def peers(self, kind: str) -> dict[str, float]:
        def rounded() -> Changes:
            importance = self.recording.importance(self.model)
            matrices = {name: matrix_of(self.model.get_submodule(name)) for name in self.targets}
            return Changes(
                floats={
                    f"{n}.weight": ggml_rounds(m, kind, importance[n]) for n, m in matrices.items()
                }
            )

        store = self.store.within("peer", self._texts)
        return store.get(kind, lambda: self.divergences(rounded()))

    @torch.no_grad()
    def divergences(self, changes: Changes) -> dict[str, float]:
        """Return the model's KL on each text. The blocks before the first changed one run once."""
        model, first = changes.apply(open_model(self.ref)), min(self.recording.positions)
        head, found = Head.of(self.model).to(best_device()), {}
        for name, rows in self._texts.scored.items():
            batches = list(inference_batches(rows, model.config, best_device()))
            store = self.store.within("scored", rows)
            given = store.get(
                "inputs",
                partial(_outputs, self.model, self.layout, batches, [{}] * len(batches), 0, first),
                best_device(),
            )
            states = partial(_states, layout=self.layout, batches=batches, given=given, first=first)
            pairs = zip(
                store.get("states", partial(states, self.model), best_device()),
                states(model),
                strict=True,
            )
            found[name] = float(torch.cat([_divergence(head, *pair) for pair in pairs]).mean())
        return found


def _stream(model: Model, layout: Any, batches: list[Batch]) -> BlockStream:
    return BlockStream(model, layout.block_groups, [b.inputs for b in batches], best_device())


def _outputs(
    model: Model, layout: Any, batches: list[Batch], given: Any, first: int, last: int
) -> Any:
    with _stream(model, layout, batches) as stream:
        for position in range(first, last):
            given = list(stream.advance(position, given))
    return given


def _states(
    model: Model, layout: Any, batches: list[Batch], given: Any, first: int
) -> list[Tensor]:
    last = len(layout.block_groups)
    hidden = _outputs(model, layout, batches, given, first, last + 1)
    return [states[batch.scored] for states, batch in zip(hidden, batches, strict=True)]


def _divergence(head: Head, original: Tensor, rounded: Tensor) -> Tensor:
    before, after = head(original).log_softmax(-1), head(rounded).log_softmax(-1)
    return (before.exp() * (before - after)).sum(-1)


def rows_of(options: argparse.Namespace, texts: Texts) -> Iterator[list[str]]:
    for label in options.models:
        trial = Trial(*ENTRIES[label], texts, options.work)
        peers, started = trial.peers(options.type), time.perf_counter()
        ours = trial.divergences(trial.ours(options.type))
        ratios = (f"{ours[text] / peers[text]:.2f}" for text in ours)
        yield [label, *ratios, f"{time.perf_counter() - started:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", nargs=2, action="append", default=[], metavar=("NAME", "FILE"))
    parser.add_argument("--models", nargs="+", choices=ENTRIES, default=list(ENTRIES))
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--type", choices=GGML_TYPES, default="IQ4_NL")
    parser.add_argument("--work", type=Path, default=Path("runs/blocks"))
    options = parser.parse_args()
    if not library():
        parser.error("llama-quantize is not on the path, or has no libggml-base beside it")
    prepare_process()
    texts = read_texts(options.work, options.tokens, {n: Path(f) for n, f in options.text})
    publish("blocks", ["Model", *texts.scored, "Seconds"], list(rows_of(options, texts)))


if __name__ == "__main__":
    main()

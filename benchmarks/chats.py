"""The plain command on chat models, beside llama-quantize at its best: make chats

Every file is decoded and scored in torch, on five kinds of text that no setting was tuned on.
Finished steps are kept, so an interrupted run goes on.
"""

import argparse
import re
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from benchmarks.importance import summing_inputs
from benchmarks.llama_cpp import llama, quantize_like
from benchmarks.project import Project
from benchmarks.tables import Measurements, best_at_size, publish
from bitfold.config.jobs import Windows
from bitfold.config.params import ModelParams
from bitfold.data.chat_tests import labelled
from bitfold.data.encoding import Encoder
from bitfold.data.prompts import Prompter
from bitfold.data.store import TokenFiles, TokenRows, write_rows
from bitfold.devices import best_device, has_bfloat16
from bitfold.evaluation.scoring import TestSet, score_against, score_recording
from bitfold.export.gguf.from_table import from_table
from bitfold.export.sources import Sources
from bitfold.files import read_json_lines
from bitfold.machine import prepare_process
from bitfold.models.head import Head
from bitfold.models.hub import load_tokenizer
from bitfold.models.lazy import to_device
from bitfold.models.load import open_model
from bitfold.models.stream import BlockStream
from bitfold.run.candidates import find_candidate
from bitfold.run.resolve.sources import resolve_model
from bitfold.run.rounding import windows_of
from bitfold.run.runner import STAGES
from bitfold.run.writing import open_sampler

KINDS = "Chat", "WikiText", "Python", "German", "Long"
ANSWERS, ANSWER_TOKENS, WINDOW = 32, 192, 512
WINDOWS = {"WikiText": 8, "Python": 6, "German": 6}
LONG_FROM, LONG_TO = 2000, 3200


@dataclass(frozen=True)
class Entry:
    model: str
    sizes: tuple[float, ...]  # ours, in MB
    presets: tuple[str, ...]  # llama-quantize's, and after a plus the embeddings' type


ENTRIES = {
    "SmolLM2-135M-Instruct": Entry(
        "HuggingFaceTB/SmolLM2-135M-Instruct", (84,), ("IQ4_NL + Q5_1", "Q4_K_S + Q5_1")
    ),
    "granite-4.0-350m": Entry(
        "ibm-granite/granite-4.0-350m", (180, 154), ("IQ4_XS + IQ4_XS", "IQ3_XXS + IQ4_XS")
    ),
    "granite-3.1-1b-a400m-instruct": Entry(
        "ibm-granite/granite-3.1-1b-a400m-instruct", (720,), ("IQ4_XS + IQ4_XS",)
    ),
    "SmolLM2-1.7B-Instruct": Entry(
        "HuggingFaceTB/SmolLM2-1.7B-Instruct", (920,), ("IQ4_XS + IQ4_XS",)
    ),
}


def _timed(work: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


class Contest:
    def __init__(self, entry: Entry, options: argparse.Namespace, work: Path) -> None:
        settings = {"model.name": entry.model, "export.formats": ["gguf"]}
        self.entry, self._options, self._project = entry, options, Project(work, settings)
        self._work, self._kept = self._project.folder, Measurements(work)
        self._ref, self._layout = resolve_model(
            ModelParams(name=entry.model), self._project.workspace
        )
        self.weights = self._ref.weights

    def _file(self, name: str) -> Path:
        return self._work / (re.sub(r"[^\w.]+", "-", name) + ".gguf")

    def ours(self, mb: float) -> dict[str, Any]:
        """The seconds are those of all stages, though a later size reuses the statistics."""

        def make() -> dict[str, float]:
            project = self._project.run({"quant.max_mb": mb})
            shutil.copy(project.artifact("export/gguf/model.gguf"), self._file(f"{mb:g} MB"))
            shutil.copy(project.artifact("tokenize/calibration.arrow"), self._work)
            timings = list(map(project.timing, STAGES))
            peak = max(timing["peak_memory_bytes"] for timing in timings)
            return {"seconds": sum(timing["seconds"] for timing in timings), "memory": peak}

        return self._kept.get(f"{mb:g} MB", make) | self.scores(self._file(f"{mb:g} MB"))

    def peers(self) -> Iterator[tuple[str, dict[str, Any]]]:
        original, imatrix = self._file("original"), self._file("imatrix")
        self._kept.get("original", partial(self._write_original, original))
        gathering = self._kept.get("imatrix", partial(_timed, self._write_imatrix, imatrix))
        options = {
            f"our types for {mb:g} MB": quantize_like(
                self._file(f"{mb:g} MB"), self._work / f"{mb:g}.txt"
            )
            for mb in self.entry.sizes
        }
        for name in self.entry.presets:
            preset, _, embeddings = name.partition(" + ")
            options[name] = preset, ["--token-embedding-type", embeddings]
        for name, (preset, more) in options.items():
            arguments = "--imatrix", imatrix, *more, original, self._file(name), preset
            seconds = self._kept.get(name, partial(_timed, llama, "quantize", *arguments))
            yield name, self.scores(self._file(name)) | {"seconds": gathering + seconds}

    def _write_original(self, file: Path) -> bool:
        floats = {"quant.bits": 16, "perplexity": {"max_windows": 1, "chat": {"answers": 0}}}
        project = Project(self._work / "float", self._project.settings | {"lm_eval.tasks": []})
        project.run(floats, "export").artifact("export/gguf/model.gguf").rename(file)
        shutil.rmtree(project.folder)
        return True

    @torch.no_grad()
    def _write_imatrix(self, file: Path) -> bool:
        """Gather what llama-imatrix does, on our calibration rows, and for a tied head too."""
        model, device, layout = open_model(self._ref), best_device(), self._layout
        rows = TokenRows(self._work / "calibration.arrow").first(None)
        stream = BlockStream(model, self._layout.block_groups, windows_of(rows, model), device)

        dtype = torch.bfloat16 if has_bfloat16(device) else torch.float32
        with (
            stream,
            summing_inputs(model, layout.layers) as (sums, counts),
            torch.autocast(device.type, torch.bfloat16, has_bfloat16(device)),
        ):
            inputs = stream.start
            for position in range(len(stream.block_groups) + 1):
                inputs = list(stream.advance(position, inputs, dtype))
            sums[layout.head.name] = sum(
                t.float().square().flatten(0, -2).sum(0).cpu() for t in inputs
            )
        if self._layout.tied:
            sums[self._layout.embeddings.name] = sums[self._layout.head.name]

        writer, tokens = gguf.GGUFWriter(file, "imatrix"), sum(len(ids) for ids, _ in rows)
        writer.add_type("imatrix")
        writer.add_array("imatrix.datasets", ["calibration"])
        writer.add_uint32("imatrix.chunk_count", tokens // WINDOW)
        writer.add_uint32("imatrix.chunk_size", WINDOW)
        for name, tensor in from_table(Sources(model, {})).tensors.items():
            layers = [p.key.removesuffix(".weight") for p in tensor.pieces]  # one for each expert
            if layers[0] in sums:
                seen = np.float32([[counts.get(layer, tokens)] for layer in layers])
                writer.add_tensor(f"{name}.in_sum2", torch.stack([sums[n] for n in layers]).numpy())
                writer.add_tensor(f"{name}.counts", seen)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return True

    @cached_property
    def _tests(self) -> list[TestSet]:
        files, whole = TokenFiles(self._work), Windows(seq_len=0, max_windows=None, stride=None)
        self._kept.get("texts", partial(self._write_tests, files))
        return [TestSet(files, kind, whole) for kind in KINDS]

    def _write_tests(self, files: TokenFiles) -> bool:
        tokenizer, options = load_tokenizer(self._ref), self._options
        encoder = Encoder(tokenizer, self._ref.add_bos, False)
        rows = read_json_lines(options.questions)
        # Not those that refer to a passage.
        questions = [
            row["instruction"] for row in rows if not (row.get("context") or row.get("input"))
        ]
        scripts = Prompter(tokenizer, 1).single_turns(
            [q for q in questions if len(q) < 200][:ANSWERS], ANSWER_TOKENS
        )
        length = max(len(script.prompts[0]) for script in scripts) + ANSWER_TOKENS
        samples = open_sampler(self._ref, tokenizer, self._project.workspace).rows(
            scripts, length, False
        )
        write_rows(files.test("Chat"), (labelled(row.tokens, row.drawn) for row in samples))

        texts = {"WikiText": options.wikitext, "Python": options.code, "German": options.german}
        tokens = {
            kind: encoder.plain([file.read_text("utf-8")[: 1 << 17]])[0]
            for kind, file in texts.items()
        }
        for kind, stream in tokens.items():
            windows = [encoder.take_row(stream, WINDOW) for _ in range(WINDOWS[kind])]
            write_rows(files.test(kind), ((ids, ids) for ids in windows))
        scored = [at >= LONG_FROM for at in range(LONG_TO)]
        write_rows(
            files.test("Long"), [labelled(encoder.take_row(tokens["WikiText"], LONG_TO), scored)]
        )
        return True

    def scores(self, file: Path) -> dict[str, Any]:
        states, device = self._work / "states", best_device()

        def record() -> bool:
            return bool(
                score_recording(to_device(open_model(self._ref), device), self._tests, states)
            )

        def score() -> dict[str, float]:
            self._kept.get("states", record)
            head = Head.of(open_model(self._ref)).to(device)
            model = to_device(find_candidate(str(file), self._ref).open(), device)
            figures = score_against(model, self._tests, head, states)
            return {"mb": file.stat().st_size / 1e6} | {kind: figures[kind]["kl"] for kind in KINDS}

        return dict(self._kept.get(f"scores of {file.name}", score))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=Path, required=True, help="Dolly, as JSON lines")
    parser.add_argument("--wikitext", type=Path, required=True, help="wiki.test.raw")
    parser.add_argument("--code", type=Path, default=Path(argparse.__file__))
    parser.add_argument("--german", type=Path, default=Path("/usr/share/games/fortunes/de/witze"))
    parser.add_argument("--models", nargs="+", choices=ENTRIES, default=list(ENTRIES))
    parser.add_argument("--work", type=Path, default=Path("runs/chats"))
    options = parser.parse_args()
    texts = options.questions, options.wikitext, options.code, options.german
    if missing := [path for path in texts if not path.is_file()]:
        parser.error(f"there is no {missing[0]}. The German text is from Debian's fortunes-de.")
    prepare_process()  # before torch makes a tensor, or it would not use huge pages
    for name in options.models:
        contest = Contest(ENTRIES[name], options, options.work / name)
        prepare_process(contest.weights)
        ours = [contest.ours(mb) for mb in contest.entry.sizes]
        peers = dict(contest.peers())
        rows = [
            [f"llama-quantize, {label}", *_cells(file), f"{file['seconds'] / 60:.0f}", ""]
            for label, file in peers.items()
        ]
        for file in ours:
            rows.append(
                [
                    "bitfold",
                    *_cells(file),
                    f"{file['seconds'] / 60:.0f}",
                    f"{file['memory'] / 1e9:.1f}",
                ]
            )
            points = ([(peer["mb"], peer[kind]) for peer in peers.values()] for kind in KINDS)
            shares = (
                file[k] / best_at_size(p, file["mb"]) for k, p in zip(KINDS, points, strict=True)
            )
            rows.append(
                ["as a share of the best peer's", "", *(f"{s:.2f}" for s in shares), "", ""]
            )
        publish(f"chats: {name}", ["File", "MB", *KINDS, "Minutes", "Peak GB"], rows)


def _cells(file: dict[str, float]) -> list[str]:
    return [f"{file['mb']:.1f}", *(f"{file[kind]:.4f}" for kind in KINDS)]


if __name__ == "__main__":
    main()

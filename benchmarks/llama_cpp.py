"""One model in llama.cpp: the peers' files, and the KL and speed of any file."""

import json
import re
import subprocess
import time
from pathlib import Path
from typing import Any

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.project import Project, run_peer
from benchmarks.tables import Measurements
from bitfold.data.store import TokenRows
from bitfold.files import write_json

WINDOW = 512
PROSE, CODE = "WikiText", "Python"
CALIBRATION_WINDOWS = 64


def llama(program: str, *arguments: object) -> str:
    command = [f"llama-{program}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, check=True)
    return (done.stdout + done.stderr * (program == "perplexity")).decode(errors="replace")


def quantize_like(file: Path, listing: Path) -> tuple[str, list[object]]:
    """Return llama-quantize's preset and options for the type that each tensor has in `file`."""
    types = {t.name: t.tensor_type.name for t in gguf.GGUFReader(file).tensors if len(t.shape) > 1}
    embeddings = types.pop("token_embd.weight")
    listing.write_text("\n".join(f"^{re.escape(name)}$={kind}" for name, kind in types.items()))
    return "Q4_K_S", ["--token-embedding-type", embeddings, "--tensor-type-file", listing]


def windows(text: str) -> int:
    return 16 if text == PROSE else 4


class Runtime:
    """`others` are the texts that are scored beside the project's test text, by name."""

    def __init__(self, project: Project, others: dict[str, Path]) -> None:
        self.project, self.work, self.kept = project, project.folder, Measurements(project.folder)
        self.model: str = project.settings["model.name"]
        self.texts = {PROSE: self.work / "test.txt", **others}
        self._original, self._imatrix = self.work / "original.gguf", self.work / "imatrix.gguf"
        self.kept.get("original", self._write_original)

    def _write_original(self) -> bool:
        """The original as F32, and the project's test text and calibration rows as plain text."""
        floats = {"train.method": "none", "quant.bits": 16, "export.formats": ["gguf"]}
        project = self.project.run(floats, "export")
        llama("quantize", project.artifact("export/gguf/model.gguf"), self._original, "F32")
        tokenizer = AutoTokenizer.from_pretrained(self.model)
        for name, count in (("test", 3), ("train", CALIBRATION_WINDOWS)):
            stored = project.artifact(f"tokenize/{'test/' * (name == 'test')}{name}.arrow")
            rows = [ids for ids, _ in TokenRows(stored).first(count)]
            text = tokenizer.decode([token for ids in rows for token in ids])
            (self.work / f"{name}.txt").write_text(text.rstrip(), encoding="utf-8")
            write_json(self.work / f"{name}-windows.json", rows)
        return True

    def _measure_importance(self) -> float:
        started, text = time.perf_counter(), ["-f", self.work / "train.txt", "--no-escape"]
        options = ["-c", 256, "--no-ppl", "--parse-special", "-o", self._imatrix]
        llama("imatrix", "-m", self._original, *text, *options)
        return time.perf_counter() - started

    def file(self, name: str) -> Path:
        return self.work / (re.sub(r"[^\w.]+", "-", name) + ".gguf")

    def quantize(self, name: str, preset: str, *options: object) -> dict[str, float]:
        """The seconds include the importance matrix."""
        before = self.kept.get("importance matrix", self._measure_importance)

        def make() -> dict[str, float]:
            started, file = time.perf_counter(), self.file(name)
            llama("quantize", "--imatrix", self._imatrix, *options, self._original, file, preset)
            return {"bytes": file.stat().st_size, "seconds": before + time.perf_counter() - started}

        return dict(self.kept.get(name, make))

    def quantize_like(self, name: str, other: str) -> dict[str, float]:
        """With the type that each tensor has in another file."""
        preset, options = quantize_like(self.file(other), self.work / "types.txt")
        return self.quantize(name, preset, *options)

    def auto_round(self, name: str, bits: float, python: Path) -> dict[str, float]:
        def make() -> dict[str, float]:
            started, file = time.perf_counter(), self.file(name)
            rows = self.work / "train-windows.json"
            run_peer(python, self.work, "gguf_file", bits, self.model, rows, file)
            return {"bytes": file.stat().st_size, "seconds": time.perf_counter() - started}

        return dict(self.kept.get(name, make))

    def _perplexity(self, file: Path, text: str, *more: object) -> str:
        source = ["-f", self.texts[text], "--no-escape", "-c", WINDOW, "--chunks", windows(text)]
        logits = ["--kl-divergence-base", self.work / f"{text}.logits"]
        return llama("perplexity", "-m", file, *source, *logits, *more)

    def kl(self, name: str, text: str) -> float:
        self.kept.get(f"logits on {text}", lambda: bool(self._perplexity(self._original, text)))

        def measure() -> float:
            output = self._perplexity(self.file(name), text, "--kl-divergence")
            # The running mean, since it can exit before its summary is written.
            last = re.findall(rf"^ *{windows(text)} +(?:\S+ ± +\S+ +){{2}}(\S+) ±", output, re.M)
            return float(last[0])

        return float(self.kept.get(f"{name}: KL on {text}", measure))

    def speed(self, name: str) -> float:
        """Of generation, in tokens a second."""
        options = ["-m", self.file(name), "-p", 0, "-n", 32, "-r", 2, "-o", "json"]
        found = self.kept.get(
            f"{name}: speed", lambda: json.loads(llama("bench", *options))[0]["avg_ts"]
        )
        return float(found)

    @torch.no_grad()
    def kl_in_transformers(self, final: Any, text: str) -> float:
        """Of a model that holds a file's weights, on the tokens that llama.cpp scores."""
        source = ["-f", self.texts[text], "--no-escape", "--ids"]
        ids = json.loads(llama("tokenize", "-m", self._original, *source))
        original = AutoModelForCausalLM.from_pretrained(self.model, dtype=torch.float32)
        found = []
        for window in torch.tensor(ids[: WINDOW * windows(text)]).view(-1, WINDOW):
            before, after = (
                model(window[None], logits_to_keep=WINDOW // 2).logits[0, :-1].log_softmax(-1)
                for model in (original, final)
            )
            found.append((before.exp() * (before - after)).sum(-1).mean())
        return float(torch.stack(found).mean())

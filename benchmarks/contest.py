"""One model and its text, quantized by a peer or by us, each timed as whole processes."""

import re
import time
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import yaml
from safetensors.torch import load_file

from benchmarks.project import ROOT, Clock, Project, run_peer
from benchmarks.stock_scorer import StockScorer
from benchmarks.tables import Measurements
from bitfold.config.reading import nested
from bitfold.data.store import TokenRows
from bitfold.files import write_json

Settings = dict[str, Any]

OTHER_MODEL, OTHER_TEST = "EleutherAI/pythia-70m", "builtin:python-docs"
MOST_WINDOWS = 256
TEST_SHAPE = 16, 512
TIMED_STAGES = "calibrate", "train", "fuse", "ptq"
AS_THE_PEERS = {"train.precision": "float32", "calibrate.precision": "float32"}
PEER_PYTHON = Path("runs/peers/env/bin/python")


def recipe(name: str) -> Settings:
    """Return a recipe that keeps to the protocol's calibration rows, which the peers get too."""
    settings = dict(yaml.safe_load((ROOT / f"recipes/{name}.yaml").read_text()))
    settings.get("calibrate", {}).pop("samples", None)
    return settings


class Contest:
    def __init__(self, folder: Path, settings: Settings, clock: Clock = time.perf_counter) -> None:
        self.project, self.kept = Project(folder, settings, clock), Measurements(folder)
        self.model: str = nested(settings)["model"]["name"]

    @cached_property
    def _tokens(self) -> tuple[list[list[int]], list[int]]:
        self.project.run(until="tokenize")
        train, test = (
            TokenRows(self.project.artifact(f"tokenize/{name}.arrow"))
            for name in ("train", "test/test")
        )
        stream = [token for ids, _ in test.first(2) for token in ids]
        return [ids for ids, _ in train.first(MOST_WINDOWS)], stream

    def windows_file(self, split: str, count: int = 64) -> Path:
        """What our stages read, for a peer."""
        path = self.project.folder / f"{split}-windows.json"
        write_json(
            path, self._tokens[0][:count] if split == "train" else self._test_windows().tolist()
        )
        return path

    def _test_windows(self) -> torch.Tensor:
        return torch.tensor(self._tokens[1]).view(TEST_SHAPE)

    @cached_property
    def scorer(self) -> StockScorer:
        return StockScorer(self.model, self._test_windows())

    def run_peer(self, program: str, *arguments: object) -> str:
        return run_peer(PEER_PYTHON.absolute(), self.project.folder, program, *arguments)

    def peer(self, peer: str, setting: str, bits: int, count: int) -> Settings:
        name = f"{peer} {setting}, {bits} bits, {count} windows"
        weights = self.project.folder / (re.sub(r"\W+", "-", name) + ".safetensors")

        def measure() -> Settings:
            windows, started = self.windows_file("train", count), self.project.clock()
            self.run_peer("quantize", peer, setting, bits, self.model, windows, weights)
            seconds = self.project.clock() - started
            scores = self.scorer.score_weights(load_file(weights))
            weights.unlink()
            return scores | {"seconds": seconds}

        return dict(self.kept.get(name, measure))

    def ours(self, name: str, settings: Settings, stages: Sequence[str] = TIMED_STAGES) -> Settings:
        def measure() -> Settings:
            seconds = self.project.timed(settings, stages)
            size = self.project.metrics("ptq")["bits_per_weight"]
            scores = self.scorer.score_weights(self.project.final_weights())
            return scores | {"seconds": sum(seconds.values()), "stages": seconds, "bits": size}

        return dict(self.kept.get(name, measure))

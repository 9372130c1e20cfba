"""Training steps and perplexity beside the peers', and as shares of the matrix-product rate."""

import json
import math
import timeit
from functools import partial

import torch

from benchmarks.contest import Contest, Settings
from benchmarks.peers.step import BATCH, STEPS
from benchmarks.tables import publish
from bitfold.config.params import ModelParams
from bitfold.layers.product import product
from bitfold.run.resolve.sources import resolve_model

SETTINGS = {
    # A step's time does not depend on where it starts from.
    "calibrate": {"init": "rtn", "importance": "random"},
    "train": {"steps": STEPS, "batch_size": BATCH, "loss": "ce", "validation_rows": 1},
    "train.validate_every": STEPS,
}
TOKENS = BATCH * 256
# Products by the blocks and by the head in a step: forward, backward, and the weight gradient.
PEERS = {"torchao": ("torchao QAT", 3, 3), "peft": ("peft LoRA, rank 32", 2, 2)}
OURS = {"lr_qat": ("torchao", 3, 2), "qat": ("torchao", 3, 3), "sparse": ("peft", 2.05, 2)}


def product_rate() -> float:
    """Operations a second on large squares, by the faster library."""
    square = torch.randn(2048, 2048)
    calls = (partial(call, square, square) for call in (product, torch.mm))
    return 2 * 2048**3 / min(min(timeit.repeat(call, number=1, repeat=10)) for call in calls)


def _peer(contest: Contest, name: str, split: str) -> Settings:
    output = contest.run_peer("step", name, contest.model, contest.windows_file(split))
    return dict(json.loads(output.splitlines()[-1]))


def _step(contest: Contest, method: str) -> Settings:
    contest.project.timed(SETTINGS | {"train.method": method}, ["train"])
    timing = contest.project.timing("train")
    return {"seconds": timing["step_seconds"], "bytes": timing["peak_memory_bytes"]}


def _perplexity(contest: Contest) -> Settings:
    contest.project.timed({}, ["baseline"])
    return {
        "seconds": contest.project.timing("baseline")["perplexity_seconds"],
        "perplexity": contest.project.metrics("baseline")["perplexity"],
    }


def measure(contest: Contest) -> None:
    kept = contest.kept
    _, layout = resolve_model(ModelParams(name=contest.model), contest.project.workspace)
    blocks = sum(target.size for target in layout.layers.values())
    head, rate = layout.head.size, kept.get("rate", product_rate)

    def cells(name: str, found: Settings, by_blocks: float, by_head: float) -> list[str]:
        share = 2 * TOKENS * (by_blocks * blocks + by_head * head) / rate / found["seconds"]
        return [name, f"{found['seconds']:.2f}", f"{found['bytes'] / 1e9:.2f}", f"{share:.0%}"]

    rows = []
    for peer, (name, *products) in PEERS.items():
        theirs = kept.get(f"{peer} step", partial(_peer, contest, peer, "train"))
        rows.append([*cells(name, theirs, *products), "", ""])
        for method, (_, *products) in (item for item in OURS.items() if item[1][0] == peer):
            own = kept.get(f"{method} step", partial(_step, contest, method))
            ratios = (f"{own[key] / theirs[key]:.2f}" for key in ("seconds", "bytes"))
            rows.append([*cells(f"bitfold {method}", own, *products), *ratios])
    share = f"Share of {rate / 1e9:.0f} GFLOP/s"
    publish("speeds", ["Step", "Seconds", "Peak GB", share, "Time ratio", "Memory ratio"], rows)

    theirs = kept.get("plain perplexity", partial(_peer, contest, "transformers", "test"))
    own = kept.get("perplexity", partial(_perplexity, contest))
    if not math.isclose(own["perplexity"], theirs["perplexity"], rel_tol=1e-4):
        raise SystemExit(f"the two perplexities differ: {own}, {theirs}")
    seconds = theirs["seconds"], own["seconds"]
    row = [*(f"{value:.1f}" for value in seconds), f"{seconds[1] / seconds[0]:.2f}"]
    publish("scoring", ["Plain loop, seconds", "bitfold, seconds", "Time ratio"], [row])

"""Our Q4_0 beside llama-quantize's, all scored by llama.cpp: python -m benchmarks.llama_cpp"""

import argparse
import json
import re
import shutil
import subprocess
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.project import ROOT, Project
from benchmarks.tables import C4, WIKITEXT, Measurements, publish, standard_protocol
from bitfold.config.params import ModelParams
from bitfold.config.reading import read_yaml
from bitfold.data.store import TokenRows
from bitfold.machine import prepare_process

WINDOW, WINDOWS = 512, 16
PEERS = {
    "llama-quantize Q4_0": ("Q4_0", False),
    "llama-quantize Q4_0, importance matrix": ("Q4_0", True),
    "llama-quantize Q4_K_M": ("Q4_K_M", False),
}


def llama(program: str, *arguments: object) -> str:
    command = [f"llama-{program}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, check=True)
    return (done.stdout + done.stderr * (program == "perplexity")).decode(errors="replace")


def perplexity(work: Path, file: Path, *more: object) -> str:
    text = ["-f", work / "test.txt", "--no-escape", "-c", WINDOW, "--chunks", WINDOWS]
    return llama("perplexity", "-m", file, *text, "--kl-divergence-base", work / "logits", *more)


def prepare_peers(project: Project) -> str:
    """Write the texts, the original's GGUF and logits, and our samples' importance matrix."""
    work, tokenizer = project.folder, AutoTokenizer.from_pretrained(ModelParams().name)
    project.run({"train.method": "none", "quant.bits": 16, "export.formats": ["gguf"]}, "export")
    llama("quantize", project.artifact("export/gguf/model.gguf"), work / "original.gguf", "F32")
    for name, split, count in (("test", "test/test", 3), ("calibration", "train", 64)):
        rows = TokenRows(project.artifact(f"tokenize/{split}.arrow")).first(count)
        text = tokenizer.decode([token for ids, _ in rows for token in ids])
        (work / f"{name}.txt").write_text(text.rstrip(), encoding="utf-8")
    calibration = ["-f", work / "calibration.txt", "-c", 256, "--no-ppl"]
    llama("imatrix", "-m", work / "original.gguf", *calibration, "-o", work / "imatrix.gguf")
    return re.findall(r"Final estimate: PPL = ([\d.]+)", perplexity(work, work / "original.gguf"))[
        0
    ]


def score(work: Path, file: Path) -> dict[str, float]:
    output = perplexity(work, file, "--kl-divergence")
    (speed,) = json.loads(llama("bench", "-m", file, "-p", 0, "-n", 64, "-r", 3, "-o", "json"))
    return {
        "bytes": file.stat().st_size,
        "perplexity": float(re.findall(r"Mean PPL\(Q\) +: +([\d.]+)", output)[0]),
        "kl": float(re.findall(r"Mean +KLD: +([\d.]+)", output)[0]),
        "speed": speed["avg_ts"],
    }


def score_peer(work: Path, kind: str, weighted: bool) -> dict[str, float]:
    importance = ["--imatrix", work / "imatrix.gguf"] * weighted
    llama("quantize", *importance, work / "original.gguf", work / "peer.gguf", kind)
    return score(work, work / "peer.gguf")


def score_ours(project: Project) -> dict[str, Any]:
    """Also score, in transformers, the tokens that llama.cpp does: each window's second half."""
    project.run(
        read_yaml(ROOT / "recipes/gguf.yaml") | {"export": {"formats": ["gguf", "dense"]}}, "export"
    )
    work, dense = project.folder, project.artifact("export/dense")
    file = Path(shutil.copy(project.artifact("export/gguf/model.gguf"), work / "ours.gguf"))
    ids = AutoTokenizer.from_pretrained(dense)((work / "test.txt").read_text("utf-8"))["input_ids"]
    theirs = llama("tokenize", "-m", file, "-f", work / "test.txt", "--no-escape", "--ids")
    if json.loads(theirs) != ids:
        raise SystemExit("llama.cpp tokenizes the test text differently")
    model, half = AutoModelForCausalLM.from_pretrained(dense).requires_grad_(False), WINDOW // 2
    losses = [
        cross_entropy(model(window[None], logits_to_keep=half).logits[0, :-1], window[half + 1 :])
        for window in torch.tensor(ids[: WINDOW * WINDOWS]).view(WINDOWS, WINDOW)
    ]
    return score(work, file) | {"transformers": float(torch.stack(losses).mean().exp())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", default=C4)
    parser.add_argument("--test", default=WIKITEXT)
    parser.add_argument("--work", type=Path, default=Path("runs/llama_cpp"))
    options = parser.parse_args()
    if not shutil.which("llama-perplexity"):
        parser.error("llama.cpp's programs must be on the PATH")
    prepare_process()
    # llama.cpp does the scoring, so the pipeline's own is kept short.
    settings = standard_protocol(options.train, options.test) | {"perplexity.max_windows": 1}
    settings["train"] = {"steps": 16, "validate_every": 4}
    project, kept = Project(options.work, settings), Measurements(options.work)
    original = kept.get("original", partial(prepare_peers, project))
    ours = kept.get("ours", partial(score_ours, project))
    rows = {
        name: kept.get(name, partial(score_peer, project.folder, *how))
        for name, how in PEERS.items()
    }
    cells = [
        [name, f"{r['bytes']:,}", f"{r['perplexity']:.2f}", f"{r['kl']:.3f}", f"{r['speed']:.0f}"]
        for name, r in (rows | {"bitfold Q4_0": ours}).items()
    ]
    cells.insert(0, ["original", "", f"{float(original):.2f}", "0", ""])
    cells.append(["the same weights in transformers", "", f"{ours['transformers']:.2f}", "", ""])
    publish("llama_cpp", ["File", "Bytes", "Perplexity", "KL", "Tokens a second"], cells)


if __name__ == "__main__":
    main()

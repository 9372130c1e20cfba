"""Our exports in vLLM itself, against the models that were measured: make vllm"""

import argparse
import json
import re
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.project import ROOT, Project, run_peer
from benchmarks.tables import Measurements, publish
from bitfold.checkpoint.manifest import read_manifest
from bitfold.data.builtin import builtin_rows
from bitfold.machine import prepare_process
from bitfold.models.hub import load_tokenizer
from bitfold.models.load import open_model

TOKENS = 256
# Only the file's layout is at stake, so the quickest solver serves.
SETTINGS = {"model.name": "HuggingFaceTB/SmolLM2-135M", "train.method": "none", "ptq.method": "rtn"}
SETTINGS |= {"perplexity.max_windows": 1, "lm_eval.tasks": []}
# Each with its keys of `quant`, and vLLM's type for what stays in float.
EXPORTS = {
    "4 bits, groups of 64": ({}, "auto"),
    "4 bits, groups of 64, in float16": ({}, "float16"),
    "4 bits, asymmetric, in float16": ({"symmetric": False}, "float16"),
    "4 bits, by row, in float16": ({"group_size": None}, "float16"),
    "W8A8": ({"bits": 8, "group_size": None, "act_bits": 8}, "auto"),
    "FP8, with FP8 activations": ({"type": "FP8", "act_bits": 8}, "auto"),
}
# The most that vLLM may differ, as a share of what rounding itself did. Rounded activations differ
# by about as much as they change: a last bit decides which way each goes.
WEIGHTS_ONLY, WITH_ACTIVATIONS = 0.2, 1.5


@torch.no_grad()
def _log_probabilities(model: Any, tokens: list[int]) -> torch.Tensor:
    ids = torch.tensor([tokens])
    return model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]


def compare(project: Project, python: Path, quant: dict[str, Any], dtype: str) -> list[float]:
    """Return the mean gaps from the measured model, of vLLM and of the original."""
    folder = project.run({"quant": quant}, "export").artifact("export/compressed-tensors")
    ref = read_manifest(project.artifact("ptq")).model
    text = "".join(row["text"] for row in builtin_rows("builtin:python-docs", "test"))
    tokens = load_tokenizer(ref)(text[: 16 * TOKENS])["input_ids"][:TOKENS]
    said = run_peer(python, project.folder, "in_vllm", folder, dtype, json.dumps(tokens))
    (served,) = re.findall(r"^RESULT (.*)", said, re.M)
    ours = _log_probabilities(project.final_model(), tokens)
    others = torch.tensor(json.loads(served)), _log_probabilities(open_model(ref), tokens)
    return [float((other - ours).abs().mean()) for other in others]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", type=Path, required=True)
    parser.add_argument("--work", type=Path, default=Path("runs/vllm/work"))
    options = parser.parse_args()
    prepare_process()
    project, rows, failed = Project(options.work, SETTINGS), [], []
    kept, python = Measurements(project.folder), options.peer_python.absolute()
    for name, (quant, dtype) in EXPORTS.items():
        gap, rounding = kept.get(name, partial(compare, project, python, quant, dtype))
        rows.append([name, f"{gap:.3f}", f"{rounding:.3f}"])
        if gap > rounding * (WITH_ACTIVATIONS if "act_bits" in quant else WEIGHTS_ONLY):
            failed.append(name)
    publish("vllm", ["Export", "vLLM", "The original"], rows, ROOT / "docs/runtimes.md")
    if failed:
        raise SystemExit(f"vLLM does not compute the measured model for: {'; '.join(failed)}")


if __name__ == "__main__":
    main()

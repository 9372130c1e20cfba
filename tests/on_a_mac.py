"""The main paths on a pretend device with a Mac's limits. test_devices.py runs this program."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.project import Project
from bitfold import api, devices
from bitfold.config.reading import nested, overlay
from bitfold.data.batches import collate
from bitfold.models import lazy
from tests import pretend
from tests.solving import text_rows
from tests.tiny import corpus, make_model, make_tokenizer, save_model

TEXT = {"train": "builtin:python-docs", "test": "builtin:python-docs", "seq_len": 32}
BRIEFLY = {"data": TEXT | {"max_tokens": 2000}, "calibrate.samples": 4, "lm_eval.tasks": []}
BRIEFLY |= {"perplexity": {"seq_len": 32, "max_windows": 2, "chat": {"answers": 0}}}
CHAT = {"perplexity.chat": {"answers": 2, "max_new_tokens": 3, "long_len": 64, "must_end": False}}
RUNS = {
    "a GGUF of a size": ("llama", {"export.formats": ["gguf"], "quant.max_mb": 0.05} | CHAT),
    "experts": ("qwen3_moe", {"quant.group_size": 32, "train.method": "none"}),
    "drift": ("llama", {"quant": {"bits": 2, "group_size": 32}, "train.method": "none"}),
    "NVFP4, streamed": (
        "llama",
        {"quant.type": "NVFP4", "ptq.method": "gptq", "train.method": "none"},
    ),
}
STEPS = {
    "lr_qat": {
        "train.adapter_init": "loftq",
        "train.rank": 2,
        "quant": {"act_bits": 8, "act_range": "learned"},
    },
    "sparse": {"calibrate": {"block_size": 16, "sparsity": 0.75}},
}


def run(folder, name):
    family, changes = RUNS[name]
    lazy.SHARE_FOR_WEIGHTS = 0 if "streamed" in name else 0.7
    settings = BRIEFLY | {
        "model.name": str(save_model(folder / family, family, num_hidden_layers=1))
    }
    return Project(folder / name, settings).run(changes, "export").metrics("perplexity")["kl"]


def step(method):
    """accelerate does not know the device, so the step is taken here."""
    common = {
        "train.method": method,
        "data.seq_len": 32,
        "calibrate.samples": 4,
        "quant.group_size": 32,
    }
    params = overlay(nested(common), nested(STEPS[method]))
    model = api.prepare(make_model(num_hidden_layers=1), make_tokenizer(), corpus(), params).model
    batch = collate(text_rows()[:2], model.config).to(devices.best_device())
    loss = model.to(devices.best_device())(**batch.inputs).logits.square().mean()
    loss.backward()


def main(folder):
    pretend.install(replace(devices.MPS, logits_per_chunk=1 << 16))
    report = {"kl": {name: run(folder, name) for name in RUNS}}
    for method in STEPS:
        step(method)
    report |= {"faults": sorted(pretend.faults), "calls": pretend.calls.total()}
    report["without_kernel"] = pretend.without_kernel("MPS")
    # Whether it would notice.
    pretend.faults.clear()
    square = torch.ones(40, 40, device=pretend.NAME)
    order = torch.arange(40, device=pretend.NAME)
    (
        square.double(),
        square + torch.ones(40),
        square[order[:, None], order],
        torch.linalg.eigh(square),
    )
    report["planted"] = [*pretend.faults, *pretend.without_kernel("MPS")]
    print(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

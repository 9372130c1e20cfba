"""Write a release's fixtures, with that release's own code.

Copy this folder into a checkout of the release, and run there:

    PYTHONPATH=src python -m tests.release.write FOLDER
"""

import json
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import torch
from safetensors.torch import save_file

import bitfold
from benchmarks.project import Project
from bitfold.commands.main import main
from tests.release import interface
from tests.tiny import corpus, save_model

SHARED = {
    "model.name": "../model",
    "data": {"train": "../text.jsonl", "test": "../text.jsonl", "seq_len": 32},
    "quant.group_size": 32,
    "calibrate": {"samples": 8},
    "train": {"steps": 12, "batch_size": 4, "validate_every": 4, "precision": "float32"},
    "perplexity": {"seq_len": 48, "max_windows": 3},
    "lm_eval.tasks": [],
    "export.formats": ["bitfold"],
}
NONE = {"train.method": "none"}
MASKS = {"calibrate.block_size": 16, "calibrate.sparsity": 0.75}
RUNS = {
    "symmetric": {"train.rank": 2, "lm_eval": {"tasks": ["last_word"], "limit": 4}},
    "asymmetric": {"train.method": "scales", "quant": {"bits": 3, "symmetric": False}},
    "midrise": {"train.method": "qat", "calibrate.init": "rtn", "quant.bits": 2},
    "ternary": NONE | {"quant": {"bits": 1.58, "group_size": None}},
    "binary": NONE | {"quant": {"bits": 1, "group_size": "tensor"}},
    "equalized": {
        "calibrate.init": "guided",
        "train": {"method": "scales", "also": ["norms"]},
        "quant": {"target_bits": 3.5, "layers": [{"match": "embeddings", "bits": 8}]},
    },
    "activations": {
        "train": {"rank": 2, "adapter_init": "loftq"},
        "quant": {"bits": 7, "act_bits": 8, "act_range": "static"},
    },
    "adapter": {
        "data": {"train": "builtin:coin-flip", "test": "builtin:coin-flip", "seq_len": 256},
        "data.max_tokens": 4000,
        "answers": {"limit": 2, "max_new_tokens": 2},
        "train": {"method": "lora", "rank": 2},
        "export.formats": ["bitfold", "peft"],
    },
    "mask": MASKS | {"train.method": "sparse"},
    "rounded-mask": MASKS | {"train.method": "sparse_qat"},
    "ggml-types": {
        "model.name": "../long-rows",
        "train.method": "scales",
        "quant.type": "IQ4_NL",
        "quant.layers": [
            {"match": "layers.0.mlp.down_proj", "type": "Q4_K"},
            {"match": "layers.1.mlp.down_proj", "type": "IQ2_XS"},
            {"match": "o_proj", "type": "Q5_1"},
        ],
    },
    "float-types": {
        "train": {"method": "scales", "also": ["norms"]},
        "quant.type": "NVFP4",
        "quant.layers": [{"match": "mlp", "type": "MXFP4"}, {"match": "o_proj", "type": "FP8"}],
    },
    "experts": {"model.name": "../mixture", "train.method": "scales"},
}
TOKENS = torch.arange(3, 380, 47)[None]


def write_runs(root):
    """Each run's checkpoints and metrics, with the weights and logits that it ended with."""
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    save_model(root / "model", **shape)
    save_model(root / "long-rows", **shape | {"intermediate_size": 256, "num_hidden_layers": 2})
    save_model(root / "mixture", "mixtral", **shape | {"intermediate_size": 32})
    rows = (json.dumps({"text": text}) + "\n" for text in corpus()[:8])
    (root / "text.jsonl").write_text("".join(rows))
    for name, changes in RUNS.items():
        project = Project(root / name, SHARED).run(changes)
        final = bitfold.load(project.artifact("export/bitfold")).model
        expected = {key: tensor.clone() for key, tensor in final.named_parameters()}
        save_file(expected | {"logits": final(TOKENS).logits}, root / name / "expected.safetensors")
        for path in [*project.folder.glob(".*"), *project.artifact("").iterdir()]:
            if path.name not in ("calibrate", "train", "fuse", "ptq", "export"):
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def write_project(folder):
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        main(["init", "project"])
        shutil.copytree("project", folder, ignore=shutil.ignore_patterns(".*"))


def write(folder):
    folder.mkdir(parents=True)
    write_project(folder / "project")
    with tempfile.TemporaryDirectory() as scratch:
        write_runs(Path(scratch))
        shutil.make_archive(folder / "runs", "xztar", scratch)
    names = {
        "python": interface.python_names(),
        "flags": interface.flags(),
        "parameters": interface.parameter_keys(),
    }

    (folder / "interface.json").write_text(json.dumps(names, indent=1) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]).resolve())

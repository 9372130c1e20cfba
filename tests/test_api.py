"""The public Python API, and the examples in its documentation."""

import re
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from types import ModuleType

import pytest
import torch
from accelerate.state import AcceleratorState
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import bitfold
from bitfold.config.params import EXPORTS
from bitfold.core.backward import BackwardPass
from bitfold.models.graph import sample_logits
from tests.tiny import corpus, make_model, make_tokenizer

SMALL = {"data": {"seq_len": 32}, "calibrate": {"samples": 4, "block_size": 16}}


def examples(page):
    text = (Path(__file__).parents[1] / "docs" / page).read_text()
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


ONE_CALL, CORE, PREPARE, OWN_LOOP, TRAINER = examples("python.md")


def test_the_documented_call_runs(tmp_path, model_folder):
    names = {}
    with chdir(tmp_path):
        exec(ONE_CALL.replace("HuggingFaceTB/SmolLM2-135M", str(model_folder("llama"))), names)
    assert 0 < names["metrics"]["perplexity"]["kl"] < 0.01
    assert (tmp_path / "smol-8bit/model.safetensors").exists()


def test_the_documented_core_measures_once_and_rounds_twice(tmp_path, model_folder, monkeypatch):
    passes, start = [], BackwardPass._predictions
    monkeypatch.setattr(BackwardPass, "_predictions", lambda *a: passes.append(1) or start(*a))
    program = CORE.replace("HuggingFaceTB/SmolLM2-135M", str(model_folder("llama")))
    names = {}
    with chdir(tmp_path):
        exec(program.replace("max_mb=80", "max_mb=0.075"), names)
    assert len(passes) == 1
    assert 72_000 < (tmp_path / "80-mb/model.gguf").stat().st_size <= 75_000
    source = AutoModelForCausalLM.from_pretrained(model_folder("llama"))
    torch.testing.assert_close(names["model"].state_dict(), source.state_dict(), atol=0, rtol=0)
    original = sample_logits(source.float())
    shipped = AutoModelForCausalLM.from_pretrained(tmp_path / "four-bits", dtype="float32")
    again, coarser = (names["statistics"].solve(bits=bits).model for bits in (4, 3))
    torch.testing.assert_close(sample_logits(shipped), sample_logits(again), atol=1e-5, rtol=0)
    errors = [(sample_logits(model) - original).norm() for model in (again, coarser)]
    assert 0 < errors[0] < 0.7 * errors[1]


def test_the_documented_exporter_needs_only_its_module_and_a_row(project, monkeypatch):
    module = ModuleType("bitfold.export.state_dict")
    exec(*examples("architecture.md"), vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(EXPORTS, "state-dict", "state_dict.StateDict")
    project.run({"train.method": "none", "export.formats": ["state-dict"]}, "export")
    folder = project.artifact("export/state-dict")
    file = folder / "weights.safetensors"
    torch.testing.assert_close(
        load_file(file), project.final_weights(), atol=0, rtol=0, check_dtype=False
    )
    assert project.metrics("export")["state_dict"]["bytes"] == file.stat().st_size
    assert "is a state dict" in (folder / "README.md").read_text()


@pytest.mark.parametrize("example", [OWN_LOOP, TRAINER], ids=["own loop", "Trainer"])
def test_the_documented_examples_run(example, tmp_path, model_folder):
    AcceleratorState._reset_state(reset_partial_state=True)
    program = (PREPARE + example).replace("HuggingFaceTB/SmolLM2-135M", str(model_folder("llama")))
    names = {}
    with chdir(tmp_path):
        exec(program, names)
    shipped = AutoModelForCausalLM.from_pretrained(next(tmp_path.glob("shipped*")), dtype="float32")
    trained = names["run"].model.eval()
    torch.testing.assert_close(
        sample_logits(shipped), sample_logits(trained.cpu()), atol=1e-4, rtol=0
    )
    assert trained.model.layers[0].mlp.up_proj.matrix.a.any()


@pytest.mark.parametrize(
    ("family", "params"),
    [
        ("gpt2", {"train": {"method": "qat"}, "quant": {"bits": 1.58}}),
        (
            "llama",
            {
                "train": {"method": "lr_qat", "also": ["head"]},
                "quant": {"act_bits": 8, "kv_bits": 4, "act_range": "learned"},
            },
        ),
        ("qwen2", {"train": {"method": "qlora", "bias": "all"}, "quant": {"bits": 16}}),
        ("t5", {"train": {"method": "sparse"}, "quant": {"bits": 16}}),
    ],
    ids=["gpt2", "llama", "qwen2", "t5"],
)
def test_what_was_trained_is_fused_saved_and_loaded(family, params, tmp_path):
    run = bitfold.prepare(make_model(family), make_tokenizer(), corpus(), SMALL | params)
    optimizer, tokens = torch.optim.AdamW(run.parameter_groups()), torch.randint(300, (2, 16))
    before = sample_logits(run.model)
    run.model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    run.fuse().save(tmp_path / "saved")
    loaded = bitfold.load(tmp_path / "saved")
    assert not sample_logits(run.model).equal(before)
    torch.testing.assert_close(
        sample_logits(loaded.model), sample_logits(run.model), atol=1e-4, rtol=0
    )
    loaded.save(tmp_path / "again")
    assert (tmp_path / "again/tensors.safetensors").read_bytes() == (
        tmp_path / "saved/tensors.safetensors"
    ).read_bytes()


def test_float_training_is_quantized_by_fuse_and_exports_to_gguf(tmp_path):
    final = bitfold.prepare(
        make_model(), make_tokenizer(), corpus(), SMALL | {"train": {"method": "lora"}}
    ).fuse()
    assert len(final.model.model.layers[0].mlp.up_proj.weight[0].unique()) <= 16
    final.export(tmp_path / "out", "gguf")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "model.gguf",
        "Modelfile",
        "SHA256SUMS",
        "README.md",
    }
    with pytest.raises(bitfold.BitfoldError, match="is not empty"):
        final.export(tmp_path / "out")


@pytest.mark.parametrize(
    ("texts", "params", "message"),
    [
        (corpus(), {"train": {"steps": 3}}, r"train\.steps belong to the pipeline"),
        (corpus(), {"quant": {"bit": 3}}, r"Did you mean quant\.bits"),
        (["short"], {}, r"fewer than data\.seq_len"),
        ("one string", {}, "list of strings"),
    ],
    ids=["unused", "unknown", "short", "string"],
)
def test_mistakes_are_named(texts, params, message):
    with pytest.raises(bitfold.BitfoldError, match=message):
        bitfold.prepare(make_model(), make_tokenizer(), texts, params)


def test_the_api_refuses_what_the_pipeline_refuses(tmp_path):
    def prepare(**params):
        return bitfold.prepare(make_model("gpt2"), make_tokenizer(), corpus(), SMALL | params)

    with pytest.raises(bitfold.BitfoldError, match="packs only one width"):
        prepare(quant={"target_bits": 3.5}).fuse().export(tmp_path / "out")
    with pytest.raises(bitfold.BitfoldError, match="the mean is at least"):
        prepare(quant={"target_bits": 3.5, "layers": [{"match": "mlp", "bits": 8}]})
    with pytest.raises(bitfold.BitfoldError, match="the model has 1024 positions"):
        prepare(data={"seq_len": 1025})
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_api_needs_no_dvc_datasets_or_harness_and_help_needs_no_torch():
    program = """if True:
        import sys, bitfold.commands.main
        bitfold.commands.main.make_parser().format_help()
        assert not {"torch", "pydantic"} & set(sys.modules)
        sys.modules.update(dict.fromkeys(["dvc", "datasets", "lm_eval"]))
        bitfold.prepare
    """
    subprocess.run([sys.executable, "-c", program], check=True)

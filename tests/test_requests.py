"""What was asked is done or refused, and a runtime gets the model that the run describes."""

import re
import resource
import subprocess
import sys
from contextlib import chdir
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import AddedToken
from transformers import GenerationConfig

import bitfold
from bitfold.commands.main import main
from bitfold.devices import Hardware
from bitfold.errors import BitfoldError
from bitfold.export.gguf.ollama import modelfile
from bitfold.files import read_json
from bitfold.models.load import load_folder
from bitfold.run.resolve import code
from bitfold.run.resolve.probe import hardware
from bitfold.run.workspace import Workspace
from tests.tiny import CHAT_TEMPLATE, corpus, make_model, make_tokenizer, save_model

NEAREST = {"train.method": "none", "ptq.method": "rtn"}
SERVED = "export/compressed-tensors"


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen2_moe", "mixtral", "gemma3", "gpt_neox"])
def test_every_float_matrix_is_ignored_under_its_stored_name(new_project, family):
    folder = new_project(family).run(NEAREST, "export").artifact(SERVED)
    stored = load_file(folder / "model.safetensors")
    floats = {
        key.removesuffix(".weight")
        for key, own in stored.items()
        if key.endswith(".weight") and own.ndim == 2
    }
    assert floats <= set(read_json(folder / "config.json")["quantization_config"]["ignore"])


@pytest.mark.parametrize(
    ("family", "dtype", "changes"),
    [
        ("llama", "bfloat16", {"calibrate.init": "guided"}),
        ("llama", "float16", {"train": {"method": "scales", "also": ["norms"]}}),
        ("llama", "bfloat16", {"train.method": "qat", "quant.bits": 2}),
        ("llama", "float32", NEAREST | {"quant.symmetric": False}),
        ("llama", "bfloat16", NEAREST | {"quant": {"bits": 8, "group_size": None, "act_bits": 8}}),
        ("qwen2", "bfloat16", {"train": {"method": "lora", "bias": "all"}}),
        ("mixtral", "bfloat16", NEAREST),
        ("t5", "bfloat16", NEAREST),
    ],
    ids=str,
)
def test_the_file_declares_the_sources_type_and_is_exact_in_it(
    project, tmp_path, keep_last_state, family, dtype, changes
):
    source = save_model(tmp_path / "source", family)
    make_model(family).to(getattr(torch, dtype)).save_pretrained(source)
    folder = project.run(changes | {"model.name": str(source)}, "export").artifact(SERVED)
    assert read_json(folder / "config.json")["dtype"] == dtype
    served = torch.float16 if dtype == "float16" else torch.bfloat16  # as vLLM loads it
    for key, own in load_file(folder / "model.safetensors").items():
        if own.is_floating_point() and (dtype != "float32" or "scale" in key):
            assert own.to(served).float().equal(own.float()), key
    ids = torch.arange(3, 20)[None]
    exact, as_declared = (
        load_folder(folder, False, own)(ids, labels=ids) for own in (torch.float32, "auto")
    )
    assert float(as_declared.loss) == pytest.approx(float(exact.loss), rel=0.02)


def with_default_system(expression):
    opening = "{% if messages[0].role != 'system' %}<|start|>system\n{{ X }}<|end|>\n{% endif %}"
    tokenizer = make_tokenizer(opening.replace("X", expression) + CHAT_TEMPLATE)
    return modelfile("a", GenerationConfig(), tokenizer)


def system_messages(text):
    """By Ollama's rule: a value in three quotes ends with the first line that ends in three."""
    return re.findall(r'^(?:SYSTEM|MESSAGE system) """(.*?)"""[ \t]*$', text, re.M | re.S)


@pytest.mark.parametrize("gap", ["\\n", " "])
def test_the_modelfile_has_no_date(gap):
    text = f'"Cutoff: 2024.{gap}Today\'s Date: " + strftime_now("%B %d, %Y") + ".{gap}Be kind."'
    (system,) = system_messages(with_default_system(text))
    assert system.split() == ["Cutoff:", "2024.", "Be", "kind."]


@pytest.mark.parametrize(
    "system", ['Quote with """ marks.', 'Say "yes"', '"""Doc."""', 'Read:\n"""\ntext\n"""\n\nOK?']
)
def test_a_system_prompt_with_three_quotes_reaches_the_model(system):
    assert "\n".join(system_messages(with_default_system(repr(system)))).split() == system.split()


@pytest.mark.parametrize(("stated", "expected"), [({}, 1.0), ({"repetition_penalty": 1.05}, 1.05)])
def test_the_modelfile_always_states_the_repetition_penalty(stated, expected):
    lines = modelfile("a", GenerationConfig(**stated), make_tokenizer()).splitlines()
    assert f"PARAMETER repeat_penalty {expected}" in lines


def test_whitespace_that_llama_cpp_keeps_is_named_by_the_run_and_the_card(
    project, tmp_path, capsys
):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([AddedToken("<|end|>", rstrip=True, special=True)])
    source = save_model(tmp_path / "source", "phi3", tokenizer)
    project.run(NEAREST | {"model.name": str(source), "export.formats": ["gguf"]}, "export")
    card = project.artifact("export/gguf/README.md").read_text().replace("\\", "")
    for text in card, capsys.readouterr().err:
        assert "whitespace beside <|end|>" in text


def test_what_was_tuned_is_rounded_by_the_guided_solver(project):
    del project.settings["ptq.method"]
    assert project.run({"train.method": "lora"}, "ptq").metrics("ptq")["equalized_layers"] > 0


@pytest.mark.parametrize(
    ("library", "spared"),
    [("torch", "tokenize"), ("transformers", "resolve"), ("compressed-tensors", "ptq")],
)
def test_an_upgraded_library_reruns_the_stages_that_use_it(project, monkeypatch, library, spared):
    project.run(NEAREST, "export")
    versions = lambda name: "99.0" if name == library else metadata.version(name)  # noqa: E731
    monkeypatch.setattr(code, "version", versions)
    ran = project.run(NEAREST, "export").ran[1:]
    assert "export" in ran and spared not in ran
    assert ("ptq" in ran) == (library != "compressed-tensors")


def test_a_gpu_is_whatever_torch_sees(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda _: False)
    card = SimpleNamespace(total_memory=12 << 30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    assert hardware(Workspace(tmp_path, tmp_path), "auto") == Hardware("cuda", 12 << 30, False)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"quant.layers": [{"match": "embeddings", "bits": 8}]}, "packed embeddings"),
        ("gemma3", {"quant.layers": [{"match": "vision_tower", "bits": 8}]}, "never reaches"),
        ("llama", {"quant.bits": 16, "train.loss": "ce"}, "To tune in float"),
    ],
    ids=["embeddings", "tower", "tuning"],
)
def test_a_request_that_cannot_be_met_is_refused(new_project, family, changes, message):
    with pytest.raises(BitfoldError, match=message):
        new_project(family).run(changes, "resolve")


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"model": {"add_bos": True}}, "has no BOS token"),
        ({"data": {"seq_len": 64}}, "the model has 48 positions"),
    ],
)
def test_prepare_refuses_what_the_pipeline_does(params, message):
    tokenizer, model = make_tokenizer(), make_model(max_position_embeddings=48)
    tokenizer.bos_token = None
    with pytest.raises(BitfoldError, match=message):
        bitfold.prepare(model, tokenizer, corpus(), params)


@pytest.fixture
def command(model_folder, tmp_path):
    with chdir(tmp_path):
        yield ["quantize", str(model_folder("llama")), "-o", "out", "-Slm_eval.tasks=[]"]


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("-S ptq.method=rtn", r"ptq\.method has no effect.*see calibrate\.init"),
        ("--format gguf --type Q4_0 -S quant.group_size=32", r"quant\.group_size has no effect"),
        ("--bits 16 -S train.steps=4", r"train\.steps has no effect"),
        ("-S calibrate.samples=5000", r"calibrate\.samples is 5000, but data\.train has only"),
    ],
)
def test_a_typed_setting_that_cannot_apply_is_refused(command, typed, message):
    with pytest.raises(SystemExit, match=message):
        main([*command, *typed.split()])


@pytest.mark.parametrize(
    "typed",
    ["", "--recipe best --recipe gguf --type IQ4_NL", "--recipe best --bits 16 --format dense"],
)
def test_bitfolds_own_settings_get_no_note(command, capsys, typed, tmp_path):
    (tmp_path / "few.txt").write_text("".join(corpus())[:8000])
    main([*command, "--data", "few.txt", *typed.split()])
    assert "note:" not in capsys.readouterr().err
    metrics = read_json(tmp_path / "out/metrics.json")
    assert metrics["tokenize"]["train"]["rows"] < 32
    assert metrics["train"]["steps"] == 0


def test_a_limit_on_file_size_is_one_line(command):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))

    program = [sys.executable, "-B", "-m", "bitfold.commands", *command]
    done = subprocess.run(program, preexec_fn=limit, capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "error: a file reached the size limit during" in done.stderr


@pytest.mark.parametrize("allocate", [lambda: torch.empty(1 << 60), lambda: bytes(1 << 60)])
def test_running_out_of_memory_is_one_line(command, monkeypatch, allocate):
    monkeypatch.setattr("bitfold.run.stages.baseline.score_recording", lambda *_: allocate())
    with pytest.raises(SystemExit, match=r"^error: memory ran out during baseline\. [^\n]*$"):
        main(command)

"""Pretrained models, briefly. Tiny random ones have no outliers, and hide faults."""

import itertools
import json
import os
import subprocess
import sys

import pytest
import torch
from torch.nn.functional import kl_div
from transformers import AutoTokenizer
from transformers.pytorch_utils import Conv1D

import bitfold
from bitfold.checkpoint.changes import Changes
from bitfold.checkpoint.standalone import Standalone
from bitfold.config.params import ExportParams, ModelParams
from bitfold.export.checked import export
from bitfold.export.exporter import ExportInput
from bitfold.files import read_json, write_json_lines
from bitfold.formats import grid as grids
from bitfold.formats.scheme import MLX_TYPES, Scheme, Search
from bitfold.formats.weight import QuantizedWeight
from bitfold.models.graph import sample_logits
from bitfold.models.hub import cached_snapshot, load_tokenizer, model_folder
from bitfold.models.load import load_folder, open_model
from bitfold.run.resolve.sources import resolve_model
from tests.converter import convert
from tests.test_api import OWN_LOOP, PREPARE
from tests.test_converter import assert_is_the_converters, needs_converter, tensors_of
from tests.test_gguf import completion, needs_llama_cpp
from tests.test_mlx import logits_in_mlx
from tests.test_published import lora, opened, save_adapter
from tests.tiny import fp8_copy

pytestmark = pytest.mark.slow
SMOL, PYTHIA = "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m"
BRIEFLY = {
    "data.seq_len": 128,
    "calibrate.samples": 8,
    "train.steps": 1,
    "train.validation_rows": 1,
    "perplexity.seq_len": 128,
    "perplexity.max_windows": 2,
    "perplexity.chat.answers": 0,
    "lm_eval.limit": 2,
    "lm_eval.tasks": [],
}
BARELY_TUNED = "-Strain.method=lora", "-Strain.lr=1e-6"  # so that the KL is that of rounding
LITTLE_DAMPING = "-Scalibrate.damping=0.05"  # So few tokens would get many times the usual.
TEXT = (
    "The ferry leaves the harbour at seven, unless the wind is from the north. Most of the "
    "passengers work on the mainland, and they have sat in the same seats for years. The captain "
    "knows them all by name. In winter the crossing takes twice as long, because ice forms in the "
    "narrow channel between the two islands, and a tug has to go ahead to break it. Last year the "
    "council proposed a bridge. It would have cost more than the ferry does in fifty years, and at "
    "the meeting nobody spoke in favour of it except the man who owns the quarry."
)


def python(folder, *arguments):
    online = {key: value for key, value in os.environ.items() if key != "HF_HUB_OFFLINE"}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=online, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]


def quantize(folder, model, *options):
    given = " ".join(options)
    settings = [f"-S{key}={value}" for key, value in BRIEFLY.items() if f"{key}=" not in given]
    python(folder, "-m", "bitfold.commands", "quantize", model, "-o", "out", *settings, *options)
    return read_json(folder / "out/metrics.json")


def plainly_rounded(model):
    """Round the blocks to the nearest of 4-bit levels, in groups of 64."""
    for layer in model.modules():
        if (
            isinstance(layer, torch.nn.Linear | Conv1D)
            and layer is not model.get_output_embeddings()
        ):
            groups = (layer.weight.T if isinstance(layer, Conv1D) else layer.weight).unflatten(
                1, (-1, 64)
            )
            step = groups.abs().amax(-1, keepdim=True) / 7.5
            groups.copy_((groups / step).round().clamp(-8, 7) * step)
    return model


@torch.no_grad()
def share_of_plain_roundings_kl(name, export):
    """On a text that no run has seen, with stock transformers on all sides."""

    def predictions(model):
        # The first token takes up the attention, with activations that any rounding moves.
        read, said = ids.chunk(2, 1) if model.config.is_encoder_decoder else (ids, ids)
        return model(read, labels=said.contiguous()).logits[0, 1:].log_softmax(-1)

    source = cached_snapshot(name, None)
    ids = AutoTokenizer.from_pretrained(source)(TEXT, return_tensors="pt")["input_ids"]
    original = predictions(model := load_folder(source, False))
    ours, plain = (
        float(kl_div(predictions(other), original, log_target=True, reduction="batchmean"))
        for other in (load_folder(export, False), plainly_rounded(model))
    )
    return ours / plain


def test_mlx_lm_computes_the_logits_of_a_real_model(project, tmp_path):
    python(tmp_path, "-c", f"from bitfold.models.hub import *; download({SMOL!r}, None, False)")
    ref, layout = resolve_model(ModelParams(name=SMOL), project.workspace)
    model, changes, types = open_model(ref), Changes(), itertools.cycle(MLX_TYPES)
    for name in [layout.embeddings.name, *list(layout.layers)[-18:]]:
        scheme = Scheme.named(next(kind for kind in types if "G128" not in kind))
        scheme = scheme if name in layout.layers else Scheme(8, 64, bfloat16_scales=True)
        grid, positions = grids.quantize(model.get_submodule(name).weight, scheme, Search("minmax"))
        changes.layers[name] = QuantizedWeight.from_positions(positions, grid)
    final = Standalone(ref, changes.apply(model), changes, load_tokenizer(ref), model_folder(ref))
    export(ExportInput(final, layout), "mlx", tmp_path / "out")
    ids = final.tokenizer(TEXT, return_tensors="pt")["input_ids"][:, :6]
    ours = model(ids).logits
    assert (logits_in_mlx(tmp_path / "out", ids) - ours).abs().max() < 1e-3 * ours.abs().max()


def test_the_plain_command_with_every_default_but_the_amount_of_text(tmp_path):
    python(
        tmp_path,
        "-m",
        "bitfold.commands",
        "quantize",
        PYTHIA,
        "-o",
        "out",
        "-Scalibrate.tokens=4096",
    )
    metrics = read_json(tmp_path / "out/metrics.json")
    assert metrics["export"]["compressed_tensors"]["max_weight_error"] == 0
    assert 0 < metrics["perplexity"]["kl"] < 0.07
    assert 0 < share_of_plain_roundings_kl(PYTHIA, tmp_path / "out") < 0.2


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("openai-community/gpt2", ["-S", "calibrate.init=gptq"]),
        (PYTHIA, ["-Strain.method=scales", "-S", "calibrate.drift=true"]),
        (
            "google/flan-t5-small",
            [*BARELY_TUNED, "-Slm_eval.tasks=[last_word]"],
        ),
    ],
    ids=["gpt2", "pythia", "flan-t5"],
)
def test_a_real_model_is_trained_and_loads_in_stock_transformers(tmp_path, name, options):
    metrics = quantize(tmp_path, name, *options)
    assert metrics["export"]["compressed_tensors"]["max_weight_error"] == 0
    assert metrics["ptq"]["bits_per_weight"] == 4.25
    assert 0 < share_of_plain_roundings_kl(name, tmp_path / "out") < 0.8
    if metrics["train"]["objective"] == "distill":
        # In bfloat16, Pythia would start from a loss of more than 1.
        assert metrics["train"]["initial_loss"] < 0.5


def test_a_chat_model_in_84_mb_still_chats_in_llama_cpp(tmp_path):
    chat = {"answers": 4, "max_new_tokens": 32, "long_len": None}
    settings = [f"-Sperplexity.chat.{key}={value or 'null'}" for key, value in chat.items()]
    settings += ["-Scalibrate.samples=auto", "-Scalibrate.tokens=2048"]
    metrics = quantize(
        tmp_path, f"{SMOL}-Instruct", "--format", "gguf", "--max-mb", "84", *settings
    )
    assert 83.2e6 <= (tmp_path / "out/model.gguf").stat().st_size <= 84e6
    assert metrics["export"]["gguf"]["max_weight_error"] == 0
    assert metrics["tokenize"]["calibration"]["tokens_of_chats"] == 1024
    # llama-quantize has about 0.1 at this size, with an importance matrix.
    assert 0 < metrics["perplexity"]["chat"]["kl"] < 0.08
    windows = {"perplexity": {"seq_len": 128, "max_windows": 2, "chat": {"answers": 0}}}
    scored = bitfold.evaluate(cached_snapshot(f"{SMOL}-Instruct", None), tmp_path / "out", windows)
    assert scored["kl"] == pytest.approx(metrics["perplexity"]["kl"], rel=1e-3)
    if needs_llama_cpp.args[0]:
        pytest.skip(needs_llama_cpp.kwargs["reason"])
    asked = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
    assert "Paris" in completion(tmp_path / "out/model.gguf", asked, 10)


@needs_converter
def test_smollm2_has_the_converters_file_by_either_way(project, tmp_path):
    name = f"{SMOL}-Instruct"
    python(tmp_path, "-c", f"from bitfold.models.hub import *; download({name!r}, None, False)")
    source = cached_snapshot(name, None)
    # Both go by the folder's name.
    (folder := tmp_path / "SmolLM2-135M-Instruct").symlink_to(source)
    theirs = convert(folder, tmp_path / "float.gguf", real_tokenizer=True)
    ref, layout = resolve_model(ModelParams(name=name), project.workspace)
    final = Standalone(ref, open_model(ref), Changes(), load_tokenizer(ref), source)
    for way, file in ("table", None), ("file", str(theirs)):
        export(ExportInput(final, layout, ExportParams(gguf_from=file)), "gguf", tmp_path / way)
    assert_is_the_converters(
        tmp_path / "table/model.gguf", theirs, ["add_space_prefix"], with_tokenizer=True
    )
    assert tensors_of(tmp_path / "file/model.gguf") == tensors_of(theirs)


def test_mxfp4_bears_the_block_that_cancels_smollm2s_huge_activations(tmp_path):
    rules = "[{match: layers.28, type: MXFP4}, {match: layers, bits: 16}]"
    metrics = quantize(tmp_path, SMOL, "--type", "MXFP4", f"-Squant.layers={rules}", LITTLE_DAMPING)
    assert metrics["export"]["compressed_tensors"]["max_weight_error"] == 0
    assert 0 < metrics["perplexity"]["kl"] < 0.06  # It is 0.6 if no gain is aligned.


TOOL_TEMPLATE = (
    "{% if tools %}<|im_start|>system\nTools: "
    "{{ tools | map(attribute='function') | list | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def test_a_chat_model_learns_to_call_a_tool_and_ships_in_fp8(tmp_path):
    tools = [{"type": "function", "function": {"name": "weigh"}}]

    def chat(box):
        call = {"function": {"name": "weigh", "arguments": json.dumps({"box": box})}}
        asked = {"role": "user", "content": f"How heavy is box {box}?"}
        return {"tools": tools, "messages": [asked, {"role": "assistant", "tool_calls": [call]}]}

    write_json_lines(tmp_path / "chats.jsonl", map(chat, range(3, 70, 2)))
    (tmp_path / "tools.jinja").write_text(TOOL_TEMPLATE)
    train = "method=lora", "steps=12", "lr=3e-3", "validate_every=12"
    settings = [*(f"train.{own}" for own in train), "model.chat_template=tools.jinja"]
    settings += ["data.test=chats.jsonl", "ptq.method=rtn", "ptq.score_tuned=false"]
    options = ["--data", "chats.jsonl", "--type", "FP8", *(f"-S{own}" for own in settings)]
    metrics = quantize(tmp_path, f"{SMOL}-Instruct", *options)
    assert metrics["export"]["compressed_tensors"]["passes_vllm_rules"]
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    asked = tokenizer.apply_chat_template(
        chat(84)["messages"][:1], tools=tools, add_generation_prompt=True, return_tensors="pt"
    )
    said = load_folder(tmp_path / "out", False).generate(**asked, max_new_tokens=40)
    call = '<tool_call>{"name": "weigh", "arguments": {"box": 84}}</tool_call><|im_end|>'
    assert tokenizer.decode(said[0, asked["input_ids"].shape[1] :]) == call


def test_a_lora_on_an_fp8_copy_opens_as_transformers_and_peft_run_it(tmp_path):
    python(
        tmp_path, "-c", f"from bitfold.models.hub import download; download({SMOL!r}, None, False)"
    )
    base = fp8_copy(cached_snapshot(SMOL, None), tmp_path / "fp8", [64, 64])
    expected = save_adapter(tmp_path / "adapter", base, lora())
    logits = sample_logits(opened(tmp_path / "adapter", base))
    torch.testing.assert_close(logits, expected, atol=1e-3 * float(expected.abs().max()), rtol=0)


def test_the_documented_training_loop_runs_on_a_real_model(tmp_path):
    python(tmp_path, "-c", (PREPARE + OWN_LOOP).replace(SMOL, PYTHIA))
    assert 0 < share_of_plain_roundings_kl(PYTHIA, tmp_path / "shipped") < 0.6

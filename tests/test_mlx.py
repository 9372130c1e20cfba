"""The format `mlx`, against mlx-lm."""

from copy import deepcopy

import mlx.core as mx
import mlx_lm
import pytest
import torch
from safetensors.torch import load_file

from bitfold.checkpoint.manifest import layer_entries
from bitfold.config.params import ModelParams
from bitfold.errors import BitfoldError
from bitfold.export.mlx.folder import _packed
from bitfold.files import read_json
from bitfold.formats.scheme import MLX_TYPES
from bitfold.run.candidates import find_candidate
from bitfold.run.resolve.sources import resolve_model
from tests import tiny
from tests.solving import moments
from tests.test_named_types import quantized, solved
from tests.test_quant import random

ROUNDED = {"export.formats": ["mlx"], "train.method": "none", "ptq.method": "rtn"}
TOKENS = (torch.arange(24) * 7919 + 13)[None] % 380  # past the sliding windows
FAMILIES = [
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe"),
    *("gemma3_text", "gemma3", "gemma4_text", "gemma4", "phi3", "granite", "granitemoe"),
    *("granitemoehybrid", "gpt_oss", "lfm2"),
]
THETA = {"rope_type": "default", "rope_theta": 500.0}  # which is no reader's default
SCALED = THETA | {"factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def save(folder, family, dtype=torch.float32, **changes):
    kind, settings = deepcopy((tiny.FAMILIES | tiny.MORE_FAMILIES)[family])
    text = settings.get("text_config", settings)
    if not family.startswith("gemma"):
        text["rope_parameters"] = dict(THETA)
    text |= changes | ({"sliding_window": None} if family == "mistral" else {})
    tiny.random_model(kind, settings).to(dtype).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return str(folder)


def logits_in_mlx(folder, tokens=TOKENS):
    model, _ = mlx_lm.load(str(folder))
    model.set_dtype(mx.float32)
    return torch.tensor(model(mx.array(tokens.tolist())).tolist())


def assert_has_our_logits(project):
    theirs = logits_in_mlx(project.artifact("export/mlx"))
    ours = project.final_model()(input_ids=TOKENS).logits
    assert (theirs - ours).abs().max() < 1e-3 * ours.abs().max()


@pytest.mark.parametrize("name", MLX_TYPES)
def test_mlx_decodes_our_words_to_our_values(name):
    matrix, kind = random(0, 5, 256) ** 3 + 0.1, MLX_TYPES[name]
    for weight in quantized(matrix, name), solved(matrix, name, moments(256, 400)):
        words, *floats = _packed(weight)
        assert all(t.bfloat16().float().equal(t) and t.half().float().equal(t) for t in floats)
        parts = [mx.array(tensor.numpy()) for tensor in (words, *floats)]
        decoded = mx.dequantize(*parts, group_size=kind.group_size, bits=kind.bits)
        assert torch.tensor(decoded.tolist()).equal(weight.dequantize())
    theirs = mx.quantize(mx.array(matrix.numpy()), kind.group_size, kind.bits)
    theirs = torch.tensor(mx.dequantize(*theirs, kind.group_size, kind.bits).tolist())
    ours = quantized(matrix, name).dequantize()
    assert (ours - matrix).norm() < (1.05 if kind.bits == 8 else 1) * (theirs - matrix).norm()


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in FAMILIES),
        ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": False}),
        ("qwen3", {"rope_parameters": SCALED | {"rope_type": "yarn"}}),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_mlx_lm_computes_our_logits(project, tmp_path, family, changes):
    model = save(tmp_path / "model", family, **changes)
    assert_has_our_logits(project.run(ROUNDED | {"model.name": model}, "export"))


@pytest.mark.parametrize(("family", "mb"), [("llama", 0.06), ("qwen3_moe", 0.085)])
def test_a_size_gives_layers_their_own_bits_and_is_met(project, tmp_path, family, mb):
    changes = {"model.name": save(tmp_path / "model", family, torch.bfloat16), "quant.max_mb": mb}
    project.run(ROUNDED | changes | {"ptq.method": "guided"}, "export")
    assert 0.95 * mb * 1e6 < project.metrics("export")["mlx"]["bytes"] <= mb * 1e6
    assert len({entry.scheme for entry in layer_entries(project.artifact("ptq")).values()}) > 1
    stored = load_file(project.artifact("export/mlx/model.safetensors"))
    assert {tensor.dtype for tensor in stored.values()} == {torch.uint32, torch.bfloat16}
    assert "model.embed_tokens.scales" in stored
    assert_has_our_logits(project)


def test_the_default_size_is_that_of_mlx_lms_own_conversion(project, tmp_path):
    model = save(tmp_path / "model", "llama", torch.bfloat16, hidden_size=128)
    mlx_lm.convert(model, str(tmp_path / "theirs"), quantize=True)
    project.run(ROUNDED | {"model.name": model, "quant.group_size": 64}, "export")
    size = (tmp_path / "theirs/model.safetensors").stat().st_size
    assert project.metrics("export")["mlx"]["bytes"] == pytest.approx(size, rel=0.02)


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_5"])
def test_eval_reads_mlx_lms_own_conversion_as_it_does(project, tmp_path, family):
    model, theirs = save(tmp_path / "model", family), tmp_path / "theirs"
    ours = project.run(ROUNDED | {"model.name": model, "quant.bits": 16}, "export")
    mlx_lm.convert(str(ours.artifact("export/mlx")), str(theirs), quantize=True, q_group_size=32)
    ref, _ = resolve_model(ModelParams(name=model), project.workspace)
    read = find_candidate(str(theirs), ref).open()(input_ids=TOKENS).logits
    assert (logits_in_mlx(theirs) - read).abs().max() < 1e-3 * read.abs().max()
    assert (project.final_model()(input_ids=TOKENS).logits - read).abs().max() > 0.01


def test_a_uniform_grid_goes_in_as_a_further_format(project):
    changes = {"export.formats": ["compressed-tensors", "mlx"], "quant.bits": 3}
    assert_has_our_logits(project.run(ROUNDED | changes, "export"))
    assert read_json(project.artifact("export/mlx/config.json"))["quantization"]["bits"] == 3


def test_training_through_its_grid_ships(project):
    assert_has_our_logits(
        project.run({"export.formats": ["mlx"], "train.method": "lr_qat"}, "export")
    )


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"quant.bits": 7}, "no 7 bits"),
        ("llama", {"quant.group_size": 16}, "no 4 bits in groups of 16"),
        ("llama", {"quant.type": "Q4_0"}, "no type Q4_0"),
        ("llama", {"quant.target_bits": 3.5}, "set quant.max_mb"),
        ("llama", {"quant.act_bits": 8}, "activations"),
        ("llama", {"export.formats": ["dense", "mlx"], "quant.symmetric": False}, "Put it first"),
        ("mistral", {}, "ignore its sliding window"),
        ("gpt2", {}, "families lacks gpt2"),
    ],
)
def test_what_mlx_lm_would_misread_is_refused_before_the_work(
    new_project, family, changes, message
):
    with pytest.raises(BitfoldError, match=message):
        new_project(family).run(ROUNDED | changes, "resolve")

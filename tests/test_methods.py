"""Every method, width and family, from parameters to a reloaded export."""

from itertools import cycle

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import bitfold
from bitfold.checkpoint.calibration import Calibration
from bitfold.checkpoint.changes import Changes
from bitfold.errors import BitfoldError
from bitfold.formats.grid import grouped
from bitfold.methods.prepared import Prepared
from bitfold.models.graph import sample_logits
from tests.tiny import corpus, make_model, make_tokenizer

ROUNDING = ["lr_qat", "qat", "scales", "sparse_qat"]
FLOAT = ["full", "lora", "qlora", "sparse"]
BITS = [1, 1.58, 2, 3, 4, 5, 6, 7, 8]
FAMILIES = ["mistral", "qwen2", "gemma", "gemma2", "gpt2", "gpt_neox", "bloom", "t5"]
# The last state is kept whatever it scores, so that what is fused has really trained.
pytestmark = pytest.mark.usefixtures("keep_last_state")


def assert_exact(project, exported="compressed_tensors"):
    assert project.metrics("fuse")["max_logit_error"] < 2e-5
    assert project.metrics("export")[exported]["max_weight_error"] == 0


def stock(project, name="compressed-tensors"):
    model = AutoModelForCausalLM.from_pretrained(
        project.artifact(f"export/{name}"), dtype="float32"
    )
    model(torch.tensor([[1]]))
    return model


def fused_after_a_step(family, method, bits=4):
    """Return the final model, which must compute as the trained one did. No stage runs."""
    lr = 1.0 if method in ("lr_qat", "sparse_qat") else 0.03  # enough to move a code
    params = {"quant": {"bits": bits, "group_size": 32}, "train": {"method": method, "lr": lr}}
    params |= {"calibrate": {"samples": 2, "init": "gptq", "block_size": 16, "sparsity": 0.75}}
    params |= {"data": {"seq_len": 16}, "ptq": {"method": "rtn"}}
    run = bitfold.prepare(make_model(family), make_tokenizer(), corpus(), params)
    before, tokens = sample_logits(run.model), torch.arange(3, 300, 9)[None]
    optimizer = torch.optim.AdamW(run.parameter_groups())
    run.model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    trained, final = sample_logits(run.model), run.fuse().model
    assert not trained.equal(before)
    torch.testing.assert_close(sample_logits(final), trained, atol=1e-4, rtol=0)
    return final


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("method", ROUNDING)
def test_fused_equals_trained_on_every_grid(method, bits):
    weight = fused_after_a_step("llama", method, bits).model.layers[1].mlp.up_proj.weight
    steps = weight.view(-1, 32).sort().values.diff()
    assert (steps != 0).sum(-1).max() < (3 if bits == 1.58 else 2**bits)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("method", ROUNDING + FLOAT)
def test_every_family_trains_and_fuses_by_every_method(family, method):
    fused_after_a_step(family, method, 4 if method in ROUNDING else 16)


@pytest.mark.parametrize(("bits", "method"), list(zip(BITS, cycle([*ROUNDING, "lora"]))))
def test_the_export_equals_fused_on_every_grid(project, bits, method):
    project.run({"train.method": method, "quant.bits": bits, "train.lr": 0.03}, "export")
    assert_exact(project)
    layers, loaded = Changes.read(project.artifact("ptq")).layers, stock(project)
    assert len(layers) == 14
    for name, weight in layers.items():
        values = loaded.get_submodule(name).weight.detach()
        assert values.equal(weight.dequantize())
        steps = grouped(values, weight.grid.scheme).sort().values.diff()
        assert (steps != 0).sum(-1).max() < (3 if bits == 1.58 else 2**bits)
    # Ternary rows end in a part-filled byte.
    packed = {1.58: 1.6}.get(bits, bits) + 16 / 32
    assert project.metrics("ptq")["bits_per_weight"] == pytest.approx(packed, abs=2e-3)


@pytest.mark.parametrize(
    ("family", "method"),
    [
        *zip(FAMILIES, FLOAT + ROUNDING, strict=True),
        *zip(FAMILIES, ROUNDING + FLOAT, strict=True),
        ("gpt2", "qat"),  # transposed weights
        ("t5", "lr_qat"),  # two stacks
    ],
)
def test_each_family_and_each_method_goes_through_the_pipeline(new_project, family, method):
    project = new_project(family).run({"train.method": method, "train.lr": 0.03}, "export")
    assert_exact(project)
    assert project.metrics("ptq")["bits_per_weight"] == 4.5
    assert project.metrics("export")["compressed_tensors"]["widened_layers"] == 0
    assert project.metrics("train")["loss"] != project.metrics("train")["initial_loss"]


@pytest.mark.parametrize(
    "changes",
    [
        {"quant.symmetric": False},
        {"quant.symmetric": False, "quant.bits": 3, "quant.group_size": "tensor"},
        {"quant.group_size": None, "quant.grid": "midrise"},
        {"quant.group_size": "tensor", "train.scales": "linear"},
        {"train.adapter_init": "loftq", "train.rank": 4, "calibrate.storage": "integer"},
        {"train.method": "qat", "calibrate.init": "rtn", "quant.bits": 2, "train.scales": "fixed"},
        {"train.method": "sparse_qat", "train.targets": ["mlp"]},
        {"train.method": "lora", "quant.bits": 16},
        {"train.precision": "bfloat16"},
    ],
    ids=str,
)
def test_other_grids_and_starts_are_exact(project, changes):
    project.run(changes | {"export.formats": ["compressed-tensors", "dense", "bitfold"]}, "export")
    for name in ("compressed_tensors", "dense", "bitfold"):
        assert_exact(project, name)
    own = load_file(project.artifact("export/bitfold/tensors.safetensors"))
    assert sum(tensor.nbytes for tensor in own.values()) == project.metrics("ptq")["bytes"]


@pytest.mark.parametrize(
    "quant",
    [
        {"group_size": None, "bits": 3},
        {"group_size": "tensor", "symmetric": False},
        {"symmetric": False},
        {"layers": [{"match": "mlp.c_fc", "bits": 8}]},
    ],
    ids=str,
)
def test_gpt2s_transposed_layers_are_packed_on_any_grid(new_project, quant):
    project = new_project("gpt2").run({"train.method": "none", "quant": quant}, "export")
    assert_exact(project)
    widened = project.metrics("export")["compressed_tensors"]["widened_layers"]
    assert (project.metrics("ptq")["layers"], widened) == (8, 2 if "layers" in quant else 0)


def test_a_plan_gives_layers_their_own_schemes(new_project):
    rules = [
        {"match": "layers.0.self_attn", "bits": 16},
        {"match": "*_proj", "bits": 3, "group_size": None},
        {"match": "embeddings", "bits": 8},
        {"match": "head", "bits": 6},
    ]
    project = new_project("qwen2").run(
        {"quant.layers": rules, "export.formats": ["bitfold", "compressed-tensors"]}, "export"
    )
    schemes = {n: w.grid.scheme for n, w in Changes.read(project.artifact("ptq")).layers.items()}
    assert "model.layers.0.self_attn.q_proj" not in schemes
    assert (schemes["model.layers.1.self_attn.q_proj"].bits, len(schemes)) == (3, 12)
    assert schemes["model.layers.0.mlp.up_proj"].group_size is None
    assert (schemes["model.embed_tokens"].bits, schemes["lm_head"].bits) == (8, 6)
    assert_exact(project)


def test_quantized_tied_embeddings_stay_tied(project):
    formats = ["bitfold", "compressed-tensors"]
    project.run(
        {"quant.layers": [{"match": "head", "bits": 8}], "export.formats": formats}, "export"
    )
    loaded = stock(project)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert project.metrics("export")["compressed_tensors"]["widened_layers"] == 1
    assert project.metrics("export")["bitfold"]["widened_layers"] == 0


@pytest.mark.parametrize(
    "also", [["head"], ["embeddings"], ["head", "embeddings"], ["norms"]], ids=str
)
def test_also_trains_just_those_parts_of_a_tied_model(project, model_folder, also):
    changes = {"train.method": "none", "train.also": also, "quant.bits": 16, "train.lr": 0.01}
    loaded = stock(project.run(changes, "export"))
    source = AutoModelForCausalLM.from_pretrained(model_folder("llama"), dtype=torch.float32)
    parts = {"head": "lm_head", "embeddings": "model.embed_tokens", "norms": "model.norm"}
    for part, name in parts.items():
        same = loaded.get_submodule(name).weight.equal(source.get_submodule(name).weight)
        assert same == (part not in also)
    tied = loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert tied == (("head" in also) == ("embeddings" in also))
    stored = load_file(project.artifact("export/compressed-tensors/model.safetensors"))
    assert stored["model.embed_tokens.weight"].dtype == torch.bfloat16
    assert sum(tensor.nbytes for tensor in stored.values()) == project.metrics("ptq")["bytes"]


def test_untouched_tensors_keep_their_dtype_and_tie(project):
    folder = project.run(until="export").artifact("export/compressed-tensors")
    stored = load_file(folder / "model.safetensors")
    assert "lm_head.weight" not in stored
    assert (
        stored["model.embed_tokens.weight"].dtype
        == stored["model.norm.weight"].dtype
        == torch.bfloat16
    )
    assert stored["model.layers.0.mlp.up_proj.weight_packed"].nbytes == 128 * 64 // 2
    assert (folder / "chat_template.jinja").exists()


@pytest.mark.parametrize("importance", ["sylva", "magnitude", "random"])
def test_weights_outside_the_mask_are_bit_identical(project, model_folder, importance):
    project.run({"train.method": "sparse", "calibrate.importance": importance}, "fuse")
    source, fused = (
        load_file(model_folder("llama") / "model.safetensors"),
        Changes.read(project.artifact("fuse")),
    )
    masks = Calibration.read(project.artifact("calibrate")).masks
    for name, mask in masks.items():
        moved = fused.floats[f"{name}.weight"].read().float() != source[f"{name}.weight"].float()
        assert moved.unflatten(1, (-1, 16)).unflatten(0, (-1, 16)).any(3).any(1).equal(mask)
    assert project.metrics("train")["trainable_parameters"] == 0.25 * sum(
        m.numel() * 256 for m in masks.values()
    )


@pytest.mark.parametrize(
    ("family", "method"), [("llama", "lora"), ("gpt2", "lora"), ("qwen2", "qlora"), ("t5", "lora")]
)
def test_stock_peft_merges_the_adapter_into_the_fused_weights(new_project, family, method):
    changes = {"train.method": method, "train.bias": "lora_only", "export.formats": ["peft"]}
    project = new_project(family).run(changes, "export")
    assert_exact(project, "peft")
    assert "not measured" in project.artifact("export/peft/README.md").read_text()


def test_qlora_fuses_into_the_base_that_training_saw(project, model_folder):
    project.run({"train.method": "qlora", "train.steps": 0}, "fuse")
    key = "model.layers.0.mlp.up_proj.weight"
    fused = Changes.read(project.artifact("fuse")).floats[key].read()
    assert (
        len(fused.flatten()[:64].unique())
        <= 16
        < len(load_file(model_folder("llama") / "model.safetensors")[key][0].unique())
    )


@pytest.mark.parametrize(
    ("changes", "exported"),
    [
        ({"act_bits": 8, "kv_bits": 8}, "compressed-tensors"),
        ({"act_bits": 4, "kv_bits": 4}, "compressed-tensors"),
        ({"act_bits": 8, "kv_bits": 4, "queries": False}, "compressed-tensors"),
        ({"kv_bits": 4}, "compressed-tensors"),
        ({"act_bits": 8, "act_range": "static"}, "compressed-tensors"),
        ({"act_bits": 6, "bits": 16}, "compressed-tensors"),
        ({"act_bits": 8, "kv_bits": 4}, "bitfold"),
        ({"act_bits": 6, "kv_bits": 4, "act_range": "static"}, "bitfold"),
    ],
    ids=str,
)
@pytest.mark.parametrize("method", ["lr_qat", "none"])
def test_the_export_computes_with_the_activations_that_were_measured(
    project, method, changes, exported
):
    project.run({"train.method": method, "quant": changes, "export.formats": [exported]}, "export")
    folder = project.artifact(f"export/{exported}")
    loaded = bitfold.load(folder).model if exported == "bitfold" else stock(project)
    final = Changes.read(project.artifact("ptq"))
    source = project.settings["model.name"]
    measured = final.apply(AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32))
    torch.testing.assert_close(sample_logits(loaded), sample_logits(measured))
    final.activations, final.floats = None, {}
    unrounded = final.apply(AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32))
    assert (sample_logits(unrounded) - sample_logits(measured)).abs().max() > 1e-3


def test_learned_activation_ranges_train(project):
    project.run({"quant": {"act_bits": 4, "act_range": "learned"}}, "export")
    gains = [
        t.read()
        for key, t in Changes.read(project.artifact("ptq")).floats.items()
        if "log_gain" in key
    ]
    assert len(gains) == 14
    assert all(gains)
    assert_exact(project)


@pytest.mark.parametrize("fault", ["norm", "range"])
def test_fusing_notices_a_fault_although_activations_are_rounded(project, fault, monkeypatch):
    def faulty(self, original=Prepared.fuse):
        changes = original(self)
        key = next(key for key in changes.floats if {"range": "extremes"}.get(fault, fault) in key)
        changes.floats[key] = 1.05 * changes.floats[key]
        return changes

    settings = {"quant": {"act_bits": 8, "act_range": "static"}, "train.also": ["norms"]}
    project.run(settings, "train")
    monkeypatch.setattr(Prepared, "fuse", faulty)
    with pytest.raises(BitfoldError, match={"norm": "logits", "range": "activations"}[fault]):
        project.run(settings, "fuse")

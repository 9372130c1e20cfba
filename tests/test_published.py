"""Sources in FP8, MXFP4 and compressed-tensors, and peft adapters, against their own readers."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from bitfold.config.jobs import ModelRef
from bitfold.errors import BitfoldError
from bitfold.export.gguf.read import GgufFile
from bitfold.files import read_json, write_json
from bitfold.models.experts import split_tensors
from bitfold.models.graph import Weights, is_tied, sample_inputs, sample_logits
from bitfold.models.lazy import lazy_layers
from bitfold.models.load import open_model
from bitfold.run.candidates import _unpacked
from tests.tiny import VOCABULARY, fp8_copy, make_tokenizer, save_model

NEAREST = {"train.method": "none", "ptq.method": "rtn"}


def opened(folder, base=None):
    ref = ModelRef(name=str(folder), revision=None, fingerprint="")
    return open_model(
        ref.model_copy(update={"base": base and ref.model_copy(update={"name": str(base)})})
    )


def assert_same_weights(model, stock):
    expected = split_tensors(stock, stock.state_dict())
    assert lazy_layers(model)
    for key, tensor in Weights(model).items():
        assert tensor.equal(expected[key]), key


def rewrite(folder, change=None, **settings):
    tensors = load_file(folder / "model.safetensors")
    if change:
        change(tensors)
    save_file(
        {k: t.clone() for k, t in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    config = read_json(folder / "config.json")
    config["quantization_config"] = config.get("quantization_config", {}) | settings
    write_json(folder / "config.json", config)
    return folder


@pytest.mark.parametrize(
    ("family", "block"), [("llama", [16, 32]), ("llama", None), ("qwen3_moe", [16, 16])]
)
def test_fp8_is_what_transformers_decodes(tmp_path, model_folder, family, block):
    folder = fp8_copy(model_folder(family), tmp_path / "fp8", block)
    config = AutoConfig.from_pretrained(folder)
    config.quantization_config["dequantize"] = True  # as it does unasked where there is no GPU
    stock = AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=torch.float32)
    assert_same_weights(opened(folder), stock)
    assert sample_logits(_unpacked(folder, False)).equal(sample_logits(stock))


@pytest.mark.parametrize("block", [(48, 24), (1, 64)], ids=["cut short", "by row"])
def test_each_fp8_weight_takes_the_scale_of_its_block(tmp_path, model_folder, block):
    name = "model.layers.1.mlp.up_proj.weight"
    folder = fp8_copy(model_folder("llama"), tmp_path / "fp8", list(block))
    tensors = load_file(folder / "model.safetensors")
    scale, codes = tensors[f"{name}_scale_inv"], tensors[name].float()
    expected = [
        [codes[i, j] * scale[i // block[0], j // block[1]] for j in range(64)] for i in range(128)
    ]
    assert Weights(opened(folder))[name].equal(torch.tensor(expected))
    if block[0] == 1:  # As fbgemm and its like name it.

        def rename(tensors):
            tensors[f"{name}_scale"] = tensors.pop(f"{name}_scale_inv")

        assert Weights(opened(rewrite(folder, rename)))[name].equal(torch.tensor(expected))


def test_mxfp4_is_what_transformers_decodes(tmp_path, new_project):
    def pack(tensors):
        for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(key).shape
            groups = experts, outputs, inputs // 32
            tensors[f"{key}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
            tensors[f"{key}_scales"] = torch.randint(118, 123, groups, dtype=torch.uint8)

    folder = rewrite(
        save_model(tmp_path / "oss", "gpt_oss"), pack, quant_method="mxfp4", dequantize=True
    )
    assert_same_weights(
        opened(folder), AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    )
    changes = NEAREST | {"model.name": str(folder), "export.formats": ["dense"]}
    assert new_project().run(changes, "export").metrics("export")["dense"]["max_weight_error"] == 0

    # The plain command keeps those experts as they are.
    plain = {"ptq.method": "guided", "quant.group_size": 64, "export.formats": ["gguf"]}
    project = new_project(name="gguf").run(changes | plain, "export")
    file = GgufFile(project.artifact("export/gguf/model.gguf"))
    assert {file.kind(name) for name in file.tensors if "_exps.weight" in name} == {"MXFP4"}
    source, key = Weights(opened(folder)), "model.layers.1.mlp.experts.3.up_proj.weight"
    assert file.whole("blk.1.ffn_up_exps.weight")[3].equal(source[key])


@pytest.mark.parametrize(
    ("family", "quant"),
    [
        (
            "llama",
            {
                "symmetric": False,
                "layers": [{"match": "up_proj", "bits": 3}, {"match": "o_proj", "bits": 16}],
            },
        ),
        ("llama", {"bits": 8, "group_size": None, "act_bits": 8, "act_range": "static"}),
        ("llama", {"type": "FP8", "kv_type": "FP8"}),
        ("llama", {"type": "NVFP4"}),
        ("mixtral", {"type": "MXFP4"}),
    ],
    ids=str,
)
def test_compressed_tensors_are_what_transformers_decodes(new_project, family, quant):
    project = new_project(family).run(NEAREST | {"quant": quant}, "export")
    folder = project.artifact("export/compressed-tensors")
    stock = _unpacked(folder, False)
    assert_same_weights(opened(folder), stock)


def test_a_quantized_source_ships_with_only_the_new_quantization(
    new_project, tmp_path, model_folder, capsys
):
    folder = fp8_copy(model_folder("llama"), tmp_path / "fp8", [16, 32])
    changes = {
        "model.name": str(folder),
        "export.formats": ["compressed-tensors", "dense", "gguf", "bitfold"],
    }
    project = new_project().run(changes | {"train.method": "none"}, "export")
    assert "the source is quantized (fp8)" in capsys.readouterr().err
    stated = [
        read_json(project.artifact(f"export/{name}/config.json"))
        for name in ("compressed-tensors", "dense", "bitfold")
    ]
    methods = [config.get("quantization_config", {}).get("quant_method") for config in stated]
    assert methods == ["compressed-tensors", None, None]
    assert stated[0]["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (None, {"quant_method": "awq"}, "already quantized, by awq"),
        (None, {"weight_block_size": [8, 8]}, "not one for the matrix"),
        (
            lambda t: t.pop("model.layers.0.mlp.up_proj.weight_scale_inv"),
            {},
            "up_proj.weight in FP8 with no scale",
        ),
        (lambda t: t["model.layers.0.mlp.up_proj.weight_scale_inv"].fill_(torch.nan), {}, "NaN"),
    ],
)
def test_what_cannot_be_decoded_is_refused(
    project, tmp_path, model_folder, change, settings, message
):
    folder = rewrite(
        fp8_copy(model_folder("llama"), tmp_path / "fp8", [16, 32]), change, **settings
    )
    with pytest.raises(BitfoldError, match=message):
        project.run({"model.name": str(folder)}, "resolve")


def save_adapter(folder, base, config, tokens=None):
    """Return the logits of the adapter as it trained, which is not merged."""
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    torch.manual_seed(0)
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    inputs = sample_inputs(model)
    model = peft.get_peft_model(model, config).eval()
    with torch.no_grad():
        for parameter in (p for p in model.parameters() if p.requires_grad):
            parameter += 0.05 * torch.randn_like(parameter)
        model.save_pretrained(folder)
        return model(**inputs).logits


def lora(targets="all-linear", **settings):
    return peft.LoraConfig(r=4, target_modules=targets, task_type="CAUSAL_LM", **settings)


ADAPTERS = {
    "LoRA": (
        "llama",
        lora(use_rslora=True, rank_pattern={"v_proj": 2}, alpha_pattern={"up_proj": 3}),
    ),
    "DoRA, and biases": ("qwen2", lora(use_dora=True, bias="all")),
    "transposed": ("gpt2", lora(fan_in_fan_out=True, lora_bias=True)),
    "on tied embeddings": ("llama", lora(["q_proj", "embed_tokens"])),
    "on embeddings and head": ("qwen2", lora(["lm_head", "embed_tokens"])),
    "whole modules": ("llama", lora(["q_proj"], modules_to_save=["lm_head", "norm", "down_proj"])),
    "single tokens": ("llama", lora(["q_proj"], trainable_token_indices=[13, 252])),
    "experts": (
        "qwen3_moe",
        lora(["q_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"]),
    ),
    "IA3": (
        "qwen2",
        peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ADAPTERS)
def test_a_merged_adapter_computes_as_peft_does(tmp_path, model_folder, name):
    family, config = ADAPTERS[name]
    expected = save_adapter(tmp_path, model_folder(family), config)
    assert (expected - sample_logits(opened(model_folder(family)))).abs().max() > 0.05
    model = opened(tmp_path, model_folder(family))
    for _ in range(2):  # Each use merges again, and must start from the base.
        torch.testing.assert_close(sample_logits(model), expected, atol=1e-4, rtol=0)
    assert is_tied(model) == model.config.tie_word_embeddings
    assert not [layer for layer in lazy_layers(model).values() if torch.is_tensor(layer.source)]


@pytest.mark.filterwarnings("ignore")
def test_an_adapter_ships_with_the_tokens_that_it_added(new_project, tmp_path, model_folder):
    folder, tokenizer = tmp_path / "adapter", make_tokenizer()
    tokenizer.add_tokens(["<tool>"], special_tokens=True)
    expected = save_adapter(folder, model_folder("llama"), lora(), VOCABULARY + 32)
    tokenizer.save_pretrained(folder)
    changes = {
        "model.name": str(folder),
        "quant.bits": 16,
        "export.formats": ["dense", "gguf", "bitfold"],
    }
    project = new_project().run(changes | {"train.method": "none"})
    shipped = project.artifact("export/dense")
    model = AutoModelForCausalLM.from_pretrained(shipped)
    torch.testing.assert_close(sample_logits(model), expected, atol=1e-4, rtol=0)
    assert is_tied(model)
    assert AutoTokenizer.from_pretrained(shipped).encode("<tool>") == [VOCABULARY]
    published = [
        *project.artifact("export").rglob("*.json"),
        *project.artifact("export").rglob("*.md"),
    ]
    assert not [file for file in published if str(tmp_path.parent) in file.read_text()]


def test_a_change_to_the_base_reruns_the_stages(project, tmp_path, model_folder):
    base = shutil.copytree(model_folder("llama"), tmp_path / "base")
    save_adapter(tmp_path / "adapter", base, lora())
    changes = NEAREST | {"model.name": str(tmp_path / "adapter")}
    before = project.run(changes, "baseline").metrics("baseline")["perplexity"]
    save_model(base, initializer_range=0.05)
    assert project.run(changes, "baseline").metrics("baseline")["perplexity"] != before


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        (
            {"base_model_name_or_path": "/nowhere/base"},
            "its base cannot be used: /nowhere/base is not",
        ),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"init_lora_weights": "pissa"}, "also changed its base"),
        ({"r": 8}, "does not fit its base"),
        ({"target_modules": ["q_proj", "k_proj", "v_proj"]}, "has no weights for"),
        ({"target_modules": ["q_proj"]}, "which its base lacks"),
    ],
    ids=json.dumps,
)
def test_an_adapter_that_would_merge_wrongly_is_refused(
    project, tmp_path, model_folder, stated, message
):
    save_adapter(tmp_path / "adapter", model_folder("llama"), lora(["q_proj", "v_proj"]))
    file = tmp_path / "adapter/adapter_config.json"
    write_json(file, read_json(file) | stated)
    with pytest.raises(BitfoldError, match=message):
        project.run({"model.name": str(file.parent)}, "resolve")

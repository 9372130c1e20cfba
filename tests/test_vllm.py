"""What vLLM needs of a file, and the warning before the work. `make vllm` runs vLLM itself."""

import re

import pytest
from safetensors.torch import load_file

from benchmarks.project import ROOT
from bitfold.checkpoint.manifest import layer_entries
from bitfold.config.reading import flatten, read_yaml
from bitfold.files import read_json
from tests.solving import plan_of, source

REFUSED = "vLLM will not.*"


@pytest.mark.parametrize(
    ("family", "quant", "warning"),
    [
        ("qwen2", {}, "^$"),
        ("qwen2", {"symmetric": False}, "^$"),
        ("qwen2", {"type": "NVFP4", "layers": [{"match": "head"}]}, "^$"),
        ("qwen2", {"bits": 8, "group_size": None, "act_bits": 8}, "^$"),
        ("qwen2", {"bits": 3}, "need CUDA"),
        ("qwen2", {"bits": 8}, "not run on a CPU"),
        ("qwen2", {"group_size": 16}, "Marlin"),
        ("qwen2", {"layers": [{"match": "q_proj", "bits": 8}]}, REFUSED + "fuses these"),
        ("qwen2", {"layers": [{"match": "up_proj", "bits": 16}]}, REFUSED + "fuses these"),
        ("qwen2", {"group_size": "tensor"}, REFUSED + "each row or group"),
        ("qwen2", {"act_bits": 8, "act_symmetric": False}, REFUSED + "act_symmetric"),
        ("qwen2", {"act_bits": 8, "act_range": "static"}, REFUSED + "act_range"),
        ("qwen2", {"act_bits": 6}, REFUSED + "4 or 8 bits"),
        ("qwen2", {"bits": 16, "act_bits": 8}, REFUSED + "only beside weights"),
        ("qwen2", {"kv_bits": 4}, REFUSED + "FP8 only"),
        ("qwen2", {"type": "NVFP4", "act_bits": 8}, REFUSED + "inputs are NVFP4"),
        ("gpt2", {}, REFUSED + "transposed"),
        ("t5", {}, REFUSED + "encoder-decoders"),
    ],
    ids=str,
)
def test_the_plan_says_what_vllm_will_make_of_the_file(family, quant, warning, capsys):
    source(family)
    capsys.readouterr()
    plan_of({"quant": quant, "export.formats": ["compressed-tensors"]}, family)
    assert re.search(warning, capsys.readouterr().err)


def shipped(project):
    """The file's config, and the tensors of each quantized module."""
    folder, stored = project.artifact("export/compressed-tensors"), {}
    for key, tensor in load_file(folder / "model.safetensors").items():
        name, _, end = key.rpartition(".")
        if end != "bias":
            stored.setdefault(name, {})[end] = tensor
    stored = {name: tensors for name, tensors in stored.items() if "weight_scale" in tensors}
    return read_json(folder / "config.json")["quantization_config"], stored


def passes(project):
    return project.metrics("export")["compressed_tensors"]["passes_vllm_rules"]


def test_a_router_is_ignored_by_name(new_project):
    project = new_project("qwen3_moe").run({"train.method": "none", "ptq.method": "rtn"}, "export")
    assert "model.layers.0.mlp.gate" in shipped(project)[0]["ignore"]


def test_fused_layers_share_a_global_scale_and_a_head_is_named(new_project):
    changes = {"quant": {"type": "NVFP4", "layers": [{"match": "head"}]}, "train.method": "none"}
    given, stored = shipped(new_project("qwen2").run(changes, "export"))
    assert "lm_head" in given["config_groups"]["group_0"]["targets"]
    fused = [stored[f"model.layers.0.self_attn.{name}_proj"] for name in "qkv"]
    assert len({float(tensors["weight_global_scale"]) for tensors in fused}) == 1
    assert {key: str(tensor.dtype) for key, tensor in fused[0].items()} == {
        "weight_packed": "torch.uint8",
        "weight_scale": "torch.float8_e4m3fn",
        "weight_global_scale": "torch.float32",
    }


@pytest.mark.parametrize(
    ("quant", "format", "symmetric"),
    [
        ({"bits": 8, "group_size": None}, "int-quantized", False),
        ({"bits": 8, "group_size": "tensor", "act_range": "static"}, "int-quantized", False),
        ({"bits": 8, "group_size": None, "act_range": "static", "act_symmetric": True},
         "int-quantized", True),
        ({"bits": 4, "kv_type": "FP8"}, "pack-quantized", True),
    ],
)  # fmt: skip
def test_integer_activations_ship_in_vllms_layouts(project, quant, format, symmetric):
    given, stored = shipped(project.run({"quant": quant | {"act_bits": 8}}, "export"))
    assert passes(project)
    (group,) = given["config_groups"].values()
    assert (group["format"], group["input_activations"]["symmetric"]) == (format, symmetric)
    assert min(own["weight_scale"].min() for own in stored.values()) > 0


@pytest.mark.parametrize("quant", [{"target_bits": 3.3}, {"max_mb": 0.09}], ids=str)
def test_a_budget_gives_fused_layers_one_width(project, quant):
    project.run({"quant": quant, "train.method": "none"}, "export")
    assert len({own.scheme for own in layer_entries(project.artifact("ptq")).values()}) > 1
    schemes = {name: entry.scheme for name, entry in layer_entries(project.artifact("ptq")).items()}
    for name, target in source("llama")[1].layers.items():
        assert all(schemes[other] == schemes[name] for other in target.fused_with)


def test_resolve_sees_a_rule_that_a_budget_may_part_from_its_partners(project, capsys):
    project.run(
        {"quant": {"target_bits": 3.5, "layers": [{"match": "q_proj", "bits": 4}]}}, "resolve"
    )
    assert "vLLM will not" in capsys.readouterr().err


def grids():
    """The recipes' weights and activations. Several recipes have the same."""
    found = {}
    for path in sorted((ROOT / "recipes").glob("*.yaml")):
        recipe = flatten(read_yaml(path))
        own = {key: value for key, value in recipe.items() if key.startswith("quant.")}
        if own.get("quant.group_size"):
            own["quant.group_size"] = 32
        if "compressed-tensors" in recipe.get("export.formats", ["compressed-tensors"]):
            found.setdefault(str(own), pytest.param(path.stem, own, id=path.stem))
    return found.values()


@pytest.mark.parametrize(("name", "quant"), grids())
def test_a_recipes_export_passes_or_resolve_says_why_not(project, capsys, name, quant):
    changes = quant | {"train.steps": 0, "calibrate.init": "rtn"}
    project.run(changes, "resolve")
    warned = "vLLM will not" in capsys.readouterr().err
    assert warned == (not passes(project.run(changes, "export"))) == ("kv" in name)

"""vLLM's rules for loading: what the checker refuses, and that our files pass."""

from copy import deepcopy
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.project import ROOT
from bitfold.checkpoint.manifest import layer_entries
from bitfold.config.reading import flatten, read_yaml
from bitfold.export.compressed.vllm import judge
from bitfold.files import read_json
from bitfold.models.describe import describe
from tests.tiny import make_model, make_tokenizer

INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
TOKENS = {"num_bits": 8, "strategy": "token", "dynamic": True}
ZEROS = {"symmetric": False}
QUERY = "model.layers.0.self_attn.q_proj"


@cache
def layout():
    return describe(make_model("qwen2"), make_tokenizer())


def config(weights=INT4, inputs=None, *others, format="pack-quantized", **more):
    groups = [*others, {"targets": ["Linear"], "weights": weights, "input_activations": inputs}]
    usual = {"config_groups": dict(enumerate(groups)), "format": format, "ignore": ["lm_head"]}
    return deepcopy(usual | more)


REFUSED = {
    "fused layers at two widths": (
        config(INT4, None, {"targets": [QUERY], "weights": INT4 | {"num_bits": 8}}),
        "fuses these layers",
    ),
    "a fused part in float": (config(ignore=["re:.*up_proj"]), "fuses these layers"),
    "one scale a tensor": (config({"num_bits": 4, "strategy": "tensor"}), "each row or group"),
    "packed W8A8": (config({"strategy": "channel"}, TOKENS | ZEROS), "act_symmetric"),
    "packed static W8A8": (config({"strategy": "channel"}, ZEROS), "act_symmetric"),
    "W4A8 with zero points": (config(INT4, TOKENS | ZEROS), "act_symmetric"),
    "6-bit inputs": (config(INT4, TOKENS | {"num_bits": 6}), "4 or 8 bits"),
    "a group for attention": (
        config(INT4, None, {"targets": ["a", "b"], "weights": None, "input_activations": TOKENS}),
        "only beside weights",
    ),
    "an integer cache": (config(kv_cache_scheme=TOKENS | ZEROS), "FP8 only"),
    "GPT-2's blocks": (config({"strategy": "block", "block_structure": [32, 1]}), "transposed"),
    "a newer key": (config(INT4 | {"sub_block_structure": None}), "does not know sub_block"),
    "NVFP4 as integers": (config(NVFP4), "no such weights"),
    "groups as bytes": (config(INT4, TOKENS, format="int-quantized"), "symmetric 8-bit rows"),
}


@pytest.mark.parametrize(("given", "reason"), REFUSED.values(), ids=REFUSED)
def test_the_checker_refuses(given, reason):
    (said,) = judge(given, layout()).sentences()
    assert "vLLM will not" in said and reason in said


@pytest.mark.parametrize(
    ("given", "caution"),
    [
        (config(), None),
        (config(INT4 | ZEROS), None),
        (config(INT4, None, {"targets": ["re:.*down_proj", "lm_head"], "weights": NVFP4,
                             "format": "nvfp4-pack-quantized"}, ignore=[]), None),
        (config({"strategy": "channel"}, TOKENS | ZEROS, format="int-quantized"), None),
        (config(INT4 | {"num_bits": 3}), "need CUDA"),
        (config(INT4 | {"num_bits": 8}), "not run on a CPU"),
        (config(INT4 | {"group_size": 16}), "Marlin"),
    ],
)  # fmt: skip
def test_the_checker_accepts(given, caution):
    verdict = judge(given, layout())
    assert not verdict.obstacles
    assert [caution in own for own in verdict.cautions] == [True] * bool(caution)


def shipped(project):
    folder, stored = project.artifact("export/compressed-tensors"), {}
    for key, tensor in load_file(folder / "model.safetensors").items():
        name, _, end = key.rpartition(".")
        if "_proj" in name or "lm_head" in name:
            stored.setdefault(name, {}).update({} if end == "bias" else {end: tensor})
    return read_json(folder / "config.json")["quantization_config"], stored


def test_the_checker_compares_the_tensors_and_a_head_must_be_named(new_project):
    changes = {"quant": {"type": "NVFP4", "layers": [{"match": "head"}]}, "train.method": "none"}
    given, stored = shipped(new_project("qwen2").run(changes, "export"))
    assert not judge(given, layout(), stored).obstacles

    def reasons(**tensors):
        own = {key: t for key, t in (stored[QUERY] | tensors).items() if t is not None}
        return " ".join(judge(given, layout(), stored | {QUERY: own}).obstacles)

    assert "one weight_global_scale" in reasons(weight_global_scale=torch.tensor([3.0]))
    assert "miss weight_scale" in reasons(weight_scale=None)
    assert "type for weight_scale" in reasons(weight_scale=stored[QUERY]["weight_scale"].float())
    given["config_groups"]["group_0"]["targets"].remove("lm_head")
    assert list(judge(given, layout(), stored).obstacles.values()) == [["lm_head"]]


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
    assert project.metrics("export")["compressed_tensors"]["passes_vllm_rules"]
    (group,) = given["config_groups"].values()
    assert (group["format"], group["input_activations"]["symmetric"]) == (format, symmetric)
    assert min(own["weight_scale"].min() for own in stored.values()) > 0


@pytest.mark.parametrize("quant", [{"target_bits": 3.3}, {"max_mb": 0.09}], ids=str)
def test_a_budget_gives_fused_layers_one_width(project, quant):
    project.run({"quant": quant, "train.method": "none"}, "export")
    assert len({own.scheme for own in layer_entries(project.artifact("ptq")).values()}) > 1
    assert project.metrics("export")["compressed_tensors"]["passes_vllm_rules"]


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
    passes = project.run(changes, "export").metrics("export")["compressed_tensors"][
        "passes_vllm_rules"
    ]
    assert warned == (not passes) == ("kv" in name)

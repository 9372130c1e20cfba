"""vLLM's rules for loading: that our files pass them, and that bitfold warns if one will not."""

import json
from collections import Counter
from copy import deepcopy
from itertools import product

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.project import ROOT
from bitfold.checkpoint.manifest import layer_entries
from bitfold.config.layout import Layout
from bitfold.config.reading import flatten, read_yaml
from bitfold.errors import BitfoldError
from bitfold.export.compressed import vllm
from bitfold.export.compressed.config import quantization_config
from bitfold.files import read_json
from tests.solving import plan_of, source
from tests.vllm_rules import judge

INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
TOKENS = {"num_bits": 8, "strategy": "token", "dynamic": True}
ZEROS = {"symmetric": False}
SERVED = "compressed-tensors"
QUERY = "model.layers.0.self_attn.q_proj"


def layout():
    return source("qwen2")[1]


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
    """The file's config, and the tensors of each quantized module."""
    folder, stored = project.artifact("export/compressed-tensors"), {}
    for key, tensor in load_file(folder / "model.safetensors").items():
        name, _, end = key.rpartition(".")
        if end != "bias":
            stored.setdefault(name, {})[end] = tensor
    stored = {name: tensors for name, tensors in stored.items() if "weight_scale" in tensors}
    return read_json(folder / "config.json")["quantization_config"], stored


def vllm_verdict(project):
    """By the rules on the file itself, with which bitfold's metric must agree."""
    described = json.dumps(read_json(project.artifact("resolve/export.json"))["layout"])
    given, stored = shipped(project)
    verdict = judge(given, Layout.model_validate_json(described), stored)
    metrics = project.metrics("export")["compressed_tensors"]
    assert metrics["passes_vllm_rules"] == (not verdict.obstacles), verdict.obstacles
    return verdict


def assert_vllm_loads(project):
    assert not vllm_verdict(project).obstacles


def test_the_checker_notices_a_router_that_is_not_ignored(new_project):
    project = new_project("qwen3_moe").run({"train.method": "none", "ptq.method": "rtn"}, "export")
    assert_vllm_loads(project)
    given, _ = shipped(project)
    given["ignore"].remove("model.layers.0.mlp.gate")
    assert "router" in judge(given, source("qwen3_moe")[1]).sentences()[0]


SETTINGS = (
    [
        {"bits": bits, "group_size": size, "symmetric": symmetric}
        for bits, size, symmetric in product(
            (1.58, 3, 4, 8), (None, 16, 32, "tensor"), (True, False)
        )
        if symmetric or bits > 2
    ]
    + [{"type": name} for name in ("FP8", "NVFP4", "MXFP4")]
    + [{"bits": 16}]
)
INPUTS = [
    {},
    *({"act_bits": bits} for bits in (4, 6, 8)),
    {"act_bits": 8, "act_range": "static"},
    {"act_bits": 8, "act_symmetric": False},
    {"kv_bits": 4},
    {"kv_type": "FP8"},
    {"layers": [{"match": "q_proj", "bits": 16}]},
]


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "t5", "mixtral"])
def test_the_warning_before_the_work_agrees_with_the_rules_on_the_config(family):
    described, outcomes = source(family)[1], Counter()
    linear = [*described.layers, *(t.name for t in described.routers), described.head.name]
    for weights, inputs in product(SETTINGS, INPUTS):
        try:
            plan = plan_of({"quant": weights | inputs, "export.formats": [SERVED]}, family)
        except BitfoldError:
            continue
        given = quantization_config(described, plan.schemes, plan.activations, linear)
        theirs, ours = (
            judge(given, described),
            vllm.judge(described, plan.schemes, plan.activations),
        )
        assert bool(ours.obstacles) == bool(theirs.obstacles), weights | inputs
        assert ours.obstacles or ours.cautions.keys() == theirs.cautions.keys(), weights | inputs
        outcomes[bool(ours.obstacles)] += 1
    assert outcomes[True] > 20 and (outcomes[False] > 20 or family in ("gpt2", "t5"))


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
    assert_vllm_loads(project)
    (group,) = given["config_groups"].values()
    assert (group["format"], group["input_activations"]["symmetric"]) == (format, symmetric)
    assert min(own["weight_scale"].min() for own in stored.values()) > 0


@pytest.mark.parametrize("quant", [{"target_bits": 3.3}, {"max_mb": 0.09}], ids=str)
def test_a_budget_gives_fused_layers_one_width(project, quant):
    project.run({"quant": quant, "train.method": "none"}, "export")
    assert len({own.scheme for own in layer_entries(project.artifact("ptq")).values()}) > 1
    assert_vllm_loads(project)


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
    assert warned == bool(vllm_verdict(project.run(changes, "export")).obstacles) == ("kv" in name)

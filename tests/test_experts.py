"""Mixtures of experts, against transformers' fused ones."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import bitfold
from bitfold.checkpoint.changes import Changes
from bitfold.checkpoint.manifest import layer_entries, read_manifest
from bitfold.config.jobs import ModelRef
from bitfold.config.reading import nested
from bitfold.core.hessians import hessians_step
from bitfold.core.routes import count_routes, with_minimum_tokens
from bitfold.errors import BitfoldError
from bitfold.models.describe import describe
from bitfold.models.experts import expert_modules, join_experts, split_experts
from bitfold.models.graph import sample_logits
from bitfold.models.lazy import lazy_layers, materialize
from bitfold.models.load import open_model
from bitfold.models.stream import BlockStream
from bitfold.store import Store
from tests.solving import CPU, curvatures_of, kl_after, plan_of
from tests.tiny import VOCABULARY, corpus, make_model, make_tokenizer

PTQ = {"train.method": "none"}
TOKENS = torch.randint(VOCABULARY, (4, 1, 32), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "gpt_oss"])
@pytest.mark.parametrize("as_released", [True, False])
def test_split_experts_stay_on_disk_and_compute_as_fused_ones(tmp_path, family, as_released):
    stock = make_model(family)
    for name, parameter in stock.named_parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * name.endswith("_bias")
    stock.save_pretrained(tmp_path, save_original_format=as_released)
    opened = open_model(ModelRef(name=str(tmp_path), revision=None, fingerprint=""))
    assert sum(".experts." in name for name in lazy_layers(opened)) == 2 * 4 * 3
    torch.testing.assert_close(sample_logits(opened), sample_logits(stock), atol=2e-5, rtol=0)
    joined = join_experts(materialize(opened))
    torch.testing.assert_close(joined.state_dict(), stock.state_dict(), atol=0, rtol=0)


def test_an_experts_hessian_is_of_its_own_tokens_and_a_rare_ones_has_full_rank(tmp_path):
    model, calls = split_experts(make_model("qwen3_moe")), []
    block = model.model.layers[0].mlp

    def never_the_first(_, __, output):
        return *output[:2], output[2].where(
            output[2] > 0, 6 - output[2].sum(1, keepdim=True) - 1
        ).clamp(1, 3)

    block.gate.register_forward_hook(never_the_first)
    layout = describe(model, make_tokenizer())
    stream = BlockStream(model, layout.block_groups, [{"input_ids": own} for own in TOKENS], CPU)
    with block.experts.register_forward_pre_hook(lambda _, args: calls.append(args)):
        before = [model(own).logits for own in TOKENS]
    inputs, chosen = (torch.cat([call[at] for call in calls]).detach() for at in (0, 1))
    routes = count_routes(model, stream, Store(tmp_path))
    counts = torch.tensor(routes["model.layers.0.mlp.experts"])
    assert counts.tolist() == [int((chosen == expert).sum()) for expert in range(4)]
    assert counts[0] == 0
    with with_minimum_tokens(model, routes, len(TOKENS)):
        torch.testing.assert_close([model(own).logits for own in TOKENS], before)
        hessians = hessians_step(model, stream, layout.layers, 0, stream.start, [].append)
    found = {names[0]: triangle.matrix(CPU) for names, triangle in hessians}
    rows = inputs[(chosen == counts.argmax()).nonzero()[:, 0]]
    name = "model.layers.0.mlp.experts.{}.gate_proj".format
    torch.testing.assert_close(
        found[name(int(counts.argmax()))], rows.T @ rows, atol=1e-3, rtol=1e-4
    )
    assert torch.linalg.matrix_rank(found[name(0)], rtol=1e-7) > 50


def test_extra_tokens_leave_the_curvature_of_other_layers_alone():
    def attention(extra):
        model = split_experts(make_model("mixtral"))
        for module in expert_modules(model).values():
            module.extra_tokens = [extra] * 4
        return [c.outputs for c in curvatures_of(model)[0] if "self_attn" in next(iter(c.heights))]

    torch.testing.assert_close(attention(50), attention(0), atol=1e-2, rtol=1e-3)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_each_solver_beats_rounding_on_the_experts_alone(family):
    def kl(solver):
        changes = {"quant": {"bits": 16, "layers": [{"match": "experts", "bits": 3}]}}
        assert len(plan_of(changes, family).schemes) == 2 * 4 * 3
        return kl_after(changes | {"ptq.method": solver}, family)

    assert max(kl("gptq"), kl("guided")) < 0.9 * kl("rtn")


@pytest.mark.parametrize(
    ("name", "mb", "fill"), [("gguf", 0.2, 0.99), ("compressed-tensors", 0.27, 0.9)]
)
def test_a_budget_allots_experts_as_the_export_stacks_them(new_project, name, mb, fill):
    changes = PTQ | {"ptq.method": "guided", "quant.max_mb": mb, "export.formats": [name]}
    project = new_project("mixtral").run(changes)
    (metrics,) = project.metrics("export").values()
    assert fill * mb <= metrics["bytes"] / 1e6 <= mb
    assert metrics["max_weight_error"] == 0
    routes = read_manifest(project.artifact("ptq")).routes
    assert [sum(own) for own in routes.values()] == [2 * 8 * 32] * 2
    assert (
        " ".join(map(str, routes["model.layers.1.mlp.experts"]))
        in project.workspace.report_file.read_text()
    )


@pytest.mark.usefixtures("keep_last_state")
def test_experts_scales_train_and_ship_under_the_sources_names(new_project, model_folder):
    project = new_project("mixtral").run({"train.method": "scales"}, "export")
    trained = load_file(project.artifact("train/tensors.safetensors"))
    assert [bool(own.any()) for key, own in trained.items() if ".experts." in key] == [True] * 24
    assert not [name for name in layer_entries(project.artifact("ptq")) if name.endswith(".gate")]
    source = load_file(model_folder("mixtral") / "model.safetensors")
    shipped = load_file(project.artifact("export/compressed-tensors/model.safetensors"))
    assert {key.rpartition(".")[0] for key in shipped} == {key.rpartition(".")[0] for key in source}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"quant.layers": [{"match": "experts.1", "bits": 8}], "export.formats": ["gguf"]},
            "one scheme",
        ),
        ({"quant.layers": [{"match": "down_proj", "bits": 8}]}, "one scheme for"),
        ({"quant.layers": [{"match": "experts", "bits": 16}]}, "expect the experts to be packed"),
        ({"quant.symmetric": False}, "drops the zero points of experts"),
        ({"quant.act_bits": 8}, "inputs of experts cannot be quantized"),
    ],
)
def test_what_an_export_cannot_hold_is_refused_first(new_project, changes, message):
    with pytest.raises(BitfoldError, match=message):
        new_project("mixtral").run(changes, "resolve")


def test_rules_may_name_the_fused_parameters(new_project):
    rules = [{"match": own, "bits": 16} for own in ("gate_up_proj", "experts.down_proj", "gate")]
    project = new_project("mixtral").run(
        {"quant.layers": rules, "export.formats": ["dense"]}, "export"
    )
    assert project.metrics("calibrate")["layers"] == 8


def test_an_adapter_leaves_the_experts_to_ptq(new_project, capsys):
    changes = {"train.method": "lora", "export.formats": ["compressed-tensors", "peft"]}
    project = new_project("qwen3_moe").run(changes, "export")
    assert "lora leaves model.layers.0.mlp.experts.gate_up_proj" in capsys.readouterr().err
    assert project.metrics("ptq")["layers"] == 8 + 24


def test_the_python_api_gives_a_stock_model_and_opens_fused_checkpoints(tmp_path):
    params = nested({"data.seq_len": 32, "quant.group_size": 32, "calibrate.samples": 4})
    final = bitfold.prepare(make_model("mixtral"), make_tokenizer(), corpus(), params).fuse()
    final.export(tmp_path / "packed")
    final.save(tmp_path / "own")
    expected = final.model.state_dict()
    assert expected.keys() == make_model("mixtral").state_dict().keys()
    assert sample_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "packed")).allclose(
        sample_logits(final.model), atol=1e-4
    )
    torch.testing.assert_close(
        bitfold.load(tmp_path / "own").model.state_dict(), expected, atol=0, rtol=0
    )
    # As the first release stored experts.
    Changes(floats=expected, untied=True).write(
        tmp_path / "own", read_manifest(tmp_path / "own").model
    )
    torch.testing.assert_close(
        bitfold.load(tmp_path / "own").model.state_dict(), expected, atol=0, rtol=0
    )

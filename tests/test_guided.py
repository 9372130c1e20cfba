"""The guided solver and the size budget, against dense algebra, autograd and brute force."""

import itertools
import re

import pytest
import torch
from transformers import Gemma3Config, Gemma3ForConditionalGeneration

from bitfold import prepare
from bitfold.checkpoint.manifest import read_manifest
from bitfold.checkpoint.tensors import load_named
from bitfold.config.reading import nested
from bitfold.errors import BitfoldError
from bitfold.formats import uniform
from bitfold.formats.grid import round_to_codes
from bitfold.formats.scheme import Scheme, Search
from bitfold.models.describe import describe
from bitfold.models.graph import block_layers, matrix_of, sample_logits
from bitfold.solve import guided, solve
from bitfold.solve.budget import allot
from bitfold.solve.curvature import measure_curvature
from bitfold.solve.gptq import compensate, factorize
from bitfold.transforms.equalize import Equalization, find_folds
from tests.tiny import FAMILIES, VOCABULARY, corpus, make_model, make_tokenizer

CPU = torch.device("cpu")
GUIDED = {"train.method": "none", "ptq.method": "guided"}


def moments(width):
    samples = torch.randn(200, 4) @ torch.randn(4, width) + 0.5 * torch.randn(200, width)
    return samples.T @ samples


def curvatures_of(model, batches=1):
    tokens = torch.randint(VOCABULARY, (batches, 8, 32), generator=torch.Generator().manual_seed(0))
    keys = ["input_ids", *["decoder_input_ids"] * model.config.is_encoder_decoder]
    inputs = [dict.fromkeys(keys, batch) for batch in tokens]
    model.requires_grad_(False)
    return measure_curvature(
        model, describe(model, make_tokenizer()).layers, inputs, CPU, 0, True
    ), inputs


def test_variances_are_those_of_each_column_given_the_later_ones():
    torch.manual_seed(0)
    hessian = moments(12)
    feedback = factorize(hessian, 0.0)
    for place, column in enumerate(feedback.order):
        rest = feedback.order[place:]
        expected = 1 / hessian[rest][:, rest].double().inverse()[0, 0]
        assert float(feedback.variances[column]) == pytest.approx(float(expected), rel=1e-3)


@pytest.mark.parametrize("scheme", [Scheme(4, 8), Scheme(3, None, False)])
def test_each_band_aims_at_the_best_point_given_the_bands_before(scheme, monkeypatch):
    torch.manual_seed(0)
    weight, inputs, outputs = torch.randn(24, 16), moments(16), moments(24)
    feedback, targets = factorize(inputs, 0.01), []

    def choose(rows, *_):
        targets.append(rows)
        return uniform.lp_search(rows, scheme, 2)

    monkeypatch.setattr(guided, "fit", choose)
    grid, positions = guided.compensate_both_ways(weight, scheme, Search(), feedback, outputs)
    error = grid.decode(round_to_codes(positions, scheme)) - weight
    costs = outputs.diagonal()
    damped = outputs + (guided.OUTPUT_DAMPING * (costs + costs.mean())).diag()
    order = (costs * weight.square().mean(1)).argsort(descending=True)
    for band, target in enumerate(targets):
        done, free = order[: 4 * band], order[4 * band :]
        best = weight[free] - damped[free][:, free].inverse() @ damped[free][:, done] @ error[done]
        torch.testing.assert_close(target, best[:4], atol=1e-4, rtol=1e-4)

    plain = uniform.lp_search(weight, scheme, 2)
    other = (
        plain.decode(round_to_codes(compensate([weight], [plain], feedback)[0], scheme)) - weight
    )
    ours, gptq = ((outputs @ e @ inputs @ e.T).trace() for e in (error, other))
    assert ours < 0.9 * gptq


def test_curvature_predicts_the_kl_of_small_errors():
    model = make_model()
    curvatures, inputs = curvatures_of(model, batches=4)
    tokens = torch.cat([batch["input_ids"] for batch in inputs])
    before = model(tokens).logits.double().log_softmax(-1)
    assert [len(curvature.heights) for curvature in curvatures] == [3, 1, 2, 1] * 2
    for curvature in curvatures:
        # Not keys or values: they reach many tokens at once, and the form takes each alone.
        name = next(iter(curvature.heights))
        matrix = matrix_of(model.get_submodule(name))
        kept, noise = matrix.clone(), 1e-3 * torch.randn_like(matrix)
        matrix += noise
        after = model(tokens).logits.double().log_softmax(-1)
        matrix.copy_(kept)
        measured = (before.exp() * (before - after)).sum()
        predicted = 0.5 * curvature.costs[curvature.rows(name)] @ (noise @ curvature.inputs * noise)
        assert 0.7 < predicted.sum() / measured < 1.4, name


@pytest.mark.parametrize(
    ("family", "folded"),
    [("llama", 14), ("qwen2", 14), ("gemma2", 14), ("gpt2", 6), ("gpt_neox", 4), ("t5", 28)],
)
def test_equalizing_leaves_the_function_as_it_was(family, folded):
    model = make_model(family)
    curvatures, _ = curvatures_of(model)
    layers, before = block_layers(model), sample_logits(model)
    for curvature in curvatures:
        guided.damp(curvature, 0.01)
    found, groups = Equalization({}, {}, {}), {tuple(c.heights): c for c in curvatures}
    for names, fold in find_folds(model, list(groups), layers).items():
        weight = torch.cat([matrix_of(layers[name]) for name in names])
        found.add(model, names, fold, guided.best_gains(groups[names], fold, weight), torch.float32)
    assert len(found.columns) == folded
    for name, layer in layers.items():
        matrix_of(layer).copy_(found.apply(name, matrix_of(layer)))
    assert not torch.allclose(sample_logits(model), before, atol=1e-3)
    load_named(model, found.floats)
    torch.testing.assert_close(sample_logits(model), before, atol=2e-4, rtol=1e-4)


def test_guided_beats_gptq_at_the_same_size_and_training_starts_from_it(project):
    def result(changes):
        project.run({"calibrate.samples": 64} | changes, "export")
        return project.metrics("perplexity")["kl"], project.metrics("export")

    plain, ours = result({"train.method": "none"}), result(GUIDED)
    assert ours[0] < 0.95 * plain[0]
    assert ours[1]["compressed_tensors"]["max_weight_error"] == 0
    errors = [entry.error for entry in read_manifest(project.artifact("ptq")).layers.values()]
    size = project.metrics("ptq")["bytes"]
    assert result({"calibrate.init": "guided", "train.steps": 0})[0] == ours[0]
    assert [e.error for e in read_manifest(project.artifact("fuse")).layers.values()] == errors
    assert max(errors) < 0.2
    assert project.run({"train.method": "none"}, "ptq").metrics("ptq")["bytes"] == size


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {"quant": {"symmetric": False, "layers": [{"match": "c_attn", "bits": 16}]}}),
        ("t5", {"quant.group_size": "tensor", "quant.bits": 8}),
        ("qwen2", {"train.method": "lora", "quant.layers": [{"match": "head", "bits": 8}]}),
        ("llama", {"train.method": "qat", "quant": {"act_bits": 8, "act_range": "static"}}),
    ],
)
def test_guided_goes_with_other_settings(new_project, family, changes):
    settings = GUIDED | {"calibrate.init": "guided", "export.formats": ["bitfold"]} | changes
    project = new_project(family).run(settings, "export")
    assert project.metrics("export")["bitfold"]["max_weight_error"] == 0
    assert project.metrics("perplexity")["top1_agreement"] > 0.4


def test_guided_goes_on_after_an_interruption(new_project, monkeypatch):
    settings = GUIDED | {"quant.target_bits": 3.5}
    whole = new_project(name="whole").run(settings, "ptq")
    calls, project = [], new_project()

    def dying(*args):
        calls.append(list(args[0]))
        if len(calls) == 5:
            raise KeyboardInterrupt
        return guided.guided(*args)

    monkeypatch.setattr(solve, "guided", dying)
    with pytest.raises(KeyboardInterrupt):
        project.run(settings, "ptq")
    project.run(settings, "ptq")
    assert calls.count(calls[0]) == 1
    assert read_manifest(project.artifact("ptq")) == read_manifest(whole.artifact("ptq"))


def test_the_guided_solver_draws_by_the_seed():
    def weights(seed):
        params = nested(GUIDED | {"seed": seed, "data.seq_len": 32, "calibrate.samples": 4})
        final = prepare(make_model(), make_tokenizer(), corpus(), params).fuse()
        return final.model.model.layers[0].mlp.up_proj.weight

    assert weights(1).equal(weights(1))
    assert not weights(1).equal(weights(0))


@pytest.mark.parametrize("solver", ["guided", "gptq"])
@pytest.mark.parametrize("rules", [[], [{"match": "tower", "bits": 16}]], ids=["plain", "rule"])
def test_a_block_that_text_never_calls_is_left_alone_and_named(solver, rules, capsys):
    model = make_model()
    model.tower = torch.nn.ModuleList([torch.nn.Sequential(torch.nn.Linear(64, 64))])
    before = model.tower[0][0].weight.clone()
    params = {"calibrate.init": solver, "data.seq_len": 32, "quant.layers": rules}
    run = prepare(model, make_tokenizer(), corpus(), nested(params))
    assert "text never reaches tower.0" in capsys.readouterr().err
    assert run.model.tower[0][0].weight.equal(before)
    assert sum(name.endswith(".matrix") for name, _ in run.model.named_modules()) == 14


def test_a_vision_tower_stays_as_it_was_through_the_pipeline(project, tmp_path, capsys):
    text = FAMILIES["gemma"][1] | {"sliding_window": 8}
    tower = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    tower |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = Gemma3Config(text_config=text, vision_config=tower, mm_tokens_per_image=4)
    source = Gemma3ForConditionalGeneration(config)
    source.save_pretrained(tmp_path / "model")
    make_tokenizer().save_pretrained(tmp_path / "model")
    project.run({"model.name": str(tmp_path / "model"), "calibrate.init": "guided"}, "export")
    assert re.search(r"text never reaches \S*vision_tower", capsys.readouterr().err)
    assert project.metrics("calibrate")["layers"] == 14
    assert project.metrics("export")["compressed_tensors"]["max_weight_error"] == 0


@pytest.mark.parametrize("seed", range(5))
def test_allotting_equal_layers_is_optimal(seed):
    torch.manual_seed(seed)
    found = dict(zip("abcd", (3 * torch.randn(4)).exp().tolist(), strict=True))

    def loss(widths):
        return sum(value / 4**bits for value, bits in zip(found.values(), widths, strict=True))

    widths = allot(found, dict.fromkeys(found, 10), 145).values()
    choices = (own for own in itertools.product(range(2, 7), repeat=4) if sum(own) <= 14)
    assert sum(widths) == 14
    assert loss(widths) == pytest.approx(min(map(loss, choices)))


def test_a_budget_is_kept_and_beats_the_uniform_widths_beside_it(project, tmp_path):
    def kl(**quant):
        settings = {"train.method": "none", "quant": quant, "calibrate.samples": 32}
        return project.run(settings, "perplexity").metrics("perplexity")["kl"]

    assert kl(bits=3) * kl(bits=4) > kl(target_bits=3.5) ** 2
    settings = {"quant": {"target_bits": 3.5, "layers": [{"match": "0.*.k_proj", "bits": 8}]}}
    sizes = project.run(settings, "export").metrics("ptq")
    assert 3.4 < sizes["bits_per_weight"] - 16 / 32 <= 3.5
    assert sizes["layers_by_bits"]["8"] == 1
    assert project.metrics("export")["compressed_tensors"]["max_weight_error"] == 0

    earlier = {"train.start_from": str(project.artifact("").rename(tmp_path / "earlier"))}
    project.run(settings | earlier, "resolve")
    with pytest.raises(BitfoldError, match="another quant"):
        project.run(settings | earlier | {"quant.target_bits": 3.0}, "resolve")


@pytest.mark.parametrize(
    ("family", "quant", "message"),
    [
        ("llama", {"target_bits": 7}, "less than or equal to 6"),
        ("llama", {"layers": [{"match": "mlp", "bits": 8}]}, "at least 6.000"),
        ("llama", {"layers": [{"match": "*_proj", "bits": 3}]}, "nothing to allot"),
        ("llama", {"layers": [{"match": "head", "group_size": None}]}, "needs its own bits"),
        ("gpt2", {}, "packs only one width"),
    ],
)
def test_a_budget_that_cannot_be_kept_is_refused(new_project, family, quant, message):
    with pytest.raises(BitfoldError, match=message):
        new_project(family).run({"quant": {"target_bits": 3.5} | quant}, "resolve")

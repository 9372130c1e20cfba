"""The guided solver, against dense algebra and autograd."""

import pytest
import torch

from bitfold import prepare
from bitfold.checkpoint.changes import Changes
from bitfold.checkpoint.manifest import layer_entries, read_manifest
from bitfold.checkpoint.tensors import load_named
from bitfold.config.reading import nested
from bitfold.core import guided, rounder
from bitfold.core.curvature import probe_gradient
from bitfold.core.equalize import Equalization, best_gains
from bitfold.core.folds import find_folds
from bitfold.core.gptq import compensate, factorize
from bitfold.formats import uniform
from bitfold.formats.grid import round_to_codes
from bitfold.formats.scheme import Scheme, Search
from bitfold.models.experts import split_experts
from bitfold.models.graph import block_layers, matrix_of, sample_logits
from bitfold.models.head import Head
from tests.running import NO_STEP
from tests.solving import curvatures_of, kl_after, moments, quantized
from tests.tiny import corpus, make_model, make_tokenizer

GUIDED = {"train.method": "none", "ptq.method": "guided"}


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
    weight, inputs, outputs = torch.randn(32, 16), moments(16), moments(32)
    feedback, targets = factorize(inputs, 0.01), []

    def choose(rows, *_):
        targets.append(rows)
        return uniform.lp_search(rows, scheme, 2)

    monkeypatch.setattr(rounder, "fit", choose)
    by_column = rounder.Rounder(inputs, 0.01, Search(), guided=True)
    costs = outputs.diagonal()
    damped = outputs + (0.6 * (costs + costs.mean())).diag()
    grid, positions = guided.guided({"w": weight}, {"w": scheme}, by_column, [damped])["w"]
    error = grid.decode(round_to_codes(positions, scheme)) - weight
    order = (damped.diagonal() * weight.square().mean(1)).argsort(descending=True)
    assert (len(targets), sum(map(len, targets))) == (guided.BANDS, 32)
    for band, target in enumerate(targets):
        done, free = order.tensor_split([sum(map(len, targets[:band]))])
        best = weight[free] - damped[free][:, free].inverse() @ damped[free][:, done] @ error[done]
        torch.testing.assert_close(target, best[: len(target)], atol=1e-4, rtol=1e-4)

    plain = uniform.lp_search(weight, scheme, 2)
    other = (
        plain.decode(round_to_codes(compensate([weight], [plain], feedback)[0], scheme)) - weight
    )
    ours, gptq = ((outputs @ e @ inputs @ e.T).trace() for e in (error, other))
    assert ours < 0.9 * gptq


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5", "qwen3_5", "gemma4_text"])
def test_block_by_block_the_moments_are_those_of_one_backward_pass(family, monkeypatch):
    def of_token_5(hidden, head, *_):
        hidden = hidden.detach().requires_grad_()
        return torch.autograd.grad(-head(hidden).log_softmax(-1)[..., 5].sum(), hidden)[0]

    monkeypatch.setattr("bitfold.core.backward.probe_gradient", of_token_5)
    model, calls = make_model(family), {}
    curvatures, (batch,) = curvatures_of(model)
    for name, layer in block_layers(model).items():
        layer.register_forward_hook(
            lambda _, args, output, name=name: calls.update(
                {name: (args[0], output.requires_grad_())}
            )
        )
    loss = -model(**batch, use_cache=False).logits.log_softmax(-1)[..., 5].sum()
    grads = dict(
        zip(calls, torch.autograd.grad(loss, [own for _, own in calls.values()]), strict=True)
    )
    assert {name for own in curvatures for name in own.heights} == calls.keys()
    for curvature in curvatures:
        inputs = calls[next(iter(curvature.heights))][0].detach().flatten(0, -2)
        squares = torch.cat([grads[name].flatten(0, -2) for name in curvature.heights], 1).square()
        expected = inputs.T * squares.sum(1) @ inputs
        sizes = expected.diagonal()
        costs = (inputs.square() / (sizes + sizes.median())).sum(1) @ squares
        costs, expected = costs * expected.trace() / costs.sum(), expected / expected.trace()
        assert (curvature.costs - costs).norm() < 1e-3 * costs.norm()
        assert (curvature.inputs - expected).norm() < 1e-3 * expected.norm()


def test_the_probes_covariance_is_the_fisher_matrix_and_tokens_are_uncorrelated():
    logits, generator = (
        torch.tensor([2.0, 1.0, 0.0, 0.5, -1.0, -3.0]),
        torch.Generator().manual_seed(0),
    )
    head, hidden, p = Head(torch.eye(6), None, 1.0, None), logits.expand(40, -1), logits.softmax(0)
    probes = torch.cat([probe_gradient(hidden, head, generator, None) for _ in range(400)])
    torch.testing.assert_close(
        probes.T @ probes / len(probes), p.diag() - p.outer(p), atol=6e-3, rtol=0
    )
    # Two tokens share their signs once in a vocabulary's size.
    assert (probes[1:].T @ probes[:-1]).abs().max() / len(probes) < 0.3 * (p * (1 - p)).max()


def test_with_little_text_damping_by_the_evidence_beats_a_constant():
    by_evidence, constant = (kl_after({"calibrate.damping": d}, samples=3) for d in (None, 0.02))
    assert by_evidence < 0.95 * constant


def test_each_expert_is_damped_by_its_own_tokens():
    curvatures, _ = curvatures_of(split_experts(make_model("mixtral")))
    tokens = {next(iter(c.heights)): c.tokens for c in curvatures}
    assert {count for name, count in tokens.items() if "experts" not in name} == {256}
    experts = [count for name, count in tokens.items() if "experts" in name]
    assert len(set(experts)) > 2 and max(experts) < 256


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
    ("family", "part"),
    [
        ("llama", "embeddings"),
        ("gemma", "embeddings"),
        ("t5", "embeddings"),
        ("qwen2", "embeddings"),
        ("qwen2", "head"),
    ],
)
def test_curvature_predicts_the_kl_of_errors_in_the_embeddings_and_the_head(family, part):
    model = make_model(family)
    (curvature,), inputs = curvatures_of(model, 8, part)
    batch = {key: torch.cat([own[key] for own in inputs]) for key in inputs[0]}
    matrix = matrix_of(model.get_submodule(*curvature.heights))
    before, kept = model(**batch).logits.double().log_softmax(-1), matrix.clone()
    predicted = measured = 0
    for _ in range(8):
        noise = 1e-3 * torch.randn_like(matrix)
        matrix.copy_(kept + noise)
        measured += (before.exp() * (before - model(**batch).logits.double().log_softmax(-1))).sum()
        predicted += 0.5 * (curvature.costs @ (noise @ curvature.inputs * noise)).sum()
    assert 0.7 < predicted / measured < 1.4


def test_statistics_in_bfloat16_are_those_in_float32(monkeypatch):
    monkeypatch.setattr("bitfold.core.measure.has_bfloat16", lambda _: True)
    both = (curvatures_of(make_model(), 2, use_bfloat16=asked)[0] for asked in (False, True))
    for expected, found in zip(*both, strict=True):
        assert 0 < (found.inputs - expected.inputs).norm() < 0.05 * expected.inputs.norm()
        (ours,), (exact,) = found.outputs, expected.outputs
        assert 0 < (ours - exact).norm() < 0.15 * exact.norm()


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_the_embeddings_and_the_head_are_solved(family):
    def kl(solver):
        quant = {"bits": 16, "layers": [{"match": "head", "type": "Q4_0"}]}
        return kl_after({"quant": quant, "ptq.method": solver}, family)

    assert kl("guided") < 0.9 * kl("rtn")
    if family == "qwen2":  # Plain GPTQ knows tied embeddings only as the head.
        assert kl("gptq") < 0.9 * kl("rtn")


def test_training_meets_the_embeddings_as_they_will_ship(project):
    def start(rules):
        changes = {"calibrate.init": "guided", "quant": {"bits": 8, "layers": rules}}
        project.run(changes | {"export.formats": ["bitfold"]}, "perplexity")
        return project.metrics("train")["initial_loss"]

    assert start([]) < 0.01 * start([{"match": "embeddings", "bits": 3}])
    assert (project.metrics("calibrate")["layers"], project.metrics("ptq")["layers"]) == (15, 0)
    assert 0.5 < project.metrics("train")["loss"] / project.metrics("perplexity")["kl"] < 2


@pytest.mark.parametrize(
    ("family", "folded"),
    [("llama", 14), ("qwen2", 14), ("gemma2", 14), ("gpt2", 6), ("gpt_neox", 4), ("t5", 28)],
)
def test_equalizing_leaves_the_function_as_it_was(family, folded):
    model = make_model(family)
    curvatures, _ = curvatures_of(model)
    layers, before = block_layers(model), sample_logits(model)
    for curvature in curvatures:
        curvature.inputs.diagonal().mul_(1.05)
    found, groups = Equalization(), {tuple(c.heights): c for c in curvatures}
    for names, fold in find_folds(model, list(groups), layers).items():
        weight = torch.cat([matrix_of(layers[name]) for name in names])
        found.add(model, names, fold, best_gains(groups[names], fold, weight), torch.float32)
    assert len(found.columns) == folded
    for name, layer in layers.items():
        matrix_of(layer).copy_(found.apply(name, matrix_of(layer)))
    assert not torch.allclose(sample_logits(model), before, atol=1e-3)
    load_named(model, found.floats)
    torch.testing.assert_close(sample_logits(model), before, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("quant", "lead"), [({}, 0.95), ({"type": "IQ4_NL"}, 1), ({"type": "NVFP4"}, 1)], ids=str
)
def test_each_solver_beats_the_one_before(quant, lead):
    ours, gptq, nearest = (
        kl_after({"quant": quant, "ptq.method": solver}) for solver in ("guided", "gptq", "rtn")
    )
    assert ours < lead * gptq < lead * nearest


def test_more_bits_beat_fewer():
    def kl(bits, solver):
        return kl_after({"quant.bits": bits, "ptq.method": solver}, samples=8)

    assert kl(8, "rtn") < kl(4, "gptq") and kl(4, "rtn") < kl(2, "gptq")


@pytest.mark.parametrize("solver", ["gptq", "guided"])
def test_training_starts_from_exactly_what_ptq_gives_in_the_same_bytes(project, solver):
    def result(changes):
        folder = project.run(changes, "ptq").artifact("ptq")
        digests = {name: weight.digest() for name, weight in Changes.read(folder).layers.items()}
        errors = [entry.error for entry in layer_entries(folder).values()]
        return digests, errors, project.metrics("ptq")["bytes"]

    untrained = result({"train.method": "none", "ptq.method": solver})
    assert result({"calibrate.init": solver} | NO_STEP) == untrained
    assert read_manifest(project.artifact("fuse")).layers.keys() == untrained[0].keys()
    assert max(untrained[1]) < 0.2
    assert result({"train.method": "none", "ptq.method": "rtn"})[2] == untrained[2]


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


def test_the_guided_solver_draws_by_the_seed():
    def weights(seed):
        return quantized({"seed": seed})[0].model.layers[0].mlp.up_proj.weight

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

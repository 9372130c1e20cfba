"""Drift correction, against dense algebra on whole forward passes."""

from copy import deepcopy

import pytest
import torch

from bitfold.config.layout import input_groups
from bitfold.core import drift
from bitfold.errors import BitfoldError
from bitfold.models.describe import describe
from bitfold.models.graph import block_layers, matrix_of, sample_inputs, trace_calls
from bitfold.models.residual import residual_gains
from bitfold.models.stream import BlockStream
from bitfold.store import Store
from tests.solving import CPU, kl_after, plan_of, quantized
from tests.tiny import VOCABULARY, make_model, make_tokenizer

LOW = {"quant.bits": 2}


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama", {"o_proj": 1, "down_proj": 1}),
        ("granite", {"o_proj": 0.6, "down_proj": 0.6}),
        ("gpt_neox", {"dense": 1, "dense_4h_to_h": 1}),
        ("gemma2", {}),
    ],
)
def test_the_layers_that_add_to_the_residual_stream_are_found(family, expected):
    model = make_model(family).requires_grad_(False)
    name = describe(model, make_tokenizer()).block_groups[1][0]
    block = model.get_submodule(name)
    args, kwargs = trace_calls(model, {name: block})[0][name]
    gains = residual_gains(block, lambda: block(*args, **kwargs))
    assert {n.split(".")[-1]: gains[m] for n, m in block.named_modules() if m in gains} == expected


def seen_by(model, layer, after, batches):
    """A layer's inputs, and those of the norm that reads the residual stream `after` it."""
    inputs, signals = [], []
    hooks = [
        model.get_submodule(name).register_forward_pre_hook(lambda _, a, to=to: to.append(a[0]))
        for name, to in ((layer, inputs), (after or layer, signals))
    ]
    for batch in batches:
        model(**batch, use_cache=False)
    for hook in hooks:
        hook.remove()
    return inputs, signals


@pytest.mark.parametrize("room", [0, 1 << 30])
def test_each_correction_is_the_ridge_regression_from_the_rounded_model(
    room, monkeypatch, tmp_path
):
    monkeypatch.setattr(drift, "MOST_CACHED_OUTPUTS", room)
    monkeypatch.setattr(drift, "LARGEST_DRIFT", 1e9)
    model = make_model("granite").requires_grad_(False)
    original, rounded, done = deepcopy(model), deepcopy(model), {}
    layout, tokens = describe(model, make_tokenizer()), torch.randint(VOCABULARY, (2, 8, 32))
    stream = BlockStream(model, layout.block_groups, [{"input_ids": row} for row in tokens], CPU)
    settings = plan_of({"calibrate.damping": 0}).ptq.rounding.solver
    run = drift.DriftPass(model, stream, settings, 0, False, Store(tmp_path))
    streams = run.start
    readers = {  # of the residual stream, after each layer that adds to it
        "model.layers.0.self_attn.o_proj": "model.layers.0.post_attention_layernorm",
        "model.layers.0.mlp.down_proj": "model.layers.1.input_layernorm",
        "model.layers.1.self_attn.o_proj": "model.layers.1.post_attention_layernorm",
        "model.layers.1.mlp.down_proj": "model.norm",
    }

    def check_and_round(names, correction):
        after, weight = readers.get(names[0]), matrix_of(model.get_submodule(names[0]))
        inputs, found = seen_by(rounded, names[0], after, run.stream.batches)
        wanted = seen_by(original, names[0], after, run.stream.batches)[1]
        x, found, wanted = (
            torch.cat([t.flatten(0, 1) for t in batches]).double()
            for batches in (inputs, found, wanted)
        )
        missed = (wanted - found) / 0.6 if after else (wanted - found) @ weight.double().T
        sizes = sum(batch[:, 1:].square().sum((0, 1)) for batch in inputs)
        ridge = (sizes + sizes.median()) / 2 * drift.RIDGE * (x.shape[1] / len(x)) ** 0.5
        shift = torch.linalg.solve(x.T @ x + ridge.diag(), x.T @ missed).T
        assert (correction.apply(weight) - weight - shift).norm() <= 2e-3 * shift.norm() + 1e-6
        assert (correction.hessian - x.T @ x).norm() < 1e-3 * correction.hessian.norm()
        for name in names:
            matrix = matrix_of(rounded.get_submodule(name))
            done[name] = matrix.copy_((8 * matrix).round() / 8)
        return {name: done[name] for name in names}

    for position, (block,) in enumerate(layout.block_groups):
        groups = input_groups({n: t for n, t in layout.layers.items() if t.block == block})
        inputs, streams = streams, []
        run.through(position, groups[::-1], inputs, streams.append, check_and_round)
    assert done.keys() == block_layers(model).keys()
    inputs = sample_inputs(model)
    assert model(**inputs).logits.equal(original(**inputs).logits)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "t5"])
def test_correcting_drift_lowers_the_kl_at_2_bits(family):
    def kl(asked):
        return kl_after(LOW | {"calibrate.drift": asked}, family, samples=128)

    assert kl("auto") < 0.97 * kl(False)


@pytest.mark.parametrize(
    ("changes", "corrected"),
    [
        ({"quant.bits": 4}, False),
        ({"quant.bits": 4, "calibrate.drift": True}, True),
        ({"quant.target_bits": 3.0}, True),
        ({"quant.type": "Q4_0", "quant.layers": [{"match": "mlp", "bits": 2}]}, True),
    ],
    ids=str,
)
def test_the_mean_bits_decide(changes, corrected):
    assert quantized(LOW | changes)[2]["drift_corrected_layers"] == 14 * corrected


def test_experts_are_refused_only_if_it_is_asked_for():
    assert quantized(LOW, "mixtral")[2]["drift_corrected_layers"] == 0
    with pytest.raises(BitfoldError, match=r"calibrate.drift.*experts"):
        plan_of(LOW | {"calibrate.drift": True}, "mixtral")


@pytest.mark.parametrize("seed", range(3))
def test_huge_first_tokens_get_the_same_correction_in_16_bits(seed):
    """SmolLM2's and Granite's down projections meet such tokens."""
    torch.manual_seed(seed)
    settings = plan_of({}).ptq.rounding.solver
    huge = torch.zeros(64).index_put_((torch.arange(0, 64, 8),), 2000 * torch.randn(8))
    batches = [torch.randn(4, 128, 64), torch.randn(4, 128, 64), torch.randn(32, 1, 64)]
    for inputs in batches:
        inputs[:, 0] += huge * (1 + torch.rand(len(inputs), 1))
    cause = torch.randn(64, 64) / 8
    found = []
    for dtype in torch.float32, torch.bfloat16:
        sums = drift._Regression(batches[0], batches[0])
        for inputs in batches:
            sums.add(inputs.bfloat16().to(dtype), inputs @ cause)
        found.append(sums.correction(None, settings).shift)
    assert (found[1] - found[0]).norm() < 0.01 * found[0].norm()


def test_the_openings_drift_is_limited_by_that_of_the_text():
    """To fit each opening's huge drift, Granite's layers would triple their weights."""
    torch.manual_seed(0)
    text, openings = torch.randn(8, 512, 64), torch.randn(128, 1, 64)
    sums = drift._Regression(text, text)
    sums.add(text, 0.1 * torch.randn_like(text))
    sums.add(openings, 100 * torch.randn_like(openings))
    shift = sums.correction(1.0, plan_of({}).ptq.rounding.solver).shift
    assert (text @ shift.T).square().mean().sqrt() < 0.03

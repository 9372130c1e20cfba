"""The one rule for learning rates, in docs/methods.md."""

import pytest

from bitfold import prepare
from bitfold.config.reading import nested
from bitfold.train.lr import choose_rates
from tests.tiny import corpus, make_model, make_tokenizer

NORM = "model.layers.1.input_layernorm.weight"
SCALE = "model.layers.0.mlp.up_proj.matrix.scales.learned"


def rates(model, **settings):
    params = {"data.seq_len": 32, "quant.group_size": 32, "calibrate.init": "rtn"}
    run = prepare(model, make_tokenizer(), corpus(), nested(params | settings))
    found = {p: group["lr"] for group in run.parameter_groups() for p in group["params"]}
    return {name: found[p] for name, p in run.model.named_parameters() if p in found}


@pytest.mark.parametrize("family", ["llama", "gemma"])
@pytest.mark.parametrize(
    ("train", "scale", "norm"),
    [
        ({"method": "scales"}, 2.5e-3, 2.5e-3),
        ({"method": "scales", "lr": 0.02}, 0.02, 0.02),
        ({"method": "scales", "scale_lr": 0.03}, 0.03, 0.03),
        ({"method": "lr_qat", "lr": 0.5, "scale_lr": 0.03}, 0.03, 0.03),
        ({"method": "scales", "lr": 0.02, "also_lr": 7e-4}, 0.02, 7e-4),
        ({"method": "qat", "lr": 0.02}, 2.5e-3, 0.02),
        ({"method": "qat"}, 2.5e-3, 1e-4),
    ],
    ids=str,
)
def test_norms_whose_gain_is_1_take_the_stated_rate(family, train, scale, norm):
    found = rates(make_model(family), train=train | {"also": ["norms"]})
    assert (found[SCALE], found[NORM]) == pytest.approx((scale, norm), rel=0.05)


def test_norms_beside_scales_move_by_the_same_share_however_small():
    model = make_model()
    model.model.layers[0].input_layernorm.weight.data /= 10
    found = rates(model, quant={"bits": 2}, train={"method": "scales", "also": ["norms"]})
    small = found[NORM.replace("layers.1", "layers.0")]
    assert (small, found[NORM], found[SCALE]) == pytest.approx((1e-3, 1e-2, 1e-2), rel=0.05)


def test_beside_linear_scales_the_share_is_their_rate_over_their_size():
    model = make_model()
    train = {"method": "scales", "scales": "linear", "lr": 1e-4, "also": ["norms"]}
    found = rates(model, train=train)
    share = 1e-4 / float(model.get_parameter(SCALE).detach().median())
    assert (found[SCALE], found[NORM]) == pytest.approx((1e-4, share), rel=0.1)


@pytest.mark.parametrize(("bits", "scale"), [(4, 6.25e-4), (3, 2.5e-3), (2, 5e-3)])
def test_a_guided_start_takes_lower_defaults(bits, scale):
    found = rates(
        make_model(),
        **{"calibrate.init": "guided", "quant.bits": bits},
        train={"method": "scales", "also": ["norms"]},
    )
    assert found[SCALE] == pytest.approx(scale)


@pytest.mark.parametrize(
    ("train", "adapter"),
    [({}, 3e-3), ({"loss": "ce"}, 1e-2), ({"loss": "ce", "lr": 0.05}, 0.05)],
    ids=str,
)
def test_lr_qat_takes_larger_steps_to_learn_a_task(project, monkeypatch, train, adapter):
    found = {}

    def noting(prepared):
        found.update(choose_rates(prepared))
        return found

    monkeypatch.setattr("bitfold.train.run.choose_rates", noting)
    settings = {"quant.bits": 3, "calibrate.init": "rtn", "train.method": "lr_qat"}
    project.run(settings | {"train": train}, "train")
    assert {rate for name, (rate, _) in found.items() if ".scales." not in name} == {adapter}

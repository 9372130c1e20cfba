"""The loop: what it keeps, what it survives, and that each of its parameters does something."""

import shutil

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from bitfold.errors import BitfoldError
from bitfold.files import hash_file
from tests.running import COIN, NO_STEP, curve, trained


@pytest.mark.parametrize(
    "method", ["lr_qat", "qat", "scales", "sparse_qat", "full", "lora", "qlora", "sparse"]
)
def test_each_methods_default_rate_lowers_the_validation_loss(project, method):
    project.run({"train": {"method": method, "steps": 24, "validate_every": 8}}, "train")
    assert project.metrics("train")["loss"] < project.metrics("train")["initial_loss"]
    assert list(curve(project, "validation")) == [0, 8, 16, 24]


@pytest.mark.parametrize(
    ("steps", "validated"), [(6, [0, 6]), (8, [0, 6, 8]), (21, [0, 7, 14, 21])]
)
def test_a_short_run_validates_less_often(project, steps, validated):
    project.run({"train": {"steps": steps, "validate_every": None}}, "train")
    assert list(curve(project, "validation")) == validated


def test_training_that_only_harms_leaves_the_start(project):
    start = trained(project, NO_STEP)
    torch.testing.assert_close(trained(project, {"train.lr": 5.0}), start, atol=0, rtol=0)
    assert project.metrics("train")["best_step"] == 0
    assert curve(project, "validation")[4] > project.metrics("train")["loss"]


def test_accumulation_equals_the_same_batch_of_unequal_rows(project, keep_last_state):
    # One step takes every row, so both runs see the same ones.
    base = COIN | {
        "data.validation": "builtin:coin-flip",
        "train.method": "sparse",
        "train.steps": 2,
    }
    whole = trained(project, base | {"train.batch_size": 24})
    losses = curve(project, "train")
    parts = trained(project, base | {"train.batch_size": 5, "train.grad_accum": 5})
    assert curve(project, "train") == pytest.approx(losses, rel=1e-5)
    torch.testing.assert_close(parts, whole, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        {"train.gradient_checkpointing": True},
        {"train.teacher": "live"},
        {"train.offload_optimizer": True},
    ],
    ids=str,
)
def test_memory_settings_leave_the_result_alone(project, keep_last_state, change):
    expected = curve(project.run(until="train"), "train")
    assert curve(project.run(change, "train"), "train") == pytest.approx(expected, rel=1e-4)


@pytest.mark.skipif(torch.cuda.is_available(), reason="is about the CPU")
@pytest.mark.parametrize(
    ("capable", "largest_kl", "expected"),
    [(False, 1.0, "float32"), (True, 1.0, "bfloat16"), (True, 1e-9, "float32")],
)
def test_auto_is_bfloat16_if_the_cpu_has_it_and_the_model_bears_it(
    project, monkeypatch, capsys, capable, largest_kl, expected
):
    monkeypatch.setattr("bitfold.train.precision.has_bfloat16", lambda _: capable)
    monkeypatch.setattr("bitfold.models.precision.LARGEST_KL", largest_kl)
    curves = {
        name: curve(project.run({"train.precision": name}, "train"), "train")
        for name in ("auto", "float32", "bfloat16")
    }
    assert curves["auto"] == curves[expected]
    assert curves["float32"] != curves["bfloat16"] == pytest.approx(curves["float32"], rel=0.1)
    assert ("so it trains in float32" in capsys.readouterr().err) == (largest_kl < 1)


def test_gradient_checkpointing_recomputes_the_blocks(project, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaMLP

    calls, forward = [], LlamaMLP.forward
    monkeypatch.setattr(
        LlamaMLP, "forward", lambda *args: calls.append(torch.is_grad_enabled()) or forward(*args)
    )
    project.run({"train.gradient_checkpointing": True}, "train")
    assert sum(calls) == 2 * 2 * 4  # twice a block a step


def each(section, *settings):
    return [{section: setting} for setting in settings]


EFFECTS = {
    "lr_qat": [
        {"seed": 1},
        *each("data", {"seq_len": 24}, {"validation_fraction": 0.3}, {"max_tokens": 640}),
        *each("quant", {"range": "lp"}, {"range": "lp", "range_p": 5}, {"grid": "midrise"}),
        *each("quant", {"range": "minmax"}, {"range": "minmax", "percentile": 90}, {"kv_bits": 4}),
        *each("calibrate", {"samples": 4}, {"init": "rtn"}, {"damping": 0.5}),
        *each("calibrate", {"storage": "integer"}, {"storage": "float32"}),
        *each("train", {"loss": "ce"}, {"rule": "sam"}, {"rule": "nso"}, {"grad_accum": 2}),
        *each("train", {"lr": 0.02}, {"rank": 4}, {"alpha": 8}, {"adapter_init": "kaiming"}),
        *each("train", {"scales": "linear"}, {"scale_lr": 0.02}, {"scale_decay": 0.5}),
        *each("train", {"schedule": "cosine"}, {"warmup": 0.5}, {"final_lr_fraction": 0.5}),
        *each("train", {"betas": [0.5, 0.5]}, {"weight_decay": 0.5}, {"clip": 1e-6}),
        *each("train", {"also": ["norms"]}, {"also": ["norms"], "also_lr": 0.01}),
        *each("train", {"precision": "bfloat16"}, {"eps": 1e-3}, {"centring": 0.1}),
    ],
    "lora": each("train", {"dropout": 0.5}, {"targets": ["mlp"]}, {"rule": "sam"}, {"rule": "nso"}),
    "sparse": [
        *each("calibrate", {"sparsity": 0.5}, {"block_size": 8}, {"partitions": 0}),
        *each("calibrate", {"importance": "random"}, {"importance": "magnitude"}),
        *each("train", {"rule": "sam"}, {"rule": "nso"}),
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("method", EFFECTS)
def test_each_parameter_changes_what_is_trained(project, keep_last_state, method):
    project.settings["train"] |= {"method": method, "lr": 0.03}
    results = {}
    for change in [{}, *EFFECTS[method]]:
        digest = hash_file(project.run(change, "train").artifact("train/tensors.safetensors"))
        assert digest not in results, f"{change} trains the same as {results.get(digest)}"
        results[digest] = change


def test_decay_spares_biases_and_norms(new_project, keep_last_state):
    project, one_step = new_project("qwen2"), {"train": {"method": "full", "steps": 1}}
    plain = trained(project, one_step)
    decayed = trained(project, one_step | {"train.weight_decay": 100.0})
    for key, tensor in plain.items():
        assert tensor.allclose(decayed[key], rtol=0, atol=1e-5) == (tensor.ndim == 1), key


@pytest.mark.parametrize("method", ["qat", "lora"])
def test_a_run_goes_on_from_an_earlier_result(project, tmp_path, method):
    first = {"train": {"method": method, "steps": 12}}
    state, before = trained(project, first), project.metrics("train")
    assert before["best_step"] > 0
    earlier = shutil.copytree(project.artifact(""), tmp_path / "earlier")
    again = trained(
        project,
        first | {"train.start_from": str(earlier), "train.steps": 0},
    )
    torch.testing.assert_close(again, state, atol=0, rtol=0)
    assert project.metrics("train")["initial_loss"] == before["loss"]
    if method == "qat":
        with pytest.raises(BitfoldError, match=r"samples is 2, but .* made with 8"):
            project.run(
                first | {"train.start_from": str(earlier), "calibrate.samples": 2}, "resolve"
            )
    with pytest.raises(BitfoldError, match=r"had another .*train\.method"):
        project.run({"train.start_from": str(earlier)}, "resolve")


def test_a_continued_run_reports_the_calibration_that_it_kept(project, tmp_path, capsys):
    project.run({"calibrate.init": "rtn", "train.adapter_init": "kaiming"}, "train")
    earlier = shutil.copytree(project.artifact(""), tmp_path / "earlier")
    project.run({"calibrate.init": "guided", "train.start_from": str(earlier)}, "export")
    assert "keeps a calibration with calibrate.init: rtn, not guided" in capsys.readouterr().err
    card = project.artifact("export/compressed-tensors/README.md").read_text()
    assert ('init="rtn"' in card, 'init="kaiming"' in card, "guided" in card) == (True, True, False)


def test_a_slow_run_is_saved_between_its_stated_checkpoints(project, monkeypatch):
    saved = []
    monkeypatch.setattr("bitfold.train.loop.SECONDS_BETWEEN_SAVES", -1)
    monkeypatch.setattr("bitfold.train.loop.SHARE_FOR_SAVING", 1e9)
    monkeypatch.setattr(
        "bitfold.train.loop.save_state", lambda _, s: saved.append(s["history"]["step"])
    )
    project.run(until="train")
    assert saved == [1, 2, 3, 4]


def test_training_stops_at_its_target(project):
    changes = {"train": {"method": "lora", "steps": 12, "validate_every": 2}}
    target = curve(project.run(changes, "train"), "validation")[4] + 1e-4
    assert project.run(changes | {"train.stop_at": target}, "train").metrics("train")["steps"] == 4


def test_the_best_state_can_be_chosen_by_answers(project, monkeypatch):
    scores = iter([0.1, 0.7, 0.3])
    monkeypatch.setattr(
        "bitfold.train.scoring.summarize", lambda graded: {"accuracy": next(scores)}
    )
    changes = {
        "train": {
            "method": "lora",
            "select_by": "accuracy",
            "validate_every": 2,
            "hessian_draws": 1,
        }
    }
    metrics = project.run(COIN | changes, "train").metrics("train")
    assert (metrics["best_step"], metrics["score"], metrics["initial_score"]) == (2, 0.7, 0.1)
    assert curve(project, "validation")[4] < metrics["loss"]
    assert metrics["hessian_trace"] != 0


def test_a_bit_sweep_after_lora_trains_once_and_masks_outlive_rates(project):
    project.run({"train.method": "lora"}, "ptq").run(
        {"train.method": "lora", "quant.bits": 3}, "ptq"
    )
    assert project.ran == ["resolve", "ptq"]
    project.run({"train.method": "sparse"}, "train").run(
        {"train.method": "sparse", "train.lr": 0.1}, "train"
    )
    assert project.ran == ["resolve", "train"]


def test_tensorboard_gets_curves_and_histograms_and_metrics_get_no_timings(project):
    project.run(
        {"train": {"tensorboard": True, "histograms": ["weights", "scales", "activations"]}},
        "train",
    )
    (run,) = project.artifact("tensorboard").iterdir()
    events = EventAccumulator(str(run)).Reload()
    logged = [event.value for event in events.Scalars("train/loss")]
    assert logged == pytest.approx(list(curve(project, "train").values()), rel=1e-4)
    assert {tag.split("/")[0] for tag in events.Tags()["histograms"]} == {
        "weights",
        "scales",
        "activations",
    }
    assert {"seconds", "tokens_per_second", "peak_memory_bytes"} <= project.timing("train").keys()
    assert not [key for key in project.metrics("train") if "second" in key or "timing" in key]

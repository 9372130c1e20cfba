"""The papers' recipes run, and the defaults that go by the start and the width."""

import shutil

import pytest
import torch

from benchmarks.project import ROOT
from bitfold.checkpoint.manifest import read_manifest
from bitfold.config.reading import flatten, read_yaml
from bitfold.errors import BitfoldError
from tests.solving import plan_of
from tests.tiny import make_model, save_model

# What a recipe says of its model, data and length.
SIZED = ("model.", "data.", "perplexity.", "lm_eval.", "answers.", "calibrate.block_size")
SIZED += tuple(f"train.{key}" for key in ("steps", "epochs", "grad_accum", "valid", "select_by"))


@pytest.mark.slow
@pytest.mark.usefixtures("keep_last_state")
@pytest.mark.parametrize("paper", ["lr-qat", "paretoq", "sylva", "cot", "nso"])
def test_a_papers_recipe_trains_with_its_own_optimizer(new_project, paper, monkeypatch, tmp_path):
    recipe, made = flatten(read_yaml(ROOT / f"recipes/{paper}-paper.yaml")), []
    settings = {key: value for key, value in recipe.items() if not key.startswith(SIZED)}
    if paper == "lr-qat":  # In float16, as its models are. Four steps move no bfloat16 scale.
        make_model().half().save_pretrained(save_model(tmp_path / "model"))
        settings |= {"quant.group_size": 32, "model.name": str(tmp_path / "model")}
    if paper == "cot":
        settings["data"] = dict.fromkeys(("train", "test"), "builtin:coin-flip") | {"seq_len": 160}

    def spying(*args, original=torch.optim.AdamW, **kwargs):
        made.append(original(*args, **kwargs))
        return made[-1]

    monkeypatch.setattr(torch.optim, "AdamW", spying)
    project = new_project("t5" if paper == "cot" else "llama").run(settings, "fuse")
    train, (optimizer,) = project.metrics("train"), made
    assert train["steps"] == 4
    assert 0 < abs(train["loss"] / train["initial_loss"] - 1) < 0.2
    expected = {"paretoq": (0.999, 1e-8), "sylva": (0.999, 1e-6)}.get(paper, (0.95, 1e-8))
    assert (optimizer.defaults["betas"][1], optimizer.defaults["eps"]) == expected


@pytest.mark.parametrize(
    ("changes", "steps", "centring"),
    [
        ({"quant.bits": 3, "train.method": "scales"}, 24, None),
        ({"quant.bits": 2, "train.method": "lr_qat"}, 48, 0.5),
        ({"quant.target_bits": 3}, 24, None),
        ({"quant.act_bits": 8}, 12, None),
        ({"train.rule": "sam"}, 12, 0.5),
        ({"train.method": "sparse_qat"}, 12, None),
        ({"train.loss": "ce", "train.steps": 2}, 2, None),
        ({"calibrate.init": "gptq"}, 12, None),
    ],
    ids=str,
)
def test_steps_and_centring_go_by_the_start_the_loss_and_the_bits(
    project, changes, steps, centring
):
    project.run(
        {"calibrate.init": "guided", "train.steps": None, "train.batch_size": 2} | changes, "train"
    )
    assert project.metrics("train")["steps"] == steps
    assert read_manifest(project.artifact("train")).train.centring == centring


@pytest.mark.parametrize(
    ("changes", "trains"),
    [
        ({}, False),
        ({"train": {"method": "scales", "also": ["norms"]}}, False),
        ({"train": {"method": "qat", "also": [], "steps": 0}}, False),
        ({"quant.bits": 3}, True),
        ({"train.lr": 0.1}, True),
        ({"train": {"steps": 0, "hessian_draws": 1}}, True),
        ({"train": {"steps": 0, "also": ["head"]}}, True),
    ],
    ids=str,
)
def test_a_method_that_takes_no_step_leaves_the_rounding_to_ptq(changes, trains):
    plan = plan_of({"train.method": "lr_qat", "ptq.method": "rtn"} | changes)
    assert (bool(plan.calibrate.start), plan.train.train.trains_anything) == (trains, trains)
    assert plan.calibrate.measurement.output_curvatures
    if not trains:
        assert plan.ptq.rounding.solver.method == "guided"
        assert plan.ptq.rounding.measurement == plan.calibrate.measurement


@pytest.mark.usefixtures("keep_last_state")
@pytest.mark.parametrize(("method", "lr"), [("lr_qat", 0.03), ("qat", 2e-3)])
def test_centring_keeps_the_start_and_holds_codes_back(project, method, lr):
    def run(centring):
        project.run({"train": {"method": method, "lr": lr, "centring": centring}}, "fuse")
        return project.metrics("train")["initial_loss"], project.metrics("fuse")["codes_moved"]

    (loss, free), (same, held) = run(0.0), run(0.5)
    assert loss == same
    assert 0 <= 10 * held < free < 0.5


@pytest.mark.usefixtures("keep_last_state")
def test_a_continued_run_keeps_its_centring(project, tmp_path):
    project.run({"train": {"lr": 0.2, "centring": 0.5}}, "fuse")
    moved, earlier = project.metrics("fuse")["codes_moved"], tmp_path / "earlier"
    shutil.copytree(project.workspace.artifacts, earlier)
    again = {"train.start_from": str(earlier), "train.steps": 0}
    assert project.run(again, "fuse").metrics("fuse")["codes_moved"] == moved > 0
    with pytest.raises(BitfoldError, match=r"another train\.centring"):
        project.run(again | {"train.centring": 0.0}, "resolve")

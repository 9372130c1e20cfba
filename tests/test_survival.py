"""Interruptions, damage and full disks: nothing is lost, and nothing is mislabelled."""

import errno
import os
import signal
from contextlib import chdir

import pytest
import torch
from huggingface_hub import ModelInfo

from bitfold.core import rounder
from bitfold.errors import BitfoldError
from bitfold.files import hash_file, read_json, write_json
from bitfold.models import hub
from bitfold.run.runner import run_stage
from bitfold.train import loop
from bitfold.train.objective import Objective
from tests.running import COIN, Killed, at_step, finish, start_train


def kill_at(monkeypatch, step):
    original = loop.Loop._step

    def dying(self, history, *args):
        if history.step + 1 == step:
            raise Killed
        original(self, history, *args)

    monkeypatch.setattr(loop.Loop, "_step", dying)


TWO_EPOCHS = COIN | {
    "train": {"epochs": 2, "checkpoint_every": 2, "validate_every": 3, "keep_epochs": True}
}


@pytest.mark.parametrize(
    "train",
    [{"method": "lora", "dropout": 0.3, "rule": "nso"}, {"method": "qat", "rule": "sam"}],
    ids=str,
)
def test_a_run_killed_in_its_second_epoch_ends_with_the_same_bytes(new_project, train, capsys):
    changes = TWO_EPOCHS | {f"train.{key}": value for key, value in train.items()}
    undisturbed, killed = new_project(name="a").run(changes, "train"), new_project(name="b")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        kill_at(patch, 10)
        killed.run(changes, "train")
    assert not killed.artifact("train").exists()
    killed.run(changes, "train")
    assert "resuming after step 8" in capsys.readouterr().err
    for file in (
        "train/tensors.safetensors",
        "train/epoch-1/tensors.safetensors",
        "../metrics/train_loss.csv",
    ):
        assert hash_file(killed.artifact(file)) == hash_file(undisturbed.artifact(file))
    assert killed.metrics("train")["best_step"] > 8
    assert not list(killed.run(changes, "fuse").folder.glob(".bitfold/resume/*/*"))


def test_other_parameters_never_resume_and_a_cut_checkpoint_is_named(project, capsys):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        kill_at(patch, 3)
        project.run({"train.checkpoint_every": 2}, "train")
    project.run({"train.checkpoint_every": 2, "train.lr": 1e-3}, "fuse")
    assert "resuming" not in capsys.readouterr().err
    (state,) = project.folder.glob(f".bitfold/resume/*/{loop.STATE}.zip")
    state.write_bytes(state.read_bytes()[:1000])
    assert project.run({"train.checkpoint_every": 2}, "train").metrics("train")["steps"] == 4
    assert "state.zip is damaged" in capsys.readouterr().err


def test_a_nan_loss_names_the_step_publishes_nothing_and_keeps_the_checkpoint(project, monkeypatch):
    summed, steps = Objective.summed, []

    def poisoned(self, selection):
        steps.append(torch.is_grad_enabled())
        return summed(self, selection) * (float("nan") if sum(steps) == 3 else 1)

    monkeypatch.setattr(Objective, "summed", poisoned)
    with pytest.raises(BitfoldError, match="the loss is nan at step 3"):
        project.run({"train.checkpoint_every": 1}, "train")
    assert not project.artifact("train").exists()
    assert not (project.folder / "metrics/train.json").exists()
    (state,) = project.folder.glob(f".bitfold/resume/*/{loop.STATE}.zip")
    assert loop.load_state(state.parent)["history"]["step"] == 2


DURING_A_WRITE = """
    import torch
    def dying(state, stream, original=torch.save):
        original(state, stream)
        if state["history"]["step"] == 12:
            stream.truncate(1000)
            os.kill(os.getpid(), signal.SIGKILL)
    torch.save = dying
"""


@pytest.mark.slow
def test_real_signals_and_a_kill_during_a_write_change_no_byte(new_project):
    changes = TWO_EPOCHS | {"train.method": "lora", "train.dropout": 0.3, "train.rule": "nso"}
    undisturbed = new_project(name="a").run(changes, "train")
    killed = new_project(name="b").run(changes, "calibrate")

    status, said = finish(start_train(killed, at_step(4, "os.kill(os.getpid(), signal.SIGINT)")))
    assert status == 1
    assert "train was interrupted" in said
    assert "Traceback" not in said
    status, said = finish(start_train(killed, at_step(9, "os.kill(os.getpid(), signal.SIGTERM)")))
    assert (status, "resuming after step 2" in said) == (-signal.SIGTERM, True)
    status, said = finish(start_train(killed, DURING_A_WRITE))
    assert (status, "resuming after step 8" in said) == (-signal.SIGKILL, True)

    killed.run(changes, "train")
    assert killed.metrics("train") == undisturbed.metrics("train")
    file = "train/tensors.safetensors"
    assert hash_file(killed.artifact(file)) == hash_file(undisturbed.artifact(file))
    ours, theirs = (last_state(project) for project in (killed, undisturbed))
    torch.testing.assert_close(ours["optimizer"], theirs["optimizer"], atol=0, rtol=0)


def last_state(project):
    (state,) = project.folder.glob(f".bitfold/resume/*/{loop.STATE}.zip")
    return loop.load_state(state.parent)


def test_a_cut_checkpoint_falls_back_on_the_one_before(project, capsys):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        kill_at(patch, 4)
        project.run({"train.checkpoint_every": 1}, "train")
    (state,) = project.folder.glob(f".bitfold/resume/*/{loop.STATE}.zip")
    state.write_bytes(state.read_bytes()[:1000])
    project.run({"train.checkpoint_every": 1}, "train")
    said = capsys.readouterr().err
    assert "state.zip is damaged" in said
    assert "resuming after step 2" in said


@pytest.mark.parametrize("change", ["data", "code"])
def test_other_data_or_code_never_resumes(project, monkeypatch, tmp_path, capsys, change):
    text = tmp_path / "train.txt"
    text.write_text("one two three four " * 200)
    changes = {"data.train": str(text), "train": {"method": "lora", "checkpoint_every": 1}}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        kill_at(patch, 3)
        project.run(changes, "train")
    if change == "data":
        text.write_text("one two three five " * 200)
    else:
        monkeypatch.setattr("bitfold.run.stages.resolve.code_fingerprint", lambda *_: "other")
    project.run(changes, "train")
    assert "resuming" not in capsys.readouterr().err


@pytest.mark.parametrize(("stage", "method"), [("calibrate", "lr_qat"), ("ptq", "none")])
def test_gptq_goes_on_from_its_last_whole_block(new_project, monkeypatch, stage, method):
    changes = {"train.method": method}
    undisturbed, killed = new_project(name="a").run(changes, stage), new_project(name="b")
    calls, factorize = [], rounder.factorize

    def dying(*args):
        calls.append(None)
        if len(calls) == 6:  # Four a block.
            raise Killed
        return factorize(*args)

    monkeypatch.setattr(rounder, "factorize", dying)
    with pytest.raises(Killed):
        killed.run(changes, stage)
    killed.run(changes, stage)
    assert len(calls) == 6 + 4
    assert killed.metrics(stage) == undisturbed.metrics(stage)
    file = f"{stage}/manifest.json"
    assert hash_file(killed.artifact(file)) == hash_file(undisturbed.artifact(file))

    (block,) = killed.folder.glob(".bitfold/resume/*/solved-*/0.zip")
    block.write_bytes(block.read_bytes()[:-10])
    with chdir(killed.folder):
        run_stage(stage, killed.workspace)
    assert len(calls) == 6 + 4 + 4
    assert hash_file(killed.artifact(file)) == hash_file(undisturbed.artifact(file))


def test_two_runs_of_one_experiment_cannot_write_over_each_other(project):
    project.run(until="train")
    (folder,) = project.folder.glob(".bitfold/resume/*/")
    before = hash_file(project.artifact("train/manifest.json"))
    refused = pytest.raises(BitfoldError, match="this very experiment")
    with chdir(project.folder), project.workspace.resuming(folder.name), refused:
        run_stage("train", project.workspace)
    assert hash_file(project.artifact("train/manifest.json")) == before


def test_an_edit_of_params_during_a_stage_stops_the_run_and_loses_no_step(project, capsys):
    step, params = loop.Loop._step, project.folder / "params.yaml"

    def editing(self, *args):
        write_json(params, read_json(params) | {"ptq": {"method": "rtn"}})
        step(self, *args)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(BitfoldError, match="has changed"):
        patch.setattr(loop.Loop, "_step", editing)
        project.run(until="train")
    assert not (project.folder / "metrics/train.json").exists()
    project.run({"ptq.method": "rtn"}, "train")
    assert "resuming after step 4" in capsys.readouterr().err


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_named_and_the_last_checkpoint_stays(project, capsys):
    save = torch.save
    project.run(until="calibrate")

    def filling(state, stream):
        with open("/dev/full", "wb", buffering=0) as full:
            save(state, full if state["history"]["step"] == 3 else stream)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(BitfoldError, match="disk filled up"):
        patch.setattr(torch, "save", filling)
        project.run({"train.checkpoint_every": 1}, "train")
    project.run({"train.checkpoint_every": 1}, "train")
    assert "resuming after step 2" in capsys.readouterr().err


def test_a_download_that_breaks_off_is_named_and_its_half_is_never_used(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model-00001-of-00002.safetensors").touch()

    def broken(*_, **__):
        raise ConnectionResetError(errno.ECONNRESET, "Connection reset by peer")

    monkeypatch.setattr("huggingface_hub.HfApi.model_info", broken)
    cached = str(tmp_path / "config.json")
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: cached)
    with pytest.raises(BitfoldError, match=r"download failed .*reset by peer.* rerun"):
        hub.download("some/model", None, with_code=False)
    (tmp_path / "model-00002-of-00002.safetensors").touch()
    assert hub.download("some/model", None, with_code=False) == tmp_path


def test_a_download_takes_one_commit_and_the_weights_last(tmp_path, monkeypatch):
    files = "config.json model.safetensors onnx/config.json pytorch_model.bin run.py vocab.txt"
    info = ModelInfo(id="some/model", siblings=[{"rfilename": name} for name in files.split()])
    asked = []

    def fetch(name, file, revision):
        asked.append((file, revision))
        return str(tmp_path / "c0ffee" / file)

    monkeypatch.setattr("huggingface_hub.HfApi.model_info", lambda *_, **__: info)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", fetch)
    assert hub.download("some/model", "v2", with_code=False) == tmp_path / "c0ffee"
    assert asked == [
        ("config.json", "v2"),
        ("vocab.txt", "c0ffee"),
        ("model.safetensors", "c0ffee"),
    ]


def test_two_runs_with_one_seed_give_identical_metrics(new_project):
    changes = {"train.rule": "nso", "lm_eval.tasks": ["last_word"]}
    first, second = (
        {
            f.name: f.read_text()
            for f in new_project(name=name).run(changes).folder.glob("metrics/*")
        }
        for name in "ab"
    )
    assert len(first) == 12
    assert first == second

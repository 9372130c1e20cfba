"""Choosing the device, and a Mac's limits, which are tested without one."""

import json
import subprocess
import sys

import pytest
import torch

from benchmarks.project import ROOT
from bitfold import devices
from bitfold.errors import BitfoldError, explaining_limits


def test_a_macs_gpu_is_chosen_unless_another_device_is_asked_for(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    assert devices.best_device().type == "mps"
    with devices.using("cpu"):
        assert devices.best_device().type == "cpu"


def test_every_stage_keeps_to_the_device_that_is_asked_for(project, monkeypatch):
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)  # Any use of it would fail.
    project.run({"resources.device": "cpu", "train.method": "scales"})
    assert project.metrics("train")["steps"] == 4


@pytest.mark.skipif(torch.mps.is_available(), reason="this is a Mac")
def test_a_device_that_is_not_there_is_refused_first(project):
    with pytest.raises(BitfoldError, match=r"resources.device is mps, but torch .* has .*cpu"):
        project.run({"resources.device": "mps"}, "resolve")


@pytest.mark.parametrize("said", ["CUDA out of memory. Tried to", "MPS backend out of memory (MPS"])
@pytest.mark.parametrize(
    ("stage", "advice"), [("train", "train.batch_size"), ("ptq", "ptq.method")]
)
def test_a_full_gpu_is_one_line_that_says_what_to_change(said, stage, advice):
    with (
        pytest.raises(BitfoldError, match=f"^the GPU ran out .* {advice}.* are kept.$"),
        explaining_limits(stage, "it"),
    ):
        raise RuntimeError(f"{said}\nand more")


@pytest.mark.slow
def test_nothing_reaches_a_macs_gpu_that_it_lacks(tmp_path):
    program = [sys.executable, "-m", "tests.on_a_mac", tmp_path]
    report = json.loads(
        subprocess.run(program, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    )
    assert (report["faults"], report["without_kernel"]) == ([], [])
    assert len(report["planted"]) == 4
    assert report["calls"] > 100_000
    assert max(report["kl"].values()) < 0.3

"""A changed byte is found: in what a run resumes from, and in what it ships."""

import os
import shutil

import gguf
import pytest
import torch

import bitfold
from bitfold.commands.main import main
from bitfold.config.reading import nested, read_yaml
from bitfold.export.checksums import SUMS, write_sums
from bitfold.files import hash_file
from bitfold.train import loop
from tests.running import Killed, flip
from tests.test_survival import kill_at


def test_a_damaged_training_state_is_done_again(new_project, capsys):
    changes = {"train.checkpoint_every": 2}
    whole, project = new_project(name="whole").run(changes, "train"), new_project()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        kill_at(patch, 3)
        project.run(changes, "train")
    (state,) = project.folder.glob(f".bitfold/resume/*/{loop.STATE}.zip")
    flip(state)
    project.run(changes, "train")
    assert "state.zip is damaged" in capsys.readouterr().err
    file = "train/tensors.safetensors"
    assert hash_file(project.artifact(file)) == hash_file(whole.artifact(file))


@pytest.mark.parametrize("pattern", ["stages/*", "hashes/*", "probes/*", "statistics/**/*.zip"])
def test_whatever_a_run_remembers_may_be_cut_short(project, pattern, monkeypatch):
    monkeypatch.setattr("bitfold.run.workspace.QUICKLY_HASHED", 0)
    changes, file = {"quant.target_bits": 4}, "calibrate/tensors.safetensors"
    expected = hash_file(project.run(changes, "calibrate").artifact(file))
    found = [path for path in project.folder.glob(f".bitfold/{pattern}") if path.is_file()]
    assert found
    for index, path in enumerate(found):
        os.truncate(path, 9 * (index % 2))
    job = hash_file(project.artifact("resolve/calibrate.json"))
    shutil.rmtree(project.artifact("calibrate"))
    shutil.rmtree(project.folder / ".bitfold/resume")
    assert hash_file(project.run(changes, "calibrate").artifact(file)) == expected
    assert hash_file(project.artifact("resolve/calibrate.json")) == job


@pytest.fixture(scope="module")
def made(tmp_path_factory, small):
    params, folder = nested(small()), tmp_path_factory.mktemp("made") / "out"
    params |= {"export": {"formats": ["gguf", "bitfold"]}, "train": {"method": "none"}}
    bitfold.quantize(params.pop("model")["name"], folder, params)
    return folder


def replaced(folder):
    (folder / SUMS).unlink()
    flip(folder / "tensors.safetensors")
    write_sums(folder)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda out: flip(out / "model.gguf"), "model.gguf has changed"),
        (lambda out: flip(out / "bitfold/tokenizer.json"), "tokenizer.json has changed"),
        (lambda out: (out / "Modelfile").unlink(), "Modelfile is missing"),
        (lambda out: (out / "bitfold/model.safetensors").touch(), "not part of the export"),
        (lambda out: (out / SUMS).write_text(""), "not that of the model that was measured"),
        (lambda out: replaced(out / "bitfold"), "not that of the model that was measured"),
        (lambda out: (out / "metrics.json").write_text("{"), "metrics beside .* are damaged"),
    ],
)
def test_verify_finds(made, tmp_path, capsys, harm, message):
    out = shutil.copytree(made, tmp_path / "out")
    (out / "README.md").write_text("My own card.")
    main(["verify", str(out / "model.gguf")])
    assert capsys.readouterr().out.count("intact, and the model that was measured") == 2
    harm(out)
    with pytest.raises(SystemExit, match=message):
        main(["verify", str(out)])


def test_verify_checks_a_checkpoint_without_a_list_and_passes_nothing_unchecked(made, tmp_path):
    old = shutil.copytree(made / "bitfold", tmp_path / "old")
    (old / SUMS).unlink()
    main(["verify", str(old)])
    flip(old / "tensors.safetensors")
    with pytest.raises(SystemExit, match="missing or has changed"):
        main(["verify", str(old)])
    (old / "manifest.json").unlink()
    with pytest.raises(SystemExit, match="nothing to check it against"):
        main(["verify", str(old)])


def test_a_full_disk_under_a_gguf_file_is_named(project, monkeypatch):
    def filling(_, tensor):
        with open("/dev/full", "wb") as full:
            torch.zeros(1 << 20).numpy().tofile(full)

    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", filling)
    with pytest.raises(bitfold.BitfoldError, match="disk filled up during export"):
        project.run({"export.formats": ["gguf"], "train.method": "none"}, "export")


def test_deep_nesting_is_named(tmp_path):
    (tmp_path / "params.yaml").write_text("a: " + "[" * 1000 + "]" * 1000)
    with pytest.raises(bitfold.BitfoldError, match="nested too deeply"):
        read_yaml(tmp_path / "params.yaml")

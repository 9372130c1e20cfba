"""Models, artifacts and parameters are data, and never run."""

import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file

from bitfold.errors import BitfoldError
from bitfold.files import read_json, write_json
from bitfold.store import Store
from bitfold.train import loop


class Touches:
    """Unpickling this creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.fixture
def model(tmp_path, model_folder):
    return shutil.copytree(model_folder("llama"), tmp_path / "model")


def test_a_models_own_code_runs_only_when_it_is_trusted(project, model, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    (model / "own.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    config = read_json(model / "config.json") | {"model_type": "own", "auto_map": classes}
    write_json(model / "config.json", config)
    with pytest.raises(BitfoldError, match=r"model\.trust_remote_code"):
        project.run({"model.name": str(model)}, "resolve")
    assert not (tmp_path / "ran").exists()
    project.run({"model": {"name": str(model), "trust_remote_code": True}}, "ptq")
    assert (tmp_path / "ran").exists()


def test_pickled_weights_load_as_tensors_or_not_at_all(project, model, tmp_path):
    expected = project.run(until="train").metrics("train")
    weights = load_file(model / "model.safetensors")
    torch.save(weights, model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    assert project.run({"model.name": str(model)}, "train").metrics("train") == expected

    torch.save(weights | {"extra": Touches(tmp_path / "ran")}, model / "pytorch_model.bin")
    with pytest.raises(BitfoldError, match="cannot load"):
        project.run({"model.name": str(model)}, "resolve")
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_is_not_unpickled(tmp_path):
    Store(tmp_path).path(loop.STATE).write_bytes(
        pickle.dumps(Touches(tmp_path / "ran"), protocol=2)
    )
    torch.save(Touches(tmp_path / "ran"), Store(tmp_path).path(loop.PREVIOUS))
    assert loop.load_state(tmp_path) is None
    assert not (tmp_path / "ran").exists()

import os

# Before the libraries read them. No test needs a network.
os.environ |= {"HF_HUB_OFFLINE": "1", "DVC_NO_ANALYTICS": "1", "OMP_NUM_THREADS": "1"}
os.environ |= {
    f"GIT_{role}_{key}": "test" for role in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")
}
os.environ["USE_HUB_KERNELS"] = "0"
os.environ.pop("DVC_ROOT", None)

import itertools
import json
import signal
from functools import cache

import pytest
from hypothesis import settings

from benchmarks.project import Project
from bitfold.machine import prepare_process
from tests.tiny import corpus, save_model

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
prepare_process()
# A shell starts a background job with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return cache(lambda family: save_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def small(tmp_path_factory, model_folder):
    """Settings under which a tiny model goes through the pipeline in about a second."""
    text = tmp_path_factory.mktemp("data") / "text.jsonl"
    text.write_text("".join(json.dumps({"text": row}) + "\n" for row in corpus()))
    return lambda family="llama": {
        "model.name": str(model_folder(family)),
        "data": {"train": str(text), "test": str(text), "seq_len": 32},
        "quant.group_size": 32,
        "calibrate": {"samples": 8, "block_size": 16, "sparsity": 0.75, "precision": "float32"},
        "calibrate.init": "gptq",
        "ptq.method": "gptq",
        "train": {"steps": 4, "batch_size": 4, "validate_every": 4, "precision": "float32"},
        "perplexity": {"seq_len": 48, "max_windows": 3, "chat": {"answers": 0}},
        "lm_eval": {"tasks": [], "limit": 6},
        "answers": {"limit": 6, "max_new_tokens": 4},
    }


@pytest.fixture(scope="session")
def probes(tmp_path_factory):
    return tmp_path_factory.mktemp("probes")


@pytest.fixture
def new_project(tmp_path, small, probes):
    def make(family="llama", name="project"):
        project = Project(tmp_path / name, small(family))
        # What resolve learns about a model goes by the model's hash, so all tests can share it.
        if not (link := project.workspace.state_folder() / "probes").exists():
            link.symlink_to(probes)
        return project

    return make


@pytest.fixture(autouse=True)
def samples_folder(tmp_path_factory, monkeypatch):
    """No test meets the text that another one, or the user, has sampled."""
    folder = tmp_path_factory.mktemp("assets")
    monkeypatch.setenv("HF_ASSETS_CACHE", str(folder))
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", folder)
    return folder


@pytest.fixture(autouse=True)
def _short_samples(monkeypatch):
    monkeypatch.setattr("bitfold.evaluation.samples.NEW_TOKENS", 3)


@pytest.fixture
def project(new_project):
    return new_project()


@pytest.fixture
def keep_last_state(monkeypatch):
    ticks = itertools.count()
    # The loop asks for the new state's merit first.
    monkeypatch.setattr("bitfold.train.loop.merit", lambda _: -next(ticks))

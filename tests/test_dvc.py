"""The real dvc on tiny models: in a checkout, and from an installed wheel."""

import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bitfold.commands.project import write_defaults, write_recipe
from bitfold.config.params import Params
from bitfold.config.reading import nested, read_params
from bitfold.files import read_json, write_json
from bitfold.run.runner import STAGES
from tests.running import at_step, flip, planted

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
CHECKOUT = [
    "src",
    "stages",
    "recipes",
    "dvc.yaml",
    "params.yaml",
    "pyproject.toml",
    "README.md",
    "LICENSE",
    ".gitignore",
    ".dvcignore",
]


class Shell:
    def __init__(self, folder, **environment):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.folder, self.environment = folder, os.environ | {"PATH": path} | environment

    def __call__(self, program, *arguments, fails=False):
        module = {"bitfold": "bitfold.commands"}.get(program, program)
        command = ["git"] if program == "git" else [sys.executable, "-m", module]
        done = subprocess.run(
            [*command, *map(str, arguments)],
            cwd=self.folder,
            env=self.environment,
            capture_output=True,
            text=True,
            start_new_session=True,
        )
        assert bool(done.returncode) == fails, done.stdout + done.stderr
        return done.stdout + done.stderr

    def stages_run(self, *arguments):
        return set(
            re.findall(r"^> python -m stages\.(\w+)", self("dvc", *arguments), re.MULTILINE)
        ) - {"resolve"}

    def set(self, settings):
        write_json(self.folder / ".recipe.yaml", nested(settings))
        write_recipe(self.folder / ".recipe.yaml", self.folder / "params.yaml")
        (self.folder / ".recipe.yaml").unlink()

    def commit(self):
        self("git", "add", ".")
        self("git", "commit", "-m", "Run")


def checkout(folder):
    folder.mkdir()
    for name in CHECKOUT:
        copy = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
        copy(ROOT / name, folder / name)
    write_defaults(folder / "params.yaml")
    shell = Shell(folder)
    shell("git", "init")
    return shell


def edit(path):
    path.write_text(path.read_text() + "\n")


def test_a_checkout_reproduces_experiments_and_reruns_only_what_changed(tmp_path, small):
    run = checkout(tmp_path / "checkout")
    run("dvc", "init")
    settings = small("llama")
    text = Path(shutil.copy(settings["data"]["train"], tmp_path / "$(touch ran) `touch ran`.jsonl"))
    model = shutil.copytree(settings["model.name"], tmp_path / "model")
    run.set(settings | {"data.train": str(text), "model.name": str(model)})

    assert run.stages_run("repro") == set(STAGES) - {"resolve"}
    assert run.stages_run("repro") == set()
    assert not (run.folder / "ran").exists()
    run.commit()
    run("bitfold", "gate", "HEAD")
    for path in run.folder / "src/bitfold/core/gptq.py", run.folder / "params.yaml":
        kept = path.read_text()
        path.write_text(kept.replace("seed: 0", "seed: 1") + "\n")
        said = Shell(run.folder, PYTHONPATH="src")("bitfold", "gate", "HEAD", fails=True)
        assert "| calibrate |  |  | FAIL: stale" in said and "Run `dvc repro`" in said
        path.write_text(kept)

    weights = run.folder / "artifacts/export/compressed-tensors/model.safetensors"
    whole, md5 = weights.read_bytes(), hashlib.md5(weights.read_bytes()).hexdigest()
    flip(run.folder / ".dvc/cache/files/md5" / md5[:2] / md5[2:])
    weights.unlink()
    run("dvc", "checkout")
    assert weights.read_bytes() != whole
    (removal,) = re.findall("rm -f .*", run("bitfold", "verify", weights.parent, fails=True))
    subprocess.run(shlex.split(removal), check=True)
    assert run.stages_run("repro") == {"export"}
    assert weights.read_bytes() == whole
    assert "the model that was measured" in run("bitfold", "verify", ".")

    run("dvc", "plots", "show")
    assert "Validation loss" in (run.folder / "dvc_plots/index.html").read_text()

    failure = run("dvc", "exp", "run", "--temp", "-S", "quant.group_size=48", fails=True)
    assert "Sizes that fit" in failure
    assert "Traceback" not in failure

    ran = run.stages_run(
        "exp", "run", "-n", "three", "-S", "quant.bits=3", "-S", "train.lr=1e-5", "perplexity"
    )
    assert ran == {"calibrate", "train", "fuse", "ptq", "perplexity"}
    assert read_json(run.folder / "artifacts/resolve/train.json")["train"]["lr"] == 1e-5
    changed = json.loads(run("dvc", "metrics", "diff", "--json"))
    assert changed["metrics/ptq.json"]["bits_per_weight"]["diff"] == -1
    assert "perplexity.kl" in run("bitfold", "gate", "HEAD", fails=True)
    assert "quant.bits=3" in run("bitfold", "compare")
    assert "three" in (run.folder / "artifacts/compare/index.html").read_text()

    # The same tokens come out, so nothing after tokenize has to run.
    edit(text)
    assert run.stages_run("repro", "perplexity") == {"tokenize"}
    edit(run.folder / "src/bitfold/run/stages/perplexity.py")
    assert run.stages_run("repro", "perplexity") == {"perplexity"}
    assert "another bitfold" in run("bitfold", "gate", "HEAD", fails=True)
    edit(model / "config.json")
    assert run.stages_run("repro", "tokenize") == {"tokenize"}


def test_a_queued_experiment_runs_the_code_that_was_queued(tmp_path, small):
    run = checkout(tmp_path / "checkout")
    run("dvc", "init")
    run.set(small("gpt2"))
    run.commit()
    stage = run.folder / "src/bitfold/data/tokenizing.py"
    original = stage.read_text()
    stage.write_text(original.replace('"rows": len(order)', '"rows": -1'))
    run("dvc", "exp", "run", "--queue", "-n", "queued", "-S", "seed=1", "tokenize")
    stage.write_text(original)
    run("dvc", "exp", "run", "--run-all")
    (experiment,) = json.loads(run("dvc", "exp", "show", "--json"))[1]["experiments"]
    assert (
        experiment["revs"][0]["data"]["metrics"]["metrics/tokenize.json"]["data"]["train"]["rows"]
        == -1
    )


def test_dvc_goes_on_after_all_of_it_was_killed(tmp_path, small):
    run = checkout(tmp_path / "checkout")
    run("dvc", "init")
    run.set(small("llama") | {"train.method": "lora", "train.checkpoint_every": 1})
    fault = planted(tmp_path, at_step(3, "os.killpg(0, signal.SIGKILL)"))
    Shell(run.folder, **fault)("dvc", "repro", "train", fails=True)
    assert "resuming after step 2" in run("dvc", "repro", "train")
    assert read_json(run.folder / "metrics/train.json")["steps"] == 4


def test_another_size_reruns_only_ptq(tmp_path, small):
    run = checkout(tmp_path / "checkout")
    run("dvc", "init")
    run.set(small("llama") | {"train.method": "none", "ptq.method": "guided"})
    run("dvc", "repro", "ptq")
    run.commit()
    said = run("dvc", "exp", "run", "-S", "quant.max_mb=0.1", "ptq")
    assert re.findall(r"^> python -m stages\.(\w+)", said, re.MULTILINE) == ["resolve", "ptq"]
    assert "Rounding" in said and "Curvatures" not in said
    assert len(read_json(run.folder / "metrics/ptq.json")["layers_by_bits"]) > 1


def install(run, requirement, target):
    run(
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
        target,
        requirement,
    )
    return {
        "PYTHONPATH": os.pathsep.join([str(target), *filter(None, [os.environ.get("PYTHONPATH")])])
    }


def test_the_wheel_makes_a_project_whose_model_a_second_clone_pulls(tmp_path, small):
    source = checkout(tmp_path / "source")
    source("build", "--wheel", "--no-isolation")
    environment = install(source, next(source.folder.glob("dist/*.whl")), tmp_path / "site")
    shutil.rmtree(source.folder)

    Shell(tmp_path, **environment)("bitfold", "init", "my project", "--recipe", "gptq")
    run = Shell(tmp_path / "my project", **environment)
    assert not (run.folder / "src").exists()
    run.set(small("gpt2") | {"lm_eval.tasks": ["last_word"]})
    assert run.stages_run("repro") == set(STAGES) - {"resolve"}
    assert "last_word acc" in run("bitfold", "summary")
    empty = Shell(tmp_path / "empty", **environment)
    (empty.folder / "recipes").mkdir(parents=True)
    shutil.copy(run.folder / "params.yaml", empty.folder / "recipes/same.yaml")
    empty("bitfold", "quantize", small("gpt2")["model.name"], "-o", "out", "--recipe", "same")
    exported = run.folder / "artifacts/export/compressed-tensors/model.safetensors"
    assert (empty.folder / "out/model.safetensors").read_bytes() == exported.read_bytes()
    run("dvc", "plots", "show")
    run("dvc", "remote", "add", "--default", "shelf", tmp_path / "shelf")
    run("dvc", "push")
    run.commit()

    run("git", "clone", ".", tmp_path / "second")
    second = Shell(tmp_path / "second", **environment)
    second("dvc", "pull")
    weights = "artifacts/export/compressed-tensors/model.safetensors"
    assert (second.folder / weights).read_bytes() == (run.folder / weights).read_bytes()
    assert second.stages_run("repro") == set()

    # An upgrade that touches only the report.
    edit(tmp_path / "site/bitfold/report/charts.py")
    ran = run.stages_run("exp", "run", "--temp", "-S", "gate.tolerances={}")
    assert ran == {"report"}


def test_a_git_url_installs_and_init_joins_an_existing_repository(tmp_path, small):
    source = checkout(tmp_path / "source")
    source.commit()
    environment = install(source, f"git+{source.folder.as_uri()}", tmp_path / "site")
    outer = Shell(tmp_path / "outer", **environment)
    outer.folder.mkdir()
    (outer.folder / "notes.txt").write_text("mine")
    outer("git", "init")
    outer.commit()

    outer("bitfold", "init", "models/small one")
    assert outer("git", "rev-list", "--count", "HEAD") == "1\n"
    assert "already has dvc.yaml" in outer("bitfold", "init", "models/small one", fails=True)
    run = Shell(outer.folder / "models/small one", **environment)
    assert read_params(run.folder / "params.yaml") == Params()
    run.set(small("llama"))
    outer.commit()
    assert run.stages_run("exp", "run", "-S", "data.seq_len=16", "tokenize") == {"tokenize"}


@pytest.mark.parametrize("seeds", [["1"], ["1", "1"]])
def test_seeds_refuses_too_few(tmp_path, seeds):
    assert "two or more" in Shell(tmp_path)("bitfold", "seeds", "--seeds", *seeds, fails=True)

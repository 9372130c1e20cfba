"""What users wrote against a release, or stored with it, must keep working."""

import shutil
import tarfile
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

import bitfold
from benchmarks.project import Project
from bitfold.checkpoint.changes import Changes
from bitfold.config.reading import flatten, read_params
from bitfold.files import read_json, visible_files
from bitfold.models.experts import split_tensors
from tests.release import interface
from tests.release.write import RUNS, TOKENS
from tests.test_dvc import ROOT, Shell

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("release/*/interface.json"))


each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


@pytest.fixture
def runs(release, tmp_path):
    shutil.unpack_archive(release / "runs.tar.xz", tmp_path)
    return tmp_path


def each_run(without=()):
    """Parametrize a test by each release, and each run that it has."""
    pairs = []
    for folder in RELEASES:
        with tarfile.open(folder / "runs.tar.xz") as archive:
            stored = {Path(name).name for name in archive.getnames()}
        pairs += [(folder, name) for name in RUNS if name in stored and name not in without]
    ids = [f"{folder.name}-{name}" for folder, name in pairs]
    return pytest.mark.parametrize(("release", "name"), pairs, ids=ids)


def assert_holds_the_released_weights(folder, run):
    expected, model = load_file(run / "expected.safetensors"), bitfold.load(folder).model
    logits = expected.pop("logits")
    torch.testing.assert_close(dict(model.named_parameters()), expected, atol=0, rtol=0)
    # Another CPU may round an activation the other way.
    tolerance = 0.05 if run.name == "activations" else 1e-4
    torch.testing.assert_close(model(TOKENS).logits, logits, atol=tolerance, rtol=0)


def figure_keys(folder):
    return set(flatten({path.stem: read_json(path) for path in folder.glob("metrics/*.json")}))


@each_run()
def test_a_saved_model_and_the_pipelines_checkpoints_open_whole(runs, name):
    run = runs / name
    assert_holds_the_released_weights(run / "artifacts/export/bitfold", run)
    model = bitfold.load(run / "artifacts/export/bitfold").model
    expected = split_tensors(model, load_file(run / "expected.safetensors"))
    layers = Changes.read(run / "artifacts/ptq").layers
    assert len(layers) >= 7
    for layer, weight in layers.items():
        assert weight.dequantize().equal(expected[f"{layer}.weight"])


@each_run(without=("ternary", "binary"))
def test_a_calibration_and_what_trained_on_it_fuse_to_the_same_bytes(runs, name):
    old = runs / name / "artifacts"
    project = Project(runs / "new", read_json(runs / name / "params.yaml"))
    project.run({"train": {"start_from": str(old), "steps": 0}}, "export")
    files = ["fuse/tensors.safetensors"]
    files += ["export/peft/adapter_model.safetensors"] if name == "adapter" else []
    for file in files:
        ours, theirs = load_file(project.artifact(file)), load_file(old / file)
        # A float adapter's product may differ in its last bit on another CPU.
        torch.testing.assert_close(ours, theirs, atol=1e-7 if name == "adapter" else 0, rtol=0)


@pytest.mark.parametrize("name", RUNS)
def test_released_parameters_give_every_released_metric_and_file(tmp_path, name):
    made = {}  # by the parameters, which releases may share
    for release in RELEASES:
        shutil.unpack_archive(release / "runs.tar.xz", tmp_path / release.name)
        if not (old := tmp_path / release.name / name).exists():
            continue
        params = read_json(old / "params.yaml")
        if str(params) not in made:
            made[str(params)] = Project(old.with_name("new"), params).run(until="export").folder
        new = made[str(params)]
        # A budget may allocate other bits.
        gone = {key for key in figure_keys(old) - figure_keys(new) if "layers_by_bits" not in key}
        paths = [path.relative_to(old) for path in visible_files(old) if path.parent != old]
        gone |= {str(path) for path in paths if not (new / path).is_file()}
        # There, ptq held a copy of the embeddings that calibrate had rounded.
        copied = {"ptq.sample_sha256", "artifacts/ptq/tensors.safetensors"}
        assert gone == (copied if name == "equalized" else set())
    assert made


@each_release
def test_the_public_names_flags_and_keys_stay(release):
    released, names, flags = (
        read_json(release / "interface.json"),
        interface.python_names(),
        interface.flags(),
    )
    for name, arguments in released["python"].items():
        assert names[name][: len(arguments)] == arguments, name
        assert all(default is not None for *_, default in names[name][len(arguments) :]), name
    for command, own in released["flags"].items():
        assert own.items() <= flags[command].items(), command
        assert not [flag for flag in flags[command].keys() - own.keys() if flags[command][flag][1]]
    assert set(released["parameters"]) <= set(interface.parameter_keys())


@each_release
def test_the_stages_and_their_outputs_stay(release):
    old, new = (
        yaml.safe_load((folder / "dvc.yaml").read_text())["stages"]
        for folder in (release / "project", ROOT)
    )
    for name, stage in old.items():
        for key in ("outs", "metrics", "plots"):
            assert all(entry in new[name][key] for entry in stage.get(key, [])), name


@pytest.mark.slow
@each_release
def test_a_project_from_init_runs_under_dvc(release, tmp_path, small):
    run = Shell(shutil.copytree(release / "project", tmp_path / "project"))
    assert read_params(run.folder / "params.yaml").train.method == "lr_qat"
    run("git", "init")
    run("dvc", "init")
    run.set(small("llama") | {"train.method": "none"})
    stages = set(yaml.safe_load((run.folder / "dvc.yaml").read_text())["stages"])
    assert run.stages_run("repro") == stages - {"resolve"}
    assert "KL from the original" in run("bitfold", "summary")
    assert "Samples" in (run.folder / "artifacts/report/index.html").read_text()

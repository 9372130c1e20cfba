"""Parameters: what is refused before any work, and which stages a change reaches."""

import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks.project import upstream
from bitfold.checkpoint.changes import Changes
from bitfold.config.params import Params
from bitfold.config.reading import flatten, overlay, parse_params, read_params, read_yaml
from bitfold.errors import BitfoldError
from bitfold.files import hash_file
from bitfold.plan.checks import check_combinations
from bitfold.run.resolve import code
from bitfold.run.runner import STAGES, stage_module
from bitfold.run.stages.resolve import SAMPLING

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quant.bitz": 4}, r"unknown key quant\.bitz\. Did you mean quant\.bits\?"),
        ({"train.bits": 4}, r"Did you mean quant\.bits\?"),
        ({"trian.steps": 4}, r"Did you mean train\?"),
        ({"quant.layers": [{"match": "mlp", "bit": 3}]}, r"Did you mean quant\.layers\.0\.bits\?"),
        ({"quant.bits": 9}, r"quant\.bits is 9, but should be 1, 1\.58"),
        ({"quant.bits": True}, r"quant\.bits is True"),
        ({"train.steps": "8"}, r"train\.steps is '8', but should be a valid integer"),
        ({"train.method": "qta"}, "should be 'auto', 'none', 'full'"),
        (
            {"quant.group_size": 48},
            r"48 does not divide .*q_proj \(64\).* fit: 1, 2, 4, 8, 16, 32, 64",
        ),
        ({"quant.layers": [{"match": "c_attn"}]}, "'c_attn' matches no layer"),
        ({"train": {"method": "lora", "targets": ["query"]}}, "'query' matches no layer"),
        (
            {"train.method": "sparse", "calibrate.block_size": 64},
            r"block_size: 64 does not divide .*k_proj",
        ),
        ({"quant": {"bits": 1.58, "symmetric": False}}, "always symmetric"),
        ({"train": {"rule": "sam", "precision": "float16"}}, "sam cannot run under float16"),
        ({"train.processes": 8}, "batch_size is shared by 8 processes"),
        ({"perplexity.seq_len": 513}, "the model has 512 positions"),
        ({"data.train": "missing.txt"}, r"data\.train: missing\.txt is not a file"),
        ({"data.train": "allenai/c4"}, "write hub:allenai/c4"),
        ({"data.train": "hub:allenai/c4:en"}, "did not serve the data set allenai/c4"),
        ({"data.train": "params.yaml"}, "cannot tell the type"),
        ({"data.test": "builtin:mix"}, "data.train only"),
        ({"data.test": "builtin:python-doc"}, "Did you mean builtin:python-docs"),
        ({"model.name": "./missing"}, "is not a folder"),
        ({"model.name": "nobody/nothing"}, "neither a folder nor in the local cache"),
        ({"model.name": "."}, r"needs a config\.json"),
        ({"export.formats": ["peft"]}, "needs train.method lora"),
        ({"export.formats": ["dense"], "quant.act_bits": 8}, "cannot write dense"),
        ({"quant": {"act_bits": 8, "kv_bits": 4}}, "quant.queries: false"),
        ({"export.formats": ["gguf"], "quant.group_size": 16}, "multiple of 32"),
        (
            {"export.formats": ["gguf"], "quant": {"bits": 8, "symmetric": False}},
            "quant.symmetric: true",
        ),
        ({"quant.type": "IQ4_XL"}, r"quant\.type is 'IQ4_XL', but should be .*'IQ4_NL'"),
        (
            {"quant.type": "IQ4_NL"},
            "compressed-tensors: it has no type IQ4_NL. .*this run: dense, gguf, bitfold",
        ),
        ({"quant": {"type": "IQ4_NL", "target_bits": 3.5}}, "cannot go with quant.type"),
        (
            {"quant.layers": [{"match": "mlp", "type": "IQ4_NL", "bits": 3}]},
            "sets bits, which a named type decides",
        ),
        (
            {"quant": {"type": "IQ4_NL", "layers": [{"match": "mlp", "group_size": 64}]}},
            "sets group_size, which a named type",
        ),
        ({"lm_eval.tasks": ["helaswag"]}, r"Did you mean hellaswag\?"),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_a_mistake_is_explained_before_any_work(project, changes, message):
    with pytest.raises(BitfoldError, match=message):
        project.run(changes, "tokenize")
    assert not project.artifact("resolve").exists()


def test_what_a_family_cannot_do_is_refused_by_name(new_project):
    with pytest.raises(BitfoldError, match="bloom does not use transformers' attention"):
        new_project("bloom").run({"quant.kv_bits": 8}, "resolve")
    with pytest.raises(BitfoldError, match=r"cannot write gguf: .* lacks gpt2"):
        new_project("gpt2").run({"export.formats": ["gguf"]}, "resolve")


def test_a_broken_model_folder_is_explained(project, tmp_path):
    folder = shutil.copytree(project.settings["model.name"], tmp_path / "model")
    (folder / "config.json").write_text("{")
    with pytest.raises(BitfoldError, match="transformers cannot load"):
        project.run({"model.name": str(folder)}, "resolve")


def test_offline_the_local_model_cache_serves(project, tmp_path, monkeypatch):
    repository = tmp_path / "cache/models--me--tiny"
    shutil.copytree(project.settings["model.name"], repository / "snapshots" / ("b" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("b" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    project.run({"model.name": "me/tiny", "train.method": "none"}, "export")
    assert "b" * 40 in project.artifact("export/compressed-tensors/README.md").read_text()


def test_a_parameter_without_effect_is_pointed_out(project, capsys):
    project.run({"train": {"method": "qat", "rank": 8, "sam": {"rho": 0.1}}}, "resolve")
    notes = capsys.readouterr().err
    assert "train.rank has no effect with train.method qat" in notes
    assert "train.sam.rho has no effect unless" in notes


def test_params_are_read_as_dvc_reads_them(tmp_path):
    path = tmp_path / "params.yaml"
    path.write_bytes("train:\r\n  lr: 2e-05\r\n  select_by: no\r\n".encode("utf-8-sig"))
    assert (read_params(path).train.lr, read_params(path).train.select_by) == (2e-5, "no")
    path.write_text("seed: 0\nseed: 1\n")
    with pytest.raises(BitfoldError, match="line 2: found duplicate key"):
        read_params(path)


def test_the_shipped_params_and_the_docs_hold_every_key():
    keys = {key for key in flatten(Params().model_dump()) if not key.startswith("gate.")}
    assert keys <= flatten(read_yaml(ROOT / "params.yaml")).keys()
    documented = (ROOT / "docs/parameters.md").read_text()
    assert not [
        key
        for key in keys
        if f"`{key.split('.', 1)[-1]}`" not in documented and ".columns." not in key
    ]


@pytest.mark.parametrize(
    "recipe", sorted((ROOT / "recipes").glob("*.yaml")), ids=lambda path: path.stem
)
def test_recipes_are_valid_and_all_they_set_has_an_effect(recipe, capsys):
    check_combinations(parse_params(overlay(Params().model_dump(), read_yaml(recipe))))
    assert not capsys.readouterr().err
    assert recipe.read_text().startswith("# ")


@pytest.mark.parametrize(
    ("change", "reached"),
    [
        ({"quant.bits": 3}, {"calibrate"}),
        ({"train.lr": 0.1}, {"train"}),
        ({"data.seq_len": 16}, {"tokenize"}),
        ({"ptq.method": "rtn"}, set()),
        ({"perplexity.max_windows": 2}, {"baseline", "perplexity"}),
        ({"seed": 1}, {"tokenize", "calibrate", "train"}),
    ],
)
def test_a_parameter_reaches_only_the_jobs_that_use_it(project, change, reached):
    def jobs(changes):
        return {
            p.stem: hash_file(p)
            for p in project.run(changes, "resolve").artifact("resolve").iterdir()
            if p.stem in STAGES
        }

    before, after = jobs({}), jobs(change)
    # Export and report quote the parameters.
    assert {name for name in before if before[name] != after[name]} - {
        "export",
        "report",
    } == reached


def test_a_stages_fingerprint_covers_the_code_that_it_runs_and_little_else():
    def reached(stage, *unused):
        return code.reachable(stage_module(stage), unused)

    by_name = {"bitfold.formats.scalar", "bitfold.formats.uniform", "bitfold.methods.lr_qat"}
    assert by_name <= reached("train") & reached("fuse")
    assert "bitfold.train.loop" not in reached("calibrate")
    assert "bitfold.models.lazy" in reached("tokenize") - reached("tokenize", *SAMPLING)


def test_a_stage_comes_after_all_whose_outputs_it_reads():
    assert upstream("report") == list(STAGES)
    assert upstream("fuse") == ["resolve", "tokenize", "calibrate", "train", "fuse"]


def test_the_stage_table_matches_dvc_yaml():
    stages = yaml.safe_load((ROOT / "dvc.yaml").read_text())["stages"]
    assert list(stages) == list(STAGES)
    for name, stage in stages.items():
        assert f'main("{name}")' in (ROOT / f"stages/{name}.py").read_text()
        assert name == "resolve" or f"artifacts/resolve/{name}.json" in stage["deps"]


def test_resolve_and_stages_with_nothing_to_do_import_no_torch(project):
    project.run({"train.method": "none", "quant.bits": 16, "export.formats": []})
    idle = [
        "resolve",
        "calibrate",
        "train",
        "fuse",
        "ptq",
        "lm_eval",
        "answers",
        "export",
        "report",
    ]
    program = f"import sys, bitfold.pipeline as p; [p.main(n) for n in {idle}]"
    program += "; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], cwd=project.folder, check=True)
    assert not list(project.artifact("").rglob("*.safetensors"))
    assert project.metrics("perplexity")["kl"] == 0


@pytest.mark.parametrize("family", ["gemma2", "t5"])
def test_tokenize_as_a_program_does_without_torch_and_gives_the_same_tokens(new_project, family):
    project = new_project(family).run(until="tokenize")
    expected = hash_file(project.artifact("tokenize/train.arrow"))
    program = "import sys, bitfold.pipeline as p; p.main('tokenize')"
    program += "; assert 'torch.nn' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], cwd=project.folder, check=True)
    assert hash_file(project.artifact("tokenize/train.arrow")) == expected


def test_checkpoints_that_are_newer_damaged_or_orphaned_are_refused(project):
    ptq, fuse = project.run(until="ptq").artifact("ptq"), project.artifact("fuse")
    tensors, manifest = fuse / "tensors.safetensors", fuse / "manifest.json"
    tensors.write_bytes(tensors.read_bytes()[:-1] + b"?")
    with pytest.raises(BitfoldError, match=r"tensors\.safetensors is damaged"):
        Changes.read(ptq)
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 4, "new": 1}))
    with pytest.raises(BitfoldError, match="has since changed"):
        Changes.read(ptq)
    with pytest.raises(BitfoldError, match="format version 4"):
        Changes.read(fuse)


def test_an_export_with_one_wrong_code_fails_and_publishes_nothing(project, monkeypatch):
    def flipped(grid, codes):
        codes[0, 0] ^= 1
        return codes, grid.scale

    monkeypatch.setattr("bitfold.formats.uniform.Uniform.as_symmetric", flipped)
    with pytest.raises(BitfoldError, match="loads back with other weights"):
        project.run(until="export")
    assert not project.artifact("export").exists()


def test_the_lowest_versions_allowed_are_those_that_are_tested():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (ROOT / "requirements.lock").read_text().splitlines()[1:]
    locked = {canonicalize_name(line.split("==")[0]): line.split("==")[1] for line in lines}
    for needed in map(Requirement, project["dependencies"]):
        assert f">={locked[canonicalize_name(needed.name)]}" in map(str, needed.specifier), needed

"""The table of families in docs/models.md, and what a model's folder may lack or hold besides."""

import re
import shutil
from pathlib import Path

import pytest
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from bitfold.errors import BitfoldError
from bitfold.files import read_json
from tests.tiny import make_model, save_model

FORMATS = "compressed-tensors", "dense", "gguf"
BEST = {"calibrate.init": "guided", "train": {"method": "scales", "also": ["norms"], "steps": 2}}


def documented():
    text = (Path(__file__).parents[1] / "docs/models.md").read_text()
    rows = re.findall(r"^\|[^|]+\| `(\w+)` \|((?: (?:real|random|no) \|){3})$", text, re.M)
    return {
        kind: dict(zip(FORMATS, map(str.strip, cells.split("|")[:3]), strict=True))
        for kind, cells in rows
    }


@pytest.mark.slow
@pytest.mark.parametrize(("family", "cells"), documented().items(), ids=list(documented()))
def test_each_cell_of_the_table_holds(new_project, family, cells):
    project, written = new_project(family), [name for name in FORMATS if cells[name] != "no"]
    for name in set(FORMATS) - set(written):
        with pytest.raises(BitfoldError, match=f"cannot write {name}: .*bitfold"):
            project.run({"export.formats": [name]}, "resolve")
    project.run(BEST | {"export.formats": [*written, "bitfold"]}, "export")
    assert [own["max_weight_error"] for own in project.metrics("export").values()] == [0] * (
        len(written) + 1
    )
    assert project.metrics("perplexity")["top1_agreement"] > 0.4
    assert project.metrics("ptq")["bits_per_weight"] < 5


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
@pytest.mark.parametrize("solver", ["rtn", "gptq"])
def test_a_vision_model_keeps_its_tower_and_its_processor(
    project, tmp_path, capsys, family, solver
):
    source = save_model(tmp_path / "model", family)
    for name in ("preprocessor_config.json", "processor_config.json"):
        (source / name).write_text('{"size": 8}')
    changes = {"model.name": str(source), "train.method": "none", "ptq.method": solver}
    folder = project.run(changes).artifact("export/compressed-tensors")
    before, after = (load_file(own / "model.safetensors") for own in (source, folder))
    tower = {key: own for key, own in before.items() if re.search(r"vis.*(layers|blocks)", key)}
    assert all(after[key].equal(own) for key, own in tower.items())
    listed = f"{sum(own.nbytes for own in tower.values()):,}"
    assert re.search(rf"left in float: .*vis\S+ \({listed} bytes", capsys.readouterr().err)
    assert listed in project.workspace.report_file.read_text()
    assert read_json(folder / "config.json")["model_type"] == family
    for name in ("preprocessor_config.json", "processor_config.json"):
        assert read_json(folder / name) == {"size": 8}


def test_a_rule_cannot_ask_for_a_convolution(new_project, capsys):
    project = new_project("lfm2").run(until="resolve")
    assert "model.layers.*.conv.conv (384 bytes)" in capsys.readouterr().err
    with pytest.raises(BitfoldError, match=r"conv\.conv\.weight are not linear layers"):
        project.run({"quant.layers": [{"match": "conv.conv", "bits": 8}]}, "resolve")


def test_a_folder_with_both_a_model_and_an_adapter_is_refused(project, tmp_path):
    folder = save_model(tmp_path / "model")
    get_peft_model(make_model(), LoraConfig(target_modules=["q_proj"])).save_pretrained(folder)
    with pytest.raises(BitfoldError, match="may or may not have been merged"):
        project.run({"model.name": str(folder)}, "resolve")


@pytest.mark.parametrize("family", ["llama", "t5", "gemma", "gpt2"])
def test_a_folder_without_a_tokenizer_is_refused(project, tmp_path, model_folder, family):
    ignored = shutil.ignore_patterns("token*", "*.jinja")
    folder = shutil.copytree(model_folder(family), tmp_path / "model", ignore=ignored)
    with pytest.raises(BitfoldError, match="tokenizer"):
        project.run({"model.name": str(folder)}, "resolve")

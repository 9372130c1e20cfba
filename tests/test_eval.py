"""bitfold eval, against plain loops over stock models."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.nn.functional import kl_div
from transformers import AutoModelForCausalLM, AutoTokenizer

import bitfold
from benchmarks.project import Project
from bitfold.commands.main import main
from bitfold.files import read_json, write_json
from tests.test_gguf import llama, needs_llama_cpp, sentencepiece_tokenizer
from tests.tiny import corpus, make_model, save_model

WINDOWS = {"seq_len": 48, "max_windows": 3}
QUICKLY = {"train.method": "none", "ptq.method": "rtn"}


@pytest.fixture(scope="module")
def params(small):
    return {"data": {"test": small()["data"]["test"]}, "perplexity": WINDOWS}


@torch.no_grad()
def plain_kl(folder, model):
    ids = AutoTokenizer.from_pretrained(folder)("\n\n".join(corpus()))["input_ids"]
    windows = torch.tensor(ids[: 3 * 48]).view(3, 48)
    original = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    before, after = (
        m(windows).logits[:, :-1].flatten(0, 1).log_softmax(-1) for m in (original, model)
    )
    return float(kl_div(after, before, log_target=True, reduction="batchmean"))


@pytest.fixture(scope="module")
def exported(tmp_path_factory, small):
    formats = ["compressed-tensors", "dense", "gguf", "bitfold"]
    changes = {"export.formats": formats, "lm_eval.tasks": ["last_word"], "train.also": ["head"]}
    return Project(tmp_path_factory.mktemp("exported"), small()).run(changes, "export")


def test_every_export_scores_as_the_pipeline_measured_it(exported, model_folder, params, capsys):
    names = [str(exported.artifact(f"export/{name}")) for name in ("compressed-tensors", "dense")]
    names += [str(exported.artifact(f"export/{name}")) for name in ("gguf", "bitfold")]
    options = ["--data", params["data"]["test"], "-S", "perplexity={seq_len:48,max_windows:3}"]
    tasks = ["-S", "lm_eval.tasks=[last_word]", "-S", "lm_eval.limit=6"]
    capsys.readouterr()
    main(["eval", str(model_folder("llama")), *names, *options, *tasks, "--json"])
    found, measured = json.loads(capsys.readouterr().out), exported.metrics("perplexity")
    assert [own["candidate"] for own in found] == names
    assert [own["bytes"] for own in found] == [
        own["bytes"] for own in exported.metrics("export").values()
    ]
    harness = exported.metrics("lm_eval")["last_word"]["perplexity"]
    for own in found:
        for key in ("perplexity", "kl", "kl_stderr", "top1_agreement"):
            assert own[key] == pytest.approx(measured[key], rel=1e-3)
        assert own["lm_eval"]["last_word"]["perplexity"] == pytest.approx(harness, rel=1e-3)
        assert own["original"]["perplexity"] == exported.metrics("baseline")["perplexity"]
    main(["eval", str(model_folder("llama")), names[0], *options])
    assert f"{measured['kl']:.3f} ± {measured['kl_stderr']:.3f}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("family", "quant"),
    [
        ("llama", {"type": "NVFP4", "act_bits": 4, "kv_type": "FP8"}),
        *((family, {"type": "Q4_0"}) for family in ("qwen3_moe", "gemma3", "granitemoehybrid")),
    ],
)
def test_other_formats_and_families_score_as_measured(
    new_project, model_folder, params, family, quant
):
    name = "gguf" if quant["type"] == "Q4_0" else "compressed-tensors"
    project = new_project(family).run(
        QUICKLY | {"quant": quant, "export.formats": [name]}, "export"
    )
    found = bitfold.evaluate(model_folder(family), project.artifact(f"export/{name}"), params)
    assert found["kl"] == pytest.approx(project.metrics("perplexity")["kl"], rel=0.02)


@needs_llama_cpp
def test_llama_quantizes_q4_k_m_scores_as_in_transformers_own_reader(project, params, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.04}
    folder, file = save_model(tmp_path / "model", **sizes), tmp_path / "q4.gguf"
    changes = {"model.name": str(folder), "quant.bits": 16, "export.formats": ["gguf"]}
    project.run(QUICKLY | changes, "export")
    llama("llama-quantize", project.artifact("export/gguf/model.gguf"), file, "Q4_K_M", 1)
    llama("llama-gguf-split", "--split-max-tensors", 12, file, tmp_path / "part")
    stock = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=file.name, dtype=torch.float32)
    for given in file, tmp_path / "part-00001-of-00002.gguf":
        found = bitfold.evaluate(folder, given, params)
        assert found["kl"] == pytest.approx(plain_kl(folder, stock), rel=1e-3)
        assert found["bytes"] == pytest.approx(file.stat().st_size, rel=0.01)


def save_adapter(folder, **sizes):
    config = LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    get_peft_model(make_model(**sizes), config).save_pretrained(folder)
    return folder


def test_an_adapter_scores_as_in_peft(model_folder, params, tmp_path):
    source, adapter = model_folder("llama"), save_adapter(tmp_path)
    base = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    expected = plain_kl(source, PeftModel.from_pretrained(base, adapter))
    assert bitfold.evaluate(source, adapter, params)["kl"] == pytest.approx(expected, rel=1e-3)


def test_what_is_not_a_form_of_the_original_is_refused_by_name(exported, model_folder, tmp_path):
    source, file = model_folder("llama"), exported.artifact("export/gguf/model.gguf")
    deeper = save_model(tmp_path / "deeper", num_hidden_layers=3)
    spelt = save_model(tmp_path / "spelt", tokenizer=sentencepiece_tokenizer(), vocab_size=512)
    (tmp_path / "cut.gguf").write_bytes(file.read_bytes()[:-999])
    turned = shutil.copytree(source, tmp_path / "turned")
    config = read_json(source / "config.json")
    config["rope_parameters"]["rope_theta"] = 77.0
    write_json(turned / "config.json", config)
    for original, candidate, message in [
        (source, deeper, r"another shape .*layers\.2\..* absent in the original"),
        (source, spelt, "another vocabulary .*token 0 is '<unk>' in it"),
        (source, save_adapter(tmp_path / "wide", intermediate_size=96), r"shape .*\[8, 96\]"),
        (source, save_adapter(tmp_path / "short", num_hidden_layers=1), "is absent in it"),
        (deeper, file, r"another shape .*blk\.2\..* absent in it"),
        (spelt, file, "another vocabulary"),
        (turned, file, "rope.freq_base is 10000"),
        (source, tmp_path / "cut.gguf", "may be cut short"),
        (source, tmp_path / "none.gguf", "no such file"),
        (source, exported.artifact("report").parent, "holds no weights"),
    ]:
        with pytest.raises(bitfold.BitfoldError, match=f"^{candidate}: .*{message}"):
            bitfold.evaluate(original, candidate)
    with pytest.raises(bitfold.BitfoldError, match=r"quant\.bits: scoring does not use"):
        bitfold.evaluate(source, source, {"quant": {"bits": 3}})

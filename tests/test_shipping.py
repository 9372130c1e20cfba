"""What ships beside the weights: the source's files, stop tokens, the card and the Modelfile."""

import json
import os
import re
import shlex
import shutil
from contextlib import chdir
from pathlib import Path

import gguf
import pytest
from huggingface_hub import ModelCard
from tokenizers import AddedToken, Tokenizer, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import bitfold
from bitfold.commands.main import main
from bitfold.config.params import Params
from bitfold.config.reading import nested, overlay
from bitfold.export.card import command
from bitfold.export.gguf.ollama import modelfile
from bitfold.export.gguf.tokenizer import model_name
from bitfold.files import read_json, write_json
from tests.test_gguf import llama, needs_llama_cpp, sentencepiece_tokenizer
from tests.test_reports import Page
from tests.tiny import CHAT_TEMPLATE, corpus, make_tokenizer, save_model

QUICKLY = {"train.method": "none", "ptq.method": "rtn"}
FOLDERS = ["compressed-tensors", "dense", "bitfold"]
END = 2  # of a turn. The tokenizer's own end is 0.


@pytest.fixture
def source(tmp_path, model_folder):
    """A folder as transformers 4 wrote them, whose tokenizer.json splits digits."""
    folder = shutil.copytree(model_folder("llama"), tmp_path / "my-phi3-student")
    config = read_json(folder / "config.json")
    del config["rope_parameters"], config["dtype"]
    write_json(folder / "config.json", config | {"rope_theta": 500, "torch_dtype": "bfloat16"})
    rules = Tokenizer.from_file(str(folder / "tokenizer.json"))
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(False)]
    rules.pre_tokenizer = pre_tokenizers.Sequence(steps)
    rules.save(str(folder / "tokenizer.json"))
    settings = read_json(folder / "tokenizer_config.json") | {"tokenizer_class": "GPT2Tokenizer"}
    write_json(folder / "tokenizer_config.json", settings)
    # transformers loads this, and refuses to save it.
    (folder / "generation_config.json").write_text('{"eos_token_id":[2,0,7],"temperature":0.25}')
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    (folder / "LICENSE").write_text("Do as you like.")
    (folder / "README.md").write_text("---\nlicense: other\nlicense_name: own\n---\n")
    (folder / "trainer_state.json").write_text("{}")
    return folder


def test_the_sources_files_ship_as_they_are(project, source):
    before = os.umask(0o027)
    try:
        project.run(QUICKLY | {"model.name": str(source), "export.formats": FOLDERS}, "export")
    finally:
        os.umask(before)
    for folder in (project.artifact(f"export/{name}") for name in FOLDERS):
        files = {str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()}
        for name in files - {"config.json", "model.safetensors", "README.md", "trainer_state.json"}:
            assert (folder / name).read_bytes() == (source / name).read_bytes(), name
        assert not (folder / "trainer_state.json").exists()
        config = read_json(folder / "config.json")
        config.pop("quantization_config", None)
        types = dict.fromkeys(
            ("dtype", "torch_dtype"), "bfloat16" if "-" in folder.name else "float32"
        )
        assert config == read_json(source / "config.json") | types
        assert {path.stat().st_mode & 0o777 for path in folder.glob("*.*")} == {0o640}
        card = ModelCard.load(folder / "README.md").data
        assert (card.license, card.license_name) == ("other", "own")


def test_what_a_program_changed_in_memory_ships_too(source, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(source)
    tokenizer = AutoTokenizer.from_pretrained(source)
    model.config.rms_norm_eps, model.generation_config.top_k = 0.01, 3
    params = nested(QUICKLY | {"data.seq_len": 16, "quant.group_size": 32})
    final = bitfold.prepare(model, tokenizer, corpus(), params).fuse()
    tokenizer(["a", "a b"], padding=True)
    final.export(tmp_path / "same", "dense")
    assert "Digits" in (tmp_path / "same/tokenizer.json").read_text()
    config = read_json(tmp_path / "same/config.json")
    assert (config["rms_norm_eps"], config["rope_theta"]) == (0.01, 500)
    assert read_json(tmp_path / "same/generation_config.json")["top_k"] == 3
    tokenizer.chat_template = "{{ messages }}"
    final.export(tmp_path / "changed", "dense")
    assert AutoTokenizer.from_pretrained(tmp_path / "changed").chat_template == "{{ messages }}"


@needs_llama_cpp
def test_a_gguf_has_the_files_tokens_every_stop_and_a_modelfile(project, source):
    project.run(QUICKLY | {"model.name": str(source), "export.formats": ["gguf"]}, "export")
    file, text = project.artifact("export/gguf/model.gguf"), "a\n\n1. b\n    20 ß 中<|end|> c"
    found = llama("llama-tokenize", "-m", file, "--no-escape", "-p", text, "--ids")[0]
    assert json.loads(found) == Tokenizer.from_file(str(source / "tokenizer.json")).encode(text).ids
    fields = {key: own.contents() for key, own in gguf.GGUFReader(file).fields.items()}
    assert [fields[f"tokenizer.ggml.{key}_token_id"] for key in ("eos", "eot", "eom")] == [0, 2, 7]
    assert fields["tokenizer.chat_template.tool_use"] == "{{ tools }}"
    assert (fields["general.license"], fields["general.sampling.temp"]) == ("other", 0.25)
    assert file.with_name("Modelfile").read_text().splitlines() == [
        "FROM ./model.gguf",
        *(f'PARAMETER stop "{token}"' for token in ("<|end|>", "<|endoftext|>", "%")),
        "PARAMETER temperature 0.25",
        "PARAMETER repeat_penalty 1.0",
    ]


def test_the_modelfile_has_a_templates_default_system_prompt():
    opening = (
        "{% if messages[0].role != 'system' %}<|start|>system\nBe (very) kind.<|end|>\n{% endif %}"
    )
    for template, last in (
        (opening + CHAT_TEMPLATE, 'SYSTEM """Be (very) kind."""'),
        (CHAT_TEMPLATE, "PARAMETER repeat_penalty 1.0"),
    ):
        assert modelfile("a", GenerationConfig(), make_tokenizer(template)).splitlines()[-1] == last


def test_only_phi_3s_tokenizer_gets_its_name():
    assert model_name("my-Phi-3", make_tokenizer()) == "my-Phi 3"
    tokenizer = sentencepiece_tokenizer()

    tokenizer.add_tokens(["<|endoftext|>", AddedToken("</s>", rstrip=True, special=True)])
    assert [model_name(name, tokenizer) for name in ("mine", "Phi-3")] == ["mine (phi3)", "Phi-3"]


def test_a_space_that_only_llama_cpp_adds_is_noted(project, tmp_path):
    folder = save_model(tmp_path / "model", "mistral", sentencepiece_tokenizer(), vocab_size=512)
    project.run(QUICKLY | {"model.name": str(folder), "export.formats": ["gguf"]}, "export")
    assert "space after a special token" in project.artifact("export/gguf/README.md").read_text()


def test_a_tuned_chat_stops_and_the_report_parts_tuning_from_rounding(
    project, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("bitfold.evaluation.samples.NEW_TOKENS", 8)
    data, answer = tmp_path / "chats.jsonl", {"role": "assistant", "content": "Pong."}
    chats = ([{"role": "user", "content": f"Ping {n}"}, answer] for n in range(24))
    data.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    changes = {
        "data": {"train": str(data), "test": str(data), "seq_len": 48},
        "train": {"method": "full", "lr": 0.01, "steps": 24, "validate_every": 24},
        "export.formats": ["compressed-tensors", "gguf"],
    }
    folder = project.run(changes).artifact("export/compressed-tensors")
    tokenizer, turn = AutoTokenizer.from_pretrained(folder), [{"role": "user", "content": "Ping 3"}]
    asked = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
    said = AutoModelForCausalLM.from_pretrained(folder).generate(**asked, max_new_tokens=30)
    assert tokenizer.decode(said[0, asked["input_ids"].shape[1] :]) == "Pong.<|end|>"
    capsys.readouterr()
    with chdir(project.folder):
        main(["generate", "Ping 3", "--chat"])
        assert capsys.readouterr().out == "Pong.\n"
        main(["generate", tokenizer.decode(said[0, :-1])])
        assert "try --chat" in capsys.readouterr().err
    reader = gguf.GGUFReader(project.artifact("export/gguf/model.gguf"))
    assert reader.fields["tokenizer.ggml.eot_token_id"].contents() == END

    final, before = project.metrics("perplexity"), project.metrics("baseline")["perplexity"]
    report = Page(project.artifact("report/index.html").read_text()).text
    assert "100% of the test is also in the training data" in report
    assert re.search(r"Tuned, in float.*Ping \d+\s+assistant\s.*Pong\.Pong\.", report, re.S)
    tuned = project.run(changes | {"quant.bits": 16}, "perplexity").metrics("perplexity")
    assert "tuned" not in tuned
    assert (final["tuned"]["perplexity"], final["tuned"]["kl"]) == (
        tuned["perplexity"],
        tuned["kl"],
    )
    rounding = final["perplexity"] / tuned["perplexity"] - 1
    assert final["rounding"]["perplexity_change"] == pytest.approx(rounding, abs=1e-4)
    assert tuned["perplexity_change"] == pytest.approx(tuned["perplexity"] / before - 1, abs=1e-4)
    assert 0 < final["rounding"]["kl"] < final["kl"] / 10


def test_the_cards_command_makes_the_same_file(project, tmp_path):
    changes = {"quant.layers": [{"match": "*.down_proj", "bits": 8}], "train.lr": 2e-5}
    folder = project.run(changes, "export").artifact("export/compressed-tensors")
    (typed,) = re.findall(r"```sh\n(.*?)\n```", (folder / "README.md").read_text(), re.S)
    for path in map(Path, (project.settings["model.name"], project.settings["data"]["train"])):
        (tmp_path / path.name).symlink_to(path)  # The card names only their last parts.
    with chdir(tmp_path):
        main(shlex.split(typed.replace("\\\n", ""))[1:])
    weights = "model.safetensors"
    assert (tmp_path / "out" / weights).read_bytes() == (folder / weights).read_bytes()


def test_users_text_stays_text_in_the_command(monkeypatch):
    params = {"data": {"train": ["a b,c", '$(x) "é" \\', "it's\\"]}, "quant": {"group_size": None}}
    seen = []

    def record(model, output, given, *_):
        seen.extend(given)
        raise KeyboardInterrupt

    monkeypatch.setattr("bitfold.run.quantize.quantize", record)
    typed = command(overlay(Params().model_dump(), params), "1234", ["gguf"])
    with pytest.raises(SystemExit):
        main(shlex.split(typed.replace(" \\\n", " "))[1:])
    assert {key: seen[0][key] for key in params} == params
    assert seen[0]["model"]["revision"] == "1234"

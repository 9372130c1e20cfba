"""An export holds nothing of the user's but the model, and nothing of theirs is replaced."""

import json
import shutil
import stat
from contextlib import chdir

import pytest

import bitfold
from bitfold.commands.main import main
from bitfold.config.reading import nested
from bitfold.files import hash_file, read_json, write_json, write_json_lines
from tests.test_dvc import Shell
from tests.tiny import CHAT_TEMPLATE, corpus, make_model, make_tokenizer

QUICK = ["--recipe", "gptq", "-Sptq.method=rtn", "-Sdata.seq_len=32", "-Slm_eval.tasks=[]"]
QUICK += ["-Sperplexity={seq_len:32,max_windows:2}"]


@pytest.fixture
def quantize(tmp_path, model_folder):
    with chdir(tmp_path):
        yield lambda *more, family="llama": main(
            ["quantize", str(model_folder(family)), "-o", "out", *QUICK, *more]
        )


def files_that_hold(folder, text):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return [path.name for path in files if text.encode() in path.read_bytes()]


@pytest.mark.parametrize("kind", ["text", "chat", "cot"])
def test_no_file_of_an_export_holds_the_users_text(tmp_path, project, kind):
    def row(n, word):
        said = f"{word} number {n} lives at the {word} house. " * 4
        turns = [("user", said), ("Zaphod", "Hello"), ("assistant", word)]
        return {
            "text": {"text": said, "Trillian": "a note"},
            "chat": {"messages": [{"role": role, "content": text} for role, text in turns]},
            "cot": {"question": said, "rationale": word, "answer": word},
        }[kind]

    write_json_lines(tmp_path / "private.jsonl", (row(n, "Marvin") for n in range(12)))
    write_json_lines(tmp_path / "secret.jsonl", (row(n, "Slartibart") for n in range(12)))
    data = {"train": str(tmp_path / "private.jsonl"), "test": str(tmp_path / "secret.jsonl")}
    changes = {"data": data | {"seq_len": 192}, "train.method": "lora"}
    params = nested(project.settings | changes)
    bitfold.quantize(params["model"]["name"], tmp_path / "out", params)
    for word in ("Marvin", "Slartibart", "trillian", "zaphod"):
        assert not files_that_hold(tmp_path / "out", word), word
    own_report = project.run(changes).artifact("report/index.html").read_text()
    assert "Marvin" in own_report and "Slartibart" in own_report


def test_no_file_of_an_export_holds_a_local_path(tmp_path, small, model_folder):
    home = tmp_path / "home-of-arthur"
    model = shutil.copytree(model_folder("llama"), home / "my-model")
    for name, key in ("config", "_name_or_path"), ("tokenizer_config", "special_tokens_map_file"):
        file = model / f"{name}.json"
        write_json(file, read_json(file) | {key: str(home / "checkpoint-5")})
    text = str(shutil.copy(small()["data"]["train"], home / "texts.jsonl"))
    (home / "rows.txt").write_text("0 1 2 3 4 5")
    (home / "chat.jinja").write_text(CHAT_TEMPLATE)
    changes = {
        "model": {"name": str(model), "chat_template": str(home / "chat.jinja")},
        "data": {"train": [text], "validation": text, "test": text, "rows": str(home / "rows.txt")},
        "perplexity.extra": [{"name": "more", "data": str(home / "*.jsonl")}],
        "train.method": "lora",
        "export.formats": ["compressed-tensors", "gguf", "dense", "peft", "bitfold"],
    }
    params = nested(small() | changes | {"data.seq_len": 32})
    bitfold.quantize(model, tmp_path / "out", params)
    assert not files_that_hold(tmp_path / "out", home.name)
    card = (tmp_path / "out/README.md").read_text()
    assert "# my-model, as" in card and "from my-model (SHA-256 " in card
    assert "| texts.jsonl |" in card

    stock = make_model().from_pretrained(model)
    settings = {"data": {"seq_len": 16}, "model": {}, "calibrate": {"init": "rtn"}}
    final = bitfold.prepare(stock, make_tokenizer(), corpus(), settings).fuse()
    for name in "compressed-tensors", "gguf", "bitfold":
        final.export(tmp_path / name, name)
        assert not files_that_hold(tmp_path / name, home.name)


def test_a_private_folder_stays_private(quantize, tmp_path):
    (tmp_path / "out").mkdir(0o700)
    quantize()
    (tmp_path / "saved").mkdir(0o750)
    settings = {"data": {"seq_len": 16}, "calibrate": {"init": "rtn"}}
    bitfold.prepare(make_model(), make_tokenizer(), corpus(), settings).fuse().save("saved")
    modes = [stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("out", "saved")]
    assert modes == [0o700, 0o750]


@pytest.mark.parametrize(("more", "family"), [(["--bits", "8"], "llama"), ([], "qwen2")])
def test_an_earlier_result_is_replaced_only_with_overwrite(
    quantize, tmp_path, capsys, more, family
):
    quantize()
    first = hash_file(tmp_path / "out/model.safetensors")
    capsys.readouterr()
    with pytest.raises(SystemExit, match=r"result of another run.*--overwrite"):
        quantize(*more, family=family)
    assert "tokenize" not in capsys.readouterr().err
    assert hash_file(tmp_path / "out/model.safetensors") == first
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    quantize(*more, "--overwrite", family=family)
    assert hash_file(tmp_path / "out/model.safetensors") != first


def test_seeds_does_not_replace_a_table_of_the_users(tmp_path):
    (tmp_path / "mine.csv").write_text("mine")
    with chdir(tmp_path), pytest.raises(SystemExit, match=r"mine\.csv exists.*--overwrite"):
        main(["seeds", "--csv", "mine.csv"])


@pytest.mark.parametrize(
    "typed",
    [
        "quantize m -o out --bits 3 --bits 4",
        "quantize m -o out --fit 8 --context 64 --context 128",
        "quantize m -o out -o other",
        "quantize m -o out -S seed=10 -S seed=8",
        "quantize m -o out -S quant={bits:3} -S quant.bits=2",
        "eval m c -S perplexity.seq_len=10 -S perplexity.seq_len=8",
        "init project --recipe best --recipe gguf",
        "data --rows 10 --rows 8",
        "seeds --seeds 1 2 --seeds 3 4",
    ],
)
def test_no_repeated_option_drops_a_value(typed, tmp_path, capsys):
    with chdir(tmp_path), pytest.raises(SystemExit) as stop:
        main(typed.split())
    assert "takes one value" in capsys.readouterr().err or "also gives" in str(stop.value)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("quantise m -o out", "quantize"),
        ("quantize m --ouput out", "--output"),
        ("quantize m -o out --max_mb=80", "--max-mb"),
        ("plan m --fromat gguf", "--format"),
    ],
)
def test_a_mistyped_name_gets_a_suggestion(typed, meant, capsys):
    with pytest.raises(SystemExit):
        main(typed.split())
    assert f"Did you mean {meant}?" in capsys.readouterr().err


def test_a_hidden_folder_that_bitfold_did_not_make_is_left_alone(quantize, tmp_path):
    for name in ".out.bitfold", ".saved.partial":
        write_json(tmp_path / name / "mine.json", 1)
    with pytest.raises(SystemExit, match=r"\.out\.bitfold, but that exists and it did not make"):
        quantize()
    settings = {"data": {"seq_len": 16}, "calibrate": {"init": "rtn"}}
    bitfold.prepare(make_model(), make_tokenizer(), corpus(), settings).fuse().save("saved")
    for name in ".out.bitfold", ".saved.partial":
        assert [path.name for path in (tmp_path / name).iterdir()] == ["mine.json"]


def test_a_new_project_sends_no_analytics_and_takes_no_ones_metrics(tmp_path):
    main(["init", str(tmp_path / "new")])
    shell = Shell(tmp_path / "new")
    assert shell("dvc", "config", "core.analytics").strip() == "false"
    assert not shell("git", "status", "--porcelain")
    (tmp_path / "old/metrics").mkdir(parents=True)
    (tmp_path / "old/metrics/train.json").write_text(json.dumps({"mine": 1}))
    with pytest.raises(SystemExit, match=r"already has metrics/train\.json"):
        main(["init", str(tmp_path / "old")])

"""Data is used as its user meant it: read right, whole, and to tune only when they ask."""

import itertools
import json
import subprocess
import sys

import pytest
from tokenizers import Tokenizer

import bitfold
from bitfold.data.store import IGNORED, TokenRows
from bitfold.errors import BitfoldError
from bitfold.evaluation import scoring
from bitfold.files import write_json_lines
from bitfold.run import rounding
from tests.test_files import examples
from tests.test_shipping import source  # noqa: F401
from tests.tiny import corpus, make_model, make_tokenizer

BOS = 1
SENTENCES = {
    "cp1252": "Un café au lait, s’il vous plaît. À bientôt, garçon",
    "cp1251": "Привет, как дела? Это пример текста",
    "gbk": "你好，世界。这是一个例子",
    "shift_jis": "こんにちは世界。これは例です",
    "cp1250": "Zażółć gęślą jaźń, proszę pana",
    "cp1253": "Καλημέρα κόσμε, τι κάνεις",
}


def table(path, texts, encoding):
    path.write_bytes("".join(f'"{text}"\n' for text in ["text", *texts]).encode(encoding))
    return path


def rows_of(project, split="train"):
    return TokenRows(project.artifact(f"tokenize/{split}.arrow")).first(None)


def chats(path, count, words=lambda n: 3):
    def chat(n):
        answer = {"role": "assistant", "content": "Pong. " * words(n)}
        return {"messages": [{"role": "user", "content": f"Ping {n}"}, answer]}

    write_json_lines(path, map(chat, range(count)))
    return str(path)


@pytest.mark.parametrize("byte", [b"\xff", b"\xe9", b"\x81"])
def test_one_bad_byte_in_utf_8_is_an_error_with_its_line(tmp_path, byte):
    file = table(tmp_path / "a.csv", ["The café is open", "and so is the BAR", "Goodbye"], "utf-8")
    file.write_bytes(file.read_bytes().replace(b"BAR", byte))
    with pytest.raises(BitfoldError, match="line 3: not valid UTF-8"):
        examples(file)


@pytest.mark.parametrize("english", [0, 50])
@pytest.mark.parametrize("encoding", SENTENCES)
def test_a_legacy_table_is_never_garbled(tmp_path, encoding, english):
    texts = [f"This is row {n} of the table." for n in range(english)] + [SENTENCES[encoding]] * 2
    file = table(tmp_path / "a.csv", texts, encoding)
    assert [own.target for own in examples(file, encoding=encoding)] == texts
    if encoding == "cp1252":
        assert [own.target for own in examples(file)] == texts
    else:
        with pytest.raises(BitfoldError, match=rf"line {english + 2}: .*data\.encoding"):
            examples(file)


@pytest.mark.parametrize("text", ["Привет, мир\nи всё\n", "一个例子\n", "plain\n"])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
def test_wide_text_with_no_mark_is_read_as_named(tmp_path, text, encoding):
    for actual in encoding, "utf-8", "utf-16":  # The others of a mixed folder stay readable.
        (tmp_path / "a.txt").write_bytes(text.encode(actual))
        assert "".join(e.target for e in examples(tmp_path / "a.txt", encoding=encoding)) == text


@pytest.mark.parametrize(
    ("train", "objective"),
    [
        ({}, "distill"),
        ({"method": "scales", "also": ["norms"]}, "distill"),
        ({"loss": "ce"}, "ce"),
        ({"method": "lora"}, "ce"),
    ],
    ids=str,
)
def test_chats_tune_only_under_a_tuning_method_or_loss(project, tmp_path, train, objective):
    changes = {"data.train": chats(tmp_path / "a.jsonl", 12), "train": train}
    assert project.run(changes, "train").metrics("train")["objective"] == objective


def test_chats_with_no_word_about_training_take_no_step(tmp_path, model_folder):
    params = {"data": {"train": chats(tmp_path / "a.jsonl", 40)}, "lm_eval": {"tasks": []}}
    params["perplexity"] = {"chat": {"answers": 0}}
    metrics = bitfold.quantize(model_folder("llama"), tmp_path / "out", params)
    assert metrics["train"]["steps"] == 0 < metrics["tokenize"]["calibration"]["tokens_from_train"]


@pytest.mark.parametrize("train", [{"method": "lora"}, {"method": "scales", "loss": "ce"}], ids=str)
@pytest.mark.parametrize("kind", ["chats", "text"])
def test_tuning_reads_all_of_the_data_once(project, tmp_path, kind, train):
    texts = [f"This is sentence {n} of the text, which ends here." for n in range(60)]
    write_json_lines(tmp_path / "text", ({"text": text} for text in texts))
    file = (tmp_path / "text").rename(tmp_path / "a.jsonl")
    data = {"train": chats(file, 70) if kind == "chats" else str(file), "seq_len": 64}
    project.run({"data": data, "train": train | {"steps": None, "validate_every": None}}, "train")
    rows = rows_of(project)
    assert len(rows) > 12 and project.metrics("train")["steps"] == -(-len(rows) // 4)
    targets = sum(token != IGNORED for ids, labels in rows for token in (labels or ids)[1:])
    assert project.metrics("train")["tokens"] == targets
    if kind == "text":
        every = sum(len(ids) for ids, _ in rows + rows_of(project, "validation"))
        assert every == sum(len(ids) + 1 for ids in make_tokenizer()(texts)["input_ids"])


def default_length(project, tmp_path, words):
    del project.settings["data"]["seq_len"]
    return {"data.train": chats(tmp_path / "a.jsonl", 8, words), "train.method": "lora"}


def test_by_default_rows_are_whole_up_to_the_models_context(project, tmp_path):
    changes = default_length(project, tmp_path, lambda n: 1000 if n == 7 else 12 * (n + 1))
    counts = project.run(changes, "tokenize").metrics("tokenize")["train"]
    assert (counts["rows_truncated"], counts["rows_dropped"]) == (1, 0)
    *others, longest = sorted(len(i) for i, _ in rows_of(project) + rows_of(project, "validation"))
    assert longest == 512 and 256 < others[-1] < 512


def test_by_default_rows_are_no_longer_than_the_memory_allows(project, tmp_path, capsys):
    changes = default_length(project, tmp_path, lambda n: 80) | {"train.batch_size": 512}
    changes |= {"train.gradient_checkpointing": False, "resources.device": "cpu"}
    tight = changes | {"resources.memory_gb": 3}
    assert project.run(tight, "tokenize").metrics("tokenize")["train"]["longest_row"] == 256
    assert "8 cut at 256 tokens" in capsys.readouterr().err
    roomy = changes | {"resources.memory_gb": 100, "seed": 1}
    assert project.run(roomy, "tokenize").metrics("tokenize")["train"]["rows_truncated"] == 0
    with pytest.raises(BitfoldError, match=r"room for 256\. Set data\.seq_len"):
        project.run(tight | {"seed": 1}, "calibrate")


def test_every_window_starts_with_bos_if_the_model_needs_it(project, monkeypatch):
    seen = []
    for module in scoring, rounding:

        def record(rows, *arguments, original=module.inference_batches, **options):
            seen.append(rows := list(rows))
            return original(rows, *arguments, **options)

        monkeypatch.setattr(module, "inference_batches", record)
    project.run({"model.add_bos": True, "train.method": "none"}, "perplexity")
    settings = {"model": {"add_bos": True}, "data": {"seq_len": 16}, "calibrate": {"init": "gptq"}}
    bitfold.prepare(make_model(), make_tokenizer(), corpus(), settings)
    rows = [ids for ids, _ in itertools.chain(rows_of(project), *seen)]
    assert len(seen) == 5 and all(ids[0] == BOS != ids[1] for ids in rows)

    def text_tokens():
        every = rows_of(project) + rows_of(project, "validation")
        return [token for ids, _ in every for token in ids if token != BOS]

    with_bos = len(text_tokens())
    project.run(until="tokenize")
    assert abs(with_bos - len(text_tokens())) < 32  # Only the last window's worth may differ.


def test_text_is_split_as_the_tokenizers_file_says(project, source, tmp_path):  # noqa: F811
    text = "a\n\n1. b\n    20 and   3 more " * 8
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": text}))
    project.run({"model.name": str(source), "data.test": str(tmp_path / "a.jsonl")}, "tokenize")
    expected = Tokenizer.from_file(str(source / "tokenizer.json")).encode(text).ids
    assert rows_of(project, "test/test")[0][0] == expected


@pytest.mark.parametrize("kind", ["text", "completion"])
def test_a_hub_set_is_read_only_as_far_as_the_run_can_use(project, monkeypatch, kind):
    read = {}

    def endless(hub_set):
        for number in range(1, 20_000):
            read[hub_set.name], text = number, f"{number} {corpus()[0][:400]}"
            yield {"text": text} if kind == "text" else {"prompt": text[:20], "completion": "Yes"}
        pytest.fail(f"all of {hub_set.name} was read")

    monkeypatch.setattr("bitfold.data.readers._hub_rows", endless)
    first, second, test = (f"hub:me/{name}@{'a' * 40}" for name in ("first", "second", "test"))
    project.run({"data": {"train": [first, second], "test": test}}, "tokenize")
    assert len(read) == 3 and min(read.values()) > 1000


PEAK = """
import sys
from bitfold.commands.main import main
from bitfold.machine import peak_memory
main(["data", sys.argv[1], "--model", sys.argv[2], "-S", "data.max_tokens=100000"])
print(peak_memory())
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
@pytest.mark.parametrize("name", ["turn.jsonl", "cell.csv"])
def test_a_huge_row_takes_little_more_memory_than_reading_it(tmp_path, model_folder, name):
    def peak(size):
        texts = [f"Question {n}" for n in range(4)] + ["ab cd " * (size // 6)]
        if name == "cell.csv":
            file = tmp_path / name
            file.write_text("prompt,completion\n" + "".join(f"{text},Yes\n" for text in texts))
        else:
            answer = {"role": "assistant", "content": "Yes"}
            rows = ({"messages": [{"role": "user", "content": text}, answer]} for text in texts)
            write_json_lines(file := tmp_path / name, rows)
        command = [sys.executable, "-c", PEAK, file, model_folder("llama")]
        return int(subprocess.run(command, capture_output=True, check=True).stdout.split()[-1])

    assert peak(20_000_000) - peak(20_000) < 12 * 20_000_000

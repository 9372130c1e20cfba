"""Sources, formats and labels."""

import json
import re
import shutil
from contextlib import chdir
from pathlib import Path

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from bitfold.commands.main import main
from bitfold.data import store
from bitfold.data.batches import collate, epoch_batches
from bitfold.data.builtin import builtin_rows
from bitfold.data.encoding import Encoder
from bitfold.data.formats import Example
from bitfold.data.grading import detect_kind, grade
from bitfold.data.store import IGNORED, TokenRows
from bitfold.errors import BitfoldError
from tests.test_files import examples
from tests.test_gguf import sentencepiece_tokenizer
from tests.tiny import corpus, make_model, make_tokenizer

SAMPLES = Path(__file__).parents[1] / "data/samples"


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def tokens(project, split="train"):
    return TokenRows(project.artifact(f"tokenize/{split}.arrow")).first(None)


def test_the_samples_are_detected_and_columns_can_be_named(tmp_path):
    assert {path.stem: examples(path)[0].format for path in SAMPLES.iterdir()} == {
        name: name for name in ("text", "completion", "chat", "cot")
    }
    write_rows(tmp_path / "a.jsonl", [{"Q": "1+1?", "A": 2, "text": "unused"}])
    (example,) = examples(tmp_path / "a.jsonl", question="q", answer="A")
    assert (example.format, example.prompt, example.answer) == ("cot", "1+1?", "2")


def test_every_kind_of_source_gives_the_same_tokens(project, tmp_path, monkeypatch):
    expected = tokens(project.run(until="tokenize"))
    folder = tmp_path / "texts [all]"
    folder.mkdir()
    for index, text in enumerate(corpus()):
        (folder / f"{index:02}.{['txt', 'md', 'raw'][index % 3]}").write_text(text)
    table = pyarrow.table({"text": corpus()})
    hub = tmp_path / "hub"
    (hub / "en").mkdir(parents=True)
    pyarrow.parquet.write_table(table, hub / "en/train.parquet")
    (hub / "README.md").write_text("---\nconfigs:\n- {config_name: en, data_dir: en}\n---\n")
    load, asked = datasets.load_dataset_builder, []
    monkeypatch.setattr(
        datasets,
        "load_dataset_builder",
        lambda name, *a, revision, **k: asked.append((name, revision)) or load(str(hub), *a, **k),
    )
    files = sorted(map(str, folder.iterdir()))
    for source in (
        str(folder),
        files,
        str(tmp_path / "texts*/*"),
        str(hub / "en/train.parquet"),
        f"hub:me/set@{'a' * 40}:en:train",
    ):
        assert tokens(project.run({"data.train": source}, "tokenize")) == expected
    assert asked == [("me/set", "a" * 40)]


def test_offline_a_hub_set_comes_from_the_cache_at_the_commit_that_it_has(
    project, tmp_path, monkeypatch, capsys
):
    expected, cache = tokens(project.run(until="tokenize")), tmp_path / "cache"
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", cache)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (tmp_path / "set").mkdir()
    write_rows(tmp_path / "set/train.jsonl", [{"text": text} for text in corpus()])
    datasets.load_dataset(str(tmp_path / "set"), cache_dir=str(cache))
    # As a download from the hub leaves it: under its owner, and its commit.
    (version,) = (cache / "set").rename(cache / "me___set").glob("default/*")
    next(path for path in version.iterdir() if path.is_dir()).rename(version / ("c" * 40))

    assert tokens(project.run({"data.train": "hub:me/set"}, "tokenize")) == expected
    assert "using the copy in the local cache" in capsys.readouterr().err
    assert "c" * 40 in project.artifact("resolve/tokenize.json").read_text()
    with pytest.raises(BitfoldError, match="the cache has commit c"):
        project.run({"data.train": f"hub:me/set@{'d' * 40}"}, "tokenize")
    with pytest.raises(BitfoldError, match="did not serve"):
        project.run({"data.train": "hub:me/set@a-branch"}, "tokenize")


def test_text_is_packed_shuffled_and_split_without_loss(project):
    tokenizer = make_tokenizer()
    stream = [token for text in corpus() for token in [*tokenizer(text)["input_ids"], 0]]
    windows = [stream[at : at + 32] for at in range(0, len(stream) - 31, 32)]
    train, held = (
        [ids for ids, _ in tokens(project.run(until="tokenize"), s)]
        for s in ("train", "validation")
    )
    assert sorted(train + held) == sorted(windows)
    assert len(held) == round(0.05 * len(windows))
    assert train[:5] != windows[:5]
    assert (
        datasets.Dataset.from_file(str(project.artifact("tokenize/train.arrow")))[0]["input_ids"]
        == train[0]
    )


def test_a_long_text_file_tokenizes_as_if_read_at_once(project, tmp_path):
    text = "\n".join(corpus() * 2)
    (tmp_path / "long.txt").write_text(text)
    project.run({"data.train": str(tmp_path / "long.txt")}, "tokenize")
    ids = [*make_tokenizer()(text)["input_ids"], 0]
    stored = [row for split in ("train", "validation") for row, _ in tokens(project, split)]
    assert sorted(stored) == sorted(ids[at : at + 32] for at in range(0, len(ids) - 31, 32))


def test_a_token_budget_stops_the_reading(project):
    counts = project.run({"data.max_tokens": 640}, "tokenize").metrics("tokenize")
    assert counts["train"]["tokens"] == counts["test"]["tokens"] == 640
    assert counts["train"]["rows_read"] < len(corpus()) / 2


def test_test_text_is_joined_as_in_the_gptq_paper(project, tmp_path):
    (tmp_path / "wiki.raw").write_text(" \n = Title = \n \n Some text . \n")
    project.run({"data.test": str(tmp_path / "wiki.raw"), "model.add_bos": True}, "tokenize")
    ((ids, _),) = tokens(project, "test/test")
    assert make_tokenizer().decode(ids) == "<|start|>\n\n = Title = \n\n\n\n\n Some text . \n"


def test_the_real_end_token_has_a_label_though_it_is_also_the_pad():
    encoder = Encoder(make_tokenizer(), add_bos=False, seq2seq=False)
    rows = [
        encoder.supervised(Example("completion", "", "Say:", said), False, 99)
        for said in (" a", " a b c d")
    ]
    batch = collate([(row.input_ids, row.labels) for row in rows], make_model().config)
    said = [encoder.tokenizer.decode(row[row != IGNORED]) for row in batch.targets]
    assert said == [" a<|endoftext|>", " a b c d<|endoftext|>"]


def test_rows_that_truncation_leaves_without_labels_are_counted_or_fatal(project, tmp_path):
    def chat(question):
        return {
            "messages": [
                {"role": "user", "content": question},
                {"role": "assistant", "content": "ok"},
            ]
        }

    path = write_rows(tmp_path / "a.jsonl", [chat("a"), chat("b"), chat("long " * 50)])
    counts = project.run({"data.train": path}, "tokenize").metrics("tokenize")["train"]
    assert (counts["rows_truncated"], counts["rows_without_labels"], counts["rows_dropped"]) == (
        1,
        1,
        1,
    )
    with pytest.raises(BitfoldError, match=r"no row of data\.train .* raise data\.seq_len"):
        project.run({"data.train": path, "data.seq_len": 4}, "tokenize")


def test_reasoning_rows(project, tmp_path, capsys):
    rows = [
        {
            "question": f"Q{q}?",
            "rationale": f"way {way}",
            "answer": "1,000",
            "teacher_answer": teacher,
        }
        for q in range(10)
        for way, teacher in enumerate([1000, "$1000.0", 999])
    ]
    test = [
        {"question": "q3? ", "answer": "So.\n#### 7"},
        {"question": "New?", "answer": "So.\n#### 8"},
    ]
    data = {
        "train": write_rows(tmp_path / "a.jsonl", rows),
        "test": write_rows(tmp_path / "b.jsonl", test),
    }
    counts = project.run({"data": data | {"validation_fraction": 0.3}}, "tokenize").metrics(
        "tokenize"
    )
    assert (counts["train"]["rows_wrong_teacher"], counts["test"]["also_in_train"]) == (10, 1)
    assert "1 questions of data.test also occur" in capsys.readouterr().err

    def texts(split):
        return [make_tokenizer().decode(ids) for ids, _ in tokens(project, split)]

    assert texts("test/test")[1] == "New? ### So. --> 8<|endoftext|>"
    held = {text[:3] for text in texts("validation")}
    assert (len(held), len(texts("validation"))) == (3, 6)
    assert not held & {text[:3] for text in texts("train")}
    project.run({"data": data | {"preset": "answer_only", "rows": [0, 3]}}, "tokenize")
    assert sorted(texts("train") + texts("validation")) == [
        f"Q{q}? ### 1,000<|endoftext|>" for q in (0, 1)
    ]


def texts_of(project, tokenizer=None):
    rows = [*tokens(project), *tokens(project, "validation")]
    return sorted((tokenizer or make_tokenizer()).decode(ids) for ids, _ in rows)


def test_named_columns_are_obeyed_or_refused(project, tmp_path, capsys):
    rows = [{"Facts": f"{n} of 9 go.", "Question": "Left?", "Answer": 9.0 - n} for n in (1, 2)]
    data = {"train": write_rows(tmp_path / "a.jsonl", rows), "preset": "answer_only"}
    project.run({"data": data | {"columns": {"input": "Facts"}}}, "tokenize")
    assert texts_of(project)[1] == "2 of 9 go. Left? ### 7.0<|endoftext|>"
    for columns, message in (
        ({"input": "Fatcs"}, "input is fatcs, which was never read: no row has it"),
        ({"input": "Facts", "system": "Facts"}, "gives facts two roles"),
    ):
        with pytest.raises(BitfoldError, match=message):
            project.run({"data": data | {"columns": columns}}, "tokenize")

    rows = [{"input": f"Say {n}:", "output": " ok", "why": "So.", "system": ""} for n in (1, 2, 2)]
    data = {"train": write_rows(tmp_path / "b.jsonl", rows), "columns": {"prompt": "input"}}
    counts = project.run({"data": data}, "tokenize").metrics("tokenize")["train"]
    assert texts_of(project)[0] == "Say 1: ok<|endoftext|>"
    assert (counts["unused"], counts["rows_repeated"]) == (["why"], 1)
    assert "not used: the columns why" in capsys.readouterr().err
    with pytest.raises(BitfoldError, match="have no rationale"):
        project.run(
            {"data": data | {"columns": {"prompt": "input", "rationale": "why"}}}, "tokenize"
        )


@pytest.mark.parametrize("marked", [False, True])
def test_each_marker_comes_once(project, tmp_path, marked):
    start, end = ("<|start|>", "<|endoftext|>\n") if marked else ("", "")
    pairs = [{"prompt": f"{start}Say {n}:", "completion": f" ok{end}"} for n in range(20)]
    changes = {"model.add_bos": True, "data.train": write_rows(tmp_path / "a.jsonl", pairs)}
    assert texts_of(project.run(changes, "tokenize"))[0] == "<|start|>Say 0: ok<|endoftext|>"
    write_rows(tmp_path / "a.jsonl", [{"text": f"{start}a{end}"}] * 64)
    project.run(changes | {"data.seq_len": 6}, "tokenize")
    assert set(texts_of(project)) == {"<|start|>a<|endoftext|>" * 2}


def test_a_folder_gives_its_own_split_and_test_text_in_training_is_named(project, tmp_path, capsys):
    parts = {"train": corpus()[:12], "test": corpus()[12:]}
    (plain := tmp_path / "plain").mkdir()
    (plain / "README.md").write_text("About the data. " * 50)
    for split, texts in parts.items():
        write_rows(plain / f"{split}.jsonl", [{"text": text} for text in texts])
    sets = {split: datasets.Dataset.from_dict({"text": own}) for split, own in parts.items()}
    datasets.DatasetDict(sets).save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"text": "cached"})

    def run(train, test):
        project.run({"data": {"train": str(train), "test": str(test)}}, "tokenize")
        return tokens(project), tokens(project, "test/test")

    expected = run(plain / "train.jsonl", plain / "test.jsonl")
    apart = project.metrics("tokenize")["test"]["also_in_train"]
    assert run(plain, plain) == run(tmp_path / "saved", tmp_path / "saved") == expected
    assert run(tmp_path / "saved/train", tmp_path / "saved/test") == expected
    assert "leaves out README.md, test.jsonl" in capsys.readouterr().err
    run(plain / "*", plain)
    assert project.metrics("tokenize")["test"]["also_in_train"] > 10 * apart + 50
    assert "passages of data.test also occur in data.train" in capsys.readouterr().err
    with pytest.raises(BitfoldError, match="no file for validation alone"):
        project.run({"data.validation": str(plain)}, "resolve")


@pytest.mark.parametrize("make", [make_tokenizer, sentencepiece_tokenizer])
@pytest.mark.parametrize(
    "text",
    [" ".join(corpus() * 2).replace("\n", " "), "\n\n".join(corpus() * 2), "中文é" * 20_000],
    ids=["one line", "lines", "no spaces"],
)
def test_a_long_text_is_tokenized_in_small_pieces_as_if_at_once(make, text):
    encoder = Encoder(make(), add_bos=False, seq2seq=False)
    pieces = list(encoder.pieces([text[:7], text[7:]]))
    assert len(pieces) > 2 and max(len(piece.text) for piece in pieces) < 20_000
    found = [token for ids in encoder.tokens(pieces, closes=False) for token in ids]
    assert found == encoder.plain([text])[0]


def test_a_long_line_is_never_held_whole_and_is_still_one_row(project, tmp_path):
    long = " " * 70_000 + " ".join(corpus() * 3).replace("\n", " ") + " " * 140_000 + "end\n"
    lines = ["First.\n", long, " \n", "Last."]
    (path := tmp_path / "a.txt").write_text("".join(lines), newline="\r\n")
    assert max(len(own.target) for own in examples(path)) <= 1 << 16

    def run(train, test, **more):
        data = {"train": str(train), "test": str(test), "max_tokens": None, **more}
        project.run({"data": data}, "tokenize")
        return tokens(project), tokens(project, "test/test")

    whole = write_rows(tmp_path / "whole.jsonl", [{"text": "".join(lines)}])
    apart = write_rows(tmp_path / "apart.jsonl", [{"text": line} for line in lines])
    assert run(whole, apart) == run(path, path)
    assert project.metrics("tokenize")["test"]["rows_read"] == 4
    second = write_rows(tmp_path / "second.jsonl", [{"text": long}])
    assert run(second, apart) == run(path, path, rows=[1])


def test_bitfold_data_and_the_report_show_what_is_learnt(project, tmp_path, model_folder, capsys):
    rows = [{"prompt": f"<b>{n}</b>:", "completion": " yes" * bool(n), "id": n} for n in range(5)]
    path = write_rows(tmp_path / "a.jsonl", [*rows, rows[1]])
    bare = shutil.copytree(model_folder("llama"), tmp_path / "bare")
    (bare / "model.safetensors").unlink()
    with chdir(tmp_path):
        main(["data", path, "--model", str(bare), "--rows", "2", "-S", f"data.test={path}"])
    said = capsys.readouterr().out
    assert len(re.findall(r"<b>\d</b>:⟦ yes<\|endoftext\|>⟧", said)) == 2
    assert re.search(r"train +completion +6 +0 +1 +1 +\d+ +id", said)
    project.run({"data.train": path, "train.method": "none"})
    report = project.artifact("report/index.html").read_text()
    assert report.count("&lt;/b&gt;:<mark> yes&lt;|endoftext|&gt;</mark></pre>") == 3


def test_an_epoch_covers_each_row_once_in_batches_of_like_length(tmp_path):
    lengths = np.random.default_rng(0).integers(8, 256, 400)
    store.write_rows(tmp_path / "rows.arrow", (([1] * length, None) for length in lengths))
    rows = TokenRows(tmp_path / "rows.arrow")
    batches = epoch_batches(rows, 4, seed=0, epoch=0)
    assert sorted(index for batch in batches for index in batch) == list(range(len(rows)))
    padded = sum(lengths[batch].max() * len(batch) for batch in batches)
    assert padded < 1.2 * lengths.sum() < 0.8 * 4 * lengths.reshape(-1, 4).max(1).sum()
    assert batches != epoch_batches(rows, 4, seed=0, epoch=1)


def test_rows_of_nearly_one_length_are_mixed_since_length_may_give_the_answer_away(tmp_path):
    lengths = np.array([50, 54, 58, 62] * 100)
    store.write_rows(tmp_path / "rows.arrow", (([1] * length, None) for length in lengths))
    batches = epoch_batches(TokenRows(tmp_path / "rows.arrow"), 8, seed=0, epoch=0)
    assert all(len(set(lengths[batch])) > 1 for batch in batches)


def test_the_built_in_sets_are_right_and_their_splits_apart():
    for row in builtin_rows("builtin:coin-flip", "test"):
        assert row["answer"] == ("no" if row["question"].count(" flips ") % 2 else "yes")
    for row in builtin_rows("builtin:last-letters", "test"):
        assert row["answer"] == "".join(word[-1] for word in row["question"].split('"')[1].split())
    for name, column in (
        ("coin-flip", "question"),
        ("last-letters", "question"),
        ("python-docs", "text"),
    ):
        train, test = (
            {
                part
                for row in builtin_rows(f"builtin:{name}", split)
                for part in row[column].split("\n\n")
                if len(part) >= 40
            }
            for split in ("train", "test")
        )
        assert len(test) > 100
        assert not train & test


@pytest.mark.parametrize(
    ("text", "answer", "prediction", "correct"),
    [
        ("3 and 4 --> 1,200.0 or 5", "1200", "1200", True),
        ("first 12, then 3-7", "12", "7", False),
        ("so --> -0.50", "-.5", "-0.5", True),
        ("yes, 3 --> ", "3", None, False),
        ("No wait --> Yes.", "yes", "yes", True),
        ("A is wrong --> (C)", "C", "c", True),
        ("m, a --> Mane.\nmore", "mane", "mane", True),
        ("结果为-12。", "-12", "-12", True),
        ("结果为-12。", "12", "-12", False),
        ("是负12", "−12", "-12", True),
        ("应选C项", "C", "c", True),
        ("정답은 D입니다", "(D)", "d", True),
        ("It fell to −9.", "9", "-9", False),
        ("She owes -$1,050.", "$-1050", "-1050", True),
        ("model T-34", "34", "34", True),
        ("－２４", "-24", "-24", True),
        ("٣٫٥", "৩.৫", "3.5", True),
        ("so 3/4", "0.75", "0.75", True),
        ("so 3/4", "4", "0.75", False),
        (r"$-\frac{2}{6}$", "-1/3", "-1/3", True),
        ("1½ cups", "1 1/2", "1.5", True),
        ("on 3/4/2020", "2020", "2020", True),
        ("1.250,5 €", "1250.5", "1250.5", True),
        ("2,5", "5", "2.5", False),
        ("1,2,3", "3", "3", True),
        ("₹1,20,000", "120\u202f000", "120000", True),
        ("about 1.5e3", "1'500", "1500", True),
        ("40%", "40 %", "40", True),
        ("x = 7²", "72", "7", False),
        ("「ＳＴＲＡßE」。", "strasse", "strasse", True),
    ],
)
def test_grading(text, answer, prediction, correct):
    graded = grade(text, answer, detect_kind([answer]))
    assert (graded["prediction"], graded["correct"]) == (prediction, correct)

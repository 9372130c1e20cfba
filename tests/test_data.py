"""Users' files, formats and labels."""

import gzip
import json
from pathlib import Path

import datasets
import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from bitfold.config.params import Columns
from bitfold.data.batches import collate, epoch_batches
from bitfold.data.builtin import builtin_rows
from bitfold.data.encoding import Encoder
from bitfold.data.formats import Example, RowReader
from bitfold.data.grading import detect_kind, grade
from bitfold.data.readers import read_file
from bitfold.data.store import IGNORED, Rows
from bitfold.errors import BitfoldError
from tests.tiny import CHAT_TEMPLATE, corpus, make_model, make_tokenizer

SAMPLES = Path(__file__).parents[1] / "data/samples"
PAIRS = [("NA", "007"), ('Größe, "x"\nand y', "1.50")]
JSON_LINES = "".join(json.dumps({"prompt": p, "completion": c}) + "\n" for p, c in PAIRS)
CSV = 'prompt,completion\nNA,007\n"Größe, ""x""\nand y",1.50\n'


def examples(path, **columns):
    reader = RowReader("auto", Columns(**columns))
    return [reader.read(row) for row in read_file(path, reader.known_columns)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def tokens(project, split="train"):
    return Rows(project.artifact(f"tokenize/{split}.arrow")).first(None)


FILES = {
    "clean.jsonl": JSON_LINES.encode(),
    "bom and crlf [1].JSONL": ("\n" + JSON_LINES + "\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "wide.jsonl": JSON_LINES.encode("utf-16"),
    "wide without a mark.jsonl": JSON_LINES.encode("utf-16-be"),
    "number.jsonl": JSON_LINES.replace('"1.50"', '1.50, "extra": [1]').encode(),
    "array.json": json.dumps(
        [{" Prompt": p, "COMPLETION": c} for p, c in PAIRS], indent=1
    ).encode(),
    "packed.jsonl.gz": gzip.compress(JSON_LINES.encode()),
    "two frames.jsonl.zst": b"".join(
        zstandard.compress(line.encode()) for line in JSON_LINES.splitlines(True)
    ),
    "clean.csv": CSV.encode(),
    "excel.csv": 'My data;\n;\nPrompt ;Completion\nNA;007\n;\n"Größe, ""x""\nand y";1.50\n'.replace(
        "\n", "\r\n"
    ).encode("utf-8-sig"),
    "tabs.tsv": 'prompt\tcompletion\nNA\t007\n"Größe, ""x""\nand y"\t1.50\n'.encode("utf-16"),
}


@pytest.mark.parametrize("name", FILES)
def test_untidy_files_read_as_the_clean_one(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert [(e.prompt, e.target) for e in examples(tmp_path / name)] == PAIRS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b"', "line 3: not valid JSON"),
        (
            "a.jsonl",
            b'{"text": "a"}\n{"body": "b"}',
            r"line 2: has the columns body.*data\.columns",
        ),
        ("a.jsonl", b'{"text": ["a"]}', "line 1, text: should be text"),
        ("a.jsonl", b'{"text": "a", "text": "b"}', "line 1: .*same key twice"),
        ("a.jsonl", b'{"text": "\\ud800"}', "line 1, text: .*surrogate"),
        ("a.jsonl", b'{"text": ' + b"[" * 100_000, "nested too deeply"),
        ("a.txt", "ok\ncafé\n".encode("latin-1"), "line 2: not valid UTF-8"),
        ("a.csv", b"prompt,completion\na,b\na,b,c\n", "line 3: 3 cells"),
        ("a.csv", b'prompt,completion\na,"b\nc,d\n', "line 2: broken quoting"),
        ("a.csv", b"a,b\n1,2\n", "no header"),
        ("a.jsonl.gz", gzip.compress(JSON_LINES.encode())[:-12], "a.jsonl.gz"),
        ("a.jsonl.zst", zstandard.compress(JSON_LINES.encode())[:-4], "ends early"),
        ("a.parquet", b"not parquet", "not readable as Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "content",
)
def test_a_broken_file_gets_its_line_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BitfoldError, match=message):
        examples(tmp_path / name)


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
    load, asked = datasets.load_dataset, []
    monkeypatch.setattr(
        datasets,
        "load_dataset",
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


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CHAT_TEMPLATE, "assistant<|end|>user<|end|>"),
        (
            CHAT_TEMPLATE.replace(
                "{{ m.content | trim }}",
                "{% generation %}{{ m.content | trim }}{% endgeneration %}",
            ),
            "assistant<|end|>user<|end|>",
        ),
        (
            "{% for m in messages %}{{ m.role }}:\n{{ m.content | trim }}.{% endfor %}",
            "assistantuser<|endoftext|>",
        ),
    ],
    ids=["unmarked", "marked", "no end of turn"],
)
def test_only_the_assistants_turns_have_labels(tmp_path, template, expected):
    turns = [
        ("system", "user"),
        ("human", "assistant"),
        ("gpt", " assistant "),
        ("human", "again"),
        ("gpt", "user"),
    ]
    write_rows(
        tmp_path / "a.jsonl", [{"conversations": [{"from": f, "value": v} for f, v in turns]}]
    )
    encoder = Encoder(make_tokenizer(template), add_bos=False, seq2seq=False)
    encoded = encoder.supervised(examples(tmp_path / "a.jsonl")[0], False, 999)
    assert (
        encoder.tokenizer.decode([label for label in encoded.labels if label != IGNORED])
        == expected
    )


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


def test_an_epoch_covers_each_row_once_in_batches_of_like_length(project):
    project.run(
        {"data": {"train": "builtin:coin-flip", "seq_len": 256, "rows": list(range(200))}},
        "tokenize",
    )
    rows = Rows(project.artifact("tokenize/train.arrow"))
    batches = epoch_batches(rows, 4, seed=0, epoch=0)
    assert sorted(index for batch in batches for index in batch) == list(range(len(rows)))
    assert (
        sum(rows.lengths()[batch].max() * len(batch) for batch in batches)
        < 1.01 * rows.lengths().sum()
    )
    assert batches != epoch_batches(rows, 4, seed=0, epoch=1)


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
    ],
)
def test_grading(text, answer, prediction, correct):
    graded = grade(text, answer, detect_kind([answer]))
    assert (graded["prediction"], graded["correct"]) == (prediction, correct)

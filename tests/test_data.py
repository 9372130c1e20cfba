"""Sources, formats and labels."""

import json
from pathlib import Path

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from bitfold.data import store
from bitfold.data.batches import collate, epoch_batches
from bitfold.data.builtin import builtin_rows
from bitfold.data.encoding import Encoder
from bitfold.data.formats import Example
from bitfold.data.grading import detect_kind, grade
from bitfold.data.store import IGNORED, TokenRows
from bitfold.errors import BitfoldError
from tests.test_files import examples
from tests.tiny import CHAT_TEMPLATE, corpus, make_model, make_tokenizer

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
    ],
)
def test_grading(text, answer, prediction, correct):
    graded = grade(text, answer, detect_kind([answer]))
    assert (graded["prediction"], graded["correct"]) == (prediction, correct)

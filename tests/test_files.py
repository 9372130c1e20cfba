"""Users' files, as they really come."""

import gzip
import io
import json
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from bitfold.config.params import Columns
from bitfold.data import jsonfiles, textfiles
from bitfold.data.formats import RowReader
from bitfold.data.readers import Reading, read_file
from bitfold.errors import BitfoldError

PAIRS = [("NA", "007"), ('Größe, "x"\nand y', "1.50")]
JSON_LINES = "".join(json.dumps({"prompt": p, "completion": c}) + "\n" for p, c in PAIRS)
CSV = 'prompt,completion\nNA,007\n"Größe, ""x""\nand y",1.50\n'


def examples(path, quoting="auto", encoding=None, **columns):
    reader = RowReader("auto", Columns(**columns))
    return [
        reader.read(row)
        for row in read_file(Path(path), Reading(reader.known_columns, encoding, quoting, "train"))
    ]


def parquet(columns):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table(columns), sink)
    return sink.getvalue().to_pybytes()


def workbook(*sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


SHEET = [["My data"], [], ["Prompt", "completion", "note"], *PAIRS]
ROWS = [{"prompt": p, "completion": c} for p, c in PAIRS]
PARQUET = parquet(
    {"Prompt ": [p for p, _ in PAIRS], "completion": [c for _, c in PAIRS], "id": [1, None]}
)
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
    "printed.jsonl": "\n".join(
        json.dumps({"prompt": p, "completion": c}, indent=2) for p, c in PAIRS
    ).encode(),
    "table.PARQUET": PARQUET,
    "table.parquet.gz": gzip.compress(PARQUET),
    "packed.csv.zst": zstandard.compress(CSV.encode("utf-16")),
    "clean.csv": CSV.encode(),
    "western.csv": CSV.encode("cp1252"),
    "book.xlsx": workbook([["About this file"]], SHEET),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1).encode(),
    "wrapped on a line.json": json.dumps({"test": ROWS[:1], "train": ROWS}).encode(),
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
        ("a.jsonl", b'{"text": ' + b"[" * 100_000, "nested over 100 deep"),
        (
            "a.jsonl",
            b'{"text": "a", "x": ' + b"[" * 100 + b"]" * 100 + b"}",
            "nested over 100 deep",
        ),
        ("a.json", b'[{"text": "a"},\n\n{"text": a}]', "line 3: not valid JSON"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"}', "line 2: .*end of the array"),
        ("a.json", b'[{"text": "a"}]\n[{"text": "b"}]', "line 2: .*nothing after the array"),
        ("a.json", b'[{"text": "a"},\n"b"]', "line 2, row 2: a row must be an object"),
        ("a.txt", "ok\ncafé\n".encode("latin-1"), "line 2: not valid UTF-8"),
        ("a.csv", b"prompt,completion\na,b\na,b,c\n", "line 3: 3 cells"),
        ("a.csv", b'prompt,completion\na,"b\nc,d\n', "line 2: broken quoting"),
        ("a.csv", b"a,b\n1,2\n", "no header"),
        ("a.csv", b"review,kind\ngood,a\nhm,text\nbad,b\n", "be review, kind.*data.columns"),
        ("a.csv", b"review\ngood\ntext\nbad\n", "no header"),
        (
            "a.tsv",
            b'text\tn\n"So it began\t1\nand\t2\nended"\t3\n',
            "line 2: a quote.*data.quoting",
        ),
        ("a.xlsx", workbook(SHEET, SHEET), "Sheet1, Sheet2 hold rows"),
        ("a.xlsx", b"not a workbook", "not readable as an Excel file"),
        ("a.json", json.dumps({"a": ROWS, "b": ROWS}).encode(), "a, b each hold rows"),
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


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("a.jsonl", '{{"text": "{}"}}\n'),
        ("a.json", '[{{"text": "{}"}}]'),
        ("a.csv", "text\n{}\n"),
    ],
)
def test_a_row_past_the_limit_is_refused_without_reading_on(tmp_path, monkeypatch, name, form):
    monkeypatch.setattr(textfiles, "MAX_LINE_CHARACTERS", 1 << 17)
    (tmp_path / name).write_text(form.format("a" * 100_000))
    assert len(examples(tmp_path / name)[0].target.strip()) == 100_000
    # The NUL would be the complaint, if reading got that far.
    (tmp_path / name).write_text(form.format("a" * 1_000_000 + "\0"))
    with pytest.raises(BitfoldError, match=r"line \d: longer than the limit of 131072"):
        examples(tmp_path / name)


def test_an_array_on_one_line_may_be_longer_than_any_row(tmp_path, monkeypatch):
    monkeypatch.setattr(textfiles, "MAX_LINE_CHARACTERS", 1000)
    (tmp_path / "a.json").write_text(json.dumps([{"text": f"row {i}"} for i in range(20_000)]))
    assert [e.target for e in examples(tmp_path / "a.json")] == [f"row {i}" for i in range(20_000)]


def test_a_single_row_with_a_list_in_it_is_no_wrapper(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(ROWS[0] | {"votes": ROWS}))
    assert [(e.prompt, e.target) for e in examples(tmp_path / "a.json")] == PAIRS[:1]


def test_a_setting_settles_what_a_file_leaves_open(tmp_path):
    (path := tmp_path / "a.tsv").write_text('text\tn\n"So\t1\nit"\t2\n')
    assert [e.target for e in examples(path, "none")] == ['"So', 'it"']
    assert [e.target for e in examples(path, "csv")] == ["So\t1\nit"]
    (path := tmp_path / "a.csv").write_text("review,kind\ngood,a\nhm,text\nbad,b\n")
    assert [e.target for e in examples(path, text="review")] == ["good", "hm", "bad"]
    for name, written in (("b.csv", "cp1251"), ("b.txt", "cp1251"), ("c.csv", "utf-8")):
        (tmp_path / name).write_bytes("text\nПривет".encode(written))
        assert examples(tmp_path / name, encoding="cp1251")[-1].target == "Привет"


VALUES = st.recursive(
    st.none() | st.booleans() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(
    st.lists(st.fixed_dictionaries({"a": VALUES})), st.integers(0, 60), st.sampled_from([None, 1])
)
def test_a_streamed_array_equals_the_standard_reader(tmp_path_factory, rows, shift, indent):
    # The first row ends just before a piece does, so that the cut falls anywhere in the rest.
    rows = [{"a": "x" * ((1 << 16) - 14 - shift)}, *rows]
    path = tmp_path_factory.getbasetemp() / "streamed.json"
    path.write_text(json.dumps(rows, indent=indent))
    assert [value for _, value in jsonfiles.read_json_rows(path)] == json.loads(path.read_text())

"""Convert benchmarks from their authors' file layouts to those of lm-eval's hub data sets."""

import csv
import json
import re
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from bitfold.data.readers import Reading, read_file
from bitfold.data.textfiles import read_lines
from bitfold.errors import BitfoldError, first_line
from bitfold.files import visible_files, write_json_lines, write_text

LAST_WORD = "last_word"

Documents = list[dict[str, Any]]
Configs = dict[str, dict[str, Documents]]  # by config, then by split


def _documents(path: Path, convert: Callable[[dict[str, Any]], dict[str, Any]]) -> Documents:
    documents = []
    for row in read_file(path, Reading(["text"])):
        try:
            documents.append(convert(row.values))
        except (KeyError, TypeError) as error:
            raise BitfoldError(f"{row.where}: not in the benchmark's layout ({error!r})") from None
    if not documents:
        raise BitfoldError(f"{path} has no rows")
    return documents


def _sibling(path: Path, split: str, other: str) -> Path | None:
    sibling = path.with_name(path.name.replace(split, other))
    return sibling if sibling != path and sibling.is_file() else None


def _lambada(path: Path) -> Configs:
    return {"default": {"test": _documents(path, lambda row: {"text": row["text"].rstrip("\n")})}}


def _piqa_labels(path: Path) -> Path:
    return path.with_name(f"{path.name.split('.')[0]}-labels.lst")


def _piqa(path: Path) -> Configs:
    def split(file: Path) -> Documents:
        rows = _documents(file, lambda row: {key: row[key] for key in ("goal", "sol1", "sol2")})
        labels = [line.strip() for line in read_lines(_piqa_labels(file)) if line.strip()]
        if len(labels) != len(rows) or not set(labels) <= {"0", "1"}:
            raise BitfoldError(f"{_piqa_labels(file)} must hold a 0 or 1 for each row of {file}")
        return [row | {"label": int(label)} for row, label in zip(rows, labels, strict=True)]

    train = _sibling(path, "valid", "train")
    return {"default": {"validation": split(path), **({"train": split(train)} if train else {})}}


def _arc_document(row: dict[str, Any]) -> dict[str, Any]:
    choices = row["question"]["choices"]
    return {
        "question": row["question"]["stem"],
        "choices": {key: [choice[key] for choice in choices] for key in ("text", "label")},
        "answerKey": row["answerkey"],
    }


def _arc(config: str) -> Callable[[Path], Configs]:
    def read(path: Path) -> Configs:
        files = {
            "validation": _sibling(path, "Test", "Dev"),
            "train": _sibling(path, "Test", "Train"),
        }
        present = {"test": path} | {split: file for split, file in files.items() if file}
        return {config: {split: _documents(file, _arc_document) for split, file in present.items()}}

    return read


def _mmlu_rows(path: Path) -> Iterator[dict[str, Any]]:
    reader = csv.reader(read_lines(path))
    for cells in filter(any, reader):
        if len(cells) != 6 or cells[5].strip() not in list("ABCD"):
            raise BitfoldError(
                f"{path.name}, line {reader.line_num}: an MMLU row is a question, four choices "
                "and a letter"
            )
        yield {
            "question": cells[0],
            "choices": cells[1:5],
            "answer": "ABCD".index(cells[5].strip()),
        }


def _mmlu(path: Path) -> Configs:
    if path.is_file():
        with tempfile.TemporaryDirectory() as folder:
            try:
                with zipfile.ZipFile(path) as archive:
                    archive.extractall(
                        folder, [n for n in archive.namelist() if n.endswith(".csv")]
                    )
            except zipfile.BadZipFile as error:
                raise BitfoldError(f"{path}: {first_line(error)}") from None
            return _mmlu(Path(folder))
    configs: Configs = {}
    for file in visible_files(path):
        if match := re.fullmatch(r"(\w+)_(dev|val|test)\.csv", file.name):
            split = "validation" if match[2] == "val" else match[2]
            configs.setdefault(match[1], {})[split] = list(_mmlu_rows(file))
    if not configs:
        raise BitfoldError("lm_eval.files: found no MMLU file named SUBJECT_test.csv")
    return configs


READERS: dict[str, Callable[[Path], Configs]] = {
    "lambada_openai": _lambada,
    "piqa": _piqa,
    "arc_easy": _arc("ARC-Easy"),
    "arc_challenge": _arc("ARC-Challenge"),
    "mmlu": _mmlu,
}


def read_benchmark(task: str, path: Path) -> Configs:
    name = "mmlu" if task.startswith("mmlu_") else task
    if name not in READERS:
        raise BitfoldError(
            f"lm_eval.files knows the layouts of {', '.join(READERS)} and mmlu_SUBJECT, not of "
            f"{task}. Write a task file for it, and set lm_eval.include_path."
        )
    if not path.exists() or (path.is_dir() and name != "mmlu"):
        raise BitfoldError(f"lm_eval.files.{task}: {path} is not a file")
    return READERS[name](path)


def convert_files(task: str, path: Path, folder: Path) -> dict[str, Any]:
    """Write a folder that `datasets` loads, and return the task settings that point to it."""
    listing = []
    present = set()
    for config, splits in read_benchmark(task, path).items():
        present |= set(splits)
        for split, documents in splits.items():
            write_json_lines(folder / f"{config}-{split}.jsonl", documents)
        files = [{"split": split, "path": f"{config}-{split}.jsonl"} for split in splits]
        listing.append({"config_name": config, "data_files": files})
    write_text(folder / "README.md", f"---\n{json.dumps({'configs': listing})}\n---\n")
    keys = {"train": "training_split", "validation": "validation_split"}
    absent = {key: None for split, key in keys.items() if split not in present}
    return {"dataset_path": str(folder), **absent}

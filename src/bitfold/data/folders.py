"""Which files of a folder hold a split."""

import re
from pathlib import Path

from bitfold.console import notice
from bitfold.errors import BitfoldError, some
from bitfold.files import read_json

SPLIT_WORDS = {"train": ("train",), "validation": ("validation", "valid", "val", "dev")}
SPLIT_WORDS |= {"test": ("test",)}
ABOUT_THE_DATA = re.compile(r"(?i)(readme|licen[cs]e)(\.\w+)?|dataset_(info|infos|dict)\.json")


def splits_in(name: str) -> set[str]:
    words = set(re.findall("[a-z]+", name.lower()))
    return {split for split, own in SPLIT_WORDS.items() if words.intersection(own)}


def files_of_split(folder: Path, files: list[Path], split: str, key: str) -> list[Path]:
    """Names tell the splits apart if there is a `train` and another."""
    files = _without_datasets_own(files)
    chosen = [file for file in files if not ABOUT_THE_DATA.fullmatch(file.name)] or files
    named = {file: splits_in(str(file.relative_to(folder))) for file in chosen}
    if "train" in (found := set[str]().union(*named.values())) and len(found) > 1:
        chosen = [file for file in chosen if named[file] == {split}]
        if not chosen:
            raise BitfoldError(
                f"{key}: {folder} has the splits {', '.join(sorted(found))}, and no file for "
                f"{split} alone. Name the files."
            )
    if left := [str(file.relative_to(folder)) for file in sorted(set(files) - set(chosen))]:
        notice(f"{key} leaves out {some(left)} in {folder}. {folder}/* would take every file.")
    return chosen


def _without_datasets_own(files: list[Path]) -> list[Path]:
    """`save_to_disk` lists its files. `map` leaves others beside them."""
    spare, every = {file for file in files if file.name == "dataset_dict.json"}, set(files)
    for state in files:
        if state.name == "state.json" and state.with_name("dataset_info.json") in every:
            try:
                listed = {state.with_name(f["filename"]) for f in read_json(state)["_data_files"]}
            except (ValueError, KeyError, TypeError):
                raise BitfoldError(f"{state} is not as save_to_disk writes it") from None
            if absent := listed - every:
                raise BitfoldError(f"{state} lists {min(absent).name}, which is missing")
            spare |= {file for file in files if file.parent == state.parent} - listed
    return [file for file in files if file not in spare]

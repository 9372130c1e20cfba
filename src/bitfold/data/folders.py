"""Choose the files of a folder that hold a split."""

import re
from pathlib import Path

from bitfold.console import notice
from bitfold.errors import BitfoldError, some
from bitfold.files import read_json

SPLIT_WORDS = {
    "train": ("train",),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test",),
}
ABOUT_THE_DATA = re.compile(r"(?i)(readme|licen[cs]e)(\.\w+)?|dataset_(info|infos|dict)\.json")


def splits_in(name: str) -> set[str]:
    words = set(re.findall("[a-z]+", name.lower()))
    return {split for split, names in SPLIT_WORDS.items() if words.intersection(names)}


def files_of_split(folder: Path, files: list[Path], split: str, key: str) -> list[Path]:
    """Return the files that hold the split.

    File names tell the splits apart only if they name `train` and another split.
    """
    files = _without_datasets_extras(files)
    chosen = [file for file in files if not ABOUT_THE_DATA.fullmatch(file.name)] or files
    splits_of = {file: splits_in(str(file.relative_to(folder))) for file in chosen}
    splits = set[str]().union(*splits_of.values())
    if "train" in splits and len(splits) > 1:
        chosen = [file for file in chosen if splits_of[file] == {split}]
        if not chosen:
            raise BitfoldError(
                f"{key}: {folder} has the splits {', '.join(sorted(splits))}, and no file for "
                f"{split} alone. Name the files."
            )
    if left_out := [str(file.relative_to(folder)) for file in sorted(set(files) - set(chosen))]:
        notice(f"{key} leaves out {some(left_out)} in {folder}. {folder}/* would take every file.")
    return chosen


def _without_datasets_extras(files: list[Path]) -> list[Path]:
    """Return the files without those that `datasets` keeps beside its data.

    `save_to_disk` lists the data files in state.json, and `map` leaves others beside them.
    """
    extras = {file for file in files if file.name == "dataset_dict.json"}
    present = set(files)
    for state in files:
        if state.name == "state.json" and state.with_name("dataset_info.json") in present:
            try:
                listed = {state.with_name(f["filename"]) for f in read_json(state)["_data_files"]}
            except (ValueError, KeyError, TypeError):
                raise BitfoldError(f"{state} is not as save_to_disk writes it") from None
            if absent := listed - present:
                raise BitfoldError(f"{state} lists {min(absent).name}, which is missing")
            extras |= {file for file in files if file.parent == state.parent} - listed
    return [file for file in files if file not in extras]

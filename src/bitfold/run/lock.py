"""What dvc.lock says of a project: which metrics are stale, and which stored files are damaged."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bitfold.config.params import Params
from bitfold.config.reading import read_yaml
from bitfold.errors import BitfoldError
from bitfold.files import read_json
from bitfold.run.resolve.code import differs_from
from bitfold.run.stages.resolve import job_files, make_jobs
from bitfold.run.workspace import Workspace

LOCK = "dvc.lock"


def _stages(root: Path) -> dict[str, Any]:
    return dict(read_yaml(root / LOCK).get("stages") or {}) if (root / LOCK).is_file() else {}


def _hashes(stage: dict[str, Any], side: str) -> dict[str, str]:
    return {entry["path"]: entry.get("md5") for entry in stage.get(side) or ()}


def _md5(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def stale_stages(params: Params, workspace: Workspace) -> Iterator[tuple[str, str]]:
    """Yield each stage with metrics that `dvc repro` would run again, and why."""
    if differs_from(workspace.root / "src"):  # which the stages would run
        raise BitfoldError("src/ has another bitfold than this one. Set PYTHONPATH=src.")
    stages = _stages(workspace.root)
    made = {path: md5 for stage in stages.values() for path, md5 in _hashes(stage, "outs").items()}
    for name, text in job_files(make_jobs(params, workspace, here=False)).items():
        if not workspace.metrics_file(name).exists():
            continue
        job, inputs = workspace.job_file(name), _hashes(stages.get(name, {}), "deps")
        # Without DVC, the job that resolve last wrote is all that can be known.
        ran = inputs.get(job.relative_to(workspace.root).as_posix()) if stages else _md5(job)
        if ran != hashlib.md5(text.encode(), usedforsecurity=False).hexdigest():
            yield name, "the parameters, the model, the data or the code have changed"
        elif newer := [path for path, md5 in inputs.items() if made.get(path, md5) != md5]:
            yield name, f"{newer[0]} is newer"


def damaged_outputs(root: Path, cache: Path, within: Path) -> tuple[int, list[Path]]:
    """Return how many files in `within` DVC has recorded, and which files or copies differ."""
    count, damaged = 0, list[Path]()
    for stage in _stages(root).values():
        for name, md5 in _hashes(stage, "outs").items():
            folder = (root / name).resolve()
            related = folder.is_relative_to(within) or within.is_relative_to(folder)
            if not (
                related
                and md5
                and md5.endswith(".dir")
                and (listing := _object(cache, md5)).exists()
            ):
                continue
            if _md5(listing) != md5.removesuffix(".dir"):
                damaged.append(listing)
                continue
            for entry in read_json(listing):
                if (file := folder / entry["relpath"]).is_relative_to(within):
                    count += 1
                    copy = _object(cache, entry["md5"])
                    copies = [file, copy] if copy.exists() else [file]
                    damaged += [path for path in copies if _md5(path) != entry["md5"]]
    return count, damaged


def _object(cache: Path, md5: str) -> Path:
    return cache / "files/md5" / md5[:2] / md5[2:]

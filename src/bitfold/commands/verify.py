"""bitfold verify"""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bitfold.checkpoint.manifest import MANIFEST, TENSORS, read_manifest
from bitfold.commands.tools import dvc
from bitfold.errors import BitfoldError
from bitfold.export.checksums import SUMS, faults, listed_files
from bitfold.files import hash_file, read_json
from bitfold.run.lock import LOCK, damaged_outputs
from bitfold.run.output import METRICS, PARAMS
from bitfold.run.workspace import Workspace


def verify(path: Path) -> None:
    if not (path := path.expanduser().resolve()).exists():
        raise BitfoldError(f"{path} does not exist")
    folder = path if path.is_dir() else path.parent
    project = next((root for root in (folder, *folder.parents) if (root / LOCK).is_file()), None)
    recorded = _check_dvc(project, folder) if project else 0
    # A project holds other things too, such as source models.
    top = Workspace(folder, folder).artifacts if folder == project else folder
    exports = [file.parent for file in sorted(top.rglob(SUMS))]
    checkpoints = [
        file.parent for file in sorted(top.rglob(MANIFEST)) if file.parent not in exports
    ]
    if path.is_file() and exports[:1] == [folder] and path not in listed_files(folder):
        raise BitfoldError(f"{path} is not among the files in {folder / SUMS}")
    problems: list[str] = []
    for export in exports:
        problems += faults(export, _measured(export, project))
    for checkpoint in checkpoints:
        problems += _checkpoint_faults(checkpoint)
    if problems:
        raise BitfoldError("\n  ".join([*problems, "Copy the folder again, or make it again."]))
    if not (exports or checkpoints or recorded):
        raise BitfoldError(
            f"{folder} has no {SUMS} and no {MANIFEST}, so there is nothing to check it against. "
            "`bitfold eval` measures any model again."
        )
    for export in exports:
        measured = _measured(export, project)
        known = "the model that was measured" if measured else "as it was exported"
        print(f"{export}: intact, and {known}")
    for checkpoint in checkpoints:
        print(f"{checkpoint}: intact")
    if recorded:
        print(f"{recorded} files are as {LOCK} has them, in the workspace and in DVC's cache")


def _check_dvc(project: Path, folder: Path) -> int:
    """Check the files of `folder` that DVC has recorded, and return how many there are."""
    cache = (project / dvc("cache", "dir", folder=project).strip()).resolve()
    count, damaged = damaged_outputs(project, cache, folder)
    if damaged:
        names = " ".join(shlex.quote(str(file)) for file in dict.fromkeys(damaged))
        raise BitfoldError(
            f"some files are missing or are not those of {LOCK}. DVC would restore a damaged copy "
            f"from its cache, so remove them:\n  rm -f {names}\n"
            f"Then run `dvc repro` in {project}, or `dvc pull` if a remote has good copies."
        )
    return count


def _measured(export: Path, project: Path | None) -> str | None:
    """Return the SHA-256 that the export's list of checksums had when the model was measured.

    It comes from the metrics of the pipeline or of `bitfold quantize`, and is None without those.
    """
    workspace = Workspace(project or export, export)
    try:
        if export.parent == workspace.folder("export"):
            by_format: dict[str, Any] = workspace.read_metrics("export")["export"]
        elif (export / METRICS).is_file():
            metrics = read_json(export / METRICS)  # of one size, or of a ladder
            first = metrics if "sizes" in metrics else next(iter(metrics["export"].values()))
            return str(first["sha256"])
        elif (export.parent / METRICS).is_file() and (export.parent / PARAMS).is_file():
            by_format = read_json(export.parent / METRICS)["export"]
        else:
            return None
        return str(by_format[export.name.replace("-", "_")]["sha256"])
    except (ValueError, KeyError, TypeError, AttributeError, StopIteration):
        raise BitfoldError(f"the metrics beside {export} are damaged, or of another run") from None


def _checkpoint_faults(folder: Path) -> Iterator[str]:
    file, expected = folder / TENSORS, read_manifest(folder).tensors_sha256
    if expected and (not file.is_file() or hash_file(file) != expected):
        yield f"{file} is missing or has changed"

"""The whole pipeline in one process, with no git or DVC, into a folder that is the export."""

import io
import os
import shutil
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from ruamel.yaml import YAML

from bitfold.config.jobs import ExportJob
from bitfold.config.params import Params
from bitfold.config.reading import overlay, parse_params
from bitfold.console import notice, say
from bitfold.errors import BitfoldError, explaining_limits, first_line, some
from bitfold.files import (
    Metrics,
    hash_file,
    hash_values,
    keep_access,
    read_json,
    write_json,
    write_text,
)
from bitfold.report.public import public_metrics, public_params
from bitfold.run.runner import STAGES, read_job, run_once, run_stage, whole_run
from bitfold.run.workspace import Workspace

METRICS, REPORT = "metrics.json", "report.html"
# What was written into the folder, and from which jobs.
RECEIPT = ".bitfold.json"
MARK = "made-by-bitfold"  # in the work folder


def quantize(
    model: str,
    output: Path,
    given: Mapping[str, Any],
    before_stage: Callable[[str, Workspace], None] | None = None,
    overwrite: bool = False,
) -> dict[str, Metrics]:
    """Run every stage, and return the metrics by stage. `given` is laid out as params.yaml."""
    values = _parameters(model, given)
    output = output.expanduser().resolve()
    _check_output(output, model)
    root = _work_folder(output)
    workspace = Workspace(root, root / "state", "the same command again", models={})

    def run(name: str) -> None:
        status = f" ({whole.status()})" if (whole := whole_run(name, workspace)) else ""
        say(f"[{list(STAGES).index(name) + 1}/{len(STAGES)}] {name}: {STAGES[name].doing}{status}")
        if before_stage:
            before_stage(name, workspace)
        run_stage(name, workspace)

    try:
        with FileLock(root / "lock", timeout=0), explaining_limits("quantize", workspace.rerun):
            _write_params(workspace.params_file, values)
            first, *rest = STAGES
            try:
                run(first)
                jobs = hash_values([hash_file(workspace.job_file(name)) for name in rest], values)
                if _is_current(output, jobs):
                    notice(f"{output} already holds this very run")
                else:
                    _check_result(output, jobs, overwrite)
                    for name in rest:
                        run_once(name, workspace, partial(run, name))
                    _check_output(output, model)
                    _check_result(output, jobs, overwrite)
                    _publish(workspace, values, jobs, output)
            except BitfoldError:
                if not workspace.folder("baseline").exists():  # No work would be lost.
                    _remove(root)
                raise
            _remove(root)
    except Timeout:
        raise BitfoldError(f"another process is writing {output}. Wait, or end it.") from None
    return dict(read_json(output / METRICS))


def _work_folder(output: Path) -> Path:
    """Make a private folder beside the output, so that one rename publishes the result."""
    root = output.with_name(f".{output.name}.bitfold")
    if not (root / MARK).is_file():
        try:
            root.mkdir(0o700, parents=True)
            (root / MARK).touch()
        except OSError as error:
            if os.path.lexists(root):
                raise BitfoldError(
                    f"bitfold quantize works in {root}, but that exists and it did not make it. "
                    "Move it away, or choose another output."
                ) from None
            raise BitfoldError(f"cannot write beside {output}: {first_line(error)}") from None
    return root


def _remove(root: Path) -> None:
    """Remove the mark last, so that a run which is killed here still knows its folder."""
    for path in root.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        elif path.name != MARK:
            path.unlink()
    shutil.rmtree(root)


def _parameters(model: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return every key, as a project's params.yaml has them."""
    values = deepcopy(dict(given))
    params = parse_params(values)
    if "name" in params.model.model_fields_set and params.model.name != model:
        raise BitfoldError(f"the model is {model}, but model.name says {params.model.name}")
    if not params.export.formats:
        raise BitfoldError("export.formats is empty, so there would be no model to write")
    if params.train.keep_epochs:
        raise BitfoldError("train.keep_epochs needs a project to keep them in: see `bitfold init`")
    return dict(overlay(overlay(Params().model_dump(), values), {"model": {"name": model}}))


def _write_params(path: Path, values: dict[str, Any]) -> None:
    writer, text = YAML(typ="safe", pure=True), io.StringIO()
    writer.default_flow_style, writer.sort_base_mapping_type_on_output = False, False  # type: ignore[assignment]
    writer.dump(values, text)
    write_text(path, text.getvalue())


def _contents(folder: Path) -> dict[str, str]:
    paths = (path for path in sorted(folder.rglob("*")) if not path.is_dir() or path.is_symlink())
    found = {path.relative_to(folder).as_posix(): path for path in paths}
    return {
        name: hash_file(path) if path.is_file() else ""
        for name, path in found.items()
        if name != RECEIPT
    }


def _receipt(output: Path) -> dict[str, Any]:
    try:
        return dict(read_json(output / RECEIPT))
    except (OSError, ValueError, TypeError):
        return {}


def _is_current(output: Path, jobs: str) -> bool:
    receipt = _receipt(output)
    return receipt.get("jobs") == jobs and receipt.get("files") == _contents(output)


def _check_output(output: Path, model: str) -> None:
    """Refuse an output that cannot be replaced without losing something of the user's."""
    if output.exists() and not output.is_dir():
        raise BitfoldError(f"{output} is a file. The output is a folder.")
    if Path.cwd().is_relative_to(output) or os.path.ismount(output):
        raise BitfoldError(
            f"{output} is a mount point or holds the current folder, so it cannot be replaced in "
            "one step. Name a new folder inside it."
        )
    if Path(model).expanduser().is_dir() and Path(model).expanduser().resolve().is_relative_to(
        output
    ):
        raise BitfoldError(f"{output} holds the source model. Choose another folder.")
    if not output.exists() or not any(output.iterdir()):
        return
    if not (written := _receipt(output).get("files")):
        raise BitfoldError(f"{output} is not empty, and bitfold quantize did not write it")
    if others := [name for name, found in _contents(output).items() if written.get(name) != found]:
        raise BitfoldError(
            f"{output} has files that were added or changed since bitfold wrote it: "
            f"{some(others)}. Move them away, or choose another folder."
        )


def _check_result(output: Path, jobs: str, overwrite: bool) -> None:
    if not overwrite and _receipt(output).get("jobs", jobs) != jobs and _contents(output):
        raise BitfoldError(
            f"{output} holds the result of another run, whose model, data, settings or versions "
            "differ. Choose another folder, or replace that result with --overwrite "
            "(overwrite=True in Python)."
        )


def _publish(workspace: Workspace, values: dict[str, Any], jobs: str, output: Path) -> None:
    """The first format is the folder itself, and any others are folders inside it."""
    draft, previous = workspace.root / "draft", workspace.root / "previous"
    for folder in (draft, previous):
        shutil.rmtree(folder, ignore_errors=True)
    job = read_job("export", workspace)
    assert isinstance(job, ExportJob)
    for name in job.settings.formats:
        (workspace.folder("export") / name).rename(draft / name if draft.exists() else draft)
    if (logs := workspace.artifacts / "tensorboard").exists():
        shutil.copytree(logs, draft / logs.name)
    measured = (name for name in STAGES if workspace.metrics_file(name).exists())
    write_json(draft / METRICS, public_metrics(workspace.read_metrics(*measured), job.model))
    _write_params(draft / workspace.params_file.name, public_params(values, job.model))
    shutil.copyfile(workspace.public_report_file, draft / REPORT)
    write_json(draft / RECEIPT, {"jobs": jobs, "files": _contents(draft)})
    keep_access(output, draft)
    if output.exists():
        output.rename(previous)
    draft.rename(output)

"""Checking and pinning lm-eval's tasks."""

import glob
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from bitfold.config.jobs import Harness
from bitfold.config.params import LmEvalParams
from bitfold.errors import BitfoldError, suggest
from bitfold.evaluation.local_tasks import LAST_WORD, read_benchmark
from bitfold.files import hash_values, missing, visible_files
from bitfold.run.resolve.probe import task_names
from bitfold.run.workspace import Workspace


def resolve_harness(
    params: LmEvalParams, tasks: list[str], key: str, workspace: Workspace
) -> Harness:
    files = {task: path for task, path in params.files.items() if task in tasks}
    params = params.model_copy(update={"tasks": tasks, "files": files})
    custom, task_files = _custom_tasks(params.include_path, workspace)
    stock = [task for task in tasks if task != LAST_WORD and task not in custom]
    if stock:
        known = task_names(None, "stock", workspace)
        for task in stock:
            if task not in known:
                hint = suggest(task, [LAST_WORD, *custom, *known])
                raise BitfoldError(f"{key}: lm-eval has no task {task}.{hint}")
    paths = [Path(path) for path in files.values()]
    data = [file for path in paths for file in (path, *visible_files(path)) if file.is_file()]
    hashes = task_files | {str(file): workspace.hash(file) for file in data}
    benchmarks = [read_benchmark(task, Path(path)) for task, path in files.items()]
    return Harness(
        params=params,
        fingerprint=hash_values(version("lm_eval"), task_files, benchmarks),
        files=hashes,
        # Indexing them takes ten seconds. A user's group may have them as members.
        needs_stock_tasks=bool(stock) or any(custom.get(task) == "group" for task in tasks),
    )


def _custom_tasks(
    include_path: str | None, workspace: Workspace
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the user's tasks with their kinds, and their files with their hashes."""
    if include_path is None:
        return {}, {}
    folder = Path(include_path)
    if not folder.is_dir():
        raise missing("lm_eval.include_path", include_path, "a folder")
    files = visible_files(folder)
    data = [Path(found) for file in files if file.suffix == ".yaml" for found in _data_files(file)]
    hashes = {str(file): workspace.hash(file) for file in files + data}
    return task_names(include_path, hash_values(hashes), workspace), hashes


def _data_files(task_file: Path) -> list[str]:
    """Return the local files that a task reads, which may lie outside its folder."""
    try:
        # The base loader leaves lm-eval's !function tags as text.
        config = yaml.load(task_file.read_bytes(), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise BitfoldError(
            f"{task_file} is not valid YAML: {' '.join(str(error).split())}"
        ) from None
    options = config.get("dataset_kwargs") if isinstance(config, dict) else None
    patterns = _strings(options.get("data_files")) if isinstance(options, dict) else []
    found = (file for pattern in patterns for file in sorted(glob.glob(pattern, recursive=True)))
    return [file for file in found if Path(file).is_file()]


def _strings(value: Any) -> list[str]:
    if isinstance(value, str):
        return [value]
    return [
        s
        for item in (value.values() if isinstance(value, dict) else value or ())
        for s in _strings(item)
    ]

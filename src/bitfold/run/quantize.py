"""The whole pipeline in one process, with no git or DVC, for one size or several."""

import os
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from bitfold.console import notice, say, saying_once
from bitfold.errors import BitfoldError, explaining_limits, first_line
from bitfold.files import Metrics, atomic_folder, write_json
from bitfold.plan.forecast import in_turn, together
from bitfold.run.ladder_card import Rung
from bitfold.run.output import Output, write_params
from bitfold.run.runner import STAGES, run_once, run_stage, whole_run
from bitfold.run.sizes import Size, all_values, resolve_sizes
from bitfold.run.stages.resolve import write_jobs
from bitfold.run.workspace import EARLIER_SIZES, EXPECTED, LATER_SIZES, Workspace

MARK = "made-by-bitfold"  # in the work folder
BeforeStage = Callable[[str, Workspace], None]


@dataclass(frozen=True)
class Result:
    metrics: dict[str | None, dict[str, Metrics]]  # by the label of each size asked for, and stage
    ladder: list[Rung]  # all that the folder holds, from the smallest, if it is a ladder


def quantize(
    model: str,
    output: Path,
    runs: Sequence[Mapping[str, Any]],
    before_stage: BeforeStage | None = None,
    overwrite: bool = False,
) -> Result:
    """Run every stage for each size. `runs` are laid out as params.yaml, and differ in `quant`."""
    values, folder = all_values(model, runs), Output(output, model)
    folder.check()
    root = _work_folder(folder.folder)
    workspace = Workspace(root, root / "state", "the same command again", models={})
    try:
        with FileLock(root / "lock", timeout=0), explaining_limits("quantize", workspace.rerun):
            folder.restore(workspace)
            try:
                _announce("resolve", workspace)
                with saying_once():
                    sizes = resolve_sizes(values, workspace)
                if new := folder.missing(sizes, overwrite):
                    _make(new, folder, workspace, before_stage)
                elif folder.is_current():
                    notice(f"{folder.folder} already holds this very run")
                else:
                    folder.publish(sizes[0], workspace, is_new=False)
            except BitfoldError:
                if not workspace.folder("baseline").exists():  # No work would be lost.
                    _remove(root)
                raise
            _remove(root)
    except Timeout:
        raise BitfoldError(
            f"another process is writing {folder.folder}. Wait, or end it."
        ) from None
    return Result(
        {folder.label(size): folder.metrics(size) for size in reversed(sizes)},
        sorted(folder.rungs, key=lambda rung: rung.bytes) if folder.is_ladder else [],
    )


def _announce(name: str, workspace: Workspace, label: str | None = None) -> None:
    status = f" ({whole.status()})" if (whole := whole_run(name, workspace)) else ""
    step = f"{list(STAGES).index(name) + 1}/{len(STAGES)}"
    say(f"[{f'{label}, ' if label else ''}{step}] {name}: {STAGES[name].doing}{status}")


def _make(
    sizes: list[Size], folder: Output, workspace: Workspace, before_stage: BeforeStage | None
) -> None:
    """Each size is published as soon as it is made. The next finds the stages that they share."""

    def run(name: str, size: Size) -> None:
        _announce(name, workspace, folder.label(size))
        if before_stage:
            before_stage(name, workspace)
        run_stage(name, workspace)

    forecasts = [size.forecast for size in sizes]
    whole = together(forecasts)
    if whole.shortage:
        raise BitfoldError(whole.shortage)
    for sentence in whole.sentences():
        say(sentence)
    times = [forecast.seconds for forecast in in_turn(forecasts)]
    totals, started = [sum(seconds.values()) for seconds in times], time.perf_counter()
    for at, size in enumerate(sizes):
        write_params(workspace.params_file, size.values)
        with atomic_folder(workspace.folder("resolve")) as draft:
            write_jobs(size.resolved, size.files, draft)
        workspace.timing_file(EXPECTED).unlink(missing_ok=True)
        if whole.is_timed:
            spent = time.perf_counter() - started
            pace = spent / sum(totals[:at]) if at else 1
            left = times[at] | {LATER_SIZES: sum(totals[at + 1 :])}
            expected = {part: pace * seconds for part, seconds in left.items()}
            write_json(workspace.timing_file(EXPECTED), expected | {EARLIER_SIZES: spent})
        for name in list(STAGES)[1:]:
            run_once(name, workspace, partial(run, name, size))
        folder.publish(size, workspace)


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

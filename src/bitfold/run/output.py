"""The folder of `bitfold quantize`: what it holds, and putting a size into it in one step.

With one size it is the export itself. With several it is a *ladder*, which docs/quantize.md shows.
"""

import io
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import metadata_load
from ruamel.yaml import YAML

from bitfold.config.jobs import ExportJob
from bitfold.config.params import GRID_KEYS, SIZE_KEYS
from bitfold.config.reading import overlay
from bitfold.errors import BitfoldError, some
from bitfold.export.card import SIZE_OPTIONS, command
from bitfold.export.checksums import PROJECTOR, SUMS, WEIGHTS, model_files, write_sums
from bitfold.export.gguf.exporter import USUAL_PRESET
from bitfold.files import Metrics, hash_file, keep_access, read_json, write_json, write_text
from bitfold.plan.budget import fit_context
from bitfold.report.public import public_data, public_metrics, public_params
from bitfold.run.ladder_card import Rung, introduction, write_ladder_card
from bitfold.run.runner import STAGES
from bitfold.run.sizes import Size, file_stem, labels
from bitfold.run.workspace import Workspace

CARD, METRICS, PARAMS, REPORT = "README.md", "metrics.json", "params.yaml", "report.html"
RECEIPT = ".bitfold.json"  # what was written into the folder, and from which jobs
DETAILS = "details"  # of a ladder of GGUF files: a folder for each, with all but its weights


class Output:
    def __init__(self, folder: Path, model: str) -> None:
        self.folder, self._model = folder.expanduser().resolve(), model
        self.rungs: list[Rung] = []  # that it holds, and that stay
        self.is_ladder = False
        self._labels: dict[str, str] = {}  # by the hash of the jobs

    def _receipt(self) -> dict[str, Any]:
        try:
            return dict(read_json(self.folder / RECEIPT))
        except (OSError, ValueError, TypeError):
            return {}

    def check(self) -> dict[str, str]:
        """Refuse a folder that cannot be replaced without loss. Return the hashes of its files."""
        output, source = self.folder, Path(self._model).expanduser()
        if output.exists() and not output.is_dir():
            raise BitfoldError(f"{output} is a file. The output is a folder.")
        if Path.cwd().is_relative_to(output) or os.path.ismount(output):
            raise BitfoldError(
                f"{output} is a mount point or holds the current folder, so it cannot be replaced "
                "in one step. Name a new folder inside it."
            )
        if source.is_dir() and source.resolve().is_relative_to(output):
            raise BitfoldError(f"{output} holds the source model. Choose another folder.")
        if not output.exists() or not any(output.iterdir()):
            return {}
        if not (written := self._receipt().get("files")):
            raise BitfoldError(f"{output} is not empty, and bitfold quantize did not write it")
        found = _contents(output)
        if others := [name for name in found if written.get(name) != found[name]]:
            raise BitfoldError(
                f"{output} has files that were added or changed since bitfold wrote it: "
                f"{some(others)}. Move them away, or choose another folder."
            )
        return found

    def restore(self, workspace: Workspace) -> None:
        """Put back a folder that a run had just moved aside when it was killed."""
        if (previous := workspace.root / "previous").exists() and not self.folder.exists():
            previous.rename(self.folder)

    def missing(self, sizes: Sequence[Size], overwrite: bool) -> list[Size]:
        """Decide what stays and how each size is labelled. Return the sizes that must be made."""
        found, receipt = self.check(), self._receipt()
        held = [Rung.model_validate(rung) for rung in receipt.get("sizes", ()) if found]
        was_ladder = any(rung.label for rung in held)
        self.is_ladder = len(sizes) > 1 or (was_ladder and not overwrite)
        wanted = {size.jobs: size for size in sizes}
        others = [rung for rung in held if rung.jobs not in wanted]
        is_alike = receipt.get("series") == sizes[0].series
        is_remade = any(rung.asked == size.asked for rung in others for size in sizes)
        can_stay = self.is_ladder and is_alike and not is_remade
        if found and not overwrite and (not held or (others and not can_stay)):
            hint = " To add a size to it, give both sizes." if is_alike and not is_remade else ""
            raise BitfoldError(
                f"{self.folder} holds the result of another run, whose model, data, settings or "
                "versions differ. Choose another folder, or replace that result with --overwrite "
                f"(overwrite=True in Python).{hint}"
            )

        def stays(rung: Rung) -> bool:
            if rung.jobs in wanted:
                return found.keys() >= set(rung.files) and (self.is_ladder or not was_ladder)
            return not overwrite and all(n in found for n in rung.files if n.endswith(WEIGHTS))

        self.rungs = list(filter(stays, held))
        new = [size for size in sizes if size.jobs not in (rung.jobs for rung in self.rungs)]
        if self.is_ladder:
            unlabelled = {r.jobs: (r.name, r.bits) for r in self.rungs if not r.label}
            unlabelled |= {size.jobs: (size.name, size.bits) for size in new}
            self._labels = {rung.jobs: rung.label for rung in self.rungs if rung.label}
            given = labels(list(unlabelled.values()), self._labels.values())
            self._labels |= dict(zip(unlabelled, given, strict=True))
        return new

    def is_current(self) -> bool:
        """Return whether the folder holds all that it should, and nothing else."""
        receipt = self._receipt()
        rungs = [rung.model_dump() for rung in self.rungs]
        return receipt.get("sizes") == rungs and all(
            (self.folder / name).is_file() for name in receipt["files"]
        )

    def label(self, size: Size) -> str | None:
        return self._labels.get(size.jobs)

    def metrics(self, size: Size) -> dict[str, Metrics]:
        return dict(read_json(self.folder / _details(self.label(size), size) / METRICS))

    def publish(self, size: Size, workspace: Workspace, is_new: bool = True) -> None:
        """Replace the folder with one of the rungs that stay, and the size that was just made."""
        draft, single, previous = (workspace.root / n for n in ("draft", "single", "previous"))
        for folder in (draft, single, previous):
            shutil.rmtree(folder, ignore_errors=True)
        hashes, rungs = self.check(), list[Rung]()
        for rung in self.rungs:
            kept = [name for name in rung.files if name in hashes]
            for name in kept:
                _link(self.folder / name, (draft if rung.label else single) / name)
            rungs.append(rung if rung.label else self._placed(rung, size, single, draft))
        if is_new:
            rung = _write_single(size, workspace, single)
            rungs.append(self._placed(rung, size, single, draft))
        # What was linked has just been checked.
        known = {
            name: hashes[name] for r in self.rungs if r.label for name in r.files if name in hashes
        }
        if self.is_ladder:
            known = _write_ladder(size, rungs, draft, known)
        sizes = [rung.model_dump() for rung in rungs]
        receipt = {"series": size.series, "sizes": sizes, "files": _contents(draft, known)}
        write_json(draft / RECEIPT, receipt)
        keep_access(self.folder, draft)
        if self.folder.exists():
            self.folder.rename(previous)
        draft.rename(self.folder)
        shutil.rmtree(previous, ignore_errors=True)
        self.rungs = rungs

    def _placed(self, rung: Rung, size: Size, single: Path, draft: Path) -> Rung:
        """Move the folder of one size to its place in the draft."""
        if not (label := self._labels.get(rung.jobs)):
            single.rename(draft)
            return rung
        details, files = draft / _details(label, size), list[Path]()
        details.parent.mkdir(parents=True, exist_ok=True)
        if size.is_gguf:
            files = _move_gguf(single, draft, file_stem(size.export.model.public().name), label)
        single.rename(details)
        names = [file.relative_to(draft).as_posix() for file in (*files, *_files(details))]
        return rung.model_copy(update={"label": label, "files": names})


def _details(label: str | None, size: Size) -> Path:
    return Path(DETAILS if label and size.is_gguf else "", label or "")


def _files(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.rglob("*")) if not path.is_dir() or path.is_symlink()]


def _contents(folder: Path, known: dict[str, str] | None = None) -> dict[str, str]:
    found = {path.relative_to(folder).as_posix(): path for path in _files(folder)}
    return {
        name: (known or {}).get(name) or (hash_file(path) if path.is_file() else "")
        for name, path in found.items()
        if name != RECEIPT
    }


def _link(file: Path, new: Path) -> None:
    """The folder stays whole until its successor is. Some file systems have no hard links."""
    new.parent.mkdir(parents=True, exist_ok=True)
    if not new.exists():  # Sizes share a projector.
        try:
            os.link(file, new)
        except OSError:
            shutil.copyfile(file, new)


def write_params(path: Path, values: dict[str, Any]) -> None:
    writer, text = YAML(typ="safe", pure=True), io.StringIO()
    writer.default_flow_style, writer.sort_base_mapping_type_on_output = False, False  # type: ignore[assignment]
    writer.dump(values, text)
    write_text(path, text.getvalue())


def _write_single(size: Size, workspace: Workspace, folder: Path) -> Rung:
    """The first format is the folder itself, and any others are folders inside it."""
    job = size.export
    for name in job.settings.formats:
        (workspace.folder("export") / name).rename(folder / name if folder.exists() else folder)
    if (logs := workspace.artifacts / "tensorboard").exists():
        shutil.copytree(logs, folder / logs.name)
    measured = (name for name in STAGES if workspace.metrics_file(name).exists())
    metrics = public_metrics(workspace.read_metrics(*measured), job.model)
    write_json(folder / METRICS, metrics)
    write_params(folder / PARAMS, public_params(size.values, job.model))
    shutil.copyfile(workspace.public_report_file, folder / REPORT)
    context = fit_context(size.resolved.plan.params, job.layout)
    return Rung.measured(
        metrics,
        asked=size.asked,
        grid={key: size.values["quant"][key] for key in GRID_KEYS},
        jobs=size.jobs,
        name=size.name,
        bits=size.bits,
        files=[file.relative_to(folder).as_posix() for file in _files(folder)],
        header=metadata_load(folder / CARD),
        remarks=introduction((folder / CARD).read_text("utf-8")),
        besides=sum(size.running.values()),
        context=context,
    )


def _move_gguf(single: Path, ladder: Path, stem: str, label: str) -> list[Path]:
    """Runtimes look for the files at the top. Return where they now are."""
    moved = [
        file.rename(ladder / file.name.replace("model", f"{stem}-{label}", 1))
        for file in model_files(single)
    ]
    for projector in single.glob(f"{PROJECTOR}*"):
        shared = ladder / f"{PROJECTOR}-{stem}.gguf"
        if shared.exists() and hash_file(shared) != hash_file(projector):
            shared = ladder / f"{PROJECTOR}-{stem}-{label}.gguf"
        moved.append(projector.replace(shared))
    if (modelfile := single / "Modelfile").exists():
        source = f"FROM ../../{stem}-{label}.gguf"
        write_text(modelfile, re.sub("^FROM .*", source, modelfile.read_text("utf-8"), count=1))
    for name in (CARD, SUMS):  # The ladder has its own.
        (single / name).unlink(missing_ok=True)
    return moved


def _commands(job: ExportJob, rungs: list[Rung]) -> str:
    """Return one command for the ladder, or one for each size if its options cannot list them."""

    def making(rung: Rung, output: str, sizes: Sequence[dict[str, Any]] = ()) -> str:
        quant = dict.fromkeys((*SIZE_KEYS, "fit_context")) | rung.grid | rung.asked
        params = overlay(public_params(job.params, job.model), {"quant": quant})
        return command(params, job.model.revision, job.settings.formats, sizes, output)

    usual = {"preset": USUAL_PRESET} if job.settings.formats[0] == "gguf" else {}
    sizes = [rung.asked or (usual if rung.name else {}) for rung in rungs]
    if all(size.keys() & SIZE_OPTIONS for size in sizes) and all(
        rung.grid == rungs[0].grid for rung in rungs
    ):
        return making(rungs[0], "out", sizes)
    return "\n".join(making(rung, f"{rung.label}") for rung in rungs)


def _write_ladder(
    size: Size, rungs: list[Rung], draft: Path, known: dict[str, str]
) -> dict[str, str]:
    """Write what describes all sizes. Return the hashes that were taken on the way."""
    job, rungs = size.export, sorted(rungs, key=lambda rung: rung.bytes)
    hashes = _contents(draft, known)
    sums = write_sums(draft, {name: hashes[name] for name in hashes if name.endswith(WEIGHTS)})
    figures = {rung.label: {"bytes": rung.bytes} | rung.figures for rung in rungs}
    write_json(draft / METRICS, {"sizes": figures, "sha256": sums})
    again = _commands(job, rungs)
    data = public_data(job.data)
    write_ladder_card(
        draft, job.model.public(), job.settings.formats[0], job.layout, rungs, data, again
    )
    return hashes

"""The calibrate stage: statistics, and the start and the masks of a method that will train."""

import shutil
from pathlib import Path

from bitfold.checkpoint.manifest import Manifest, read_manifest, write_manifest
from bitfold.config.jobs import CalibrateJob
from bitfold.files import Metrics
from bitfold.run.workspace import Workspace


def run(job: CalibrateJob, workspace: Workspace) -> Metrics:
    folder = workspace.output
    if job.earlier:
        # What trained is relative to its calibration, so a continued run keeps that one.
        shutil.copytree(
            Path(job.earlier.path) / "calibrate",
            folder,
            dirs_exist_ok=True,
            copy_function=shutil.copyfile,
        )
        return {"layers": len(read_manifest(folder).layers)}
    if not (job.measurement or job.masking):
        write_manifest(folder, Manifest(kind="calibration", model=job.model))
        return {"layers": 0}

    from bitfold.data.store import TokenFiles
    from bitfold.models.load import open_model
    from bitfold.run.rounding import calibrate, open_stores

    rows = TokenFiles(workspace.folder("tokenize")).calibration_rows(job.samples)
    with open_stores(job, job.measurement, workspace) as stores:
        calibration, metrics = calibrate(open_model(job.model, workspace.models), job, rows, stores)
        calibration.write(folder, job.model, job.settings)
    return metrics

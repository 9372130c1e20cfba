"""The calibrate stage."""

import shutil
from pathlib import Path

from bitfold.config.jobs import CalibrateJob
from bitfold.files import Metrics
from bitfold.models.manifest import Manifest, read_manifest, write_manifest


def run(job: CalibrateJob, folder: Path) -> Metrics:
    if job.earlier:
        # What trained is relative to its calibration, so a continued run keeps that one.
        shutil.copytree(
            Path(job.earlier.path) / "calibrate",
            folder,
            dirs_exist_ok=True,
            copy_function=shutil.copyfile,
        )
        return {"layers": len(read_manifest(folder).layers)}
    if not (job.rounding or job.masking):
        write_manifest(folder, Manifest(kind="calibration", model=job.model))
        return {"layers": 0}

    from bitfold.calibrate.starts import calibrate
    from bitfold.data.store import TOKENS
    from bitfold.models.opening import open_model
    from bitfold.resuming import resume_folder, run_key
    from bitfold.solve.journal import Journal
    from bitfold.solve.rounding import calibration_rows

    with resume_folder(run_key(job, TOKENS / "train.arrow")) as scratch:
        rows = calibration_rows(job.samples)
        calibration, metrics = calibrate(open_model(job.model), job, rows, Journal(scratch))
        calibration.write(folder, job.model)
    return metrics

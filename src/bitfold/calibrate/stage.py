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
    from bitfold.models.loading import load_model
    from bitfold.solve.rounding import calibration_rows

    calibration, metrics = calibrate(load_model(job.model), job, calibration_rows(job.samples))
    calibration.write(folder, job.model)
    return metrics

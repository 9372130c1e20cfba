"""The fuse stage."""

from pathlib import Path

from bitfold.config.jobs import ModelJob
from bitfold.files import ARTIFACTS, Metrics
from bitfold.models.manifest import Manifest, read_manifest, write_manifest

TRAINED = ARTIFACTS / "train"


def run(job: ModelJob, folder: Path) -> Metrics:
    train = read_manifest(TRAINED).train
    if train is None:
        write_manifest(folder, Manifest(kind="model", model=job.model))
        return {"max_logit_error": 0.0, "layers": 0}

    from bitfold.fuse.folding import fuse_trained

    return fuse_trained(job.model, train, TRAINED, folder)

"""The train stage."""

from pathlib import Path

from bitfold.config.cluster import read_cluster
from bitfold.config.jobs import TrainJob
from bitfold.config.methods import trains_anything
from bitfold.errors import BitfoldError
from bitfold.files import METRICS, Metrics, write_text
from bitfold.models.manifest import Manifest, write_manifest


def run(job: TrainJob, folder: Path) -> Metrics:
    if not trains_anything(job.train):
        write_manifest(folder, Manifest(kind="training", model=job.model))
        _write_curves({}, {})
        return {"steps": 0, "tokens": 0, "loss": None, "trainable_parameters": 0}

    cluster = read_cluster(job.train)
    if (cluster.num_processes, cluster.sharded) != (job.processes, job.sharded):
        raise BitfoldError(f"{job.train.accelerate_config} has changed. Run `dvc repro`.")
    if job.processes > 1:
        from bitfold.train.launch import launch

        metrics = launch(job, cluster, folder)
    else:
        from bitfold.train.run import train_model

        metrics = train_model(job, cluster, folder)
    _write_curves(*map(dict, metrics.pop("curves")))
    return metrics


def _write_curves(training: dict[int, float], validation: dict[int, float]) -> None:
    for name, curve in (("train_loss", training), ("validation_loss", validation)):
        # `dvc plots` fails on a file with no rows, so an empty curve gets one without a value.
        rows = [f"{step},{loss:.6g}" for step, loss in curve.items()] or ["0,"]
        write_text(METRICS / f"{name}.csv", "\n".join(["step,loss", *rows, ""]))

"""The train stage."""

from bitfold.checkpoint.manifest import Manifest, write_manifest
from bitfold.config.cluster import read_cluster
from bitfold.config.jobs import TrainJob
from bitfold.errors import BitfoldError
from bitfold.files import Metrics, write_text
from bitfold.run.workers import launch, train_here
from bitfold.run.workspace import Workspace


def run(job: TrainJob, workspace: Workspace) -> Metrics:
    if not job.train.trains_anything:
        write_manifest(workspace.output, Manifest(kind="training", model=job.model))
        _write_curves(workspace, {}, {})
        return {"steps": 0, "tokens": 0, "loss": None, "trainable_parameters": 0}

    cluster = read_cluster(job.train)
    if (cluster.num_processes, cluster.sharded) != (job.processes, job.sharded):
        raise BitfoldError(f"{job.train.accelerate_config} has changed. Run {workspace.rerun}.")
    metrics = (launch if job.processes > 1 else train_here)(job, cluster, workspace)
    _write_curves(workspace, *map(dict, metrics.pop("curves")))
    return metrics


def _write_curves(
    workspace: Workspace, training: dict[int, float], validation: dict[int, float]
) -> None:
    for split, curve in (("train", training), ("validation", validation)):
        # `dvc plots` fails on a file with no rows, so an empty curve gets one without a value.
        rows = [f"{step},{loss:.6g}" for step, loss in curve.items()] or ["0,"]
        write_text(workspace.curve_file(split), "\n".join(["step,loss", *rows, ""]))

"""One process of a training run. `launch` starts several, as programs."""

import os
import sys
import threading
import time
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

import psutil
from pydantic import BaseModel

from bitfold.checkpoint.manifest import MANIFEST
from bitfold.config.cluster import Cluster
from bitfold.config.jobs import TrainJob
from bitfold.errors import BitfoldError, explaining_limits
from bitfold.files import Metrics, hash_values, write_json, write_text
from bitfold.machine import peak_memory, prepare_process
from bitfold.run.workspace import Workspace

ORDER, RESULT, ERROR = "order.json", "result.json", "error.txt"


class Order(BaseModel):
    """What `launch` tells its workers."""

    job: TrainJob
    cluster: Cluster
    workspace: Workspace
    stage: int  # its process


def train_here(job: TrainJob, cluster: Cluster, workspace: Workspace) -> Metrics:
    from bitfold.data.store import TokenFiles, TokenRows
    from bitfold.models.load import open_model
    from bitfold.train.distributed import join_world
    from bitfold.train.precision import choose_precision
    from bitfold.train.run import TrainInputs, train_model

    tokens, calibrated = TokenFiles(workspace.folder("tokenize")), workspace.folder("calibrate")
    inputs = TrainInputs(partial(open_model, job.model, workspace.models), tokens, calibrated)
    key = workspace.run_key(job, calibrated / MANIFEST, *sorted(tokens.folder.glob("*.*")))
    precision = choose_precision(job, inputs.open_source, TokenRows(tokens.validation)[0])
    train = job.train.model_copy(update={"precision": precision})
    with join_world(train, cluster, workspace.artifacts / "tensorboard") as world:
        key = hash_values(key, precision)[:24]
        if len(set(world.gather(key))) > 1:
            raise BitfoldError(
                "the machines differ in parameters, code, data or calibration. Run "
                "`dvc repro calibrate` on one, and share it with `dvc push` and `dvc pull`."
            )
        with workspace.resuming(key) if world.writes else nullcontext() as scratch:
            if job.train.tensorboard:
                world.accelerator.init_trackers(f"{job.train.method}-{key[:8]}")
            return train_model(job, world, inputs, scratch, workspace.output)


def _end_with(stage: int) -> None:
    """A killed stage cannot end its workers, and they would hold the run's lock."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(stage)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    os._exit(1)


def main(exchange: Path) -> None:
    order = Order.model_validate_json((exchange / ORDER).read_bytes())
    threading.Thread(target=_end_with, args=(order.stage,), daemon=True).start()
    prepare_process(order.job.model.weights)
    try:
        workspace = order.workspace
        with explaining_limits("train", workspace.rerun), workspace.reading_inputs(order.job):
            metrics = train_here(order.job, order.cluster, workspace)
    except BitfoldError as error:
        write_text(exchange / ERROR, str(error))
        os._exit(1)  # A clean exit would wait for the other processes.
    if os.environ["LOCAL_RANK"] == "0":  # It writes the result, and so holds the most.
        metrics.setdefault("timing", {})["worker_peak_memory_bytes"] = peak_memory()
        write_json(exchange / RESULT, metrics)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

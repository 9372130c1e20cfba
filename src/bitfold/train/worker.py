"""One process of a distributed run: python -m bitfold.train.worker EXCHANGE OUTPUT STAGE_PID"""

import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from bitfold.config.cluster import Cluster
from bitfold.config.jobs import TrainJob
from bitfold.errors import BitfoldError
from bitfold.files import explaining_full_disk, write_json, write_text
from bitfold.machine import peak_memory, prepare_process

JOB, CLUSTER, RESULT, ERROR = "job.json", "cluster.json", "result.json", "error.txt"


def _end_with(stage: int) -> None:
    """A killed stage cannot end its workers, and they would hold the run's lock."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(stage)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    os._exit(1)


def main(exchange: Path, folder: Path, stage: int) -> None:
    threading.Thread(target=_end_with, args=(stage,), daemon=True).start()
    job = TrainJob.model_validate_json((exchange / JOB).read_bytes())
    cluster = Cluster.model_validate_json((exchange / CLUSTER).read_bytes())
    prepare_process(job.model.weights)
    if os.environ["LOCAL_RANK"] != "0":
        os.environ["TQDM_DISABLE"] = "1"
    from bitfold.train.run import train_model

    try:
        with explaining_full_disk("train"):
            metrics = train_model(job, cluster, folder)
    except BitfoldError as error:
        write_text(exchange / ERROR, str(error))
        os._exit(1)  # A clean exit would wait for the other processes.
    if os.environ["LOCAL_RANK"] == "0":
        metrics.setdefault("timing", {})["worker_peak_memory_bytes"] = peak_memory()
        write_json(exchange / RESULT, metrics)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))

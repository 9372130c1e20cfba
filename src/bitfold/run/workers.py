"""Training in this process, or in several, which torchrun starts by running this module."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
from pydantic import BaseModel

from bitfold.checkpoint.manifest import MANIFEST, read_manifest
from bitfold.config.cluster import Cluster
from bitfold.config.jobs import TrainJob
from bitfold.config.reading import read_params
from bitfold.devices import using
from bitfold.errors import BitfoldError, explaining_limits
from bitfold.files import Metrics, hash_values, read_json, write_json, write_text
from bitfold.machine import peak_memory, prepare_process
from bitfold.plan.defaults import settle_training
from bitfold.run.workspace import Workspace

ORDER, RESULT, ERROR = "order.json", "result.json", "error.txt"


class Order(BaseModel):
    """What `launch` tells its workers."""

    job: TrainJob
    cluster: Cluster
    workspace: Workspace
    stage: int  # its process
    device: str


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
    key = hash_values(key, precision)[:24]
    lengths = TokenRows(tokens.train).lengths().tolist()
    job = job.model_copy(update={"train": settle_training(job, read_manifest(calibrated), lengths)})
    train = job.train.model_copy(update={"precision": precision})
    with join_world(train, cluster, workspace.artifacts / "tensorboard") as world:
        if len(set(world.gather(key))) > 1:
            raise BitfoldError(
                "the machines differ in parameters, code, data or calibration. Run "
                "`dvc repro calibrate` on one, and share it with `dvc push` and `dvc pull`."
            )
        with workspace.resuming(key) if world.writes else nullcontext() as store:
            if job.train.tensorboard:
                world.accelerator.init_trackers(f"{job.train.method}-{key[:8]}")
            return train_model(
                job, world, inputs, store.folder if store else None, workspace.output
            )


def launch(job: TrainJob, cluster: Cluster, workspace: Workspace) -> Metrics:
    """Run the workers of this machine. Every machine ends with the whole result."""
    local = cluster.num_processes // cluster.num_machines
    options = [f"--nproc-per-node={local}", f"--nnodes={cluster.num_machines}"]
    if cluster.num_machines == 1:
        options += ["--rdzv-backend=c10d", "--rdzv-conf=is_host=1", "--local-addr=127.0.0.1"]
        options += [f"--rdzv-endpoint=127.0.0.1:{cluster.main_process_port or 0}"]
    else:
        options += [f"--node-rank={cluster.machine_rank}"]
        options += [f"--rdzv-endpoint={cluster.main_process_ip}:{cluster.main_process_port}"]
    # The workers must import the code that this stage did.
    paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    threads = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // local))}
    device = read_params(workspace.params_file).resources.device
    with tempfile.TemporaryDirectory() as name:
        exchange, apart = Path(name), replace(workspace, models=None)
        order = Order(job=job, cluster=cluster, workspace=apart, stage=os.getpid(), device=device)
        write_text(exchange / ORDER, order.model_dump_json())
        # The workers speak on standard output, which leaves standard error to torchrun's report.
        with subprocess.Popen(
            [sys.executable, "-m", "torch.distributed.run", *options, "-m", __name__, name],
            env=threads | os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
            stdout=sys.__stderr__,
            stderr=subprocess.PIPE,
            text=True,
        ) as torchrun:
            try:
                report = torchrun.communicate()[1]
            finally:
                torchrun.terminate()  # It ends its workers.
        if (exchange / ERROR).exists():
            raise BitfoldError((exchange / ERROR).read_text("utf-8"))
        if torchrun.returncode:
            go_on = f"Run {workspace.rerun} to go on from the last checkpoint."
            raise BitfoldError(f"{_failure(report)}. {go_on}")
        return dict(read_json(exchange / RESULT))


def _failure(report: str) -> str:
    if first := re.search(r"(?s)Root Cause.*?rank +: (\d+).*?exitcode +: (-?\d+)", report):
        status = int(first[2])
        cause = signal.Signals(-status).name if status < 0 else f"status {status}"
        return f"training process {first[1]} ended with {cause}"
    return f"torchrun failed ({' '.join(report.strip().splitlines()[-1:])})"


def _end_with(stage: int) -> None:
    """A killed stage cannot end its workers, and they would hold the run's lock."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(stage)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    os._exit(1)


def main(exchange: Path) -> None:
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
    order = Order.model_validate_json((exchange / ORDER).read_bytes())
    threading.Thread(target=_end_with, args=(order.stage,), daemon=True).start()
    prepare_process(order.job.model.weights)
    try:
        workspace = order.workspace
        with (
            using(order.device),
            explaining_limits("train", workspace.rerun),
            workspace.reading_inputs(order.job),
        ):
            metrics = train_here(order.job, order.cluster, workspace)
    except BitfoldError as error:
        write_text(exchange / ERROR, str(error))
        os._exit(1)  # A clean exit would wait for the other processes.
    except KeyboardInterrupt:
        os._exit(1)  # The stage says so.
    if os.environ["LOCAL_RANK"] == "0":  # It writes the result, and so holds the most.
        metrics.setdefault("timing", {})["worker_peak_memory_bytes"] = peak_memory()
        write_json(exchange / RESULT, metrics)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

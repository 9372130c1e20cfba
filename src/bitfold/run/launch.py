"""Starting the processes of a distributed run, with torch's own launcher."""

import logging
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from bitfold.config.cluster import Cluster
from bitfold.config.jobs import TrainJob
from bitfold.errors import BitfoldError, first_line
from bitfold.files import Metrics, read_json, write_text
from bitfold.run import worker
from bitfold.run.workspace import Workspace


@contextmanager
def _keeping_handlers() -> Iterator[None]:
    """The launcher leaves its own in place, under which Ctrl-C in a later stage is a traceback."""
    before = {number: signal.getsignal(number) for number in signal.valid_signals()}
    try:
        yield
    finally:
        for number, handler in before.items():
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler)


def launch(job: TrainJob, cluster: Cluster, workspace: Workspace) -> Metrics:
    """Every machine runs this, and each ends with the whole result."""
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    go_on = f"Run {workspace.rerun} to go on from the last checkpoint."
    local = cluster.num_processes // cluster.num_machines
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // local)))
    # The workers must import the code that this stage did.
    paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    alone = cluster.num_machines == 1
    config = LaunchConfig(
        min_nodes=cluster.num_machines,
        max_nodes=cluster.num_machines,
        nproc_per_node=local,
        run_id="bitfold",
        rdzv_backend="c10d" if alone else "static",
        rdzv_endpoint=(
            f"127.0.0.1:{cluster.main_process_port or 0}"
            if alone
            else f"{cluster.main_process_ip}:{cluster.main_process_port}"
        ),
        rdzv_configs={"is_host": True} if alone else {"rank": cluster.machine_rank},
        local_addr="127.0.0.1" if alone else None,
        max_restarts=0,
    )
    with tempfile.TemporaryDirectory() as name, _keeping_handlers():
        exchange = Path(name)
        apart = replace(workspace, models=None)
        order = worker.Order(job=job, cluster=cluster, workspace=apart, stage=os.getpid())
        write_text(exchange / worker.ORDER, order.model_dump_json())
        try:
            elastic_launch(config, sys.executable)("-m", worker.__name__, str(exchange))
        except SignalException:
            raise KeyboardInterrupt from None
        except ChildFailedError as error:
            if (exchange / worker.ERROR).exists():
                raise BitfoldError((exchange / worker.ERROR).read_text("utf-8")) from None
            rank, failure = error.get_first_failure()
            cause = failure.signal_name() if failure.exitcode < 0 else f"status {failure.exitcode}"
            raise BitfoldError(f"training process {rank} ended with {cause}. {go_on}") from None
        except (RuntimeError, TimeoutError) as error:
            raise BitfoldError(f"the machines lost touch ({first_line(error)}). {go_on}") from None
        result: Metrics = read_json(exchange / worker.RESULT)
    return result

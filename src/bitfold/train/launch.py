"""Starting the processes of a distributed run, with torch's own launcher."""

import logging
import os
import sys
import tempfile
from pathlib import Path

from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from bitfold.config.cluster import Cluster
from bitfold.config.jobs import TrainJob
from bitfold.errors import BitfoldError, first_line
from bitfold.files import Metrics, read_json, write_text
from bitfold.train import worker

GO_ON = "Run `dvc repro` to go on from the last checkpoint."


def launch(job: TrainJob, cluster: Cluster, folder: Path) -> Metrics:
    """Every machine runs this, and each ends with the whole result."""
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
    with tempfile.TemporaryDirectory() as name:
        exchange = Path(name)
        write_text(exchange / worker.JOB, job.model_dump_json())
        write_text(exchange / worker.CLUSTER, cluster.model_dump_json())
        try:
            arguments = "-m", worker.__name__, str(exchange), str(folder), str(os.getpid())
            elastic_launch(config, sys.executable)(*arguments)
        except SignalException:
            raise KeyboardInterrupt from None
        except ChildFailedError as error:
            if (exchange / worker.ERROR).exists():
                raise BitfoldError((exchange / worker.ERROR).read_text("utf-8")) from None
            rank, failure = error.get_first_failure()
            cause = failure.signal_name() if failure.exitcode < 0 else f"status {failure.exitcode}"
            raise BitfoldError(f"training process {rank} ended with {cause}. {GO_ON}") from None
        except (RuntimeError, TimeoutError) as error:
            raise BitfoldError(f"the machines lost touch ({first_line(error)}). {GO_ON}") from None
        result: Metrics = read_json(exchange / worker.RESULT)
    return result

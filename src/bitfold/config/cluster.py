"""Reading from an accelerate config how training spreads over processes and machines."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt, ValidationError

from bitfold.config.params import Count, TrainParams
from bitfold.config.reading import flatten, read_yaml
from bitfold.console import notice
from bitfold.errors import BitfoldError, some

# `accelerate config` writes these into every file, and here they change nothing.
USUAL = {"compute_environment": "LOCAL_MACHINE", "main_training_function": "main", "gpu_ids": "all"}
USUAL |= {"rdzv_backend": "static"}


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True)


class Fsdp(_Section):
    fsdp_version: Literal[2] = 2
    fsdp_reshard_after_forward: bool = True


class Cluster(_Section):
    distributed_type: Literal["NO", "MULTI_CPU", "MULTI_GPU", "FSDP"] = "NO"
    num_processes: Count = 1  # on all machines together
    num_machines: Count = 1
    machine_rank: NonNegativeInt = 0
    main_process_ip: str | None = None
    main_process_port: Count | None = None
    fsdp_config: Fsdp = Fsdp()

    @property
    def sharded(self) -> bool:
        return self.distributed_type == "FSDP"


def read_cluster(train: TrainParams, explain: bool = False) -> Cluster:
    if train.accelerate_config is None:
        return Cluster(num_processes=train.processes)
    path = Path(train.accelerate_config).expanduser()
    if not path.is_file():
        raise BitfoldError(f"train.accelerate_config: {path} is not a file")
    given = read_yaml(path)
    try:
        cluster = Cluster.model_validate({"num_processes": train.processes} | given)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        raise BitfoldError(f"{path}: {key} is {problem['input']!r}. {problem['msg']}.") from None
    _check(cluster, train.processes, path)
    if explain and (unused := _unused(given)):
        notice(f"{path}: no use is made of {some(unused, len(unused))}; see docs/scale.md")
    return cluster


def _check(cluster: Cluster, processes: int, path: Path) -> None:
    count, machines = cluster.num_processes, cluster.num_machines
    addressed = cluster.main_process_ip and cluster.main_process_port
    for broken, problem in (
        (processes not in (1, count), f"num_processes is {count}, but train.processes {processes}"),
        (count % machines, f"{count} processes do not divide over {machines} machines"),
        (cluster.machine_rank >= machines, "machine_rank must be below num_machines"),
        (machines > 1 and not addressed, "give main_process_ip and main_process_port"),
        (cluster.sharded and count == 1, "FSDP needs two processes or more"),
    ):
        if broken:
            raise BitfoldError(f"{path}: {problem}")


def _unused(given: dict[str, Any]) -> list[str]:
    read = flatten(Cluster().model_dump())
    return [
        key
        for key, value in flatten(given).items()
        if value and value not in ("no", USUAL.get(key)) and key not in read
    ]

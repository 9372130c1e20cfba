"""How often a block makes the host call a CUDA GPU, and wait: python -m benchmarks.calls"""

import argparse
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.random_models import random_model
from benchmarks.tables import Measurements, publish
from bitfold import devices
from bitfold.config.params import ModelParams
from bitfold.config.reading import parse_params
from bitfold.core.measure import measure
from bitfold.core.solve import keep_codes
from bitfold.machine import prepare_process
from bitfold.models.load import open_model
from bitfold.plan.plan import make_plan
from bitfold.run.resolve.sources import resolve_model
from bitfold.run.rounding import Stores, round_layers
from bitfold.run.workspace import Workspace
from bitfold.store import Store

BATCH = 16, 512  # one of CUDA's
SIZES = "8B", "30B-A3B"
ALONE = patch.dict(devices.KINDS, cuda=replace(devices.CUDA, numbers_per_batch=1, steps_per_wait=1))
NO_GRAPHS = patch("bitfold.core.replay._Replay", lambda step, _: step)
WAYS = {
    "each expert alone, and a wait at each step": (ALONE, NO_GRAPHS),
    "experts together, and a wait at every 8th step": (NO_GRAPHS,),
    "also with graphs, as bitfold runs": (),
}


class Calls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return operator(*args, **kwargs or {})


def counted(work: Callable[[], object]) -> list[int]:
    """A graph's replay counts as a call. The waits are those that torch itself reports."""
    replay = torch.cuda.CUDAGraph.replay
    with (
        patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay) as replays,
        warnings.catch_warnings(record=True, action="always") as caught,
        Calls() as calls,
    ):
        work()
    waits = sum("synchronizing CUDA operation" in str(warning.message) for warning in caught)
    return [calls.count + replays.call_count, waits]


def count(work: Path, size: str) -> dict[str, list[int]]:
    """The block is rounded to 4 bits in groups of 64."""
    name = str(random_model(size, work, depth=1, vocabulary=512))
    ref, layout = resolve_model(ModelParams(name=name), Workspace(work, work / "state"))
    rounding, device = make_plan(parse_params({}), ref, layout).ptq.rounding, devices.best_device()
    assert rounding
    tokens = torch.randint(512, BATCH, generator=torch.Generator().manual_seed(0))
    with TemporaryDirectory(dir=work) as scratch:
        store, windows = Store(Path(scratch)), [{"input_ids": tokens.to(device)}]
        measuring = partial(measure, open_model(ref), windows, rounding.measurement, device, store)
        found = {"measuring": counted(measuring)}
        for way, patches in WAYS.items():
            stores = Stores.inside(store.within("way", way))
            with ExitStack() as patched:
                for change in patches:
                    patched.enter_context(change)
                rounds = partial(round_layers, measuring(), rounding, keep_codes, stores)
                found[f"rounding, {way}"] = counted(rounds)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/calls"))
    work = parser.parse_args().work.resolve()
    prepare_process(weights=10**9)
    torch.cuda.set_sync_debug_mode("warn")
    kept, rows = Measurements(work), []
    for size in SIZES:
        for part, totals in kept.get(size, partial(count, work, size)).items():
            rows.append([size, part, *(f"{total:,}" for total in totals)])
    publish("calls", ["Widths", "Work", "Operator calls", "Waits"], rows)


if __name__ == "__main__":
    main()

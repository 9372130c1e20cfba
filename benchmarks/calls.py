"""How often one block makes the host call a GPU, and wait for it: python -m benchmarks.calls

The GPU is the tests' pretend one, with CUDA's sizes of chunks. The counts are those of a real one.
"""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.random_models import random_model
from benchmarks.tables import Measurements, publish
from bitfold import devices
from bitfold.config.params import ModelParams
from bitfold.config.reading import nested, parse_params
from bitfold.core.measure import measure
from bitfold.core.solve import keep_codes
from bitfold.machine import prepare_process
from bitfold.models.load import open_model
from bitfold.plan.plan import make_plan
from bitfold.run.resolve.sources import resolve_model
from bitfold.run.rounding import Stores, round_layers
from bitfold.run.workspace import Workspace
from bitfold.store import Store
from tests import pretend

BATCH = 16, 512  # one of CUDA's
WAYS = {
    "each expert alone, and a wait at each step": replace(
        devices.CUDA, numbers_per_batch=1, steps_per_wait=1
    ),
    "as bitfold runs": devices.CUDA,
}


def counts() -> list[int]:
    totals = [pretend.calls.total(), pretend.waits.total()]
    pretend.calls.clear()
    pretend.waits.clear()
    return totals


def count(work: Path, size: str) -> dict[str, list[int]]:
    """The block is rounded to 4 bits in groups of 64."""
    name = str(random_model(size, work, depth=1, vocabulary=512))
    with devices.using("cpu"):
        ref, layout = resolve_model(ModelParams(name=name), Workspace(work, work / "state"))
    # The pretend device would be as slow at bfloat16 as this CPU is.
    params = parse_params(nested({"calibrate.precision": "float32"}))
    rounding, device = make_plan(params, ref, layout).ptq.rounding, devices.best_device()
    assert rounding
    tokens = torch.randint(512, BATCH, generator=torch.Generator().manual_seed(0))
    with TemporaryDirectory(dir=work) as scratch:
        store = Store(Path(scratch))
        counts()
        windows = [{"input_ids": tokens.to(device)}]
        statistics = measure(open_model(ref), windows, rounding.measurement, device, store)
        counted = {"measuring": counts()}
        for way, traits in WAYS.items():
            devices.KINDS[pretend.NAME] = traits
            round_layers(statistics, rounding, keep_codes, Stores.inside(store.within(way[:4])))
            counted[f"rounding, {way}"] = counts()
    return counted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/calls"))
    work = parser.parse_args().work.resolve()
    prepare_process(weights=10**9)
    pretend.install(devices.CUDA)
    kept, rows = Measurements(work), []
    for size in "8B", "30B-A3B":
        for part, totals in kept.get(size, partial(count, work, size)).items():
            rows.append([size, part, *(f"{total:,}" for total in totals)])
    publish("calls", ["Widths", "Work", "Operator calls", "Waits"], rows)


if __name__ == "__main__":
    main()

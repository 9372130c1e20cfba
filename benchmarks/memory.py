"""Peak memory on random models of real width, beside its estimate: python -m benchmarks.memory"""

import argparse
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from benchmarks.project import Project
from benchmarks.random_models import layout_of, random_model
from benchmarks.tables import Measurements, publish
from bitfold.config.reading import nested, parse_params
from bitfold.devices import CPU
from bitfold.machine import prepare_process
from bitfold.plan.memory import Estimate
from bitfold.plan.schemes import choose_schemes

BRIEFLY = {
    "calibrate.samples": 4,  # one whole batch
    "perplexity": {"seq_len": 64, "max_windows": 1, "chat": {"answers": 0}},
    "lm_eval.tasks": [],
}
STAGES = "calibrate", "ptq", "export"
SHAPES = ("1.1B", 1), ("1.1B", 4), ("7B", 1)


def estimate(size: str, depth: int) -> dict[str, float]:
    """Measuring and rounding share one estimate, which is the larger of their needs."""
    params, layout = parse_params(nested(BRIEFLY)), layout_of(size, depth)
    needs = Estimate(params, layout, choose_schemes(params, layout, tied=False), CPU)
    hosts = {stage: needs.host(stage, need) for stage, need in needs.stages().items()}
    return hosts | {"calibrate": hosts["ptq"], "disk": needs.disk(cached=False)}


@contextmanager
def watching_disk(folder: Path) -> Iterator[list[int]]:
    """Yield a list that gets the folder's bytes twice a second."""
    sizes, done = [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.5):
            with suppress(FileNotFoundError):
                sizes.append(sum(file.stat().st_size for file in folder.rglob("*")))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield sizes
    finally:
        done.set()


def measure(work: Path, size: str, depth: int) -> dict[str, int]:
    model = {"model.name": str(random_model(size, work, depth))}
    project = Project(work / "project", BRIEFLY | model)
    with watching_disk(project.folder) as sizes:
        project.run(until="export", alone=(*STAGES, "baseline", "perplexity"))
    peaks = {stage: project.timing(stage)["peak_memory_bytes"] for stage in STAGES}
    shutil.rmtree(project.folder)
    return peaks | {"disk": max(sizes)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/memory"))
    work = parser.parse_args().work.resolve()
    prepare_process(weights=10**9)
    kept, rows = Measurements(work), []
    for size, depth in SHAPES:
        peaks = kept.get(f"{size}, {depth}", partial(measure, work, size, depth))
        expected = estimate(size, depth)
        cells = (f"{peak / 1e9:.2f} ({expected[key] / 1e9:.2f})" for key, peak in peaks.items())
        rows.append([size, str(depth), *cells])
    publish("memory", ["Widths", "Blocks", *STAGES, "Disk"], rows)


if __name__ == "__main__":
    main()

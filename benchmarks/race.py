"""KL against time on one core, beside AutoRound and llm-compressor: make race"""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from benchmarks.contest import AS_THE_PEERS, OTHER_MODEL, OTHER_TEST, Contest, Settings, recipe
from benchmarks.project import ROOT, processor_seconds
from benchmarks.tables import publish, standard_parser, standard_protocol
from bitfold.config.params import ModelParams
from bitfold.machine import prepare_process
from bitfold.report.charts import BLUE, GREY, STYLE

WIDTHS = 4, 3, 2
OURS = "bitfold"
# Each peer's settings and windows, from the quickest. AutoRound draws two windows an iteration.
LADDERS = {
    "llm-compressor": [("imatrix_mse", 64), ("imatrix_mse", 256)],
    "auto-round": [("50", 100), ("100", 200), ("200", 256), ("400", 256)],
}
COLOURS = {"llm-compressor": GREY, "auto-round": "#d97706", OURS: BLUE}


@dataclass(frozen=True)
class Point:
    maker: str
    setting: str
    kl: float
    seconds: float


def run(contest: Contest, bits: int) -> Iterator[Point]:
    """Each peer gets more until it has taken as long as `best`."""
    for name, settings in {"GPTQ": recipe("gptq"), "best": recipe("best")}.items():
        own = contest.ours(name, settings | {"quant.bits": bits})
        yield Point(OURS, name, own["kl"], own["seconds"])
    for peer, ladder in LADDERS.items():
        for setting, windows in ladder:
            found = contest.peer(peer, setting, bits, windows)
            effort = f"{setting} iterations" if setting.isdecimal() else "GPTQ"
            yield Point(peer, f"{effort}, {windows} windows", found["kl"], found["seconds"])
            if found["seconds"] >= own["seconds"]:
                break


def best_peer(points: list[Point], seconds: float) -> float:
    """Its KL in that time, on log scales. A peer that is never so quick has its first KL."""
    found = [point.kl for point in points if point.maker != OURS and point.seconds <= seconds]
    for peer in LADDERS:
        own = np.log([(point.seconds, point.kl) for point in points if point.maker == peer])
        found.append(math.exp(np.interp(math.log(seconds), *own.T)))
    return min(found)


def draw(results: dict[tuple[str, int], list[Point]]) -> Figure:
    figure = Figure(figsize=(9, 5.4))
    for index, ((model, bits), points) in enumerate(results.items(), 1):
        axes = figure.add_subplot(2, len(WIDTHS), index, title=f"{model}, {bits} bits")
        for maker, colour in COLOURS.items():
            own = [(point.seconds / 60, point.kl) for point in points if point.maker == maker]
            axes.plot(*zip(*own, strict=True), "o-", color=colour, label=maker, ms=4)
        axes.set(xlabel="Minutes on one core", ylabel="KL", xlim=0)
        axes.set_ylim(0, 1.1 * max(point.kl for point in points))
        axes.grid(axis="y", alpha=0.25)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def tabulate(results: dict[tuple[str, int], list[Point]]) -> None:
    summary, rows = [], []
    for (model, bits), points in results.items():
        own = next(point for point in points if point.setting == "best")
        peer = best_peer(points, own.seconds)
        figures = f"{own.seconds:.0f}", f"{own.kl:.3f}", f"{peer:.3f}", f"{own.kl / peer:.2f}"
        summary.append([model, str(bits), *figures])
        rows += [
            [model, str(bits), f"{p.maker}, {p.setting}", f"{p.seconds:.0f}", f"{p.kl:.3f}"]
            for p in points
        ]
    publish("race", ["Model", "Bits", "Seconds", "Our KL", "The best peer's", "Ratio"], summary)
    publish("runs", ["Model", "Bits", "Quantizer", "Seconds", "KL"], rows)


def main() -> None:
    parser = standard_parser(__doc__, "runs/race")
    parser.add_argument("--bits", nargs="+", type=int, choices=WIDTHS, default=WIDTHS)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    prepare_process()
    results = {}
    for model, test in ((ModelParams().name, options.test), (OTHER_MODEL, OTHER_TEST)):
        settings: Settings = standard_protocol(options.train, test) | {"model.name": model}
        settings |= AS_THE_PEERS
        label = model.rpartition("/")[2]
        for bits in options.bits:
            contest = Contest(options.work / f"{label}-{bits}", settings, clock=processor_seconds)
            results[label, bits] = list(run(contest, bits))
    tabulate(results)
    with matplotlib.rc_context(STYLE):
        draw(results).savefig(ROOT / "docs/race.png", dpi=130)


if __name__ == "__main__":
    main()

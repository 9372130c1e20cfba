"""Charts as data URLs. In an <img>, nothing inside an SVG can run."""

import base64
import io
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec

import matplotlib
import numpy as np
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import LogLocator, MaxNLocator, PercentFormatter

from bitfold.config.layout import Target
from bitfold.report.matrices import by_kind
from bitfold.report.summary import Figure

GREY, PALE, BLUE = "#8b95a1", "#9ec5fe", "#1f6feb"
STYLE: Any = {
    "text.parse_math": False,
    "svg.hashsalt": "bitfold",
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}
P = ParamSpec("P")


def _chart(draw: Callable[P, Canvas]) -> Callable[P, str]:
    @wraps(draw)
    def data_url(*args: P.args, **kwargs: P.kwargs) -> str:
        out = io.BytesIO()
        with matplotlib.rc_context(STYLE):
            draw(*args, **kwargs).savefig(out, format="svg", metadata={"Date": None})
        return "data:image/svg+xml;base64," + base64.b64encode(out.getvalue()).decode()

    return data_url


@_chart
def bars(figures: list[Figure]) -> Canvas:
    columns = min(len(figures), 5)
    rows = -(-len(figures) // columns)
    canvas = Canvas(figsize=(9, 1.9 * rows))
    for index, figure in enumerate(figures, 1):
        axes = canvas.add_subplot(rows, columns, index, title=figure.label)
        for (label, value), colour in zip(figure.values.items(), (GREY, PALE, BLUE), strict=True):
            if value:
                axes.bar(
                    label.partition(",")[0],
                    value.number,
                    0.6,
                    yerr=value.stderr,
                    color=colour,
                    capsize=4,
                )
        if "%" in figure.pattern:
            axes.yaxis.set_major_formatter(PercentFormatter(1.0))
    return canvas


@_chart
def curves(training: dict[int, float], validation: dict[int, float], kept: int) -> Canvas:
    canvas = Canvas(figsize=(9, 2.3))
    left, right = canvas.subplots(1, 2)
    left.plot(list(training), list(training.values()), color=GREY)
    right.plot(list(validation), list(validation.values()), "o-", color=BLUE, markersize=3)
    right.plot(
        kept, validation[kept], "o", color="black", fillstyle="none", markersize=10, label="kept"
    )
    right.legend()
    for axes, title in ((left, "Training loss"), (right, "Validation loss")):
        axes.set(title=title, xlabel="Step")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return canvas


@_chart
def layer_errors(errors: dict[str, float], targets: dict[str, Target]) -> Canvas:
    kinds = by_kind(errors, targets)
    canvas = Canvas(figsize=(9, max(2.6, 0.2 * len(kinds))))
    axes = canvas.add_subplot(xlabel="Block", ylabel="Relative weight error")
    for kind, by_block in kinds.items():
        means = [np.mean([errors[name] for name in names]) for names in by_block.values()]
        axes.plot(list(by_block), means, ".-", label=kind)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1.0))
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return canvas


@_chart
def masks(chosen: dict[str, np.ndarray], targets: dict[str, Target]) -> Canvas:
    """Draw one strip for each kind of layer, with the model's blocks from left to right."""
    strips = {}
    for kind, by_block in by_kind(chosen, targets).items():
        names = [name for in_block in by_block.values() for name in in_block]
        tallest = max(len(chosen[name]) for name in names)
        tiles = [
            np.pad(mask.astype(float), ((0, tallest - len(mask)), (0, 1)), constant_values=np.nan)
            for mask in map(chosen.__getitem__, names)
        ]
        strips[kind] = np.concatenate(tiles, axis=1)
    heights = [min(9 * len(strip) / strip.shape[1], 1.5) for strip in strips.values()]
    canvas = Canvas(figsize=(9, sum(heights) + 0.35 * len(strips)))
    grid = canvas.subplots(len(strips), 1, squeeze=False, height_ratios=heights)
    for axes, (kind, strip) in zip(grid[:, 0], strips.items(), strict=True):
        axes.imshow(strip, cmap="Blues", vmin=-0.2, vmax=1.1, interpolation="none")
        axes.set_title(kind, loc="left")
        axes.set_axis_off()
    return canvas


@_chart
def trade_off(points: list[tuple[float, float, bool]], quality: str) -> Canvas:
    """Draw quality against size, and number the points by their place in the list.

    Each point is (bytes, quality, whether it is on the Pareto front).
    """
    canvas = Canvas(figsize=(9, 4))
    axes = canvas.add_subplot(xlabel="Size, MB", ylabel=quality)
    front = sorted((size / 1e6, value) for size, value, best in points if best)
    axes.step(*zip(*front, strict=True), "o-", where="post", color=BLUE, label="Pareto front")
    for number, (size, value, best) in enumerate(points, 1):
        axes.plot(size / 1e6, value, "o", color=BLUE if best else GREY)
        axes.annotate(str(number), (size / 1e6, value), xytext=(6, 5), textcoords="offset points")
    _scale_for_kl(axes, [value for _, value, _ in points])
    axes.legend()
    return canvas


def _scale_for_kl(axes: Any, values: list[float]) -> None:
    if 0 < 4 * min(values) < max(values):  # KL falls by a factor with each bit.
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
    axes.margins(0.1)


def save_sizes(file: Path, points: list[tuple[float, float, str]], quality: str) -> None:
    """Write a PNG of quality against size. Each point is (bytes, quality, label)."""
    with matplotlib.rc_context(STYLE):
        canvas = Canvas(figsize=(7, 3.2))
        axes = canvas.add_subplot(xlabel="Size, MB", ylabel=f"{quality} (less is better)")
        values = [value for _, value, _ in points]
        axes.plot([size / 1e6 for size, *_ in points], values, "o-", color=BLUE)
        for size, value, label in points:
            axes.annotate(label, (size / 1e6, value), xytext=(6, 5), textcoords="offset points")
        _scale_for_kl(axes, values)
        canvas.savefig(file, dpi=130)

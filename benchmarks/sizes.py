"""KL against bytes in llama.cpp, beside llama-quantize and AutoRound: make sizes"""

import argparse
import shutil
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks.llama_cpp import CODE, PROSE, Runtime
from benchmarks.project import ROOT, Project
from benchmarks.tables import best_at_size, publish, standard_parser, standard_protocol
from bitfold.machine import prepare_process
from bitfold.report.charts import BLUE, GREY, STYLE

OURS, STOCK, AUTO_ROUND = "bitfold", "llama-quantize", "AutoRound"
TEXTS = PROSE, CODE, "German"


@dataclass(frozen=True)
class Entry:
    model: str
    sizes: tuple[float, ...]  # ours, in MB
    presets: tuple[str, ...]  # llama-quantize's, and after a plus the embeddings' type
    auto_round_bits: float | None  # None if it cannot write this model


ENTRIES = {
    "SmolLM2-135M": Entry(
        "HuggingFaceTB/SmolLM2-135M",
        (91.72, 85, 78),
        ("Q4_K_M", "Q4_K_S + Q5_1", "IQ4_NL + Q5_1", "IQ4_XS + Q5_0", "IQ4_XS + IQ4_NL"),
        5,
    ),
    "granite-4.0-350m": Entry(
        "ibm-granite/granite-4.0-350m",
        (208.17, 180, 154.3),
        ("Q4_K_S + Q5_K", "IQ4_XS + IQ4_XS", "IQ3_M + Q4_K", "IQ3_XXS + IQ4_XS"),
        None,
    ),
}


@dataclass(frozen=True)
class File:
    maker: str
    name: str
    mb: float
    seconds: float
    kl: dict[str, float]  # by text
    speed: float


def make_ours(runtime: Runtime, name: str, mb: float) -> dict[str, float]:
    def make() -> dict[str, float]:
        started, settings = time.perf_counter(), {"quant.max_mb": mb, "export.formats": ["gguf"]}
        project = runtime.project.run(settings, "export")
        seconds = time.perf_counter() - started
        shutil.copy(project.artifact("export/gguf/model.gguf"), runtime.file(name))
        own = runtime.kl_in_transformers(project.final_model(), CODE)
        return {"bytes": runtime.file(name).stat().st_size, "seconds": seconds, "own_kl": own}

    return dict(runtime.kept.get(name, make))


def measure(runtime: Runtime, entry: Entry, peer_python: Path) -> list[File]:
    makers = {}
    for mb in entry.sizes:
        name, like = f"{mb:g} MB", f"our types for {mb:g} MB"
        makers[OURS, name] = partial(make_ours, runtime, name, mb)
        makers[STOCK, like] = partial(runtime.quantize_like, like, name)
    for name in entry.presets:
        preset, _, embeddings = name.partition(" + ")
        options = ["--token-embedding-type", embeddings] * bool(embeddings)
        makers[STOCK, name] = partial(runtime.quantize, name, preset, *options)
    if bits := entry.auto_round_bits:
        name = f"its types for {bits:g} bits"
        makers[AUTO_ROUND, name] = partial(runtime.auto_round, name, bits, peer_python)
    files = []
    for (maker, name), make in makers.items():
        made, kl = make(), {text: runtime.kl(name, text) for text in TEXTS}
        mb, speed = made["bytes"] / 1e6, runtime.speed(name)
        files.append(File(maker, name, mb, made["seconds"], kl, speed))
    return sorted(files, key=lambda file: -file.mb)


def best_peer(files: list[File], mb: float, text: str) -> float:
    return best_at_size([(f.mb, f.kl[text]) for f in files if f.maker != OURS], mb)


def draw(results: dict[str, list[File]]) -> Figure:
    figure = Figure(figsize=(9, 2.7 * len(results)))
    grid = figure.subplots(len(results), len(TEXTS), sharey="row", squeeze=False)
    for row, (model, files) in zip(grid, results.items(), strict=True):
        stock = [file for file in files if file.maker == STOCK]
        for axes, text in zip(row, TEXTS, strict=True):
            best = [best_peer(stock, file.mb, text) for file in stock]
            axes.plot([file.mb for file in stock], best, color=GREY)
            for maker, style, colour in (
                (STOCK, "o", GREY),
                (AUTO_ROUND, "^", "#d97706"),
                (OURS, "o-", BLUE),
            ):
                own = [file for file in files if file.maker == maker]
                points = [file.mb for file in own], [file.kl[text] for file in own]
                axes.plot(*points, style, color=colour, label=maker, ms=4)
            axes.set(title=f"{model}, on {text}", xlabel="File size, MB", yscale="log")
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_major_formatter("{x:g}")
            axes.minorticks_off()
            axes.grid(axis="y", alpha=0.25)
        row[0].set_ylabel("KL from the original")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def tabulate(results: dict[str, list[File]], runtimes: dict[str, Runtime]) -> None:
    summary = []
    for model, files in results.items():
        rows = []
        for file in files:
            label = OURS if file.maker == OURS else f"{file.maker}, {file.name}"
            scores = [f"{file.kl[text]:.4f}" for text in TEXTS]
            costs = f"{file.seconds:.0f}", f"{file.speed:.1f}"
            rows.append([label, f"{file.mb:.2f}", *scores, *costs])
            if file.maker == OURS:
                ratios = [f"{file.kl[t] / best_peer(files, file.mb, t):.2f}" for t in TEXTS]
                agreement = runtimes[model].kept[file.name]["own_kl"] / file.kl[CODE]
                summary.append([model, f"{file.mb:.2f}", *ratios, f"{agreement:.3f}"])
        publish(model, ["File", "MB", *TEXTS, "Seconds to make", "Tokens a second"], rows)
    publish("sizes", ["Model", "MB", *TEXTS, "KL in transformers / in llama.cpp"], summary)


def main() -> None:
    parser = standard_parser(__doc__, "runs/sizes")
    parser.add_argument("--code", type=Path, default=Path(argparse.__file__))
    parser.add_argument("--german", type=Path, default=Path("/usr/share/games/fortunes/de/witze"))
    parser.add_argument("--peer-python", type=Path, required=True)
    options = parser.parse_args()
    others = dict(zip(TEXTS[1:], (options.code.resolve(), options.german.resolve()), strict=True))
    if missing := [path for path in others.values() if not path.is_file()]:
        parser.error(f"there is no {missing[0]}. The German text is from Debian's fortunes-de.")
    prepare_process()
    # The pipeline's own scoring is not what is compared here.
    protocol = standard_protocol(options.train, options.test) | {"perplexity": {"max_windows": 1}}
    runtimes, results = {}, {}
    for name, entry in ENTRIES.items():
        project = Project(options.work / name, protocol | {"model.name": entry.model})
        runtimes[name] = Runtime(project, others)
        results[name] = measure(runtimes[name], entry, options.peer_python.absolute())
    tabulate(results, runtimes)
    with matplotlib.rc_context(STYLE):
        draw(results).savefig(ROOT / "docs/sizes.png", dpi=130)


if __name__ == "__main__":
    main()

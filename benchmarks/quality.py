"""Every quantizer at every width on the standard protocol: python -m benchmarks.quality"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.project import Project
from benchmarks.stock_scorer import StockScorer
from benchmarks.tables import C4, WIKITEXT, Measurements, publish, standard_protocol
from bitfold.config.params import ModelParams
from bitfold.data.store import TokenRows
from bitfold.machine import prepare_process

Settings = dict[str, Any]

WIDTHS = {f"{bits} bits": {"quant.bits": bits} for bits in (4, 3, 2, 1.58)} | {
    "1 bit": {"quant.bits": 1}
}
PRESETS = {
    f"W4A{act}KV{kv}": {"quant.act_bits": act, "quant.kv_bits": kv, "export.formats": ["bitfold"]}
    for act, kv in ((8, 8), (8, 4), (4, 4))
}
SHORT = {"train.steps": 16, "train.validate_every": 8, "train.validation_rows": 4}
METHODS: dict[str, Settings] = {
    "round to nearest": {"train.method": "none", "ptq.method": "rtn"},
    # No steps leave GPTQ's own codes, and share one calibration with the rows below.
    "GPTQ": {"train.steps": 0, "train.validation_rows": 1},
    **{method: {"train.method": method, **SHORT} for method in ("lr_qat", "scales", "qat")},
}
PRESET_METHODS = ("round to nearest", "GPTQ", "lr_qat")
ROWS = {grid: list(METHODS) for grid in WIDTHS} | {grid: list(PRESET_METHODS) for grid in PRESETS}
METHODS["sparse_qat"] = {"train.method": "sparse_qat", **SHORT}
ROWS["4 bits"].append("sparse_qat")
LONG = {"train.steps": 32, "train.validate_every": 8}


def measure(project: Project, settings: Settings) -> Settings:
    project.run(settings, "perplexity")
    trained = project.metrics("train")
    return project.metrics("perplexity") | {
        "original": project.metrics("baseline")["perplexity"],
        "original_bytes": project.metrics("ptq")["original_bytes"],
        "bytes": project.metrics("ptq")["bytes"],
        "trained": trained["tokens"],
        "validation": [trained.get("initial_loss"), trained["loss"]],
    }


def measure_export(project: Project, settings: Settings) -> Settings:
    project.run(settings, "export")
    stream = [
        token
        for ids, _ in TokenRows(project.artifact("tokenize/test/test.arrow")).first(2)
        for token in ids
    ]
    folder = project.artifact("export/compressed-tensors")
    scores = StockScorer(ModelParams().name, torch.tensor(stream).view(16, 512)).score_folder(
        folder
    )
    return scores | {"bytes": (folder / "model.safetensors").stat().st_size}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", default=C4)
    parser.add_argument("--test", default=WIKITEXT)
    parser.add_argument("--work", type=Path, default=Path("runs/quality"))
    options = parser.parse_args()
    prepare_process()
    project, kept = (
        Project(options.work, standard_protocol(options.train, options.test)),
        Measurements(options.work),
    )

    def row(grid: str, method: str) -> Settings:
        settings = (WIDTHS | PRESETS)[grid] | METHODS[method]
        return kept.get(f"{grid}, {method}", partial(measure, project, settings))

    # In an order that calibrates each width once.
    for preset in PRESETS:
        row(preset, "round to nearest")
    exports, cells = [], []
    for grid in WIDTHS:
        for method in ROWS[grid]:
            row(grid, method)
        if grid in ("4 bits", "3 bits"):
            found = kept.get(
                f"{grid}, export", partial(measure_export, project, WIDTHS[grid] | LONG)
            )
            exports.append(
                [
                    grid,
                    f"{found['bytes'] / 1e6:.1f}",
                    f"{found['perplexity']:.2f}",
                    f"{found['kl']:.3f}",
                ]
            )
        for preset in PRESETS if grid == "4 bits" else ():
            for method in PRESET_METHODS:
                row(preset, method)

    for grid, methods in ROWS.items():
        for method in methods:
            found = row(grid, method)
            value = found["perplexity"]
            perplexity = f"{value:.2f}" if value < 100 else f"{float(f'{value:.3g}'):,.0f}"
            size, trained = f"{found['bytes'] / 1e6:.1f}", f"{found['trained']:,}"
            cells.append([grid, method, trained, size, perplexity, f"{found['kl']:.3f}"])
    original = [
        "float",
        "original",
        "",
        f"{found['original_bytes'] / 1e6:.1f}",
        f"{found['original']:.3f}",
        "0",
    ]
    publish(
        "quality",
        ["Grid", "Method", "Tokens trained", "MB", "Perplexity", "KL"],
        [original, *cells],
    )
    publish("exports", ["Grid", "Weights file, MB", "Perplexity", "KL"], exports)


if __name__ == "__main__":
    main()

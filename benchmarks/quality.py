"""Our quantizers side by side on the standard protocol: python -m benchmarks.quality"""

from functools import partial
from typing import Any

from benchmarks.project import ROOT, Project
from benchmarks.tables import Measurements, publish, standard_parser, standard_protocol
from bitfold.config.reading import read_yaml
from bitfold.machine import prepare_process

Settings = dict[str, Any]

GRIDS: dict[str, Settings] = {
    "4 bits": {},
    "1.58 bits": {"quant.bits": 1.58},
    **{f"W4A{bits}KV{bits}": {"quant": {"act_bits": bits, "kv_bits": bits}} for bits in (8, 4)},
}
METHODS: dict[str, Settings] = {
    "round to nearest": {"train.method": "none", "ptq.method": "rtn"},
    # No steps leave GPTQ's own codes, and share one calibration with the row below.
    "GPTQ": {"calibrate.init": "gptq", "train": {"steps": 0, "validation_rows": 1}},
    "lr_qat": {"calibrate.init": "gptq", "train": {"steps": 16, "validation_rows": 4}},
    "best": read_yaml(ROOT / "recipes/best.yaml"),
}
# In an order that calibrates as seldom as it can.
ROWS = [
    *(("4 bits", method) for method in ("round to nearest", "best", "GPTQ", "lr_qat")),
    ("W4A8KV8", "GPTQ"),
    ("W4A4KV4", "GPTQ"),
    ("1.58 bits", "GPTQ"),
]


def measure(project: Project, settings: Settings) -> Settings:
    project.run(settings | {"export.formats": []}, "perplexity")
    sizes = project.metrics("ptq")
    return project.metrics("perplexity") | {
        "original": project.metrics("baseline")["perplexity"],
        "original_bytes": sizes["original_bytes"],
        "bytes": sizes["bytes"],
        "trained": project.metrics("train")["tokens"],
    }


def main() -> None:
    parser = standard_parser(__doc__, "runs/quality")
    options = parser.parse_args()
    prepare_process()
    project = Project(options.work, standard_protocol(options.train, options.test))
    kept, cells = Measurements(options.work), {}
    for grid, method in ROWS:
        row = kept.get(
            f"{grid}, {method}", partial(measure, project, GRIDS[grid] | METHODS[method])
        )
        figures = f"{row['perplexity']:,.2f}", f"{row['kl']:.4f} ± {row['kl_stderr']:.4f}"
        cells[grid, method] = [f"{row['trained']:,}", f"{row['bytes'] / 1e6:.1f}", *figures]
    original = [
        "float",
        "original",
        "",
        f"{row['original_bytes'] / 1e6:.1f}",
        f"{row['original']:.3f}",
        "0",
    ]
    ordered = [[g, m, *cells[g, m]] for g in GRIDS for m in METHODS if (g, m) in cells]
    header = ["Grid", "Method", "Tokens trained", "MB", "Perplexity", "KL"]
    publish("quality", header, [original, *ordered])


if __name__ == "__main__":
    main()

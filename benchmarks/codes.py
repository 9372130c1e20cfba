"""What moving codes adds to training the scales, at 2 bits: python -m benchmarks.codes"""

from functools import partial
from typing import Any

from benchmarks.contest import OTHER_MODEL, OTHER_TEST
from benchmarks.project import Project
from benchmarks.tables import Measurements, publish, standard_parser, standard_protocol
from bitfold.config.params import ModelParams
from bitfold.machine import prepare_process

# Every method starts from the same codes, and trains nothing outside the matrices.
SETTINGS = {
    "quant": {"bits": 2, "grid": "integer"},
    "calibrate.init": "guided",
    "train": {"steps": 128, "validate_every": 128, "validation_rows": 4, "also": []},
    "export.formats": [],
}
RUNS = {
    "the start": {"train.method": "scales", "train.steps": 0},
    **{method: {"train.method": method} for method in ("scales", "lr_qat", "qat")},
}


def measure(project: Project, changes: dict[str, Any]) -> dict[str, float]:
    project.run(changes, "perplexity")
    return {
        "kl": project.metrics("perplexity")["kl"],
        "moved": project.metrics("fuse").get("codes_moved", 0.0),
    }


def main() -> None:
    parser = standard_parser(__doc__, "runs/codes")
    options = parser.parse_args()
    prepare_process()
    rows = []
    for model, test in ((ModelParams().name, options.test), (OTHER_MODEL, OTHER_TEST)):
        label = model.rpartition("/")[2]
        settings = standard_protocol(options.train, test) | SETTINGS | {"model.name": model}
        project, kept = Project(options.work / label, settings), Measurements(options.work)
        found = {n: kept.get(f"{label}, {n}", partial(measure, project, RUNS[n])) for n in RUNS}
        for name, own in found.items():
            ratio = own["kl"] / found["scales"]["kl"]
            rows.append([label, name, f"{own['kl']:.3f}", f"{ratio:.2f}", f"{own['moved']:.4%}"])
    publish("codes", ["Model", "Method", "KL", "Ratio to scales", "Codes moved"], rows)


if __name__ == "__main__":
    main()

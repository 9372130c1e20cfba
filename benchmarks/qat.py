"""LR-QAT beside training the scales, and ParetoQ's grids beside plain ones: make qat"""

from statistics import mean

from benchmarks.tables import publish, standard_parser, standard_protocol
from benchmarks.trials import Settings, Trials, recipe, spread
from bitfold.machine import prepare_process


def lr_qat(trials: Trials) -> None:
    """LR-QAT's own scales train at the rate that is best for the scales alone."""
    start = recipe("lr-qat") | {"quant.bits": 3, "quant.group_size": None}
    start |= {"train.loss": "distill", "train.steps": 192, "train.lr": None}
    nearest = trials.run(start | {"train.steps": 0, "train.method": "scales"})
    rows = [["rounding to nearest", "", f"{nearest['perplexity.kl']:.3f}", "", ""]]
    kls: list[float] = []
    more: Settings = {}
    for name, method, first in ("the scales alone", "scales", 1.5e-2), ("LR-QAT", "lr_qat", 1e-2):
        settings = start | {"train.method": method} | more
        rate = trials.best_rate(settings, first)
        runs, more = trials.over_seeds(settings | {"train.lr": rate}), {"train.scale_lr": rate}
        kls.append(mean(run["perplexity.kl"] for run in runs))
        moved = mean(run.get("fuse.codes_moved", 0) for run in runs)
        figures = spread(runs, "perplexity.kl"), f"{kls[-1] / kls[0]:.2f}", f"{moved:.1%}"
        rows.append([name, f"{rate:g}", *figures])
    publish("lr-qat", ["Method", "Learning rate", "KL", "Share", "Codes moved"], rows)


def paretoq(trials: Trials) -> None:
    """All share the rate that is best for the plain grid. The two ternary grids are the same."""
    searched = {"quant.range": "lp"}
    plain = searched | {"quant.grid": "integer"}
    # On so few tokens, the paper's cross-entropy and trained head leave a far worse model.
    briefly = {"train.steps": 96, "train.loss": "distill", "train.also": ["norms"]}
    start, rows = recipe("paretoq") | briefly, []
    rate = trials.best_rate(start | plain, start["train.lr"])
    for bits, grid, scales, settings in (
        (2, "integer", "searched", plain),
        (2, "ParetoQ's", "searched", searched),
        (2, "ParetoQ's", "the paper's", {}),
        (1.58, "ternary", "searched", plain),
        (1.58, "ternary", "the paper's", {}),
    ):
        runs = trials.over_seeds(start | {"quant.bits": bits, "train.lr": rate} | settings)
        cells = (spread(runs, figure, ".2f") for figure in ("train.loss", "perplexity.kl"))
        rows.append([f"{bits}", grid, scales, f"{rate:g}", *cells])
    header = ["Bits", "Grid", "First scales", "Learning rate", "Validation KL", "WikiText's KL"]
    publish("paretoq", header, rows)


def main() -> None:
    papers = {"lr-qat": lr_qat, "paretoq": paretoq}
    parser = standard_parser(__doc__, "runs/qat")
    parser.add_argument("--papers", nargs="+", choices=papers, default=list(papers))
    options = parser.parse_args()
    prepare_process()
    trials = Trials(options.work, standard_protocol(options.train, options.test))
    for name in options.papers:
        papers[name](trials)


if __name__ == "__main__":
    main()

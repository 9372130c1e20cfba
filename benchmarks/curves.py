"""What time buys at low widths, up to an hour: python -m benchmarks.curves"""

from collections.abc import Iterator

from benchmarks.contest import TIMED_STAGES, Contest, Settings, recipe
from benchmarks.tables import publish, standard_parser, standard_protocol
from bitfold.config.params import ModelParams
from bitfold.config.reading import nested, overlay
from bitfold.machine import prepare_process

WIDTHS = 3, 2, 1.58
WINDOWS, FEW_STEPS = 128, 48
SECONDS = 0.96 * 3600  # The pace varies, and the hour is a limit.


def curve(contest: Contest) -> Iterator[tuple[int, Settings]]:
    """From one start: no steps, a few, and as many as fit in the hour at the pace of those few."""
    start = contest.ours("the start", {"train.steps": 0})

    def trained(steps: int) -> Settings:
        found = contest.ours(f"{steps} steps", {"train.steps": steps}, TIMED_STAGES[1:])
        return found | {"seconds": found["seconds"] + start["stages"]["calibrate"]}

    yield 0, start
    yield FEW_STEPS, (few := trained(FEW_STEPS))
    most = int(FEW_STEPS * (SECONDS - start["seconds"]) / (few["seconds"] - start["seconds"]))
    if most > FEW_STEPS:
        yield most, trained(most)


def main() -> None:
    parser = standard_parser(__doc__, "runs/curves")
    parser.add_argument("--bits", nargs="+", type=float, choices=WIDTHS, default=WIDTHS)
    options = parser.parse_args()
    prepare_process()
    settings = standard_protocol(options.train, options.test) | {"model.name": ModelParams().name}
    for bits in (own for own in WIDTHS if own in options.bits):
        own = overlay(nested(settings), nested(recipe("best")))
        own = overlay(own, nested({"calibrate.samples": WINDOWS, "quant.bits": bits}))
        rows = [
            [str(steps), f"{at['seconds'] / 60:.0f}", f"{at['perplexity']:.1f}", f"{at['kl']:.3f}"]
            for steps, at in curve(Contest(options.work / str(bits), own))
        ]
        publish(f"curve at {bits} bits", ["Steps", "Minutes", "Perplexity", "KL"], rows)


if __name__ == "__main__":
    main()

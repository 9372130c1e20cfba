"""What time buys at low widths, from minutes to an hour: python -m benchmarks.curves"""

from benchmarks.contest import Contest, recipe
from benchmarks.tables import publish, standard_parser, standard_protocol
from bitfold.config.params import ModelParams
from bitfold.machine import prepare_process

WIDTHS = (3, 2, 1.58)
# Windows of calibration and steps. The last takes an hour on two cores with bfloat16.
EFFORTS = ((64, 48), (64, 256), (256, 1536))


def main() -> None:
    parser = standard_parser(__doc__, "runs/curves")
    parser.add_argument("--bits", nargs="+", type=float, choices=WIDTHS, default=WIDTHS)
    options = parser.parse_args()
    prepare_process()
    settings = standard_protocol(options.train, options.test) | {"model.name": ModelParams().name}
    contest, rows = Contest(options.work, settings), []
    for bits in (own for own in WIDTHS if own in options.bits):
        for samples, steps in EFFORTS:
            effort = {"calibrate.samples": samples, "quant.bits": bits}
            effort |= {"train.steps": steps, "train.validate_every": steps}
            found = contest.ours(f"{bits:g} bits, {samples}, {steps}", recipe("best") | effort)
            figures = f"{found['seconds'] / 60:.0f}", f"{found['perplexity']:.1f}"
            rows.append([f"{bits:g}", str(samples), str(steps), *figures, f"{found['kl']:.3f}"])
    publish("curves", ["Bits", "Windows", "Steps", "Minutes", "Perplexity", "KL"], rows)


if __name__ == "__main__":
    main()

"""Steps beside the peers', the default run, and a budget of bits: make bench"""

import math

from benchmarks import speeds
from benchmarks.contest import AS_THE_PEERS, TIMED_STAGES, Contest, Settings
from benchmarks.tables import publish, standard_parser, standard_protocol
from bitfold.config.params import CalibrateParams, ModelParams
from bitfold.machine import prepare_process

HEADER = ["Perplexity", "KL", "Seconds"]


def cells(found: Settings) -> list[str]:
    return [f"{found['perplexity']:.2f}", f"{found['kl']:.3f}", f"{found['seconds']:.0f}"]


def budget(contest: Contest) -> None:
    gptq = {"train.method": "none"}
    ends = [contest.ours(f"GPTQ, {bits} bits", gptq | {"quant.bits": bits}) for bits in (3, 4)]
    mixed = contest.ours("GPTQ, 3.5 bits", gptq | {"quant.target_bits": 3.5})
    mean = math.sqrt(ends[0]["kl"] * ends[1]["kl"])
    row = [*cells(mixed), f"{mixed['bits']:.3f}", f"{mean:.3f}"]
    publish("budget", [*HEADER, "Bits with scales", "Geometric mean of 3 and 4"], [row])


def own_text(contest: Contest) -> None:
    rows, stages = [], ("tokenize", *TIMED_STAGES)
    for text in ("builtin:mix", "self", "builtin:python-docs"):
        default = {"data.max_tokens": None, "calibrate.samples": CalibrateParams().samples}
        default |= dict.fromkeys(("train.precision", "calibrate.precision"), "auto")
        found = contest.ours(f"default, {text}", default | {"data.train": text}, stages)
        rows.append([text, *cells(found)])
    publish("self", ["Training text", *HEADER], rows)


def main() -> None:
    parts = {"speeds": speeds.measure, "self": own_text, "budget": budget}
    parser = standard_parser(__doc__, "runs/peers/main")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    prepare_process()
    settings = standard_protocol(options.train, options.test) | {"model.name": ModelParams().name}
    settings |= AS_THE_PEERS
    contest = Contest(options.work, settings)
    for part in options.only:
        parts[part](contest)


if __name__ == "__main__":
    main()

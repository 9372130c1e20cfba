"""Training steps beside the peers', and the default run on each text: make bench"""

from benchmarks import speeds
from benchmarks.contest import AS_THE_PEERS, TIMED_STAGES, Contest, Settings
from benchmarks.tables import publish, standard_parser, standard_protocol
from bitfold.config.params import CalibrateParams, ModelParams
from bitfold.machine import prepare_process

HEADER = ["Perplexity", "KL", "Seconds"]


def cells(scores: Settings) -> list[str]:
    return [f"{scores['perplexity']:.2f}", f"{scores['kl']:.3f}", f"{scores['seconds']:.0f}"]


def default_run(contest: Contest) -> None:
    rows, stages = [], ("tokenize", *TIMED_STAGES)
    for text in ("builtin:mix", "self", "builtin:python-docs"):
        default = {"data.max_tokens": None, "calibrate.samples": CalibrateParams().samples}
        default |= dict.fromkeys(("train.precision", "calibrate.precision"), "auto")
        scores = contest.ours(f"default, {text}", default | {"data.train": text}, stages)
        rows.append([text, *cells(scores)])
    publish("self", ["Training text", *HEADER], rows)


def main() -> None:
    parts = {"speeds": speeds.measure, "self": default_run}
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

"""Training steps and scoring, beside the peers': make bench"""

from benchmarks import speeds
from benchmarks.contest import AS_THE_PEERS, Contest
from benchmarks.tables import standard_parser, standard_protocol
from bitfold.config.params import ModelParams
from bitfold.machine import prepare_process


def main() -> None:
    parser = standard_parser(__doc__, "runs/peers/main")
    options = parser.parse_args()
    prepare_process()
    settings = standard_protocol(options.train, options.test) | {"model.name": ModelParams().name}
    settings |= AS_THE_PEERS
    speeds.measure(Contest(options.work, settings))


if __name__ == "__main__":
    main()

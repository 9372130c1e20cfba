"""bitfold beside its peers, on the standard protocol: make bench"""

import math

from benchmarks import speeds
from benchmarks.contest import OTHER_MODEL, OTHER_TEST, Contest, Settings, recipe
from benchmarks.tables import publish, standard_parser, standard_protocol
from bitfold.config.params import CalibrateParams, ModelParams
from bitfold.machine import prepare_process

OBSERVER = "imatrix_mse"
OURS = {
    "GPTQ": {"train.method": "none"},
    **{name: recipe(name) for name in ("best", "best-long")},
}
HEADER = ["Bits", "Quantizer", "Perplexity", "KL", "Seconds"]


def ours(contest: Contest, name: str, bits: int) -> Settings:
    return contest.ours(f"{name}, {bits} bits", OURS[name] | {"quant.bits": bits})


def cells(bits: float, name: str, found: Settings) -> list[str]:
    figures = f"{found['perplexity']:.2f}", f"{found['kl']:.3f}", f"{found['seconds']:.0f}"
    return [f"{bits:g}", name, *figures]


def ratios(own: Settings, kl: float, seconds: float) -> list[str]:
    return [f"{own['kl'] / kl:.2f}", f"{own['seconds'] / seconds:.2f}"]


def race(contest: Contest, bits: int, iterations: int = 50) -> list[list[str]]:
    """Our recipe against the best peer's KL, and AutoRound's time."""
    name = "best" if iterations == 50 else "best-long"
    short, tuned = (contest.peer("auto-round", str(count), bits) for count in (50, iterations))
    gptq = contest.peer("llm-compressor", OBSERVER, bits)
    own = ours(contest, name, bits)
    against = ratios(own, min(peer["kl"] for peer in (short, tuned, gptq)), tuned["seconds"])
    return [
        *([[*cells(bits, "llm-compressor GPTQ", gptq), "", ""]] if iterations == 50 else []),
        [*cells(bits, f"AutoRound, {iterations} iterations", tuned), "", ""],
        [*cells(bits, f"bitfold {name}", own), *against],
    ]


def quality(contest: Contest) -> None:
    rows = [row for bits in (4, 3, 2) for row in race(contest, bits)] + race(contest, 4, 200)
    publish("peers", [*HEADER, "KL ratio", "Time ratio"], rows)


def gptq_and_budget(contest: Contest) -> None:
    rows, found = [], {}
    for bits in (4, 3):
        found[bits], peer = (
            ours(contest, "GPTQ", bits),
            contest.peer("llm-compressor", OBSERVER, bits),
        )
        against = ratios(found[bits], peer["kl"], peer["seconds"])
        rows.append([*cells(bits, "bitfold GPTQ", found[bits]), *against])
    publish("gptq", [*HEADER, "KL ratio", "Time ratio"], rows)
    mixed = contest.ours("GPTQ, 3.5 bits", OURS["GPTQ"] | {"quant.target_bits": 3.5})
    mean = math.sqrt(found[3]["kl"] * found[4]["kl"])
    row = [*cells(3.5, "bitfold GPTQ", mixed), f"{mixed['bits']:.3f}", f"{mean:.3f}"]
    publish("budget", [*HEADER, "Bits with scales", "Geometric mean of 3 and 4"], [row])


def own_text(contest: Contest) -> None:
    rows = []
    for text in ("builtin:mix", "self", "builtin:python-docs"):
        default = {"data.max_tokens": None, "calibrate.samples": CalibrateParams().samples}
        default |= dict.fromkeys(("train.precision", "calibrate.precision"), "auto")
        found = contest.ours(f"default, {text}", default | {"data.train": text}, tokenize=True)
        rows.append(cells(4, text, found))
    publish("self", ["Bits", "Training text", *HEADER[2:]], rows)


def main() -> None:
    parts = {"peers": quality, "gptq": gptq_and_budget, "speeds": speeds.measure, "self": own_text}
    parser = standard_parser(__doc__, "runs/peers")
    parser.add_argument("--only", nargs="+", choices=[*parts, "other"], default=[*parts, "other"])
    options = parser.parse_args()
    prepare_process()

    def contest(folder: str, model: str, test: str) -> Contest:
        settings = standard_protocol(options.train, test) | {"model.name": model}
        # As the peers compute.
        settings |= dict.fromkeys(("train.precision", "calibrate.precision"), "float32")
        return Contest(options.work / folder, settings)

    standard = contest("main", ModelParams().name, options.test)
    for part in options.only:
        if part in parts:
            parts[part](standard)
        else:
            rows = race(contest("other", OTHER_MODEL, OTHER_TEST), 4)
            publish("other", [*HEADER, "KL ratio", "Time ratio"], rows)


if __name__ == "__main__":
    main()

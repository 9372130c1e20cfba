"""NVFP4, MXFP4 and FP8 beside llm-compressor's recipes: make floats"""

import re
from dataclasses import dataclass
from functools import partial

from benchmarks.contest import MOST_WINDOWS, Contest, Settings, recipe
from benchmarks.tables import publish, standard_parser, standard_protocol
from bitfold.config.params import ModelParams
from bitfold.machine import prepare_process


@dataclass(frozen=True)
class Entry:
    quant: Settings
    preset: str
    recipes: tuple[str, ...]  # of llm-compressor, or AutoRound


FP4_RECIPES = "GPTQ", "AWQ + GPTQ"
ENTRIES = {
    "NVFP4": Entry({"type": "NVFP4"}, "NVFP4A16", (*FP4_RECIPES, "AutoRound, 50 iterations")),
    "MXFP4": Entry({"type": "MXFP4"}, "MXFP4A16", (*FP4_RECIPES, "AutoRound, 200 iterations")),
    "FP8": Entry({"type": "FP8"}, "FP8_DYNAMIC weights", ("nearest", "GPTQ")),
    "NVFP4 with activations": Entry({"type": "NVFP4", "act_bits": 4}, "NVFP4", ("GPTQ",)),
    "FP8 with activations": Entry({"type": "FP8", "act_bits": 8}, "FP8_DYNAMIC", ("GPTQ",)),
}


def theirs(contest: Contest, steps: str, preset: str) -> Settings:
    folder = contest.project.folder / re.sub(r"\W+", "-", f"{preset} {steps}")
    # Its iterations of two windows would overfit the 64 that the others get.
    windows = contest.windows_file("train", MOST_WINDOWS if "AutoRound" in steps else 64)
    contest.run_peer("floats", steps, preset, contest.model, windows, folder)
    return contest.scorer.score_folder(folder)


def ours(contest: Contest, quant: Settings) -> Settings:
    project = contest.project.run(recipe("best") | {"quant": quant}, "export")
    return contest.scorer.score_folder(project.artifact("export/compressed-tensors"))


def main() -> None:
    parser = standard_parser(__doc__, "runs/floats")
    parser.add_argument("--only", nargs="+", choices=ENTRIES, default=ENTRIES)
    options = parser.parse_args()
    prepare_process()
    settings = standard_protocol(options.train, options.test) | {"model.name": ModelParams().name}
    settings["perplexity"]["max_windows"] = 1  # The pipeline's own scoring is not what is compared.
    rows = []
    for label in options.only:
        entry, contest = ENTRIES[label], Contest(options.work / label.replace(" ", "-"), settings)
        own = contest.kept.get("bitfold", partial(ours, contest, entry.quant))
        found = {
            steps if "AutoRound" in steps else f"llm-compressor, {steps}": contest.kept.get(
                steps, partial(theirs, contest, steps, entry.preset)
            )
            for steps in entry.recipes
        }
        ratio = own["kl"] / min(peer["kl"] for peer in found.values())
        for name, figures in (found | {"bitfold best": own}).items():
            scores = f"{figures['perplexity']:.2f}", f"{figures['kl']:.4f}"
            rows.append([label, name, *scores, f"{ratio:.2f}" if figures is own else ""])
    publish("floats", ["Format", "Quantizer", "Perplexity", "KL", "Ratio to the best peer"], rows)


if __name__ == "__main__":
    main()

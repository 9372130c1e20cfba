"""The command line. Each command imports what it needs, so that --help answers at once."""

import argparse
import io
import sys
from importlib import import_module
from pathlib import Path

from bitfold.errors import BitfoldError


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bitfold",
        description="Shrink and fine-tune language models. `dvc repro` runs the pipeline.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose)

    init = command("init", "make a git and DVC project that runs the pipeline")
    init.add_argument("folder", type=Path, metavar="DIR")
    init.add_argument("--recipe", metavar="NAME", help="start from this recipe")

    use = command("use", "write a recipe into params.yaml, or list the recipes")
    use.add_argument("name", nargs="?", metavar="NAME")

    command("summary", "print the original against the final model")

    generate = command("generate", "continue a prompt with the final model")
    generate.add_argument("prompt")
    generate.add_argument("--max-new-tokens", type=_positive, default=64, metavar="N")
    generate.add_argument("--chat", action="store_true", help="wrap it in the chat template")

    gate = command("gate", "fail if metrics/ is worse than at a git revision")
    gate.add_argument("revision", metavar="REV")

    compare = command("compare", "chart quality against bytes over the DVC experiments")
    compare.add_argument("--metric", default="perplexity.kl", help="default: %(default)s")
    compare.add_argument("--all-commits", action="store_true", help="not only those on HEAD")

    seeds = command("seeds", "run several seeds as DVC experiments; print mean ± deviation")
    seeds.add_argument("recipe", nargs="?", metavar="RECIPE", help="default: params.yaml as it is")
    seeds.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], metavar="N")
    seeds.add_argument("--csv", type=Path, default=Path("artifacts/seeds.csv"), metavar="FILE")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("should be a whole number, 1 or more")
    return int(text)


def main(arguments: list[str] | None = None) -> None:
    options = vars(make_parser().parse_args(arguments))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for terminals that know only ASCII
    try:
        import_module(f"bitfold.commands.{options.pop('command')}").run(**options)
    except BitfoldError as error:
        sys.exit(f"error: {error}")
